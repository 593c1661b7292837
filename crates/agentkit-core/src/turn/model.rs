//! One model call: its deltas to the reader, its usage to the ledger.

use futures::StreamExt;
use tracing::Instrument;

use super::{running::Turn, watch::CallWatch, watch::Purpose};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::event::Event;
use crate::provider::{ProviderEvent, Reply, Request};

impl Turn {
    pub(super) async fn call_model(
        &self,
        request: Box<Request>,
        purpose: Purpose,
    ) -> Result<Box<Reply>> {
        let mut watch =
            CallWatch::start(self.reporter(), &self.span, &self.provider, request, purpose);
        let span = watch.span.clone();
        let result = self.relay(&mut watch, purpose).instrument(span).await;
        watch.finish(result)
    }

    async fn relay(&self, watch: &mut CallWatch, purpose: Purpose) -> Result<Box<Reply>> {
        let turn_id = self.scope.turn_id;
        let mut events = self.agent.provider.generate(Request::clone(&watch.request));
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
                self.slot.emit(event).await;
            }
        }
    }
}
