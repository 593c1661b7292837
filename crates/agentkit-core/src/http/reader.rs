//! Reads one response: bytes to server-sent events to provider events, within the limits.

use std::{
    collections::VecDeque, pin::Pin, sync::Arc, sync::atomic::AtomicBool,
    sync::atomic::AtomicUsize, sync::atomic::Ordering::Relaxed, task::Context, task::Poll,
    task::ready, time::Duration,
};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use reqwest::{Response, Version};
use serde::de::IgnoredAny;
use sse_stream::SseByteStream;
use tokio::time::{Instant, Sleep};

use super::{Decoder, options::HttpOptions, read_ahead::ReadAhead, retry};
use crate::data::{error, error::Error, error::ErrorKind, error::Result};
use crate::provider::ProviderEvent;

/// How much larger than its content a stream may be: framing, and events that repeat the content.
const STREAM_OVERHEAD: usize = 8;
/// The longest wait for the end of a response whose last event has come.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// The progress of the body. It is shared, because the event parser owns the body and has no size
/// limit of its own.
#[derive(Default)]
struct Meter {
    received: AtomicUsize,
    received_at_last_event: AtomicUsize,
    /// The body has ended cleanly, so any further event is one that the server left unfinished.
    has_ended: AtomicBool,
}

struct MeteredBody {
    first: Option<Bytes>,
    body: ReadAhead,
    meter: Arc<Meter>,
    max_event_bytes: usize,
    max_stream_bytes: usize,
}

impl Stream for MeteredBody {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes>>> {
        // The parser asks for more only when it has used all that it was given.
        let received = self.meter.received.load(Relaxed);
        if received - self.meter.received_at_last_event.load(Relaxed) > self.max_event_bytes {
            return Poll::Ready(Some(Err(event_too_large(self.max_event_bytes))));
        }
        if received > self.max_stream_bytes {
            return Poll::Ready(Some(Err(reply_too_large(
                self.max_stream_bytes / STREAM_OVERHEAD,
            ))));
        }
        let chunk = match self.first.take() {
            Some(first) => first,
            None => match ready!(self.body.poll_next_unpin(cx)) {
                Some(Ok(chunk)) => chunk,
                Some(Err(cause)) => return Poll::Ready(Some(Err(connection_broke(cause)))),
                None if self.meter.has_ended.swap(true, Relaxed) => return Poll::Ready(None),
                // The parser would drop a last event that lacks its blank line.
                None => return Poll::Ready(Some(Ok(Bytes::from_static(b"\n\n")))),
            },
        };
        self.meter.received.store(received.saturating_add(chunk.len()), Relaxed);
        Poll::Ready(Some(Ok(chunk)))
    }
}

pub(super) struct Reader {
    events: SseByteStream<MeteredBody>,
    decoder: Box<dyn Decoder>,
    meter: Arc<Meter>,
    decoded: VecDeque<ProviderEvent>,
    /// The error to report once the events in `decoded` have been delivered.
    failure: Option<Error>,
    content_bytes: usize,
    /// The timer for both time limits. It is reset only when it fires, so a delta does not touch it.
    timer: Pin<Box<Sleep>>,
    /// When the present silence began, and the bytes received by then.
    silence: (Instant, usize),
    status: u16,
    version: Version,
    request_id: Option<String>,
    /// The content type of a response that is not labelled as a stream and has had no event yet.
    suspect_label: Option<String>,
}

impl Reader {
    pub(super) fn new(
        response: Response,
        first: Bytes,
        request_id: Option<String>,
        decoder: Box<dyn Decoder>,
        options: &HttpOptions,
    ) -> Self {
        let meter = Arc::<Meter>::default();
        let label = retry::header(response.headers(), "content-type");
        let now = Instant::now();
        Self {
            suspect_label: label.filter(|l| !l.contains("event-stream")).map(str::to_owned),
            status: response.status().as_u16(),
            version: response.version(),
            events: SseByteStream::new(MeteredBody {
                first: Some(first),
                body: ReadAhead::new(response.into()),
                meter: meter.clone(),
                max_event_bytes: options.max_event_bytes,
                max_stream_bytes: options.max_reply_bytes.saturating_mul(STREAM_OVERHEAD),
            }),
            decoder,
            meter,
            // An event seldom decodes to more than one.
            decoded: VecDeque::with_capacity(1),
            failure: None,
            content_bytes: 0,
            timer: Box::pin(tokio::time::sleep_until(now + options.idle_timeout)),
            silence: (now, 0),
            request_id,
        }
    }

    pub(super) fn version(&self) -> Version {
        self.version
    }

    pub(super) fn limit_to(&mut self, deadline: Instant) {
        if deadline < self.timer.deadline() {
            self.timer.as_mut().reset(deadline);
        }
    }

