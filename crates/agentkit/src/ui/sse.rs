//! The body of a streamed answer.

use std::{
    convert::Infallible,
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures::{Stream, StreamExt, stream, stream::BoxStream};
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Filter,
    failure::ended_early,
    update::{Encoder, Translator, Update},
};
use crate::{Event, Follower, Value};

/// Proxies close a connection that stays silent, as one does during a long tool call.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
const COMMENT: &str = ":\n\n";

/// The encoder of a web protocol.
pub(super) trait SseEncoder: Encoder {
    /// The events that the updates so far have made, as SSE text.
    fn take_frames(&mut self) -> String;
}

/// Server-sent events as text, ready to be the body of a response: in axum,
/// `Body::from_stream(sse)`. Dropping it does not stop the turn.
///
/// A turn's failure is an event of the protocol, so no item is an error.
#[must_use = "it is the body of the response"]
pub struct Sse(BoxStream<'static, String>);

impl Sse {
    /// Sends what `encoder` already holds, and then the events of a turn that pass the filter.
    pub(super) fn relay(
        (follower, filter): (Follower, Filter),
        translator: Translator,
        mut encoder: impl SseEncoder + Send + 'static,
    ) -> Self {
        let opening = Some(encoder.take_frames()).filter(|frames| !frames.is_empty());
        let relay = Relay { follower, filter, translator, encoder, is_over: false };
        let rest =
            stream::unfold(
                relay,
                |mut relay| async move { Some((relay.next_frames().await?, relay)) },
            );
        Self(stream::iter(opening).chain(rest).boxed())
    }

    /// The stream that `later` gives. Until then, the connection is only kept alive.
    pub(super) fn once_ready(later: impl Future<Output = Self> + Send + 'static) -> Self {
        let parts = stream::unfold(Some(Box::pin(later)), |later| async {
            let mut later = later?;
            Some(match timeout(KEEP_ALIVE, &mut later).await {
                Ok(rest) => (rest.0, None),
                Err(_) => (Self::whole(COMMENT.into()).0, Some(later)),
            })
        });
        Self(parts.flatten().boxed())
    }

    pub(super) fn whole(frames: String) -> Self {
        Self(stream::iter([frames]).boxed())
    }
}

struct Relay<E> {
    follower: Follower,
    filter: Filter,
    translator: Translator,
    encoder: E,
    is_over: bool,
}

impl<E: SseEncoder> Relay<E> {
    async fn next_frames(&mut self) -> Option<String> {
        // Events that are withheld leave the connection as silent as none do.
        let deadline = Instant::now() + KEEP_ALIVE;
        while !self.is_over {
            let Ok(item) = timeout_at(deadline, self.follower.next()).await else {
                return Some(COMMENT.into());
            };
            let item = item.unwrap_or_else(|| Err(ended_early()));
            self.is_over = matches!(item, Ok((_, Event::TurnEnd { .. })) | Err(_));
            match item.map(|(_, event)| self.filter.event(event)) {
                Ok(Some(event)) => self.translator.event(&event, &mut self.encoder),
                Ok(None) => continue,
                Err(error) => self.encoder.update(Update::Failure(&self.filter.error(&error))),
            }
            let frames = self.encoder.take_frames();
            if !frames.is_empty() {
                return Some(frames);
            }
        }
        None
    }
}

/// JSON escapes line breaks, so each value is one `data:` line.
pub(super) fn frames(values: impl IntoIterator<Item = Value>) -> String {
    values.into_iter().map(|value| format!("data: {value}\n\n")).collect()
}

/// An object without its null fields, which the clients refuse where a field is optional.
pub(super) fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

impl Stream for Sse {
    type Item = Result<String, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context).map(|frames| frames.map(Ok))
    }
}

impl fmt::Debug for Sse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sse").finish_non_exhaustive()
    }
}
