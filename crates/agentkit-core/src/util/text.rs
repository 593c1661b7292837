//! Text for messages: shortened without splitting a character, or taken from a panic.

use std::borrow::Cow;

/// At most `limit` bytes from the start, and a mark if more followed.
pub(crate) fn head(text: &str, limit: usize) -> Cow<'_, str> {
    match text.split_at_checked(text.floor_char_boundary(limit)) {
        Some((start, rest)) if !rest.is_empty() => format!("{start}...").into(),
        _ => text.into(),
    }
}

/// At most `limit` bytes from both ends, around a note on what was left out.
pub(crate) fn head_and_tail(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let (start, end) = ends(text, limit);
    let left_out = text.len() - start.len() - end.len();
    format!("{start}\n[{left_out} bytes left out to fit the context window]\n{end}").into()
}

/// Half of `limit` bytes from each end of a text that is longer than that.
pub(crate) fn ends(text: &str, limit: usize) -> (&str, &str) {
    let end = text.ceil_char_boundary(text.len().saturating_sub(limit / 2));
    let start = text.get(..text.floor_char_boundary(limit / 2));
    (start.unwrap_or_default(), text.get(end..).unwrap_or_default())
}

pub(crate) fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
