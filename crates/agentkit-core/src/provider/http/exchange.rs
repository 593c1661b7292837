//! Plain requests beside an endpoint's URL, with its key, signer and limits, for the batch APIs.

use std::{collections::BTreeMap, iter, sync::Arc};

use bytes::Bytes;
use reqwest::{Method, Response};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::failure::{self, malformed_event};
use super::{client, endpoint::Endpoint, transport::Transport, transport::header_map};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::encoded::Encoded;

/// A body above this size may take `call_timeout` to send.
const LARGE_BODY_BYTES: usize = 1 << 20;

/// One request that is not a model call.
#[derive(Debug)]
#[must_use]
pub struct Exchange {
    method: Method,
    path: Vec<String>,
    query: Vec<(&'static str, String)>,
    accept: &'static str,
    content_type: Option<String>,
    body: Option<LazyBody>,
}

impl Exchange {
    fn new(method: Method, path: &[&str]) -> Self {
        let path = path.iter().map(|segment| (*segment).to_owned()).collect();
        let accept = "application/json";
        Self { method, path, query: Vec::new(), accept, content_type: None, body: None }
    }

    /// A GET. Each element of `path` stays one segment, whatever it holds.
    pub fn get(path: &[&str]) -> Self {
        Self::new(Method::GET, path)
    }

    /// A GET of a file.
    pub fn download(path: &[&str]) -> Self {
        Self { accept: "application/binary", ..Self::get(path) }
    }

    /// A POST of this JSON, or of nothing.
    pub fn post(path: &[&str], json: String) -> Self {
        Self::upload(path, json, LazyBody::new(0, |_| Ok(Vec::new())), String::new())
    }

    /// A POST of these three parts, which are JSON unless `content_type` says otherwise.
    pub fn upload(path: &[&str], head: String, middle: LazyBody, tail: String) -> Self {
        Self { body: Some(middle.between(head, tail)), ..Self::new(Method::POST, path) }
    }

    /// A DELETE.
    pub fn delete(path: &[&str]) -> Self {
        Self::new(Method::DELETE, path)
    }

    /// Adds a query parameter, if it has a value.
    pub fn query(mut self, name: &'static str, value: Option<impl ToString>) -> Self {
        self.query.extend(value.map(|value| (name, value.to_string())));
        self
    }

    /// Says that the body is no JSON.
    pub fn content_type(self, kind: String) -> Self {
        Self { content_type: Some(kind), ..self }
    }
}

/// Sends exchanges to the root of an endpoint's API, such as `/v1`.
#[derive(Clone)]
pub struct Connection {
    pub(crate) transport: Arc<Transport>,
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
        let (limit, timed_out) = if uses_call_timeout {
            (options.call_timeout, options.call_timed_out())
        } else {
            (options.idle_timeout, options.idle_timed_out())
        };
        let mut secrets = Vec::new();
        let sent = timeout(limit, self.send(exchange, &mut secrets)).await;
        match sent.unwrap_or(Err(timed_out)) {
            Ok(response) => {
                let (transport, rest) = (transport.clone(), Bytes::new());
                Ok(Answer { transport, response, secrets, rest })
            }
            Err(error) => Err(transport.scrub(error, &secrets)),
        }
    }

    async fn send(&self, exchange: Exchange, secrets: &mut Vec<Arc<str>>) -> Result<Response> {
        let Exchange { method, path, query, accept, content_type, body } = exchange;
        let transport = &self.transport;
        let own = [&self.headers[..], &[("accept".into(), accept.into())]].concat();
        let mut headers =
            transport.headers(&own, secrets).await.map_err(|e| e.with_unsent(true))?;
        // A form cannot be read without its own content type, so this wins over the options.
        headers.extend(header_map(content_type.map(|kind| ("content-type", kind)).as_slice())?);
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
        let body = || lazy.as_ref().map_or_else(|| client::body(&pieces), LazyBody::open);
        let tags = BTreeMap::new();
        let mut response =
            transport.send(method, url, headers, (&pieces, body), &tags, secrets).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let error = transport.rejection(&mut response, Bytes::new()).await;
        Err(failure::with_head(error, &response))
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
            Err(_) => Err(options.idle_timed_out()),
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

/// Gives the piece at a cursor, which starts at 0, and moves the cursor. An empty piece is the end.
type WritePiece = dyn Fn(&mut usize) -> Result<Vec<u8>> + Send + Sync;

/// A body that can be sent any number of times, and is never in memory whole.
pub struct LazyBody {
    head: Vec<u8>,
    middle: Arc<WritePiece>,
    tail: Vec<u8>,
    middle_bytes: usize,
}

debug_as!(LazyBody, |body, f| write!(f, "LazyBody({} bytes)", body.len()));

impl LazyBody {
    pub(crate) fn new(
        bytes: usize,
        write: impl Fn(&mut usize) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self { head: Vec::new(), middle: Arc::new(write), tail: Vec::new(), middle_bytes: bytes }
    }

    fn between(self, head: String, tail: String) -> Self {
        Self { head: head.into(), tail: tail.into(), ..self }
    }

    fn len(&self) -> usize {
        self.head.len() + self.middle_bytes + self.tail.len()
    }

    fn to_pieces(&self) -> Result<Vec<Encoded>> {
        self.pieces().map(|piece| piece.map(Encoded::from)).collect()
    }

    fn open(&self) -> reqwest::Body {
        client::streamed_body(self.len(), self.pieces().map(|piece| piece.map(Bytes::from)))
    }

    fn pieces(&self) -> impl Iterator<Item = Result<Vec<u8>>> + Send + Sync + Unpin + use<> {
        let has_content = |piece: &Result<Vec<u8>>| !piece.as_ref().is_ok_and(Vec::is_empty);
        let (write, mut cursor) = (self.middle.clone(), 0);
        let middle = iter::repeat_with(move || write(&mut cursor)).take_while(has_content);
        let (head, tail) = (Ok(self.head.clone()), Ok(self.tail.clone()));
        iter::once(head).chain(middle).chain([tail]).filter(has_content)
    }
}
