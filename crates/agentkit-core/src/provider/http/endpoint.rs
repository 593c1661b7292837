//! The handle that a provider crate holds, and a model call: its attempts, as a single stream.

use std::{pin::Pin, sync::Arc, task::Context, task::Poll, task::ready, time::Duration};

use futures::{FutureExt, Stream, future::BoxFuture};
use tokio::time::{Instant, timeout_at};

use super::options::{BaseUrl, HttpOptions};
use super::{Protocol, credentials::ApiKey, overflow, reader::Reader, transport::Transport};
use crate::data::{error::Error, error::Result, usage::Usage};
use crate::provider::{ProviderEvent, ProviderStream, Request};

/// A URL that streams replies in one [`Protocol`]. Clones share its connections.
///
/// This protocol posts the last message, and takes the first event as the whole reply:
///
/// ```
/// use std::collections::VecDeque;
///
/// use agentkit_core::http::{Attempt, BaseUrl, Decoder, Endpoint, HttpOptions, Protocol};
/// use agentkit_core::provider::{ProviderEvent, Request};
/// use agentkit_core::{Error, Message, Result, StopReason, Usage, json};
///
/// struct OneEvent;
///
/// impl Protocol for OneEvent {
///     fn prepare(&self, request: &Request, _rejected: Option<&Error>) -> Result<Attempt> {
///         let body = json!({"prompt": request.messages.last().map(|message| message.text())});
///         Ok(Attempt::new([body.to_string().into_bytes().into()], OneEvent))
///     }
/// }
///
/// impl Decoder for OneEvent {
///     fn decode(&mut self, _: Option<&str>, data: &str, out: &mut VecDeque<ProviderEvent>) -> Result<()> {
///         let reply = Message::assistant(data);
///         out.push_back(ProviderEvent::done(reply, Usage::default(), StopReason::END_TURN));
///         Ok(())
///     }
/// }
///
/// let request = Request::new("my-model", vec![Message::user("Hi")]);
/// assert_eq!(OneEvent.prepare(&request, None)?.body(), br#"{"prompt":"Hi"}"#);
///
/// let url = BaseUrl::parse("http://127.0.0.1:8080")?.join("/generate");
/// let endpoint = Endpoint::new(url, Some(("authorization", "key".into())), HttpOptions::new(), OneEvent)?;
/// // A provider returns this from `generate`. Nothing is sent until it is polled.
/// let events = endpoint.call(request);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Endpoint(pub(crate) Arc<Transport>);

impl Endpoint {
    /// An endpoint that POSTs to `url`. `auth` names the key's header; in `authorization` the key
    /// goes as a bearer token.
    ///
    /// # Errors
    /// `Config` for a key, header, proxy or certificate that is not valid.
    pub fn new(
        url: BaseUrl,
        auth: Option<(&str, ApiKey)>,
        options: HttpOptions,
        protocol: impl Protocol,
    ) -> Result<Self> {
        Ok(Self(Arc::new(Transport::new(url, auth, options, protocol)?)))
    }

    /// Makes one model call, with retries and limits; see
    /// [`Provider::generate`](crate::Provider::generate).
    pub fn call(&self, request: Request) -> ProviderStream {
        Box::pin(HttpCall::new(self.0.clone(), request))
    }
}

debug_as!(Endpoint, |endpoint, f| f.debug_tuple("Endpoint").field(&endpoint.0.url).finish());

struct HttpCall {
    transport: Arc<Transport>,
    request: Request,
    state: State,
    /// When `call_timeout` ends. The first poll sets it, since the call starts only then.
    deadline: Option<Instant>,
    retries: u32,
    /// The error of an earlier attempt that the protocol can avoid with a changed request.
    rejected: Option<Error>,
    /// The key and the signer's values of this attempt, which no error may show.
    secrets: Vec<Arc<str>>,
    /// Whether this attempt's content has reached the reader.
    delivered: bool,
    usage: Option<Box<Usage>>,
}

type Opened = (Vec<Arc<str>>, Result<Reader>);

