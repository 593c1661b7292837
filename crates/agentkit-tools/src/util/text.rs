//! Small helpers for the text of results.

/// At most `limit` bytes from the start, ending on a character.
pub(crate) fn head(text: &str, limit: usize) -> &str {
    text.get(..text.floor_char_boundary(limit)).unwrap_or_default()
}

/// At most `limit` bytes from the end, starting on a character.
pub(crate) fn tail(text: &str, limit: usize) -> &str {
    text.get(text.ceil_char_boundary(text.len().saturating_sub(limit))..).unwrap_or_default()
}

/// `at`, or if that is inside a character of UTF-8, the start of the next one.
pub(crate) fn character_start(text: &[u8], at: usize) -> usize {
    at + text.iter().skip(at).take(3).take_while(|&byte| byte & 0xC0 == 0x80).count()
}

/// A line without its LF or CRLF.
pub(crate) fn without_ending(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r\n").or_else(|| line.strip_suffix(b"\n")).unwrap_or(line)
}

/// `1 file`, `2 files`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The ASCII character that models write for a special space or a curly quote. Others stay.
pub(crate) fn plain_character(character: char) -> char {
    match character {
        '\u{2018}'..='\u{201B}' | '\u{02BC}' => '\'',
        '\u{201C}'..='\u{201F}' => '"',
        _ if character.is_whitespace() && !character.is_ascii() => ' ',
        _ => character,
    }
}

/// The start of `text` on one line, as the title of a call.
pub(crate) fn title(text: &str) -> String {
    let start = head(text, 200);
    one_line(start) + if start.len() < text.len() { "…" } else { "" }
}

/// `text` with one space for each run of spaces and line breaks.
pub(crate) fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
