//! Helpers that depend on no other module.

#[cfg(any(unix, feature = "permissions"))]
pub(crate) mod host;
#[cfg(any(feature = "mcp", feature = "permissions"))]
pub(crate) mod mcp_name;
pub(crate) mod text;

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use agentkit_core::{Error, ErrorKind, ToolError};

pub(crate) type Result<T, E = ToolError> = std::result::Result<T, E>;

/// Locks a mutex whose value stays usable even if a holder panicked.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The error for file work that failed outside a tool call.
pub(crate) fn hook_error(cause: ToolError) -> Error {
    Error::new(ErrorKind::Hook, cause.message())
}

pub(crate) fn sorted_entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = folder.read_dir()?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
