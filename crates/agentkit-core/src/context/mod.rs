//! Decides what a model sees of a history, so that the server accepts the request and it costs little.

mod attachments;
pub(crate) mod cache_miss;
mod clear;
pub(crate) mod compaction;
mod fit;
pub(crate) mod learned;
pub(crate) mod manager;
pub(crate) mod note;
mod recall;
pub(crate) mod refusal;
pub(crate) mod summarize;
pub(crate) mod truncate;
mod view;

use crate::data::{error::Error, error::ErrorKind, history::History, message::Role};

/// The first retry sends three quarters of what overflowed and each later one half of that, so the
/// last sends 2%.
const MAX_OVERFLOW_RETRIES: u32 = 6;

/// Whether the server refused the request for its size in bytes. The limits on the size of a reply
/// give errors of the same kind, but not this status.
fn is_too_large(error: &Error) -> bool {
    error.kind() == ErrorKind::LimitExceeded && error.status() == Some(413)
}

pub(crate) fn window_filled() -> Error {
    let message = "the context window filled up before the model finished its reply";
    Error::new(ErrorKind::ContextOverflow, message)
}

/// Whether everything before `index` can go without parting a call from its result, or a paused
/// reply from its rest.
fn is_cut_point(messages: &History, index: usize) -> bool {
    let before = index.checked_sub(1).and_then(|before| messages.get(before));
    messages.get(index).is_some_and(|message| match message.role {
        Role::User => message.is_prompt(),
        Role::Assistant => before.is_some_and(|before| before.role == Role::User),
    })
}

/// The position of the last prompt at or before `index`.
fn prompt_of(messages: &History, index: usize) -> Option<usize> {
    (0..=index).rev().find(|at| messages.get(*at).is_some_and(|message| message.is_prompt()))
}
