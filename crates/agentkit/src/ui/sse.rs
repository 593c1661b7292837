//! The body of a streamed answer.

use std::{
    convert::Infallible,
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures::{Stream, StreamExt, stream, stream::BoxStream};
use tokio::time::timeout;

use super::update::{Encoder, Translator, Update};
use crate::{Error, ErrorKind, Event, Follower, Value};

/// Proxies close a connection that stays silent, as one does during a long tool call.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Server-sent events as text, ready to be the body of a response: in axum,
/// `Body::from_stream(sse)`. Dropping it does not stop the turn.
///
/// A turn's failure is an event of the protocol, so no item is an error.
#[must_use = "it is the body of the response"]
pub struct Sse(BoxStream<'static, String>);

impl Sse {
    /// Sends what `encoder` already holds, and then the events of a turn.
    pub(super) fn relay(
        follower: Follower,
        translator: Translator,
        mut encoder: impl Encoder + Send + 'static,
    ) -> Self {
        let opening = encoder.take_frames();
        let relay = (follower, translator, encoder);
        let rest = stream::unfold(Some(relay), |relay| async move {
            let (mut follower, mut translator, mut encoder) = relay?;
            let Ok(item) = timeout(KEEP_ALIVE, follower.next()).await else {
                return Some((":\n\n".to_owned(), Some((follower, translator, encoder))));
            };
            let cut = || Err(Error::new(ErrorKind::Cancelled, "the turn's events ended early"));
            let item = item.unwrap_or_else(cut);
            match &item {
                Ok((_, event)) => translator.event(event, &mut encoder),
                Err(error) => encoder.update(Update::Failure(error)),
            }
            let is_last = matches!(item, Ok((_, Event::TurnEnd { .. })) | Err(_));
            let frames = encoder.take_frames();
            Some((frames, (!is_last).then_some((follower, translator, encoder))))
        });
        let frames = stream::iter([opening]).chain(rest);
        Self(frames.filter(|frames| std::future::ready(!frames.is_empty())).boxed())
    }

    #[cfg(feature = "ag-ui")]
    pub(super) fn whole(frames: String) -> Self {
        Self(stream::iter([frames]).boxed())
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