    /// The next event. It must not be polled after `Done` or an error.
    pub(super) fn poll_event(
        &mut self,
        cx: &mut Context<'_>,
        options: &HttpOptions,
        deadline: Instant,
    ) -> Poll<Result<ProviderEvent>> {
        let error = loop {
            if let Some(event) = self.decoded.pop_front() {
                self.content_bytes += event.delta_len().unwrap_or(0);
                if self.content_bytes > options.max_reply_bytes {
                    break reply_too_large(options.max_reply_bytes);
                }
                return Poll::Ready(Ok(event));
            }
            if let Some(error) = self.failure.take() {
                break error;
            }
            self.failure = match self.events.poll_next_unpin(cx) {
                Poll::Ready(Some(Ok(event))) => self.decode(event, options).err(),
                // Once the body has ended, a fault only means that it ended inside a character.
                Poll::Ready(Some(Err(fault))) if !self.meter.has_ended.load(Relaxed) => {
                    Some(parser_fault(fault))
                }
                Poll::Ready(_) => Some(self.end()),
                Poll::Pending => Some(ready!(self.poll_timeout(cx, options, deadline))),
            };
        };
        Poll::Ready(Err(from_response(error, self.status, self.request_id.as_deref())))
    }

    fn decode(&mut self, event: sse_stream::Sse, options: &HttpOptions) -> Result<()> {
        self.meter.received_at_last_event.store(self.meter.received.load(Relaxed), Relaxed);
        let Some(data) = event.data.filter(|data| !data.trim_start().is_empty()) else {
            return Ok(());
        };
        if data.len() > options.max_event_bytes {
            return Err(event_too_large(options.max_event_bytes));
        }
        if self.meter.has_ended.load(Relaxed) && !is_whole(&data) {
            return Ok(());
        }
        self.suspect_label = None;
        self.decoder.decode(event.event.as_deref(), &data, &mut self.decoded)
    }

    /// Handles the end of the body. The error is reported unless the decoder finishes the reply here.
    fn end(&mut self) -> Error {
        if let Err(error) = self.decoder.end(&mut self.decoded) {
            return error;
        }
        match &self.suspect_label {
            Some(label) => Error::new(
                ErrorKind::Protocol,
                format!("the server answered with {label} in place of an event stream"),
            ),
            None => Error::new(
                ErrorKind::Transport,
                "incomplete stream: the connection ended before the reply's last event",
            ),
        }
    }

    fn poll_timeout(
        &mut self,
        cx: &mut Context<'_>,
        options: &HttpOptions,
        deadline: Instant,
    ) -> Poll<Error> {
        let received = self.meter.received.load(Relaxed);
        if received != self.silence.1 {
            self.silence = (Instant::now(), received);
        }
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let (now, idle_until) = (Instant::now(), self.silence.0 + options.idle_timeout);
            if now >= deadline {
                return Poll::Ready(call_timed_out(options));
            }
            if now >= idle_until {
                return Poll::Ready(idle_timed_out(options));
            }
            self.timer.as_mut().reset(idle_until.min(deadline));
        }
    }

    /// Reads to the end of the body, which returns the connection to the pool.
    pub(super) fn drain(self) -> impl Future<Output = ()> + use<> {
        let mut events = self.events;
        let rest = async move { while let Some(Ok(_)) = events.next().await {} };
        async {
            let _ = tokio::time::timeout(DRAIN_TIMEOUT, rest).await;
        }
    }
}

/// Whether the data of an unfinished event shows by itself that none of it is missing.
#[cold]
fn is_whole(data: &str) -> bool {
    let data = data.trim();
    data == "[DONE]" || data.starts_with('{') && serde_json::from_str::<IgnoredAny>(data).is_ok()
}

fn parser_fault(fault: sse_stream::Error) -> Error {
    match fault {
        sse_stream::Error::Body(cause) => match cause.downcast::<Error>() {
            Ok(ours) => *ours,
            Err(other) => Error::new(ErrorKind::Transport, other.to_string()),
        },
        other => Error::new(ErrorKind::Protocol, format!("the event stream is malformed: {other}")),
    }
}

fn connection_broke(cause: reqwest::Error) -> Error {
    let cause = cause.without_url();
    let message = format!("incomplete stream: the connection broke: {}", error::chain(&cause));
    Error::new(ErrorKind::Transport, message).with_source(cause)
}

fn event_too_large(limit: usize) -> Error {
    let message = format!("the server sent an event over `max_event_bytes` ({limit})");
    Error::new(ErrorKind::LimitExceeded, message)
}

fn reply_too_large(limit: usize) -> Error {
    Error::new(ErrorKind::LimitExceeded, format!("the reply is over `max_reply_bytes` ({limit})"))
}

pub(super) fn idle_timed_out(options: &HttpOptions) -> Error {
    let message = format!("the server was silent for `idle_timeout` ({:?})", options.idle_timeout);
    Error::new(ErrorKind::Timeout, message)
}

pub(super) fn call_timed_out(options: &HttpOptions) -> Error {
    let message = format!("the model call outlasted `call_timeout` ({:?})", options.call_timeout);
    Error::new(ErrorKind::Timeout, message)
}

pub(super) fn from_response(error: Error, status: u16, request_id: Option<&str>) -> Error {
    match request_id {
        Some(id) => error.with_status(status).with_request_id(id),
        None => error.with_status(status),
    }
}
