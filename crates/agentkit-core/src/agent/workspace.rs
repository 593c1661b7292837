//! Reads a workspace's instruction files.

use std::{fs, fs::File, io, io::Read, path::Path, path::PathBuf, sync::Arc};

use futures::FutureExt;

use crate::data::{error::Error, error::Result};
use crate::tool::hook::Hook;
use crate::turn::config::ReadWorkspace;

const FILES: [&str; 2] = ["CLAUDE.md", "AGENTS.md"];
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Checks the root, and returns what reads its files for a turn or a new session.
pub(super) fn reader(root: &Path, _hooks: &[Arc<dyn Hook>]) -> Result<Box<ReadWorkspace>> {
    let root = resolve(root)?;
    Ok(Box::new(move || {
        let root = root.clone();
        let files = tokio::task::spawn_blocking(move || read(&root));
        files.map(|files| files.map_err(|_| Error::cancelled())?).boxed()
    }))
}

/// The root with its links resolved, so that a later change of directory cannot move it.
fn resolve(root: &Path) -> Result<PathBuf> {
    let fault = match root.canonicalize() {
        Ok(resolved) if resolved.is_dir() => return Ok(resolved),
        Ok(_) => "it is not a directory".to_owned(),
        Err(fault) => fault.to_string(),
    };
    Err(Error::config(format!(
        "the workspace root `{}` cannot be used: {fault}; give an existing directory",
        root.display()
    )))
}

/// The text of each file that exists. One is often a link to the other, and then counts once.
fn read(root: &Path) -> Result<Vec<String>> {
    let root = resolve(root)?;
    let mut texts = Vec::new();
    for path in FILES.iter().flat_map(|name| paths_for(&root, name)) {
        match read_text(&root, &path) {
            Ok(text) if text.is_empty() || texts.contains(&text) => {}
            Ok(text) => texts.push(text),
            Err(fault) if fault.kind() == io::ErrorKind::NotFound => {}
            Err(fault) => {
                let message =
                    format!("the instructions in `{}` cannot be read: {fault}", path.display());
                return Err(Error::config(message));
            }
        }
    }
    Ok(texts)
}

/// The file with exactly this name, or else the files whose names differ from it only in case.
fn paths_for(root: &Path, name: &str) -> Vec<PathBuf> {
    let exact = root.join(name);
    if !matches!(exact.try_exists(), Ok(false)) {
        return vec![exact];
    }
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    let alike = entries.filter(|entry| entry.file_name().eq_ignore_ascii_case(name));
    let mut paths: Vec<_> = alike.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    paths.sort();
    paths
}

fn read_text(root: &Path, path: &Path) -> io::Result<String> {
    // A cloned repository must not be able to send one of the user's other files to the model.
    if !path.canonicalize()?.starts_with(root) {
        return Err(io::Error::other("it links to a file outside the workspace; copy the file in"));
    }
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than 1 MiB; shorten it"));
    }
    let text = decode(&bytes).or_else(|| String::from_utf8(bytes).ok());
    let text =
        text.ok_or_else(|| io::Error::other("it is not UTF-8 or UTF-16; save it as UTF-8"))?;
    if let Some(index) = text.lines().position(|line| line.contains('\0')) {
        let line = index + 1;
        return Err(io::Error::other(format!(
            "line {line} holds a NUL character (U+0000); remove it, or save the file as UTF-8"
        )));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n").trim().into())
}

/// UTF-16 is told by its mark, or else by the side on which its ASCII characters have a zero byte.
fn decode(bytes: &[u8]) -> Option<String> {
    let zeros = |side: usize| bytes.iter().skip(side).step_by(2).filter(|byte| **byte == 0).count();
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        // One stray NUL in a short UTF-8 file is no sign of UTF-16.
        [_, _, _, ..] if zeros(0) + zeros(1) == 1 && str::from_utf8(bytes).is_ok() => return None,
        _ if zeros(1) > zeros(0) + bytes.len() / 16 => u16::from_le_bytes,
        _ if zeros(0) > zeros(1) + bytes.len() / 16 => u16::from_be_bytes,
        _ => return String::from_utf8(bytes.to_vec()).ok(),
    };
    let (pairs, []) = bytes.as_chunks::<2>() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}
