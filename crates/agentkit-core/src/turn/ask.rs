//! Asks the model for a reply, and asks again when a changed request can cure the failure.

use std::{collections::BTreeSet, time::Duration};

use super::{
    overflow::MAX_OVERFLOW_RETRIES, overflow::is_too_large, overflow::window_filled, running::Turn,
    watch::Purpose,
};
use crate::context::attachments;
use crate::data::{
    error::Error, error::ErrorKind, error::Result, estimate::estimate_tokens, history::History,
    message::StopReason,
};
use crate::event::Event;
use crate::provider::{Reply, Request};
use crate::state::{step::Refused, step::Step};
use crate::util::sync::lock;

/// A session that has remembered more refused attachments than this forgets them, and learns anew
/// which of them its view still holds.
const MAX_REFUSED_ATTACHMENTS: usize = 4096;

/// What has been tried to get one reply.
#[derive(Default)]
struct Retries {
    overflows: u32,
    discarded_replies: u32,
    /// The sets of attachments that are still to be tried without, once the server has refused one.
    suspects: Option<std::vec::IntoIter<BTreeSet<u64>>>,
}

impl Turn {
    /// Returns `None` if the step must be prepared again, before anything is asked.
    // Every open stream pays for the size of this future, so all but the model call is boxed.
    pub(super) async fn ask_model(&mut self) -> Result<Option<Box<Reply>>> {
        let Some(mut request) = Box::pin(self.first_attempt()).await? else { return Ok(None) };
        let mut retries: Option<Box<Retries>> = None;
        loop {
            let sent = request.messages.clone();
            let error = match self.call_model(request, Purpose::Reply).await {
                Ok(reply) if self.is_overflow(&reply) => window_filled(),
                Ok(reply) => {
                    if retries.is_some_and(|tried| tried.overflows > 0 || tried.suspects.is_some())
                    {
                        self.remember_learned_limits();
                    }
                    if reply.stop_reason != StopReason::REFUSAL {
                        return Ok(Some(reply));
                    }
                    return Ok(Some(Box::pin(self.marked_refusal(reply)).await));
                }
                Err(error) => error,
            };
            request =
                Box::pin(self.next_attempt(sent, error, retries.get_or_insert_default())).await?;
        }
    }

    /// Whether the window's end cut the reply, and a policy could make room for the rest.
    fn is_overflow(&self, reply: &Reply) -> bool {
        reply.stop_reason == StopReason::CONTEXT_WINDOW_EXCEEDED && self.has_context_policy()
    }

    async fn marked_refusal(&mut self, mut reply: Box<Reply>) -> Box<Reply> {
        reply.message.mark_as_refusal();
        // With typed output a refusal fails the turn, and the reply is not recorded.
        if self.request.output.is_some() {
            self.record_refusal().await;
        }
        reply
    }

    /// Notes in the journal why the turn fails, so that it counts as refused if it is kept.
    async fn record_refusal(&mut self) {
        // The refusal is the error to report, even if the store fails too.
        let _ = self.record([Step::Refused(Refused {})]).await;
    }

    async fn first_attempt(&mut self) -> Result<Option<Box<Request>>> {
        let summarized = self.state.summarized_messages();
        let messages = self.fitted_messages().await?;
        // A summary takes long, and a message that was steered meanwhile is due before this call.
        if self.state.summarized_messages() != summarized && lock(&self.slot.inbox).has_steering() {
            return Ok(None);
        }
        self.is_streaming = true;
        self.slot.emit(Event::MessageStart { turn_id: self.scope.turn_id }).await;
        Ok(Some(self.request_with(messages)))
    }

    /// The request to send after `sent` failed with `error`, or that error if nothing can help.
    async fn next_attempt(
        &mut self,
        sent: History,
        error: Error,
        retries: &mut Retries,
    ) -> Result<Box<Request>> {
        let messages = match error.kind() {
            ErrorKind::ContextOverflow => self.shrunk(&sent, false, retries).await?,
            _ if is_too_large(&error) => self.shrunk(&sent, true, retries).await?,
            ErrorKind::InvalidRequest => self.without_suspects(&sent, &error, retries).await?,
            // The server gave up on a reply that it could not hold to a schema or a call's form.
            ErrorKind::InvalidOutput if error.is_retryable() => {
                retries.discarded_replies += 1;
                (retries.discarded_replies <= self.rules.output_retries).then_some(sent)
            }
            ErrorKind::Refused => {
                self.record_refusal().await;
                None
            }
            _ => None,
        };
        let Some(messages) = messages else { return Err(error) };
        let (turn_id, delay) = (self.scope.turn_id, Duration::ZERO);
        self.slot.emit(Event::Retry { turn_id, delay, discard_partial: true, error }).await;
        Ok(self.request_with(messages))
    }

    /// A smaller view than `sent`, if a context policy can find one. With `by_bytes` the oldest
    /// attachments go first, and messages only when that frees nothing.
    async fn shrunk(
        &mut self,
        sent: &History,
        by_bytes: bool,
        retries: &mut Retries,
    ) -> Result<Option<History>> {
        if !self.has_context_policy() || retries.overflows == MAX_OVERFLOW_RETRIES {
            return Ok(None);
        }
        retries.overflows += 1;
        let lowered = |size: u64| if retries.overflows == 1 { size / 4 * 3 } else { size / 2 };
        if by_bytes {
            let bytes = attachments::message_bytes(sent);
            let byte_budget = attachments::next_byte_budget(sent, lowered(bytes));
            let earlier = self.learn(|limits| limits.message_bytes.replace(byte_budget));
            let messages = self.fitted_messages().await?;
            if attachments::message_bytes(&messages) < bytes {
                return Ok(Some(messages));
            }
            self.learn(|limits| limits.message_bytes = earlier);
        }
        let tokens = estimate_tokens(sent.iter().cloned());
        self.learn(|limits| limits.message_tokens = Some(lowered(tokens)));
        let messages = self.fitted_messages().await?;
        Ok((estimate_tokens(messages.iter().cloned()) < tokens).then_some(messages))
    }

    /// The view with notes in place of the next set of attachments that `error` may be about.
    async fn without_suspects(
        &mut self,
        sent: &History,
        error: &Error,
        retries: &mut Retries,
    ) -> Result<Option<History>> {
        let suspects = retries.suspects.get_or_insert_with(|| {
            let known = self.learned().map(|learned| &learned.refused_attachments);
            let known = known.filter(|known| known.len() <= MAX_REFUSED_ATTACHMENTS);
            let mut sets = attachments::suspects(sent, error);
            sets.iter_mut().for_each(|set| set.extend(known.into_iter().flatten()));
            sets.into_iter()
        });
        let Some(refused) = suspects.next() else { return Ok(None) };
        self.learn(|limits| limits.refused_attachments = refused);
        self.fitted_messages().await.map(Some)
    }

    fn request_with(&self, messages: History) -> Box<Request> {
        let mut request = Box::new(self.request.clone());
        request.messages = messages;
        request
    }
}
