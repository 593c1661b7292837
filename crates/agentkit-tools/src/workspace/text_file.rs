//! Reads the small files that configure an agent.

use std::{fs::File, io, path::Path};

/// All of a text file of at most `max_bytes`, with LF endings. A pipe or device is refused, since
/// opening it could wait for ever.
pub(crate) fn read_path(path: &Path, max_bytes: u64) -> io::Result<String> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    agentkit_core::kit::read_text(File::open(path)?, max_bytes)
}
