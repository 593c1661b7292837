//! Inputs that were written for another purpose: this repository's manual and source.

use std::{fs, path::Path, sync::LazyLock};

/// The manual quotes the note of a cleared result, and a call that repeats one is refused.
static PROSE: LazyLock<String> = LazyLock::new(|| files("../docs", "md").replace("[cleared:", "["));
static CODE: LazyLock<String> = LazyLock::new(|| files("../crates/agentkit-core/src/turn", "rs"));

/// Markdown, which differs with `number`.
pub fn prose(number: usize, bytes: usize) -> String {
    part(&PROSE, number, bytes)
}

pub fn code(number: usize, bytes: usize) -> String {
    part(&CODE, number, bytes)
}

/// One line of a usual length.
pub fn prompt(number: usize) -> String {
    format!("Question {number}: {}?", prose(number, 200).replace('\n', " "))
}

fn part(all: &str, number: usize, bytes: usize) -> String {
    let start = all.floor_char_boundary(number * 7919 % all.len());
    let mut part = String::new();
    for piece in [&all[start..]].into_iter().chain(std::iter::repeat(all)) {
        part += &piece[..piece.ceil_char_boundary(bytes - part.len())];
        if part.len() >= bytes {
            break;
        }
    }
    part
}

fn files(folder: &str, extension: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let mut paths: Vec<_> =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect()
}
