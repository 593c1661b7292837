//! HTTP, server-sent events, retries and time limits, written once for all providers.

mod client;
pub(crate) mod cloud;
mod connect;
pub(crate) mod credentials;
pub(crate) mod endpoint;
#[cfg(feature = "batch")]
pub(crate) mod exchange;
pub(crate) mod failure;
pub(crate) mod options;
mod overflow;
mod pool;
mod read_ahead;
mod reader;
mod sse;
mod task;
pub(crate) mod transport;

use std::collections::VecDeque;

use crate::data::{error::Error, error::Result};
use crate::provider::{ProviderEvent, Request, encoded::Encoded};

/// A wire protocol: how a [`Request`] is written and its answer read. [`Endpoint`](endpoint::Endpoint)
/// has an example.
pub trait Protocol: Send + Sync + 'static {
    /// Prepares one attempt. `rejected` is the error that [`can_recover`](Self::can_recover)
    /// accepted on an earlier attempt of this call.
    ///
    /// # Errors
    /// If the protocol or model cannot honour the request. Nothing is sent.
    fn prepare(&self, request: &Request, rejected: Option<&Error>) -> Result<Attempt>;

    /// Classifies an answer that is not a stream.
    fn error(&self, status: u16, body: &str) -> Error {
        failure::error_from_body(status, body)
    }

    /// Whether a differently prepared request can avoid `error`. A call recovers at most once.
    fn can_recover(&self, error: &Error) -> bool {
        let _ = error;
        false
    }
}

/// Turns the events of one response into [`ProviderEvent`]s.
pub trait Decoder: Send + 'static {
    /// Reads one server-sent event, and appends what follows from it to `out`.
    /// After [`ProviderEvent::Done`] it is not called again.
    ///
    /// # Errors
    /// If the event reports a failure or is malformed. What is already in `out` is delivered first.
    fn decode(
        &mut self,
        name: Option<&str>,
        data: &str,
        out: &mut VecDeque<ProviderEvent>,
    ) -> Result<()>;

    /// The body ended cleanly before `Done`. Unless this appends one, the stream counts as broken.
    ///
    /// # Errors
    /// As [`decode`](Self::decode).
    fn end(&mut self, out: &mut VecDeque<ProviderEvent>) -> Result<()> {
        let _ = out;
        Ok(())
    }
}

/// One HTTP request, and the decoder for its answer.
pub struct Attempt {
    body: Vec<Encoded>,
    pub(crate) headers: Vec<(&'static str, String)>,
    path: Option<String>,
    pub(crate) decoder: Box<dyn Decoder>,
}

impl Attempt {
    /// An attempt whose JSON body is these pieces in order. They are sent without being copied.
    pub fn new(body: impl IntoIterator<Item = Encoded>, decoder: impl Decoder) -> Self {
        Self {
            body: body.into_iter().collect(),
            headers: Vec::new(),
            path: None,
            decoder: Box::new(decoder),
        }
    }

    /// Adds a header. One of the same name in [`HttpOptions`](options::HttpOptions) wins.
    #[must_use]
    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// Adds `suffix`, such as `/my-model:stream`, to the path of the endpoint's URL. The origin and
    /// the query stay.
    #[must_use]
    pub fn path(self, suffix: impl Into<String>) -> Self {
        Self { path: Some(suffix.into()), ..self }
    }

    /// A copy of the body.
    pub fn body(&self) -> Vec<u8> {
        self.body.iter().flat_map(|piece| piece.iter().copied()).collect()
    }
}

debug_as!(Attempt, |attempt, f| write!(
    f,
    "Attempt({} bytes)",
    attempt.body.iter().map(|piece| piece.len()).sum::<usize>()
));
