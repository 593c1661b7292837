//! Decides what a model sees of a history, so that the server accepts the request.

mod attachments;
pub(crate) mod compaction;
pub(crate) mod learned;
pub(crate) mod manager;
pub(crate) mod note;
pub(crate) mod refusal;
pub(crate) mod summarize;
pub(crate) mod truncate;
mod view;

use std::sync::Arc;

use crate::data::{
    error::Error, error::ErrorKind, estimate::BYTES_PER_TOKEN, estimate::estimate_tokens,
    history::History, message::Block, message::BlockKind, message::Mark, message::Message,
    message::Role,
};
use crate::util::text;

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

/// Shortens a message of tool results that takes more than half of the token budget. No cut can
/// remove the newest results, or the turn's note of side effects, so they must fit by themselves.
fn fit_results(message: &Arc<Message>, token_budget: u64) -> Arc<Message> {
    let holds_results = message.role == Role::User && !message.is_prompt();
    if !holds_results || estimate_tokens([&**message]) <= token_budget / 2 {
        return message.clone();
    }
    let mut fitted = Message::clone(message);
    let mut bytes = usize::try_from(token_budget / 2 * BYTES_PER_TOKEN).unwrap_or(usize::MAX);
    if message.has_mark(Mark::SideEffects) {
        fitted.content = Message::user(note::shortened(&message.text(), bytes)).content;
        return Arc::new(fitted);
    }
    let parts = fitted.content.iter_mut().flat_map(|block| match block {
        Block { kind: BlockKind::ToolResult { tool_result }, .. } => &mut *tool_result.content,
        _ => &mut [],
    });
    let texts = parts.filter_map(|part| match &mut part.kind {
        BlockKind::Text { text } => Some(text),
        _ => None,
    });
    let mut texts: Vec<&mut String> = texts.collect();
    // Short results leave their unused share to the long ones.
    texts.sort_by_key(|text| text.len());
    for (left, text) in (1..=texts.len()).rev().zip(texts) {
        let share = bytes / left;
        bytes -= text.len().min(share);
        *text = text::head_and_tail(text, share).into_owned();
    }
    Arc::new(fitted)
}
