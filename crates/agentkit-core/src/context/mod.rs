//! Keeping a conversation within the model's context window.

mod compaction;
mod estimate;
mod truncate;

use std::sync::Arc;

pub use self::{
    compaction::Compaction,
    truncate::{SlidingWindowTruncator, TokenTruncator},
};
pub(crate) use self::{
    compaction::{Summary, transcript},
    estimate::{BYTES_PER_TOKEN, Size, estimate_tokens},
};
use crate::{BlockKind, History, Message, Role, text};

/// Chooses the messages of each request. The stored history is never changed.
pub trait ContextTruncator: Send + Sync + 'static {
    /// The messages to send. They must keep each call with its result, or the turn fails with
    /// `Config`. Keep the start the same for as long as possible: prompt caches depend on it.
    fn truncate(&self, messages: &History, limits: &ContextLimits) -> History;
}

impl<T: ContextTruncator + ?Sized> ContextTruncator for Arc<T> {
    fn truncate(&self, messages: &History, limits: &ContextLimits) -> History {
        (**self).truncate(messages, limits)
    }
}

/// The room that a request's messages have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContextLimits {
    /// The context window less instructions, tools and the reply, in tokens as
    /// [`estimate`](Self::estimate) counts them. It is `None` while the window is not known, and
    /// falls each time that the server reports an overflow.
    pub message_tokens: Option<u64>,
}

impl ContextLimits {
    /// A cautious guess at a message's tokens: 3 bytes each, and a flat sum for an image.
    pub fn estimate(&self, message: &Message) -> u64 {
        estimate_tokens([message])
    }

    fn capped(&self, own: Option<u64>) -> Option<u64> {
        self.message_tokens.into_iter().chain(own).min()
    }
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

/// The position of the prompt that the message at `index` is, or works on.
fn prompt_of(messages: &History, index: usize) -> Option<usize> {
    (0..=index).rev().find(|at| messages.get(*at).is_some_and(|message| message.is_prompt()))
}

/// Shortens tool results that take more than half of the room, since no cut can remove the newest.
fn fit_results(message: &Arc<Message>, room: u64) -> Arc<Message> {
    if message.role != Role::User
        || message.is_prompt()
        || estimate_tokens([&**message]) <= room / 2
    {
        return message.clone();
    }
    let mut fitted = Message::clone(message);
    let mut texts: Vec<&mut String> = Vec::new();
    for block in &mut fitted.content {
        if let BlockKind::ToolResult { tool_result } = &mut block.kind {
            texts.extend(tool_result.content.iter_mut().filter_map(|part| match &mut part.kind {
                BlockKind::Text { text } => Some(text),
                _ => None,
            }));
        }
    }
    // Short results leave their unused share to the long ones.
    texts.sort_by_key(|text| text.len());
    let mut bytes = usize::try_from(room / 2 * BYTES_PER_TOKEN).unwrap_or(usize::MAX);
    for (left, text) in (1..=texts.len()).rev().zip(texts) {
        let share = bytes / left;
        bytes -= text.len().min(share);
        *text = text::head_and_tail(text, share).into_owned();
    }
    Arc::new(fitted)
}
