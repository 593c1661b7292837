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
        let mut events = self.agent.provider.generate(Request::clone(&watch.request));
        // With these at hand, a delta touches no memory of the turn, which has left the CPU's cache.
        let (slot, turn_id) = (&*self.slot, self.scope.turn_id);
        loop {
            // No event is kept across the wait, or each open stream would hold the room for one.
            let emitted = match events.next().await {
                Some(Ok(ProviderEvent::Done(reply))) => return Ok(reply),
                Some(Ok(event)) => for_reader(event, turn_id, watch)
                    .filter(|_| purpose == Purpose::Reply)
                    .map(|event| slot.emit(event)),
                Some(Err(error)) => return Err(error),
                None => {
                    let message = "incomplete stream: the provider's events ended without a reply";
                    return Err(Error::new(ErrorKind::Transport, message));
                }
            };
            if let Some(emitted) = emitted {
                emitted.await;
            }
        }
    }
}

/// Notes `event` on the watch, and returns what the reader should see of it.
#[inline]
fn for_reader(event: ProviderEvent, turn_id: u64, watch: &mut CallWatch) -> Option<Event> {
    let had_content = watch.has_content;
    watch.has_content |= event.delta_len().is_some();
    Some(match event {
        ProviderEvent::TextDelta(text) => Event::TextDelta { turn_id, text },
        ProviderEvent::ThinkingDelta(text) => Event::ThinkingDelta { turn_id, text },
        ProviderEvent::ToolInputDelta(delta) => {
            let (tool_use_id, name, text) = (delta.id, delta.name, delta.text);
            Event::ToolInputDelta { turn_id, tool_use_id, name, text }
        }
        ProviderEvent::Retry(retry) => {
            watch.retry(&retry);
            let (delay, error) = (retry.delay, retry.error);
            Event::Retry { turn_id, delay, discard_partial: had_content, error }
        }
        ProviderEvent::Usage(usage) => {
            watch.count(*usage);
            return None;
        }
        ProviderEvent::Done(_) => return None,
    })
}
