//! The Streamable HTTP transport, with the user's headers and token.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use agentkit_core::json;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use reqwest::{
    RequestBuilder, Response, StatusCode, Url,
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderName, HeaderValue, WWW_AUTHENTICATE},
    redirect::{Attempt, Policy},
};
use rmcp::{
    ErrorData,
    model::{ClientJsonRpcMessage, ClientRequest, JsonRpcMessage, RequestId, ServerJsonRpcMessage},
    transport::{
        StreamableHttpClientTransport,
        common::client_side_sse::ExponentialBackoff,
        streamable_http_client::{
            AuthRequiredError, InsufficientScopeError, SseError, StreamableHttpClient,
            StreamableHttpClientTransportConfig, StreamableHttpError, StreamableHttpPostResponse,
        },
    },
};
use sse_stream::Sse;

use super::{
    McpServer,
    account::{Account, redacted},
    repair,
    server::TokenSource,
    sse::{MAX_MESSAGE_BYTES, Splitter, TooLarge},
};
use crate::util::text::head;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const TOKEN_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;
/// How often a broken stream is resumed, with waits that double from one second.
const MAX_RESUMPTIONS: usize = 3;
const MAX_CONCURRENT_REQUESTS: usize = 1024;
/// The transport sets these itself. Config files often repeat them, with the same meaning.
const OWN_HEADERS: [&str; 4] = ["accept", "content-type", SESSION_ID, LAST_EVENT_ID];
const SESSION_ID: &str = "mcp-session-id";
const LAST_EVENT_ID: &str = "last-event-id";
const EVENT_STREAM: &str = "text/event-stream";
const MAX_QUOTED_BYTES: usize = 500;

type Events = BoxStream<'static, Result<Sse, SseError>>;
type Headers = HashMap<HeaderName, HeaderValue>;
pub(super) type HttpError = StreamableHttpError<reqwest::Error>;

pub(super) fn transport(
    server: &McpServer,
    url: &str,
    account: Option<Arc<dyn Account>>,
) -> Result<StreamableHttpClientTransport<HttpClient>, String> {
    // A URL or a header's value can hold a key, so no message shows one.
    let url = Url::parse(url).map_err(|cause| format!("its URL is not valid: {cause}"))?;
    if !["http", "https"].contains(&url.scheme()) {
        return Err("its URL must start with https:// or http://".into());
    }
    let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str())
        .max_concurrent_requests(MAX_CONCURRENT_REQUESTS);
    let mut resumption = ExponentialBackoff::default();
    resumption.max_times = Some(MAX_RESUMPTIONS);
    config.retry_config = Arc::new(resumption);
    for (name, value) in &server.headers {
        let header = HeaderName::try_from(name.trim()).ok().zip(secret(value));
        let (name, value) = header.ok_or_else(|| {
            format!("its header {name:?} is not valid; use one line of plain ASCII")
        })?;
        if !OWN_HEADERS.contains(&name.as_str()) {
            config.custom_headers.insert(name, value);
        }
    }
    let builder = reqwest::Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        // A request on a kept connection that the server has just closed could not be sent again.
        .pool_max_idle_per_host(0)
        .redirect(Policy::custom(follow_within_origin));
    let builder = if is_local(&url) { builder.no_proxy() } else { builder };
    let client = builder.build().map_err(|cause| format!("HTTP cannot be set up: {cause}"))?;
    let client = HttpClient { client, token: server.token.clone(), account };
    Ok(StreamableHttpClientTransport::with_client(client, config))
}

