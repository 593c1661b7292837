//! Plain requests beside an endpoint's URL, with its key, signer and limits, for the batch APIs.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use reqwest::{Method, Response, header::HeaderName, header::HeaderValue};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{
    Attempt, Decoder, Protocol, body, endpoint::Endpoint, failure::malformed_event,
    lazy_body::LazyBody, reader, retry, transport::Transport,
};
use crate::data::{error::Error, error::ErrorKind, error::Result};

/// A body above this size may take `call_timeout` to send.
const LARGE_BODY_BYTES: usize = 1 << 20;

/// One request that is not a model call.
#[derive(Debug)]
#[must_use]
pub struct Exchange {
    method: Method,
    path: Vec<String>,
    query: Vec<(&'static str, String)>,
    headers: Vec<(String, String)>,
    body: Option<LazyBody>,
}

impl Exchange {
    fn new(method: Method, path: &[&str]) -> Self {
        let path = path.iter().map(|segment| (*segment).to_owned()).collect();
        let headers = vec![("accept".into(), "application/json".into())];
        Self { method, path, query: Vec::new(), headers, body: None }
    }

    /// A GET. Each element of `path` stays one segment, whatever it holds.
    pub fn get(path: &[&str]) -> Self {
        Self::new(Method::GET, path)
    }

    /// A GET of a file.
    pub fn download(path: &[&str]) -> Self {
        Self::get(path).header("accept", "application/binary")
    }

    /// A POST of this JSON, or of nothing.
    pub fn post(path: &[&str], json: String) -> Self {
        Self::upload(path, json, LazyBody::new(0, |_| Ok(Vec::new())), String::new())
    }

    /// A POST of these three parts, which are JSON unless a header says otherwise.
    pub fn upload(path: &[&str], head: String, middle: LazyBody, tail: String) -> Self {
        Self { body: Some(middle.between(head, tail)), ..Self::new(Method::POST, path) }
    }

    pub(crate) fn delete(path: &[&str]) -> Self {
        Self::new(Method::DELETE, path)
    }

    /// Adds a query parameter, if it has a value.
    pub fn query(mut self, name: &'static str, value: Option<impl ToString>) -> Self {
        self.query.extend(value.map(|value| (name, value.to_string())));
        self
    }

    pub(crate) fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }
}

/// Sends exchanges to the root of an endpoint's API, such as `/v1`.
#[derive(Clone)]
pub struct Connection {
    transport: Arc<Transport>,
    /// How many segments of the endpoint's path lie below the root.
    depth: usize,
    headers: Vec<(String, String)>,
}

debug_as!(Connection, |connection, f| write!(f, "{:?}", connection.transport.url));

impl Connection {
    pub(crate) fn new(endpoint: &Endpoint, depth: usize) -> Self {
        Self { transport: endpoint.0.clone(), depth, headers: Vec::new() }
    }

    /// This connection, sending the protocol's own `headers` with every exchange.
    pub(crate) fn with_headers(&self, headers: &[(String, String)]) -> Self {
        Self { headers: headers.to_vec(), ..self.clone() }
    }

    pub(crate) fn protocol(&self) -> &dyn Protocol {
        &*self.transport.protocol
    }

    /// Removes the options' secrets from an error that quotes the server, and cuts it to size.
    pub(crate) fn scrub(&self, error: Error) -> Error {
        self.transport.scrub(error, &[])
    }

    /// The wait before the next attempt of a call, or `None` if there should be none.
    pub(crate) fn retry_delay(&self, error: &Error, retries: u32) -> Option<Duration> {
        retry::delay(&self.transport.options, error, retries)
    }

    /// Sends `exchange` once, and reads its answer as JSON.
    ///
    /// # Errors
    /// The server's error, or that of the connection. `Protocol` for an answer of another shape.
    pub async fn json<T: DeserializeOwned>(&self, exchange: Exchange) -> Result<T> {
        let mut answer = self.open(exchange).await?;
        let (mut body, limit) = (Vec::new(), self.transport.options.max_event_bytes);
        while let Some(chunk) = answer.chunk().await? {
            body.extend_from_slice(&chunk);
            if body.len() > limit {
                let message = format!("{self:?} answered with over `max_event_bytes` ({limit})");
                return Err(Error::new(ErrorKind::LimitExceeded, message));
            }
        }
        serde_json::from_slice(&body)
            .map_err(|fault| answer.scrub(malformed_event(fault, &String::from_utf8_lossy(&body))))
    }

