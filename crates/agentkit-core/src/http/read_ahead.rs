//! Reads a response's body, and joins its chunks once they come faster than they are read.
//!
//! The connection's task hands over one HTTP chunk at a time, which is one event. At a model's
//! usual pace the reader takes each directly. In a burst, waking the reader for each costs more than
//! decoding it, so a small task takes the body over and joins the chunks that have already arrived.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{SinkExt, Stream, StreamExt, channel::mpsc};
use http_body::Body;
use tokio::task::AbortHandle;

/// A batch is passed on once it has this many bytes. At most two batches wait for a slow reader.
const BATCH_BYTES: usize = 16 << 10;
/// A burst is this many small chunks within this time. Large chunks gain nothing from being joined.
const BURST_CHUNKS: u32 = 32;
const BURST_TIME: Duration = Duration::from_millis(8);
const SMALL_CHUNK_BYTES: usize = BATCH_BYTES / 4;

/// A response's body. Dropping it closes the request.
pub(super) enum ReadAhead {
    Direct(reqwest::Body, Pace),
    Joined { batches: mpsc::Receiver<reqwest::Result<Bytes>>, _task: AbortOnDrop },
    Ended,
}

impl ReadAhead {
    pub(super) fn new(body: reqwest::Body) -> Self {
        Self::Direct(body, Pace::new())
    }

    fn start_joining(&mut self) {
        if let Self::Direct(body, _) = std::mem::replace(self, Self::Ended) {
            let (sender, batches) = mpsc::channel(0);
            let task = tokio::spawn(pump(body, sender)).abort_handle();
            *self = Self::Joined { batches, _task: AbortOnDrop(task) };
        }
    }
}

impl Stream for ReadAhead {
    type Item = reqwest::Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let (body, pace) = match &mut *self {
            Self::Direct(body, pace) => (body, pace),
            Self::Joined { batches, .. } => return batches.poll_next_unpin(cx),
            Self::Ended => return Poll::Ready(None),
        };
        let frame = ready!(Pin::new(body).poll_frame(cx));
        let chunk = frame.map(|frame| Ok(frame?.into_data().unwrap_or_default()));
        match &chunk {
            Some(Ok(chunk)) if pace.ends_burst(chunk) => self.start_joining(),
            Some(Ok(_)) => {}
            Some(Err(_)) | None => *self = Self::Ended,
        }
        Poll::Ready(chunk)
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

pub(super) struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

async fn pump(mut body: reqwest::Body, mut reader: mpsc::Sender<reqwest::Result<Bytes>>) {
    loop {
        let mut batch = Batch::default();
        let end = poll_fn(|cx| batch.poll_fill(&mut body, cx)).await;
        if !batch.bytes.is_empty() && reader.feed(Ok(batch.bytes.into())).await.is_err() {
            return;
        }
        match end {
            None => {}
            Some(Ok(())) => return,
            Some(Err(error)) => return drop(reader.feed(Err(error)).await),
        }
    }
}

#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    /// Whether this task has yielded to the connection's task since the last chunk.
    waited: bool,
}

impl Batch {
    /// Returns `Ready` when the batch should be passed on, with `Some` if the body has ended.
    fn poll_fill(
        &mut self,
        body: &mut reqwest::Body,
        cx: &mut Context<'_>,
    ) -> Poll<Option<reqwest::Result<()>>> {
        while self.bytes.len() < BATCH_BYTES {
            match Pin::new(&mut *body).poll_frame(cx) {
                Poll::Ready(Some(Ok(frame))) => {
                    self.bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
                    self.waited = false;
                }
                Poll::Ready(end) => return Poll::Ready(Some(end.transpose().map(drop))),
                Poll::Pending if self.bytes.is_empty() => return Poll::Pending,
                Poll::Pending if self.waited => break,
                Poll::Pending => {
                    self.waited = true;
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
        }
        Poll::Ready(None)
    }
}
