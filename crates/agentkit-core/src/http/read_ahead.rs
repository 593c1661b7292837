//! Joins the chunks of a response that have already arrived.
//!
//! The connection's task hands over one HTTP chunk at a time, which is one event. Waking the
//! reader for each costs more than decoding it, above all when the reader is on another thread.
//! A chunk that arrives alone is passed on at once.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures::{SinkExt, Stream, StreamExt, channel::mpsc};
use http_body::Body;
use tokio::task::AbortHandle;

/// A batch is passed on once it has this many bytes. At most two batches wait for a slow reader.
const BATCH_BYTES: usize = 16 << 10;

/// A response's body. Dropping it closes the request.
pub(super) struct ReadAhead {
    batches: mpsc::Receiver<reqwest::Result<Bytes>>,
    task: AbortHandle,
}

impl ReadAhead {
    pub(super) fn new(body: reqwest::Body) -> Self {
        let (sender, batches) = mpsc::channel(0);
        Self { batches, task: tokio::spawn(pump(body, sender)).abort_handle() }
    }
}

impl Stream for ReadAhead {
    type Item = reqwest::Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.batches.poll_next_unpin(cx)
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.task.abort();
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
