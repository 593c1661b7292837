//! Reads the small files that configure an agent.

use std::{
    fs::File,
    io::{self, Read},
};

use crate::workspace::encoding::Format;

/// All of a text file of at most `max_bytes`, in any encoding that Read takes, with LF endings.
pub(crate) fn read(file: File, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(max_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        let limit = max_bytes >> 10;
        return Err(io::Error::other(format!("it is larger than {limit} KiB; shorten it")));
    }
    let format = Format::detect(&mut io::Cursor::new(&bytes))?
        .ok_or_else(|| io::Error::other("it is not text; save it as UTF-8"))?;
    let text = format.decode(&bytes)?;
    let text = String::from_utf8_lossy(&text);
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// As [`read`], for a path. A pipe or device is refused, since opening it could wait for ever.
#[cfg(any(feature = "mcp", feature = "permissions", feature = "skills"))]
pub(crate) fn read_path(path: &std::path::Path, max_bytes: u64) -> io::Result<String> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    read(File::open(path)?, max_bytes)
}
