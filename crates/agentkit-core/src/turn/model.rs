//! One model call: its deltas to the reader, its usage to the ledger.

use std::sync::Arc;

use futures::StreamExt;
use tracing::Instrument;

use super::{Turn, context::MAX_OVERFLOW_RETRIES, watch::CallWatch};
use crate::{
    Error, ErrorKind, Event, History, QueryOptions, Result, ToolChoice,
    provider::{ProviderEvent, Reply, Request},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Reply,
    /// The reader sees none of its events.
    Summary,
}

impl Turn {
    /// Asks for the next reply, and shrinks the context for as long as that helps against overflow.
    pub(super) async fn ask_model(&mut self) -> Result<Box<Reply>> {
        let mut request = Box::pin(self.first_attempt()).await?;
        let mut overflows = 0;
        loop {
            let sent = request.messages.clone();
            match self.call_model(request, Purpose::Reply).await {
                Err(error)
                    if error.kind() == ErrorKind::ContextOverflow
                        && overflows < MAX_OVERFLOW_RETRIES =>
                {
                    request = Box::pin(self.smaller_attempt(sent, overflows, error)).await?;
                    overflows += 1;
                }
                result => return result.inspect(|_| self.remember_room()),
            }
        }
    }

    async fn first_attempt(&mut self) -> Result<Box<Request>> {
        let messages = self.fitted_messages().await?;
        self.link.emit(Event::MessageStart { turn_id: self.scope.turn_id }).await;
        Ok(self.request_with(messages))
    }

    async fn smaller_attempt(
        &mut self,
        sent: History,
        overflows: u32,
        error: Error,
    ) -> Result<Box<Request>> {
        let Some(messages) = self.shrunk_messages(&sent, overflows).await? else {
            return Err(error);
        };
        let (turn_id, delay) = (self.scope.turn_id, std::time::Duration::ZERO);
        self.link.emit(Event::Retry { turn_id, delay, discard_partial: true, error }).await;
        Ok(self.request_with(messages))
    }

    fn request_with(&self, messages: History) -> Box<Request> {
        let mut request = Box::new(self.request.clone());
        request.messages = messages;
        let forces =
            matches!(request.options.tool_choice, Some(ToolChoice::Required | ToolChoice::Tool(_)));
        // A model that is forced again after each result could never answer.
        if forces && self.progress.output().next().is_some() {
            let options =
                QueryOptions { tool_choice: None, ..QueryOptions::clone(&request.options) };
            request.options = Arc::new(options);
        }
        request
    }

    pub(super) async fn call_model(
        &self,
        request: Box<Request>,
        purpose: Purpose,
    ) -> Result<Box<Reply>> {
        let mut watch = CallWatch::start(self, request, purpose);
        let span = watch.span.clone();
        let result = self.relay(&mut watch, purpose).instrument(span).await;
        watch.finish(result)
    }

    async fn relay(&self, watch: &mut CallWatch, purpose: Purpose) -> Result<Box<Reply>> {
        let turn_id = self.scope.turn_id;
        let mut events = self.agent.0.provider.generate(Request::clone(&watch.request));
        loop {
            let Some(event) = events.next().await else {
                let message = "incomplete stream: the provider's events ended without a reply";
                return Err(Error::new(ErrorKind::Transport, message));
            };
            let event = event?;
            let had_content = watch.has_content;
            watch.has_content |= event.delta_len().is_some();
            let event = match event {
                ProviderEvent::Done(reply) => return Ok(reply),
                ProviderEvent::TextDelta(text) => Event::TextDelta { turn_id, text },
                ProviderEvent::ThinkingDelta(text) => Event::ThinkingDelta { turn_id, text },
                ProviderEvent::ToolInputDelta(delta) => {
                    let (tool_use_id, name, text) = (delta.id, delta.name, delta.text);
                    Event::ToolInputDelta { turn_id, tool_use_id, name, text }
                }
                ProviderEvent::Usage(usage) => {
                    watch.usage.merge(*usage);
                    continue;
                }
                ProviderEvent::Retry(retry) => {
                    watch.retry(&retry);
                    let (delay, error) = (retry.delay, retry.error);
                    Event::Retry { turn_id, delay, discard_partial: had_content, error }
                }
            };
            if purpose == Purpose::Reply {
                self.link.emit(event).await;
            }
        }
    }
}
