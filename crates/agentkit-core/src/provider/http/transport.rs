//! One URL with its key and connection pool: sends an attempt and opens its answer.

use std::{collections::BTreeMap, collections::VecDeque, sync::Arc, sync::Mutex, time::Duration};

use bytes::Bytes;
use reqwest::{
    Method, Request, Response, StatusCode, Url, Version,
    header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue},
};
use tokio::task::JoinHandle;

use super::credentials::{self, ApiKey, Unsigned};
use super::options::{BaseUrl, HttpOptions};
use super::{Attempt, Protocol, client, failure, pool::Pool, reader::Reader};
use crate::data::{error, error::Error, error::ErrorKind, error::Result};
use crate::provider::encoded::Encoded;
use crate::util::{ids, sync::lock, text};

const MAX_REDIRECTS: usize = 3;
/// How often a request that the server refused unread is sent again at once. These are no retries.
const MAX_RESENDS: usize = 3;
const DEFAULT_RETRIES: u32 = 2;
/// By default, a busy server gets this many retries. The last is for a failure within `PATIENCE`.
const PATIENT_RETRIES: u32 = 12;
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_MESSAGE_BYTES: usize = 8 << 10;
/// How long a call waits for the previous call's connection before it opens a new one. This is
/// about the cost of a TLS handshake.
const REUSE_WAIT: Duration = Duration::from_millis(50);
const MAX_TRACKED_DRAINS: usize = 64;

pub(crate) struct Transport {
    pub(super) url: BaseUrl,
    pool: Pool,
    headers: HeaderMap,
    auth: Option<(HeaderName, ApiKey)>,
    pub(super) options: HttpOptions,
    pub(crate) protocol: Box<dyn Protocol>,
    /// Tasks that read the tail of a finished response, which frees its connection.
    drains: Mutex<VecDeque<JoinHandle<()>>>,
}

impl Transport {
    pub(super) fn new(
        url: BaseUrl,
        auth: Option<(&str, ApiKey)>,
        options: HttpOptions,
        protocol: impl Protocol,
    ) -> Result<Self> {
        let headers = header_map(&options.headers)?;
        let auth = auth.map(|(name, key)| header_name(name).map(|name| (name, key))).transpose()?;
        if let Some((name, key)) = &auth
            && let Some(key) = key.fixed()
        {
            key_value(name, key)?;
        }
        Ok(Self {
            pool: Pool::new(&url, &options)?,
            url,
            headers,
            auth,
            options,
            protocol: Box::new(protocol),
            drains: Mutex::default(),
        })
    }

    /// Sends the attempt and waits for the first bytes of a stream. The caller limits the time.
    /// The credentials that were used are added to `secrets`.
    pub(super) async fn open(
        &self,
        attempt: Attempt,
        tags: &BTreeMap<String, String>,
        secrets: &mut Vec<Arc<str>>,
    ) -> Result<Reader> {
        let Attempt { body, headers, path, decoder } = attempt;
        let headers = self.headers(&headers, secrets).await?;
        let url = path.map_or_else(|| self.url.0.clone(), |suffix| self.url.join(&suffix).0);
        self.wait_for_connection().await;
        let mut response = self
            .send(Method::POST, url, headers, (&body, || client::body(&body)), tags, secrets)
            .await?;
        let status = response.status();
        let opened = match self.first_bytes(&mut response).await {
            Ok(first) if status.is_success() && !is_document(&response, &first) => Ok(first),
            Ok(first) => Err(self.rejection(&mut response, first).await),
            // The body could not be read, but the status is enough to classify the error.
            Err(_) if !status.is_success() => Err(self.protocol.error(status.as_u16(), "")),
            Err(error) => Err(error),
        };
        match opened {
            Ok(first) => Ok(Reader::new(response, first, decoder, &self.options)),
            Err(error) => Err(failure::with_head(error, &response)),
        }
    }

