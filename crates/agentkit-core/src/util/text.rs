//! Text for messages: shortened without splitting a character, or taken from a panic.

use std::{borrow::Cow, ops::Range};

/// At most `limit` bytes from the start.
pub(crate) fn start(text: &str, limit: usize) -> &str {
    text.get(..text.floor_char_boundary(limit)).unwrap_or_default()
}

/// As [`start`], with a mark if more followed.
pub(crate) fn head(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit { text.into() } else { format!("{}...", start(text, limit)).into() }
}

/// At most `limit` bytes from both ends, around a note on what was left out.
pub(crate) fn head_and_tail(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let gap = middle(text, limit);
    let end = text.get(gap.end..).unwrap_or_default();
    format!("{}\n{}\n{end}", start(text, gap.start), left_out(&gap)).into()
}

/// The bytes that must go from a text of over `limit` bytes, so that half of that stays at each end.
pub(crate) fn middle(text: &str, limit: usize) -> Range<usize> {
    let end = text.ceil_char_boundary(text.len().saturating_sub(limit / 2));
    text.floor_char_boundary(limit / 2)..end
}

pub(crate) fn left_out(gap: &Range<usize>) -> String {
    format!("[{} bytes left out to fit the context window]", gap.len())
}

pub(crate) fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