    /// Sends `exchange` once, and waits for the head of a successful answer.
    pub(crate) async fn open(&self, exchange: Exchange) -> Result<Answer> {
        let (transport, options) = (&self.transport, &self.transport.options);
        let is_large = exchange.body.as_ref().is_some_and(|body| body.len() > LARGE_BODY_BYTES);
        let uses_call_timeout = is_large && options.call_timeout > options.idle_timeout;
        let (limit, timed_out): (_, fn(&_) -> _) = if uses_call_timeout {
            (options.call_timeout, reader::call_timed_out)
        } else {
            (options.idle_timeout, reader::idle_timed_out)
        };
        let mut secrets = Vec::new();
        let sent = timeout(limit, self.send(exchange, &mut secrets)).await;
        match sent.unwrap_or_else(|_| Err(timed_out(options))) {
            Ok(response) => {
                let (transport, rest) = (transport.clone(), Bytes::new());
                Ok(Answer { transport, response, secrets, rest })
            }
            Err(error) => Err(transport.scrub(error, &secrets)),
        }
    }

    async fn send(&self, exchange: Exchange, secrets: &mut Vec<Arc<str>>) -> Result<Response> {
        let Exchange { method, path, query, headers: own, body } = exchange;
        let transport = &self.transport;
        let key = transport.key().await.map_err(|error| error.with_unsent(true))?;
        secrets.extend(key.clone());
        let mut headers =
            transport.headers(Vec::new(), key.as_deref()).map_err(|e| e.with_unsent(true))?;
        for (name, value) in self.headers.iter().chain(&own) {
            let given = &transport.options.headers;
            // A form cannot be read without its own content type.
            if name != "content-type" && given.iter().any(|(n, _)| n.eq_ignore_ascii_case(name)) {
                continue;
            }
            let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value))
            else {
                return Err(
                    Error::config(format!("the `{name}` header is not valid")).with_unsent(true)
                );
            };
            headers.insert(name, value);
        }
        if method == Method::GET {
            headers.remove("content-type");
        }
        let mut url = transport.url.0.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            (0..self.depth).fold(segments.pop_if_empty(), |rest, _| rest.pop()).extend(path);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        // A signer has to see the whole body.
        let (pieces, lazy) = match body {
            Some(body) if transport.options.signer.is_some() || body.len() == 0 => {
                (body.to_pieces()?, None)
            }
            lazy => (Vec::new(), lazy),
        };
        let body = || lazy.as_ref().map_or_else(|| body::of(&pieces), LazyBody::open);
        let tags = BTreeMap::new();
        let mut response =
            transport.send(method, url, headers, (&pieces, body), &tags, secrets).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let error = transport.rejection(&mut response, Bytes::new()).await;
        let (status, headers) = (response.status().as_u16(), response.headers());
        let error = retry::with_hints(error, headers);
        Err(reader::from_response(error, status, retry::request_id(headers).as_deref()))
    }
}

/// The body of a successful response.
pub(crate) struct Answer {
    transport: Arc<Transport>,
    response: Response,
    secrets: Vec<Arc<str>>,
    /// What follows the last line that was read.
    rest: Bytes,
}

impl Answer {
    async fn chunk(&mut self) -> Result<Option<Bytes>> {
        let options = &self.transport.options;
        match timeout(options.idle_timeout, self.response.chunk()).await {
            Ok(chunk) => chunk.map_err(|fault| self.scrub(self.transport.broken(fault))),
            Err(_) => Err(reader::idle_timed_out(options)),
        }
    }

    /// The next line. One over `max_event_bytes` comes back empty.
    pub(crate) async fn line(&mut self) -> Result<Option<Vec<u8>>> {
        let (mut line, mut length) = (Vec::new(), 0);
        loop {
            let end = self.rest.iter().position(|byte| *byte == b'\n');
            let part = self.rest.split_to(end.map_or(self.rest.len(), |at| at + 1));
            length += part.len();
            if length > self.transport.options.max_event_bytes {
                line = Vec::new();
            } else {
                line.extend_from_slice(&part);
            }
            if end.is_some() {
                return Ok(Some(line));
            }
            match self.chunk().await? {
                Some(chunk) => self.rest = chunk,
                None => return Ok((length > 0).then_some(line)),
            }
        }
    }

    /// Removes this exchange's credentials from an error that quotes the server.
    pub(crate) fn scrub(&self, error: Error) -> Error {
        self.transport.scrub(error, &self.secrets)
    }
}

impl Attempt {
    pub(crate) fn own_headers(&self) -> Vec<(String, String)> {
        self.headers.iter().map(|(name, value)| ((*name).to_owned(), value.clone())).collect()
    }

    pub(crate) fn into_decoder(self) -> Box<dyn Decoder> {
        self.decoder
    }
}
