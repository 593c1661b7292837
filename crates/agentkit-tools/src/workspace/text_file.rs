//! Reads the small files that configure an agent.

use std::{
    fs::File,
    io::{self, Read},
};

/// All of a text file of at most `max_bytes`, with LF endings. It is UTF-8, unless a
/// byte-order mark says that it is UTF-16.
pub(crate) fn read(file: File, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(max_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        let limit = max_bytes >> 10;
        return Err(io::Error::other(format!("it is larger than {limit} KiB; shorten it")));
    }
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        let encoding = encoding.name();
        return Err(io::Error::other(format!("it is not valid {encoding}; save it as UTF-8")));
    }
    let text = text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n");
    match text.lines().position(|line| line.contains('\0')) {
        Some(index) => Err(io::Error::other(format!(
            "line {} holds a NUL character (U+0000); remove it, or save the file as UTF-8",
            index + 1
        ))),
        None => Ok(text),
    }
}

/// As [`read`], for a path. A pipe or device is refused, since opening it could wait for ever.
#[cfg(any(feature = "mcp", feature = "permissions", feature = "skills"))]
pub(crate) fn read_path(path: &std::path::Path, max_bytes: u64) -> io::Result<String> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    read(File::open(path)?, max_bytes)
}
