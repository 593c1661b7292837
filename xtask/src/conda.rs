//! Installing programs from conda-forge into the cache.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{cache, process};

const INSTALLERS: [&str; 3] = ["micromamba", "mamba", "conda"];

/// Written last. An environment cannot be renamed into place, so this tells a whole one from one
/// whose installation was cut short.
const COMPLETE: &str = ".complete";

pub(crate) struct Package {
    /// Its name, and its folder in the cache.
    pub(crate) name: &'static str,
    /// What the installer is asked for.
    pub(crate) spec: &'static str,
    /// The size of the download with dependencies, to tell the user.
    pub(crate) megabytes: u32,
}

impl Package {
    /// The folder of its programs, if the cache has them.
    pub(crate) fn cached(&self) -> Option<PathBuf> {
        let prefix = cache::path(self.name).ok()?;
        prefix.join(COMPLETE).exists().then(|| prefix.join("bin"))
    }

    /// The folder of its programs, which are installed first if the cache lacks them.
    pub(crate) fn install(&self) -> Result<PathBuf> {
        let _lock = cache::lock(self.name)?;
        if let Some(programs) = self.cached() {
            return Ok(programs);
        }
        let installer = INSTALLERS
            .into_iter()
            .find_map(|name| which::which(name).ok())
            .with_context(|| format!("none of {} is on PATH", INSTALLERS.join(", ")))?;
        let prefix = cache::path(self.name)?;
        eprintln!(
            "Downloading {} from conda-forge (about {} MB) into {}.",
            self.name,
            self.megabytes,
            prefix.display()
        );
        if prefix.exists() {
            fs::remove_dir_all(&prefix)
                .with_context(|| format!("cannot remove the unfinished {}", prefix.display()))?;
        }
        process::run(
            Command::new(installer)
                .args(["create", "--yes", "--override-channels", "--channel", "conda-forge"])
                .arg("--prefix")
                .arg(&prefix)
                .arg(self.spec)
                .stdout(std::io::stderr()),
        )?;
        fs::write(prefix.join(COMPLETE), "")?;
        Ok(prefix.join("bin"))
    }
}