#[allow(clippy::large_enum_variant, reason = "a call spends nearly all its time reading")]
enum State {
    Due(Option<Instant>),
    Opening(BoxFuture<'static, Opened>),
    Reading(Reader),
    Ended,
}

impl HttpCall {
    fn new(transport: Arc<Transport>, request: Request) -> Self {
        Self {
            transport,
            request,
            state: State::Due(None),
            deadline: None,
            retries: 0,
            rejected: None,
            secrets: Vec::new(),
            delivered: false,
            usage: None,
        }
    }

    fn open(&self, due: Option<Instant>, deadline: Instant) -> Result<BoxFuture<'static, Opened>> {
        let attempt = self.transport.protocol.prepare(&self.request, self.rejected.as_ref())?;
        let (transport, query) = (self.transport.clone(), self.request.options.clone());
        Ok(async move {
            if let Some(due) = due {
                tokio::time::sleep_until(due).await;
            }
            let options = &transport.options;
            let idle_until = Instant::now() + options.idle_timeout;
            let mut secrets = Vec::with_capacity(1);
            let opening = transport.open(attempt, &query.tags, &mut secrets);
            let opened = timeout_at(idle_until.min(deadline), opening).await.unwrap_or_else(|_| {
                Err(if idle_until < deadline {
                    options.idle_timed_out()
                } else {
                    options.call_timed_out()
                })
            });
            (secrets, opened)
        }
        .boxed())
    }

    /// Turns a failed attempt into a retry event, or into the call's error.
    fn fail(&mut self, error: Error, deadline: Instant) -> Result<ProviderEvent> {
        let mut error = self.transport.scrub(error, &self.secrets);
        if let Some(mut usage) = self.usage.take() {
            usage.normalize();
            error = error.with_usage(*usage);
        }
        self.state = State::Ended;
        if std::mem::take(&mut self.delivered) && !self.transport.options.retry_partial_replies {
            return Err(error);
        }
        let left = deadline.saturating_duration_since(Instant::now());
        let age = self.transport.options.call_timeout.saturating_sub(left);
        let age = if self.request.has_fallback { Duration::MAX } else { age };
        let delay = self.transport.retry_delay(&error, age, &mut self.retries, &mut self.rejected);
        let Some(delay) = delay else { return Err(error) };
        let due = Instant::now() + delay;
        if due >= deadline {
            return Err(error);
        }
        self.state = State::Due(Some(due));
        Ok(ProviderEvent::retry(error, delay))
    }

    fn note(&mut self, event: &ProviderEvent) -> Result<()> {
        match event {
            ProviderEvent::Usage(usage) => self.usage.get_or_insert_default().merge(**usage),
            ProviderEvent::Done(reply) => {
                if let State::Reading(reader) = std::mem::replace(&mut self.state, State::Ended) {
                    self.transport.recycle(reader);
                }
                if self.transport.options.cuts_prompts {
                    return overflow::check_uncut(&self.request, reply.usage);
                }
            }
            _ => self.delivered = true,
        }
        Ok(())
    }
}

impl Stream for HttpCall {
    type Item = Result<ProviderEvent>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let call = self.get_mut();
        let limit = call.transport.options.call_timeout;
        let deadline = *call.deadline.get_or_insert_with(|| Instant::now() + limit);
        let error = loop {
            match &mut call.state {
                State::Reading(reader) => {
                    match ready!(reader.poll_event(cx, &call.transport.options, deadline)) {
                        Ok(event) => match call.note(&event) {
                            Ok(()) => return Poll::Ready(Some(Ok(event))),
                            Err(error) => break error,
                        },
                        Err(error) => break error,
                    }
                }
                &mut State::Due(due) => match call.open(due, deadline) {
                    Ok(opening) => call.state = State::Opening(opening),
                    Err(error) => break error,
                },
                State::Opening(opening) => {
                    let (secrets, opened) = ready!(opening.poll_unpin(cx));
                    call.secrets = secrets;
                    match opened {
                        Ok(mut reader) => {
                            reader.limit_to(deadline);
                            call.state = State::Reading(reader);
                        }
                        Err(error) => break error,
                    }
                }
                State::Ended => return Poll::Ready(None),
            }
        };
        Poll::Ready(Some(call.fail(error, deadline)))
    }
}