    /// The defaults, the request's `own`, the key and the options' headers, each over those before.
    /// The key is added to `secrets`.
    pub(super) async fn headers(
        &self,
        own: &[(impl AsRef<str>, String)],
        secrets: &mut Vec<Arc<str>>,
    ) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(ACCEPT, HeaderValue::from_static("text/event-stream, application/json"));
        headers.extend(header_map(own)?);
        if let Some((name, key)) = &self.auth {
            let key = secrets.push_mut(key.current().await?);
            headers.insert(name, key_value(name, key)?);
            if let Some(name) = self.options.key_copy {
                headers.insert(name, secret_value(name, key)?);
            }
        }
        headers.extend(self.headers.clone());
        Ok(headers)
    }

    /// The wait before a call's next attempt, or `None` if there should be none. The first error
    /// that the protocol can avoid goes into `rejected`, and any other counts in `retries`. `age` is
    /// the time since the call began.
    pub(crate) fn retry_delay(
        &self,
        error: &Error,
        age: Duration,
        retries: &mut u32,
        rejected: &mut Option<Error>,
    ) -> Option<Duration> {
        if rejected.is_none() && self.protocol.can_recover(error) {
            *rejected = Some(error.clone());
            return Some(Duration::ZERO);
        }
        // A server that was busy may also drop a connection, which should not end the wait for it.
        let is_busy = matches!(error.kind(), ErrorKind::Overloaded | ErrorKind::RateLimited)
            || *retries > DEFAULT_RETRIES;
        let default = if is_busy && age < PATIENCE { PATIENT_RETRIES } else { DEFAULT_RETRIES };
        if !error.is_retryable() || *retries >= self.options.max_retries.unwrap_or(default) {
            return None;
        }
        let backoff = self.options.first_retry_delay.saturating_mul(1 << (*retries).min(4));
        let backoff = backoff.mul_f64(0.75 + (ids::random() % 1000) as f64 / 4000.0);
        *retries += 1;
        match error.retry_after() {
            Some(asked) if asked > self.options.max_retry_after => None,
            // Short delays that have not helped would use up the retries in a few seconds.
            Some(asked) if *retries > DEFAULT_RETRIES => Some(asked.max(backoff)),
            Some(asked) => Some(asked),
            None => Some(backoff),
        }
    }

    /// The request's headers with the signer's, whose values are added to `secrets`.
    async fn sign(&self, request: Unsigned<'_>, secrets: &mut Vec<Arc<str>>) -> Result<HeaderMap> {
        let mut headers = request.headers.clone();
        let Some(signer) = &self.options.signer else { return Ok(headers) };
        for (name, value) in signer.sign(&request).await? {
            // A server may echo a token without the scheme before it.
            secrets.extend(value.split_whitespace().next_back().map(Arc::from));
            let mut value = secret_value(&name, &value)?;
            value.set_sensitive(true);
            headers.insert(header_name(&name)?, value);
        }
        Ok(headers)
    }

    /// Follows a redirect only within the origin, so that the key goes nowhere else. The
    /// signer sees `pieces`, and `body` makes what is sent.
    pub(super) async fn send(
        &self,
        method: Method,
        mut url: Url,
        headers: HeaderMap,
        (pieces, body): (&[Encoded], impl Fn() -> reqwest::Body),
        tags: &BTreeMap<String, String>,
        secrets: &mut Vec<Arc<str>>,
    ) -> Result<Response> {
        let (mut redirects, mut resends) = (0, 0);
        loop {
            let request = Unsigned {
                method: method.as_str(),
                url: url.as_str(),
                headers: &headers,
                body: pieces,
                tags,
            };
            let signed = self.sign(request, secrets).await.map_err(|e| e.with_unsent(true))?;
            let mut request = Request::new(method.clone(), url.clone());
            (*request.headers_mut(), *request.body_mut()) = (signed, Some(body()));
            let response = match self.pool.send(request, &self.url, &self.options).await? {
                Ok(response) => response,
                Err(error) if is_refused(&error) && resends < MAX_RESENDS => {
                    resends += 1;
                    continue;
                }
                Err(error) => return Err(self.broken(error)),
            };
            let status = response.status();
            if !status.is_redirection() {
                return Ok(response);
            }
            let target =
                failure::header(response.headers(), "location").and_then(|l| url.join(l).ok());
            let keeps_body =
                matches!(status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
            match target {
                Some(to)
                    if keeps_body && to.origin() == url.origin() && redirects < MAX_REDIRECTS =>
                {
                    url = to;
                    redirects += 1;
                }
                target => {
                    let to = target.map_or("no URL".into(), |to| format!("{:?}", BaseUrl(to)));
                    let message = format!(
                        "{:?} redirects to {to}, which is not followed; if you trust it, make it \
                         the base URL",
                        self.url
                    );
                    return Err(Error::config(message).with_status(status.as_u16()));
                }
            }
        }
    }

    async fn first_bytes(&self, response: &mut Response) -> Result<Bytes> {
        loop {
            match response.chunk().await.map_err(|error| self.broken(error))? {
                Some(chunk) if chunk.is_empty() => {}
                chunk => return Ok(chunk.unwrap_or_default()),
            }
        }
    }

    pub(super) async fn rejection(&self, response: &mut Response, first: Bytes) -> Error {
        let (status, limit) = (response.status().as_u16(), self.options.max_error_bytes);
        let mut body = Vec::from(first);
        while body.len() <= limit
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
        let shown = String::from_utf8_lossy(&body);
        let mut json = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
        if response.status().is_success() && json["error"].is_null() && json[0]["error"].is_null() {
            let kind = failure::header(response.headers(), "content-type").unwrap_or("a document");
            let message = format!(
                "{:?} answered with {kind} in place of an event stream; check the base URL and \
                 any proxy: {shown}",
                self.url
            );
            return Error::new(ErrorKind::Protocol, message);
        }
        if body.len() > limit {
            let message = format!(
                "the server answered {status} with a body over `max_error_bytes` ({limit}): {shown}"
            );
            return Error::new(ErrorKind::LimitExceeded, message);
        }
        // AWS names the kind of an error in a header, where others have it in the body.
        if let Some(kind) = failure::header(response.headers(), "x-amzn-errortype")
            && let Some(members) = json.as_object_mut()
        {
            members.insert("__type".into(), kind.split(':').next().into());
            return self.protocol.error(status, &json.to_string());
        }
        self.protocol.error(status, &shown)
    }

    pub(super) fn broken(&self, error: reqwest::Error) -> Error {
        let kind = if error.is_timeout() { ErrorKind::Timeout } else { ErrorKind::Transport };
        let error = error.without_url();
        let message = format!("the request to {:?} failed: {}", self.url, error::chain(&error));
        Error::new(kind, message)
            .with_unsent(error.is_connect() || is_refused(&error))
            .with_source(error)
    }

    /// Removes secrets from an error and cuts its message to size, so that it can be shown.
    pub(crate) fn scrub(&self, error: Error, credentials: &[Arc<str>]) -> Error {
        let from_headers = self.options.headers.iter().filter(|(name, _)| is_secret_name(name));
        let from_query: Vec<_> =
            self.url.0.query_pairs().filter(|(name, _)| is_secret_name(name)).collect();
        let secrets = from_headers
            .filter_map(|(_, value)| value.split_whitespace().next_back())
            .chain(from_query.iter().map(|(_, value)| value.as_ref()))
            .chain(credentials.iter().map(|secret| &**secret));
        credentials::redact(error, secrets)
            .map_text(|text| text::head(text, MAX_MESSAGE_BYTES).into_owned())
    }

    /// Lets the reader finish its response in the background, so the reply does not wait for it.
    pub(super) fn recycle(&self, reader: Reader) {
        let is_shared = reader.version() >= Version::HTTP_2;
        let drain = tokio::spawn(reader.drain());
        if is_shared {
            return;
        }
        let mut drains = lock(&self.drains);
        if drains.len() == MAX_TRACKED_DRAINS {
            drains.pop_front();
        }
        drains.push_back(drain);
    }

    async fn wait_for_connection(&self) {
        let Some(drain) = lock(&self.drains).pop_back() else { return };
        if !drain.is_finished() {
            let _ = tokio::time::timeout(REUSE_WAIT, drain).await;
        }
        // Yielding lets the connection's own task hand the connection back to the pool.
        tokio::task::yield_now().await;
    }
}

