//! The two forms in which users get the crates: a git repository, and archives.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;

use super::program::text_of;
use crate::process::{self, cargo};

/// A repository whose one commit is the working tree, uncommitted changes included.
pub(super) fn copy_repository(to: &Path) -> Result<&Path> {
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.arg("--git-dir").arg(to.join(".git")).arg("--work-tree").arg(process::root());
        git.args(["-c", "user.name=xtask", "-c", "user.email=xtask@example.com"]);
        text_of(
            git.args(["-c", "commit.gpgsign=false"]).args(arguments).current_dir(process::root()),
        )
    };
    text_of(Command::new("git").args(["init", "--quiet", "--initial-branch=main"]).arg(to))?;
    git(&["add", "--all"])?;
    git(&["commit", "--quiet", "--no-verify", "--message=Snapshot"])?;
    Ok(to)
}

/// Packages and unpacks every crate, and returns the lines of a `[patch]` table for them.
pub(super) fn unpack_archives(to: &Path) -> Result<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(process::root().join("crates"))? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    let mut package =
        cargo("package --quiet --no-verify --allow-dirty --exclude-lockfile --target-dir");
    process::run(package.arg(to).args(names.iter().flat_map(|name| ["--package", name])))?;
    let mut patches = String::new();
    for name in names {
        let folder = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        text_of(
            Command::new("tar").args(["xzf", &format!("package/{folder}.crate")]).current_dir(to),
        )?;
        ensure!(to.join(&folder).join("LICENSE").is_file(), "the archive of {name} has no licence");
        patches += &format!("{name} = {{ path = {} }}\n", json!(to.join(folder)));
    }
    Ok(patches)
}
