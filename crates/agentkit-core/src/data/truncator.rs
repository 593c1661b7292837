//! The trait that chooses which messages a request holds. It is here because options hold one.

use std::sync::Arc;

use super::{estimate::estimate_tokens, history::History, message::Message};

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

    pub(crate) fn capped(&self, own: Option<u64>) -> Option<u64> {
        self.message_tokens.into_iter().chain(own).min()
    }
}