/// Whether an HTTP/2 server has said that it did not process the request (RFC 9113, 8.7).
fn is_refused(error: &reqwest::Error) -> bool {
    let mut causes = std::iter::successors(std::error::Error::source(error), |e| e.source());
    let cause = causes.find_map(|cause| cause.downcast_ref::<h2::Error>());
    // An error in a body is never a refusal, since the server has begun to answer.
    error.is_request()
        && cause.is_some_and(|cause| match cause.reason() {
            Some(h2::Reason::REFUSED_STREAM) => cause.is_remote(),
            Some(h2::Reason::NO_ERROR) => cause.is_remote() && cause.is_go_away(),
            _ => false,
        })
}

/// Whether the response is JSON or HTML and not an event stream. The first bytes count too, since
/// some servers label their event streams wrongly or not at all.
fn is_document(response: &Response, first: &[u8]) -> bool {
    let start = first.strip_prefix(b"\xef\xbb\xbf").unwrap_or(first).trim_ascii_start();
    let label = failure::header(response.headers(), "content-type").unwrap_or_default();
    matches!(start.first(), Some(b'<' | b'{' | b'[')) || label.starts_with("text/html")
}

fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["key", "auth", "token", "secret", "cookie", "pass", "sig"].iter().any(|w| name.contains(w))
}

pub(super) fn header_map(pairs: &[(impl AsRef<str>, String)]) -> Result<HeaderMap> {
    let parse = |name, value| Ok((header_name(name)?, secret_value(name, value)?));
    pairs.iter().map(|(name, value)| parse(name.as_ref(), value)).collect()
}

fn header_name(name: &str) -> Result<HeaderName> {
    HeaderName::try_from(name)
        .map_err(|_| Error::config(format!("{name:?} is not a valid header name")))
}

fn secret_value(name: &str, value: &str) -> Result<HeaderValue> {
    let parsed = HeaderValue::try_from(value).ok().filter(|_| value.is_ascii());
    let mut value = parsed.ok_or_else(|| {
        Error::config(format!(
            "the key or value for the `{name}` header holds a line break or a character outside \
             printable ASCII; copy it again"
        ))
    })?;
    value.set_sensitive(is_secret_name(name));
    Ok(value)
}

fn key_value(name: &HeaderName, key: &str) -> Result<HeaderValue> {
    match name.as_str() {
        _ if key.is_empty() => Err(Error::config("the API key is empty; set it or leave it out")),
        "authorization" => secret_value("authorization", &format!("Bearer {key}")),
        name => secret_value(name, key),
    }
}
