//! Finding a PostgreSQL installation for the store's tests, which start their own servers from it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Result;

use crate::conda::Package;

/// Names the folder that holds `initdb`, `pg_ctl` and `postgres`.
pub(crate) const BIN_VARIABLE: &str = "AGENTKIT_TEST_PG_BIN";
/// Names a running server, for machines without an installation.
pub(crate) const URL_VARIABLE: &str = "AGENTKIT_TEST_PG_URL";

const PACKAGE: Package = Package { name: "postgresql", spec: "postgresql", megabytes: 40 };

/// The folder of the server's programs, if this machine has one.
pub(crate) fn find() -> Option<PathBuf> {
    if let Some(chosen) = env::var_os(BIN_VARIABLE).filter(|value| !value.is_empty()) {
        return Some(chosen.into());
    }
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .find(|folder| has_server(folder))
        .or_else(|| newest_in(Path::new("/usr/lib/postgresql")))
        .or_else(|| PACKAGE.cached())
}

pub(crate) fn find_or_install() -> Result<PathBuf> {
    find().map_or_else(|| PACKAGE.install(), Ok)
}

/// Debian keeps each major version in a folder of its own, off `PATH`.
fn newest_in(versions: &Path) -> Option<PathBuf> {
    let installed = fs::read_dir(versions).ok()?.flatten().filter_map(|entry| {
        let version: u32 = entry.file_name().to_str()?.parse().ok()?;
        let programs = entry.path().join("bin");
        has_server(&programs).then_some((version, programs))
    });
    installed.max().map(|(_, programs)| programs)
}

fn has_server(folder: &Path) -> bool {
    ["initdb", "pg_ctl", "postgres"].iter().all(|program| folder.join(program).is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_version_with_a_server_wins() {
        let versions = tempfile::tempdir().unwrap();
        let server = ["initdb", "pg_ctl", "postgres"].as_slice();
        for (version, programs) in [("9", server), ("15", server), ("17", &["psql"])] {
            let folder = versions.path().join(version).join("bin");
            fs::create_dir_all(&folder).unwrap();
            programs.iter().for_each(|name| fs::write(folder.join(name), "").unwrap());
        }
        assert_eq!(newest_in(versions.path()), Some(versions.path().join("15/bin")));
    }
}
