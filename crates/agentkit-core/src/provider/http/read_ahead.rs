//! Reads a response's body, and joins its chunks while they come faster than they are read.
//!
//! On HTTP/1.1 the connection's task hands over one chunk at a time, which is one event. At a model's
//! usual pace the reader takes each directly. In a burst, waking the reader for each costs more than
//! decoding it, so a small task borrows the body and joins the chunks that have already arrived.
//! HTTP/2 queues what arrives, and needs none of that.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{FutureExt, Stream};
use http_body::Body;
use reqwest::{Response, Version};

use super::task::Task;
use crate::data::{error, error::Error, error::ErrorKind, error::Result};

/// A batch is passed on once it has this many bytes. At most one batch waits for a slow reader.
const BATCH_BYTES: usize = 16 << 10;
/// A burst is this many small chunks within this time. Large chunks gain nothing from being joined.
const BURST_CHUNKS: u32 = 32;
const BURST_TIME: Duration = Duration::from_millis(8);
const SMALL_CHUNK_BYTES: usize = BATCH_BYTES / 4;

/// A response's body. Dropping it closes the request.
pub(super) enum ReadAhead {
    /// As a `reqwest::Body` it would be boxed once more, which costs each delta a cache miss.
    Http2(Response),
    Direct(reqwest::Body, Pace),
    Joining(Task<(Vec<u8>, After)>),
    Failed(Error),
    Ended,
}

impl ReadAhead {
    pub(super) fn new(mut response: Response) -> Self {
        if response.version() < Version::HTTP_2 {
            // A reply opens with several events, and a short one comes whole.
            return Self::joining(response.into());
        }
        // An open stream would hold these for as long as it lasts.
        (*response.headers_mut(), *response.extensions_mut()) = Default::default();
        Self::Http2(response)
    }

    fn joining(body: reqwest::Body) -> Self {
        Self::Joining(Task::spawn(join_chunks(body)))
    }
}

impl Stream for ReadAhead {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Self::Http2(response) = &mut *self {
            let chunk = ready!(pin!(response.chunk()).poll(cx));
            return Poll::Ready(chunk.map_err(connection_broke).transpose());
        }
        if let Self::Direct(body, pace) = &mut *self {
            match ready!(poll_chunk(body, cx)) {
                Some(Ok(chunk)) => {
                    if pace.ends_burst(&chunk)
                        && let Self::Direct(body, _) = std::mem::replace(&mut *self, Self::Ended)
                    {
                        *self = Self::joining(body);
                    }
                    return Poll::Ready(Some(Ok(chunk)));
                }
                Some(Err(error)) => *self = Self::Failed(error),
                None => *self = Self::Ended,
            }
        }
        if let Self::Joining(task) = &mut *self {
            let joined = ready!(task.poll_unpin(cx));
            let (batch, after) = joined.unwrap_or_else(|error| (Vec::new(), After::Failure(error)));
            *self = match after {
                After::Burst(body) => Self::joining(body),
                After::Pause(body) => Self::Direct(body, Pace::new()),
                After::Failure(error) => Self::Failed(error),
                After::End => Self::Ended,
            };
            return Poll::Ready(Some(Ok(batch.into())));
        }
        Poll::Ready(match std::mem::replace(&mut *self, Self::Ended) {
            Self::Failed(error) => Some(Err(error)),
            _ => None,
        })
    }
}

/// Counts the small chunks since a point in time.
pub(super) struct Pace {
    since: Instant,
    small_chunks: u32,
}

impl Pace {
    fn new() -> Self {
        Self { since: Instant::now(), small_chunks: 0 }
    }

    fn ends_burst(&mut self, chunk: &[u8]) -> bool {
        self.small_chunks += u32::from(chunk.len() <= SMALL_CHUNK_BYTES);
        self.small_chunks == BURST_CHUNKS
            && std::mem::replace(self, Self::new()).since.elapsed() < BURST_TIME
    }
}

/// What follows a batch.
pub(super) enum After {
    Burst(reqwest::Body),
    /// No more has arrived, or the chunks are large.
    Pause(reqwest::Body),
    Failure(Error),
    End,
}

async fn join_chunks(mut body: reqwest::Body) -> (Vec<u8>, After) {
    let mut batch = Vec::new();
    while batch.len() < BATCH_BYTES {
        let chunk = match next_if_arrived(&mut body).await {
            Poll::Ready(Some(Ok(chunk))) => chunk,
            Poll::Ready(Some(Err(error))) => return (batch, After::Failure(error)),
            Poll::Ready(None) => return (batch, After::End),
            Poll::Pending => return (batch, After::Pause(body)),
        };
        batch.extend_from_slice(&chunk);
        if chunk.len() > SMALL_CHUNK_BYTES {
            return (batch, After::Pause(body));
        }
    }
    (batch, After::Burst(body))
}

/// The next chunk, or `Pending` if the connection's task has none even after its next turn.
fn next_if_arrived(body: &mut reqwest::Body) -> impl Future<Output = Poll<Option<Result<Bytes>>>> {
    let mut has_waited = false;
    poll_fn(move |cx| {
        let chunk = poll_chunk(body, cx);
        if chunk.is_pending() && !std::mem::replace(&mut has_waited, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(chunk)
    })
}

fn poll_chunk(body: &mut reqwest::Body, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes>>> {
    let frame = Pin::new(body).poll_frame(cx).map_err(connection_broke);
    frame.map_ok(|frame| frame.into_data().unwrap_or_default())
}

fn connection_broke(cause: reqwest::Error) -> Error {
    let cause = cause.without_url();
    let message = format!("incomplete stream: the connection broke: {}", error::chain(&cause));
    Error::new(ErrorKind::Transport, message).with_source(cause)
}
