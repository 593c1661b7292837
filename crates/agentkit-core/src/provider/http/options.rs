//! The settings of a provider's connection: its URL and its options.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use reqwest::Url;

use super::credentials::Signer;
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::util::clock::LONGEST_WAIT;

/// Headers, proxy, certificates, retries, and limits on time and size. All limits are on by default.
///
/// ```
/// use std::time::Duration;
///
/// use agentkit_core::http::HttpOptions;
///
/// // Give these to the `http` method of a provider's builder.
/// let options = HttpOptions::new()
///     .header("x-tenant", "acme")
///     .proxy("socks5h://127.0.0.1:1080")
///     .idle_timeout(Duration::from_secs(60))
///     .max_retries(4);
/// // `Debug` shows no header's value, since that can be a secret.
/// assert!(!format!("{options:?}").contains("acme"));
/// ```
#[derive(Clone)]
#[must_use]
pub struct HttpOptions {
    pub(crate) headers: Vec<(String, String)>,
    /// The wrapper keeps these options, and all that holds them, unwind safe.
    pub(crate) signer: Option<Arc<AssertUnwindSafe<Box<dyn Signer>>>>,
    /// A second header that carries the key.
    pub(crate) key_copy: Option<&'static str>,
    /// Whether the server cuts a prompt that is too long, in place of refusing it.
    pub(crate) cuts_prompts: bool,
    pub(super) proxy: Option<String>,
    http2: bool,
    pub(super) root_certificates: Vec<Vec<u8>>,
    pub(super) connect_timeout: Duration,
    pub(super) idle_timeout: Duration,
    pub(super) call_timeout: Duration,
    /// `None` is the default, which depends on the error.
    pub(super) max_retries: Option<u32>,
    pub(super) first_retry_delay: Duration,
    pub(super) max_retry_after: Duration,
    pub(super) retry_partial_replies: bool,
    pub(super) max_event_bytes: usize,
    pub(super) max_reply_bytes: usize,
    pub(super) max_error_bytes: usize,
}

impl Default for HttpOptions {
    fn default() -> Self {
        Self {
            headers: Vec::new(),
            signer: None,
            key_copy: None,
            cuts_prompts: false,
            proxy: None,
            http2: true,
            root_certificates: Vec::new(),
            connect_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(300),
            call_timeout: Duration::from_secs(3600),
            max_retries: None,
            first_retry_delay: Duration::from_millis(500),
            max_retry_after: Duration::from_secs(120),
            retry_partial_replies: false,
            max_event_bytes: 32 << 20,
            max_reply_bytes: 32 << 20,
            max_error_bytes: 1 << 20,
        }
    }
}

