//! How a path as a model writes it maps to the names on disk.

use std::path::{Path, PathBuf};

use unicode_normalization::UnicodeNormalization;

use crate::util::{Result, text::plain_character};

/// Replaces a first component of `~`, `$HOME` or `${HOME}` by the home directory, as a shell does.
pub(crate) fn expand_home(path: &Path) -> Result<PathBuf> {
    let rest = ["~", "$HOME", "${HOME}"].iter().find_map(|home| path.strip_prefix(home).ok());
    let Some(rest) = rest else { return Ok(path.to_owned()) };
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok()).ok_or_else(|| {
        format!(
            "{} is in the home directory, which cannot be found. Give a path relative to the \
             workspace.",
            path.display()
        )
    })?;
    Ok(home.join(rest))
}

/// A name without the differences that a model cannot see or write: the spelling of accents,
/// special spaces and curly quotes.
pub(crate) fn plain_name(name: &str) -> String {
    name.nfc().map(plain_character).collect()
}

/// `é` is one character or two, depending on where a file was named; a model cannot see which.
pub(crate) fn match_accents(path: &mut PathBuf) {
    let Some(name) = path.file_name().and_then(|name| name.to_str()) else { return };
    if name.is_ascii() || path.symlink_metadata().is_ok() {
        return;
    }
    let spellings = [name.nfc().collect::<String>(), name.nfd().collect()];
    let mut candidates = spellings.into_iter().map(|name| path.with_file_name(name));
    if let Some(existing) = candidates.find(|path| path.symlink_metadata().is_ok()) {
        *path = existing;
    }
}

/// If `path` does not exist, up to two names in its directory that differ from its own only in
/// special spaces or quotes. Two are enough to show that the name is ambiguous.
pub(crate) fn lookalikes(path: &Path) -> Vec<String> {
    let wanted = path.file_name().and_then(|name| name.to_str()).map(plain_name);
    let wanted = wanted.filter(|name| name.contains([' ', '\'', '"']));
    let (Some(wanted), Some(dir)) = (wanted, path.parent()) else { return Vec::new() };
    if path.symlink_metadata().is_ok() {
        return Vec::new();
    }
    let entries = dir.read_dir().into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| plain_name(name) == wanted).take(2).collect()
}

/// `name` with each special space or quote as a JSON escape, which a model can copy.
pub(crate) fn escaped(name: &str) -> String {
    let spell = |c: char| match plain_character(c) == c {
        true => c.to_string(),
        false => format!("\\u{:04X}", u32::from(c)),
    };
    name.chars().map(spell).collect()
}
