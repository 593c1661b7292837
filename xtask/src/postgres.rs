//! Finding a PostgreSQL installation, and starting a throwaway server from it.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::conda::Package;
use crate::process::{self, Running};

/// Names the folder that holds `initdb`, `pg_ctl` and `postgres`.
pub(crate) const BIN_VARIABLE: &str = "AGENTKIT_TEST_PG_BIN";
/// Names a running server, for machines without an installation.
pub(crate) const URL_VARIABLE: &str = "AGENTKIT_TEST_PG_URL";

const PACKAGE: Package = Package { name: "postgresql", spec: "postgresql", megabytes: 40 };
const START_LIMIT: Duration = Duration::from_secs(60);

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

/// A server on loopback with an empty database. Dropping it stops it and deletes its files.
pub(crate) struct Server {
    pub(crate) url: String,
    // Fields are dropped in order, so the process ends before its folder goes.
    _process: Running,
    _folder: TempDir,
}

impl Server {
    pub(crate) fn start() -> Result<Self> {
        let programs = find_or_install()?;
        let folder = tempfile::Builder::new().prefix("agentkit-postgres").tempdir()?;
        let data = folder.path().join("data");
        let command = |name: &str| -> Result<Command> {
            let mut command = Command::new(programs.join(name));
            command.current_dir(&folder).stdout(Stdio::null()).arg("-D").arg(&data);
            #[cfg(unix)]
            drop_root(&mut command, folder.path())?;
            Ok(command)
        };
        let settings = ["--username=test", "--auth=trust", "--no-locale", "--encoding=UTF8"];
        process::run(command("initdb")?.args(settings).arg("--no-sync"))?;

        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port().to_string();
        let settings = ["-h", "127.0.0.1", "-p", &port, "-k", "", "--log-min-messages=fatal"];
        let mut server = Running::start(command("postgres")?.args(settings))?;
        let started = Instant::now();
        process::wait_for(|| {
            ensure!(server.status()?.is_none(), "PostgreSQL ended while it was starting");
            ensure!(
                started.elapsed() < START_LIMIT,
                "PostgreSQL took over {START_LIMIT:?} to start"
            );
            let status = fs::read_to_string(data.join("postmaster.pid")).unwrap_or_default();
            Ok(status.trim_end().ends_with("ready").then_some(()))
        })?;
        let url = format!("postgres://test:test@127.0.0.1:{port}/postgres");
        Ok(Self { url, _process: server, _folder: folder })
    }
}

/// PostgreSQL refuses to run as root, so root hands the command and its folder to `nobody`.
#[cfg(unix)]
fn drop_root(command: &mut Command, folder: &Path) -> Result<()> {
    use std::os::unix::{fs::chown, process::CommandExt};
    const NOBODY: u32 = 65534;
    if nix::unistd::geteuid().is_root() {
        chown(folder, Some(NOBODY), Some(NOBODY))?;
        command.uid(NOBODY).gid(NOBODY);
    }
    Ok(())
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
