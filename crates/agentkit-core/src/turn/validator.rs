//! The hook through which a caller's own check judges a typed answer.

use std::sync::Arc;

use async_trait::async_trait;

use crate::data::{error::Result, message::Message, message::Role, message::StopReason};
use crate::hook::{Hook, Verdict, step::TurnContext};
use crate::output::schema::Reader;
use crate::provider::Reply;

pub(super) struct Validator<T, C> {
    /// The validator that was added before this one, and is asked first.
    pub(super) earlier: Option<Arc<dyn Hook>>,
    pub(super) reader: Reader<T>,
    pub(super) check: C,
}

#[async_trait]
impl<T: 'static, C, F> Hook for Validator<T, C>
where
    C: Fn(T, TurnContext) -> F + Send + Sync + 'static,
    F: Future<Output = Result<Verdict>> + Send,
{
    async fn after_model(&self, reply: &Reply, turn: &TurnContext) -> Result<Verdict> {
        if let Some(earlier) = &self.earlier
            && let retry @ Verdict::Retry(_) = earlier.after_model(reply, turn).await?
        {
            return Ok(retry);
        }
        let value = answer(reply, turn).and_then(|answer| self.reader.read(&answer).ok());
        // A reply that has no value is left to the schema's check, which runs next.
        let Some(verdict) = value.map(|value| (self.check)(value, turn.clone())) else {
            return Ok(Verdict::Accept);
        };
        verdict.await
    }
}

/// The message that the schema's check reads, if `reply` is a whole final answer.
///
/// Hooks get a paused reply with all its parts, but the value comes from the last part alone. If
/// the validator read any other text, a value could be returned that it had never seen.
fn answer(reply: &Reply, turn: &TurnContext) -> Option<Message> {
    let unfinished =
        [StopReason::REFUSAL, StopReason::MAX_TOKENS, StopReason::CONTEXT_WINDOW_EXCEEDED];
    if unfinished.contains(&reply.stop_reason) || reply.message.tool_uses().next().is_some() {
        return None;
    }
    let paused = turn.messages().iter().rev().take_while(|m| m.role == Role::Assistant);
    let earlier_blocks = paused.map(|part| part.content.len()).sum();
    Some(Message::new(Role::Assistant, reply.message.content.iter().skip(earlier_blocks).cloned()))
}
