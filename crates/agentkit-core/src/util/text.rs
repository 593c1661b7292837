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
    let start = text.get(..text.floor_char_boundary(limit / 2)).unwrap_or_default();
    let end = text.get(text.ceil_char_boundary(text.len() - limit / 2)..).unwrap_or_default();
    let left_out = text.len() - start.len() - end.len();
    format!("{start}\n[{left_out} bytes left out to fit the context window]\n{end}").into()
}

pub(crate) fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
