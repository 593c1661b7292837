//! The handle that a provider crate holds.

use std::sync::Arc;

use super::{
    Protocol, call::HttpCall, key::ApiKey, options::HttpOptions, transport::Transport, url::BaseUrl,
};
use crate::data::error::Result;
use crate::provider::{ProviderStream, Request};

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
pub struct Endpoint(pub(super) Arc<Transport>);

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
