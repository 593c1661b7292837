//! The trait that chooses which messages a request holds. It is here because options hold one.

use std::{any::Any, sync::Arc};

use super::{estimate::estimate_tokens, history::History, message::Message};
use crate::util::memo::Memo;

/// Chooses the messages of each request. The stored history is never changed.
///
/// ```
/// use agentkit_core::{ContextLimits, ContextTruncator, History, Message};
///
/// /// Sends only the turn that is being worked on.
/// struct ThisTurn;
///
/// impl ContextTruncator for ThisTurn {
///     fn truncate(&self, messages: &History, _: &ContextLimits) -> History {
///         let after_prompt = messages.iter().rev().take_while(|m| !m.is_prompt()).count();
///         messages.iter().skip(messages.len().saturating_sub(after_prompt + 1)).cloned().collect()
///     }
/// }
///
/// let history = History::from([Message::user("Hi"), Message::assistant("Hello"), Message::user("Bye")]);
/// let sent = ThisTurn.truncate(&history, &ContextLimits::default());
/// assert_eq!(sent, History::from([Message::user("Bye")]));
/// ```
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

/// The token budget for a request's messages.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ContextLimits {
    /// The context window less instructions, tools and the reply, in tokens as
    /// [`estimate`](Self::estimate) counts them. It is `None` while the window is not known, and
    /// falls each time that the server reports an overflow.
    pub message_tokens: Option<u64>,
    /// A built-in truncator's work for the previous request. The truncator cannot hold that, because
    /// it serves many conversations.
    pub(crate) memo: Option<Memo>,
}

impl PartialEq for ContextLimits {
    fn eq(&self, other: &ContextLimits) -> bool {
        self.message_tokens == other.message_tokens
    }
}

impl Eq for ContextLimits {}

debug_as!(ContextLimits, |limits, f| {
    f.debug_struct("ContextLimits").field("message_tokens", &limits.message_tokens).finish()
});

impl ContextLimits {
    /// A cautious guess at a message's tokens: 3 bytes each, and a flat sum for an image.
    pub fn estimate(&self, message: &Message) -> u64 {
        estimate_tokens([message])
    }

    /// Runs `work` on the value that it left for the previous request, or else on a default one.
    pub(crate) fn with_memo<M: Any + Send + Default, T>(
        &self,
        work: impl FnOnce(&mut M) -> T,
    ) -> T {
        let Some(memo) = &self.memo else { return work(&mut M::default()) };
        let mut value = memo.take::<M>().unwrap_or_default();
        let result = work(&mut value);
        memo.put(value);
        result
    }

    /// The lower of this token budget and a policy's `own`.
    pub(crate) fn capped(&self, own: Option<u64>) -> Option<u64> {
        self.message_tokens.into_iter().chain(own).min()
    }
}