impl HttpOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sends this header with every request, in place of the provider's own of that name.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Lets `signer` add the last headers to every request. The provider then needs no key.
    pub fn signer(self, signer: impl Signer) -> Self {
        Self { signer: Some(Arc::new(AssertUnwindSafe(Box::new(signer)))), ..self }
    }

    /// Sends every request through this HTTP, HTTPS or SOCKS proxy. Without it, the system's proxy
    /// settings apply to all hosts but loopback.
    pub fn proxy(self, url: impl Into<String>) -> Self {
        Self { proxy: Some(url.into()), ..self }
    }

    /// Uses HTTP/2 with a TLS server that offers it, with up to 100 calls on each connection. On by
    /// default. With `false`, each call in flight has an HTTP/1.1 connection of its own.
    pub fn http2(self, enabled: bool) -> Self {
        Self { http2: enabled, ..self }
    }

    /// Trusts the certificates in this PEM text, beside the system's.
    pub fn root_certificates(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.root_certificates.push(pem.into());
        self
    }

    /// The longest wait for a connection, TLS included. By default 10 seconds.
    pub fn connect_timeout(self, limit: Duration) -> Self {
        Self { connect_timeout: limit.min(LONGEST_WAIT), ..self }
    }

    /// The longest that the server may be silent, or leave the request unread. By default 5 minutes,
    /// since a model can reason that long without sending anything. Time in which the reader does
    /// not poll is not counted.
    pub fn idle_timeout(self, limit: Duration) -> Self {
        Self { idle_timeout: limit.min(LONGEST_WAIT), ..self }
    }

    /// The longest that one model call may take, its retries included. By default 1 hour.
    pub fn call_timeout(self, limit: Duration) -> Self {
        Self { call_timeout: limit.min(LONGEST_WAIT), ..self }
    }

    /// How often a failed call is sent again, whatever the error. By default 2 times, but while the
    /// server is overloaded or limits the rate, up to 12 times within about a minute.
    pub fn max_retries(self, retries: u32) -> Self {
        Self { max_retries: Some(retries), ..self }
    }

    /// The wait before the first retry, by default 0.5 seconds. It doubles with each retry up to
    /// 16 times this, less up to a quarter of jitter. A delay that the server names replaces it.
    pub fn first_retry_delay(self, delay: Duration) -> Self {
        Self { first_retry_delay: delay.min(LONGEST_WAIT), ..self }
    }

    /// The longest `Retry-After` that is waited out, by default 2 minutes. A longer one fails at
    /// once, and the error carries it.
    pub fn max_retry_after(self, limit: Duration) -> Self {
        Self { max_retry_after: limit.min(LONGEST_WAIT), ..self }
    }

    /// Also retries a stream that broke after content reached the reader, who must then obey the
    /// `retry` event's `discard_partial`. Off by default.
    pub fn retry_partial_replies(self, retry: bool) -> Self {
        Self { retry_partial_replies: retry, ..self }
    }

    /// The largest server-sent event. By default 32 MiB.
    pub fn max_event_bytes(self, limit: usize) -> Self {
        Self { max_event_bytes: limit, ..self }
    }

    /// The most text, thinking and tool input in one reply, by default 32 MiB. The stream as a
    /// whole, framing included, may be 8 times this.
    pub fn max_reply_bytes(self, limit: usize) -> Self {
        Self { max_reply_bytes: limit, ..self }
    }

    /// The largest body of an error response. By default 1 MiB.
    pub fn max_error_bytes(self, limit: usize) -> Self {
        Self { max_error_bytes: limit, ..self }
    }

    /// HTTP/2 is agreed on in the TLS handshake.
    pub(super) fn offers_http2(&self, url: &BaseUrl) -> bool {
        self.http2 && url.0.scheme() == "https"
    }

    pub(super) fn idle_timed_out(&self) -> Error {
        let message = format!("the server was silent for `idle_timeout` ({:?})", self.idle_timeout);
        Error::new(ErrorKind::Timeout, message)
    }

    pub(super) fn call_timed_out(&self) -> Error {
        let message = format!("the model call outlasted `call_timeout` ({:?})", self.call_timeout);
        Error::new(ErrorKind::Timeout, message)
    }
}

// Leaves out header values and the proxy's URL, which can hold secrets.
debug_as!(HttpOptions, |options, f| {
    f.debug_struct("HttpOptions")
        .field("headers", &options.headers.iter().map(|(name, _)| name).collect::<Vec<_>>())
        .field("connect_timeout", &options.connect_timeout)
        .field("idle_timeout", &options.idle_timeout)
        .field("call_timeout", &options.call_timeout)
        .field("max_retries", &options.max_retries)
        .finish_non_exhaustive()
});

/// A checked `http` or `https` URL. `Debug` leaves out its query, which can hold a key.
#[derive(Clone, PartialEq, Eq)]
pub struct BaseUrl(pub(super) Url);

impl BaseUrl {
    /// Parses a URL such as `http://127.0.0.1:8080` or `https://example.com/v1/?api-version=1`.
    ///
    /// # Errors
    /// `Config` if it is not an `http` or `https` URL, or holds a user name or password.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let fault = match Url::parse(text) {
            Ok(url) if !matches!(url.scheme(), "http" | "https") => {
                "it does not begin with http:// or https://".to_owned()
            }
            Ok(url) if !url.username().is_empty() || url.password().is_some() => {
                "it holds a user name or password, which belong in the key or a header".to_owned()
            }
            Ok(url) => return Ok(Self(url)),
            Err(fault) => fault.to_string(),
        };
        let without_login = text.rsplit('@').next().unwrap_or_default();
        let shown = without_login.split('?').next().unwrap_or_default();
        Err(Error::config(format!(
            "the base URL `{shown}` is not usable: {fault}; write it like http://127.0.0.1:8080"
        )))
    }

    /// The host, with the port if that is not the scheme's default.
    pub fn host(&self) -> String {
        let host = self.0.host_str().unwrap_or_default();
        self.0.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"))
    }

    /// The path without a final slash; empty for a bare host.
    pub fn path(&self) -> &str {
        self.0.path().trim_end_matches('/')
    }

    /// This URL with `suffix`, such as `/v1/messages`, added to its path. The query stays.
    #[must_use]
    pub fn join(&self, suffix: &str) -> Self {
        let mut url = self.0.clone();
        url.set_path(&format!("{}{suffix}", self.path()));
        Self(url)
    }

    /// Whether the host is this machine.
    pub fn is_loopback(&self) -> bool {
        let host = self.0.host_str().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
    }
}

debug_as!(BaseUrl, |url, f| write!(f, "{}://{}{}", url.0.scheme(), url.host(), url.path()));