pub(super) fn is_local(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

/// A no-break space, as pasted from a web page, would only get a puzzling refusal from the server.
fn secret(text: &str) -> Option<HeaderValue> {
    let text = Some(text.trim()).filter(|text| text.is_ascii())?;
    let mut value = HeaderValue::try_from(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// Another host must not get the headers, and only these two statuses keep the request's body.
fn follow_within_origin(attempt: Attempt<'_>) -> reqwest::redirect::Action {
    let keeps_body = [StatusCode::TEMPORARY_REDIRECT, StatusCode::PERMANENT_REDIRECT];
    let earlier = attempt.previous();
    let follows = keeps_body.contains(&attempt.status())
        && earlier.len() <= MAX_REDIRECTS
        && earlier.iter().all(|url| url.origin() == attempt.url().origin());
    if follows { attempt.follow() } else { attempt.stop() }
}

/// rmcp's own client parses a body before it can be repaired, or cleared of the token.
#[derive(Clone)]
pub(super) struct HttpClient {
    client: reqwest::Client,
    token: Option<TokenSource>,
    account: Option<Arc<dyn Account>>,
}

impl HttpClient {
    /// Sends a request with its token. One that gets a 401 has not run, so it is sent once more if
    /// the account can renew the token.
    async fn send(
        &self,
        request: impl Fn() -> RequestBuilder,
        session: Option<&str>,
        mut headers: Headers,
    ) -> Result<Reply, HttpError> {
        let mut token = self.token().await?;
        let mut renewer = self.account.as_ref();
        loop {
            if let Some(token) = &token {
                let value = secret(&format!("Bearer {token}"));
                let value = value.ok_or_else(|| no_token("it is not valid in a header"))?;
                headers.insert(AUTHORIZATION, value);
            }
            let request = request().headers(headers.clone().into_iter().collect());
            let request = session.iter().fold(request, |r, id| r.header(SESSION_ID, *id));
            let request = request.header(ACCEPT, "text/event-stream, application/json");
            let response = request.send().await.map_err(without_url)?;
            if response.status() == StatusCode::NOT_FOUND && session.is_some() {
                return Err(HttpError::SessionExpired);
            }
            if response.status() == StatusCode::UNAUTHORIZED
                && let Some((account, refused)) = renewer.take().zip(token.as_deref())
                && let Some(new) =
                    account.renew(refused).await.map_err(|e| no_token(e.message()))?
            {
                token = Some(new);
                continue;
            }
            let sent = headers.get(&AUTHORIZATION).and_then(|value| value.to_str().ok());
            let token = sent.and_then(|value| value.rsplit(' ').next()).unwrap_or_default().into();
            return Ok(Reply { response, token });
        }
    }

    async fn token(&self) -> io::Result<Option<String>> {
        let token = match (&self.token, &self.account) {
            (Some(source), _) => {
                let token = tokio::time::timeout(TOKEN_TIMEOUT, source()).await;
                token.map_err(|_| no_token("30 s passed"))?.map(Some)
            }
            (_, Some(account)) => account.token().await,
            _ => Ok(None),
        };
        token.map_err(|error| no_token(error.message()))
    }

    /// The error for a reply that asks for a token, or for a better one.
    fn challenge(&self, reply: &Reply) -> Option<HttpError> {
        let header = reply.header(WWW_AUTHENTICATE.as_str());
        let header = header.map(|header| redacted(header, &reply.token));
        match (reply.response.status(), header) {
            // The servers of 2025-03-26 do not send the header.
            (StatusCode::UNAUTHORIZED, header) if header.is_some() || self.account.is_some() => {
                Some(HttpError::AuthRequired(AuthRequiredError::new(header.unwrap_or_default())))
            }
            (StatusCode::FORBIDDEN, Some(header)) if header.contains("insufficient_scope") => {
                Some(HttpError::InsufficientScope(InsufficientScopeError::new(header, None)))
            }
            _ => None,
        }
    }
}

fn no_token(cause: &str) -> io::Error {
    io::Error::other(format!("no token could be had: {cause}"))
}

fn without_url(error: reqwest::Error) -> HttpError {
    HttpError::Client(error.without_url())
}

fn unexpected(text: String) -> HttpError {
    HttpError::UnexpectedServerResponse(text.into())
}

struct Reply {
    response: Response,
    /// What the request had as `Authorization`. Servers quote it, most often in an error.
    token: String,
}

impl Reply {
    fn header(&self, name: &str) -> Option<String> {
        let value = self.response.headers().get(name)?;
        Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
    }

    fn has_events(&self) -> bool {
        let kind = self.header(CONTENT_TYPE.as_str()).unwrap_or_default().to_ascii_lowercase();
        self.response.status().is_success() && kind.starts_with(EVENT_STREAM)
    }

    async fn text(mut self) -> Result<String, HttpError> {
        let mut body = Vec::new();
        while let Some(chunk) = self.response.chunk().await.map_err(without_url)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_MESSAGE_BYTES {
                return Err(unexpected(format!("its answer cannot be read: {}", too_large())));
            }
        }
        Ok(redacted(String::from_utf8_lossy(&body).into_owned(), &self.token))
    }

    /// The events with one well-formed message each. One without a message stays, for its id.
    /// One that is too large fails the request `id`.
    fn events(self, id: Option<RequestId>) -> Events {
        let Self { response, token } = self;
        let repaired = move |event: Result<Sse, TooLarge>| {
            let Ok(mut event) = event else {
                let error = id.iter().map(|id| repair::unreadable(&json!(id), too_large()));
                return error.map(|error| Sse::default().data(error)).collect();
            };
            let data = event.data.take().map(|data| redacted(data, &token));
            let messages = data.as_deref().map(repair::messages).unwrap_or_default();
            match messages.is_empty() {
                true => vec![Sse { data, ..event }],
                false => messages.into_iter().map(|text| event.clone().data(text)).collect(),
            }
        };
        let mut splitter = Splitter::default();
        let chunks = response.bytes_stream().map_err(|e| SseError::Body(e.without_url().into()));
        let events = chunks.map_ok(move |chunk| {
            let events: Vec<_> = splitter.push(&chunk).into_iter().flat_map(&repaired).collect();
            stream::iter(events).map(Ok)
        });
        events.try_flatten().boxed()
    }
}

fn too_large() -> String {
    format!("it is larger than {} MiB", MAX_MESSAGE_BYTES >> 20)
}

/// The result or error in a body that is not a stream.
fn answer_in(body: &str) -> Option<ServerJsonRpcMessage> {
    let repaired = repair::messages(body);
    // An error without an id is no answer to `repair`.
    let candidates = repaired.iter().map(String::as_str).chain([body]);
    let mut messages = candidates.filter_map(|text| serde_json::from_str(text).ok());
    messages.find(|one| matches!(one, JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_)))
}

impl StreamableHttpClient for HttpClient {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        url: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, HttpError> {
        let request = || self.client.post(&*url).json(&message);
        let reply = self.send(request, session.as_deref(), headers).await?;
        if let Some(challenge) = self.challenge(&reply) {
            return Err(challenge);
        }
        let (status, session) = (reply.response.status(), reply.header(SESSION_ID));
        let request = match &message {
            JsonRpcMessage::Request(request) => Some(request),
            _ => None,
        };
        let id = request.map(|request| request.id.clone());
        let is_accepted = [StatusCode::ACCEPTED, StatusCode::NO_CONTENT].contains(&status);
        if reply.has_events() && !is_accepted {
            return Ok(StreamableHttpPostResponse::Sse(reply.events(id), session));
        }
        if is_accepted || status.is_success() && request.is_none() {
            return Ok(StreamableHttpPostResponse::Accepted);
        }
        let body = reply.text().await?;
        let quoted = || format!("HTTP {status}: {}", head(&body, MAX_QUOTED_BYTES));
        let is_probe =
            request.is_some_and(|one| matches!(one.request, ClientRequest::DiscoverRequest(_)));
        let answer = match answer_in(&body) {
            _ if matches!(status.as_u16(), 401 | 403 | 429) => return Err(unexpected(quoted())),
            // Servers refuse a forgotten session with an error that has no id, or a made-up one.
            // It would reach no call, which would then wait until its time ran out.
            Some(JsonRpcMessage::Error(refusal)) => JsonRpcMessage::error(refusal.error, id),
            Some(answer) if status.is_success() => answer,
            // An error tells rmcp that the server is of the older era.
            _ if is_probe && status.is_client_error() => {
                JsonRpcMessage::error(ErrorData::invalid_request(quoted(), None), id)
            }
            _ if status.is_success() => {
                return Err(unexpected(format!("its answer is not MCP ({})", quoted())));
            }
            _ => return Err(unexpected(quoted())),
        };
        Ok(StreamableHttpPostResponse::Json(answer, session))
    }

    async fn delete_session(
        &self,
        url: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<(), HttpError> {
        // A server may refuse, and then ends the session when it likes.
        self.send(|| self.client.delete(&*url), Some(&session), headers).await.map(drop)
    }

    async fn get_stream(
        &self,
        url: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<Events, HttpError> {
        let request = || {
            let request = self.client.get(&*url);
            last_event.iter().fold(request, |request, id| request.header(LAST_EVENT_ID, id))
        };
        let reply = self.send(request, session.as_deref(), headers).await?;
        // No error here is a challenge, after which a call that has run would be sent again.
        match reply.response.status() {
            _ if reply.has_events() => Ok(reply.events(None)),
            status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Err(unexpected(format!("HTTP {status}")))
            }
            _ => Err(HttpError::ServerDoesNotSupportSse),
        }
    }
}
