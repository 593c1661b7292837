//! Reads one response: bytes to server-sent events to provider events, within the limits.

use std::{
    collections::VecDeque, pin::Pin, str::Utf8Error, task::Context, task::Poll, task::Waker,
    task::ready, time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use reqwest::{Response, Version};
use serde::de::IgnoredAny;
use tokio::task::coop;
use tokio::time::{Instant, Sleep};

use super::{Decoder, failure, options::HttpOptions, pool::Slot};
use super::{read_ahead::ReadAhead, sse, sse::Splitter};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::ProviderEvent;

/// How much larger than its content a stream may be: framing, and events that repeat the content.
const STREAM_OVERHEAD: usize = 8;
/// The longest wait for the end of a response whose last event has come.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Reader {
    body: ReadAhead,
    slot: Option<Slot>,
    received_bytes: usize,
    /// The body has ended cleanly, so any further event is one that the server left unfinished.
    has_ended: bool,
    events: Splitter,
    decoder: Box<dyn Decoder>,
    decoded: VecDeque<ProviderEvent>,
    /// The error to report once the events in `decoded` have been delivered.
    failure: Option<Error>,
    content_bytes: usize,
    timer: Timer,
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
        mut response: Response,
        first: Bytes,
        decoder: Box<dyn Decoder>,
        options: &HttpOptions,
    ) -> Self {
        let (mut events, received_bytes) = (Splitter::default(), first.len());
        events.push(first);
        let label = failure::header(response.headers(), "content-type");
        let now = Instant::now();
        Self {
            suspect_label: label.filter(|l| !l.contains("event-stream")).map(str::to_owned),
            status: response.status().as_u16(),
            request_id: failure::request_id(response.headers()).map(str::to_owned),
            version: response.version(),
            slot: response.extensions_mut().remove(),
            body: ReadAhead::new(response),
            received_bytes,
            has_ended: false,
            events,
            decoder,
            // An event seldom decodes to more than one.
            decoded: VecDeque::with_capacity(1),
            failure: None,
            content_bytes: 0,
            timer: Timer::new(now + options.idle_timeout),
            silence: (now, 0),
        }
    }

    pub(super) fn version(&self) -> Version {
        self.version
    }

    pub(super) fn limit_to(&mut self, deadline: Instant) {
        if deadline < self.timer.due {
            self.timer.reset(deadline);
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
            let decoded = match self.decode_next(options) {
                Some(decoded) => decoded,
                None => match self.poll_chunk(cx, options) {
                    Poll::Ready(read) => read,
                    Poll::Pending => Err(ready!(self.poll_timeout(cx, options, deadline))),
                },
            };
            self.failure = decoded.err();
        };
        Poll::Ready(Err(failure::from_response(error, self.status, self.request_id.as_deref())))
    }

    /// Decodes one event, or returns `None` if that needs another chunk.
    fn decode_next(&mut self, options: &HttpOptions) -> Option<Result<()>> {
        self.events.next(|event| {
            let sse::Event { name, data } = match event {
                Ok(event) => event,
                // Once the body has ended, a fault only means that it ended inside a character.
                Err(_) if self.has_ended => return Ok(()),
                Err(fault) => return Err(not_text(fault)),
            };
            if data.len() > options.max_event_bytes {
                return Err(event_too_large(options.max_event_bytes));
            }
            if data.trim_start().is_empty() || self.has_ended && !is_whole(&data) {
                return Ok(());
            }
            self.suspect_label = None;
            self.decoder.decode(name, &data, &mut self.decoded)
        })
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>, options: &HttpOptions) -> Poll<Result<()>> {
        if self.events.unfinished_bytes() > options.max_event_bytes {
            return Poll::Ready(Err(event_too_large(options.max_event_bytes)));
        }
        if self.received_bytes > options.max_reply_bytes.saturating_mul(STREAM_OVERHEAD) {
            return Poll::Ready(Err(reply_too_large(options.max_reply_bytes)));
        }
        let chunk = match ready!(self.body.poll_next_unpin(cx)) {
            Some(chunk) => chunk?,
            None if std::mem::replace(&mut self.has_ended, true) => {
                return Poll::Ready(Err(self.end()));
            }
            // Some servers leave out the blank line after their last event.
            None => Bytes::from_static(b"\n\n"),
        };
        self.received_bytes = self.received_bytes.saturating_add(chunk.len());
        self.events.push(chunk);
        Poll::Ready(Ok(()))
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
        let now = Instant::now();
        if self.received_bytes != self.silence.1 {
            self.silence = (now, self.received_bytes);
        }
        loop {
            ready!(self.timer.poll(cx, now));
            let (now, idle_until) = (Instant::now(), self.silence.0 + options.idle_timeout);
            if now >= deadline {
                return Poll::Ready(options.call_timed_out());
            }
            if now >= idle_until {
                return Poll::Ready(options.idle_timed_out());
            }
            self.timer.reset(idle_until.min(deadline));
        }
    }

    /// Reads to the end of the body. Dropping it instead would close an HTTP/1.1 connection, or
    /// reset an HTTP/2 stream, and a peer closes a connection that has had too many resets.
    pub(super) fn drain(self) -> impl Future<Output = ()> + use<> {
        let Self { mut body, slot, .. } = self;
        let rest = async move { while let Some(Ok(_)) = body.next().await {} };
        async {
            let _ = tokio::time::timeout(DRAIN_TIMEOUT, rest).await;
            drop(slot);
        }
    }
}

/// The timer for both time limits. It is reset only when it fires, and polled only if that could
/// change anything, since its memory has left the CPU's cache by the next delta.
struct Timer {
    sleep: Pin<Box<Sleep>>,
    due: Instant,
    /// The task that `sleep` will wake.
    waker: Option<Waker>,
}

impl Timer {
    fn new(due: Instant) -> Self {
        Self { sleep: Box::pin(tokio::time::sleep_until(due)), due, waker: None }
    }

    fn reset(&mut self, due: Instant) {
        self.sleep.as_mut().reset(due);
        (self.due, self.waker) = (due, None);
    }

    fn poll(&mut self, cx: &mut Context<'_>, now: Instant) -> Poll<()> {
        if now < self.due && self.waker.as_ref().is_some_and(|known| known.will_wake(cx.waker())) {
            return Poll::Pending;
        }
        self.waker = Some(cx.waker().clone());
        // A task that has used up its turn would get `Pending` with no waker registered.
        coop::unconstrained(self.sleep.as_mut()).poll_unpin(cx)
    }
}

/// Whether the data of an unfinished event shows by itself that none of it is missing.
#[cold]
fn is_whole(data: &str) -> bool {
    let data = data.trim();
    data == "[DONE]" || data.starts_with('{') && serde_json::from_str::<IgnoredAny>(data).is_ok()
}

fn not_text(fault: Utf8Error) -> Error {
    Error::new(ErrorKind::Protocol, format!("the event stream is malformed: {fault}"))
}

fn event_too_large(limit: usize) -> Error {
    let message = format!("the server sent an event over `max_event_bytes` ({limit})");
    Error::new(ErrorKind::LimitExceeded, message)
}

fn reply_too_large(limit: usize) -> Error {
    Error::new(ErrorKind::LimitExceeded, format!("the reply is over `max_reply_bytes` ({limit})"))
}
