//! The folder that keeps downloads from one run to the next.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::{env, io};

use anyhow::{Context, Result};

/// The path of `name` in `$XDG_CACHE_HOME/agentkit`, or else in `~/.cache/agentkit`.
pub(crate) fn path(name: &str) -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is no home folder to keep downloads in; set XDG_CACHE_HOME")?;
    Ok(base.join("agentkit").join(name))
}

/// Keeps other commands from filling the entry `name` while the returned file is open.
pub(crate) fn lock(name: &str) -> Result<File> {
    let path = path(&format!("{name}.lock"))?;
    let acquire = || -> io::Result<File> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::create(&path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                eprintln!("Waiting for another command that is preparing {name}.");
                file.lock()?;
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
        Ok(file)
    };
    acquire().with_context(|| {
        format!("cannot lock {}; set XDG_CACHE_HOME to a writable folder", path.display())
    })
}
