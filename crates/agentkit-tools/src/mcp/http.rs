//! The Streamable HTTP transport, with the user's headers and token.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use reqwest::{
    StatusCode, Url,
    header::{AUTHORIZATION, HeaderName, HeaderValue},
    redirect::{Attempt, Policy},
};
use rmcp::{
    model::{ClientJsonRpcMessage, JsonRpcMessage},
    transport::{
        StreamableHttpClientTransport,
        common::client_side_sse::ExponentialBackoff,
        streamable_http_client::{
            SseError, StreamableHttpClient, StreamableHttpClientTransportConfig,
            StreamableHttpError, StreamableHttpPostResponse,
        },
    },
};
use sse_stream::Sse;

use super::{McpServer, repair, server::TokenSource};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const TOKEN_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;
/// How often a broken stream is resumed, with waits that double from one second.
const MAX_RESUMPTIONS: usize = 3;
const MAX_CONCURRENT_REQUESTS: usize = 1024;
/// The transport sets these itself. Config files often repeat them, with the same meaning.
const OWN_HEADERS: [&str; 2] = ["accept", "content-type"];

type Events = BoxStream<'static, Result<Sse, SseError>>;
type Headers = HashMap<HeaderName, HeaderValue>;
pub(super) type HttpError = StreamableHttpError<reqwest::Error>;

pub(super) fn transport(
    server: &McpServer,
    url: &str,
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
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_local =
        host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    let builder = reqwest::Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        // A request on a kept connection that the server has just closed could not be sent again.
        .pool_max_idle_per_host(0)
        .redirect(Policy::custom(follow_within_origin));
    let builder = if is_local { builder.no_proxy() } else { builder };
    let client = builder.build().map_err(|cause| format!("HTTP cannot be set up: {cause}"))?;
    let client = HttpClient { client, token: server.token.clone() };
    Ok(StreamableHttpClientTransport::with_client(client, config))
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

#[derive(Clone)]
pub(super) struct HttpClient {
    client: reqwest::Client,
    token: Option<TokenSource>,
}

impl HttpClient {
    async fn with_token(&self, mut headers: Headers) -> io::Result<Headers> {
        let Some(source) = &self.token else { return Ok(headers) };
        let fault = |cause: &str| io::Error::other(format!("no token could be had: {cause}"));
        let token = tokio::time::timeout(TOKEN_TIMEOUT, source()).await;
        let token = token.map_err(|_| fault("30 s passed"))?.map_err(|e| fault(e.message()))?;
        let value = secret(&format!("Bearer {token}"));
        headers.insert(AUTHORIZATION, value.ok_or_else(|| fault("it is not valid in a header"))?);
        Ok(headers)
    }
}

fn without_url(error: HttpError) -> HttpError {
    match error {
        HttpError::Client(error) => HttpError::Client(error.without_url()),
        other => other,
    }
}

/// The events with one well-formed message each. One without a message stays, for its id.
fn repaired(events: Events) -> Events {
    let split = |event: Result<Sse, SseError>| {
        let data = event.as_ref().ok().and_then(|event| event.data.as_deref());
        match (data.map(repair::messages).unwrap_or_default(), event) {
            (messages, Ok(event)) if !messages.is_empty() => {
                let empty = Sse { data: None, ..event };
                messages.into_iter().map(|message| Ok(empty.clone().data(message))).collect()
            }
            (_, event) => vec![event],
        }
    };
    events.map(split).flat_map(stream::iter).boxed()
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
        let id = match &message {
            JsonRpcMessage::Request(request) => Some(request.id.clone()),
            _ => None,
        };
        let headers = self.with_token(headers).await?;
        let response = self.client.post_message(url, message, session, None, headers).await;
        let mut response = response.map_err(without_url)?;
        // Servers refuse a forgotten session with an error that has no id, or a made-up one. It
        // would reach no call, which would then wait until its time ran out.
        if let StreamableHttpPostResponse::Json(JsonRpcMessage::Error(error), _) = &mut response {
            error.id = id;
        }
        Ok(match response {
            StreamableHttpPostResponse::Sse(events, session) => {
                StreamableHttpPostResponse::Sse(repaired(events), session)
            }
            other => other,
        })
    }

    async fn delete_session(
        &self,
        url: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<(), HttpError> {
        let headers = self.with_token(headers).await?;
        self.client.delete_session(url, session, None, headers).await.map_err(without_url)
    }

    async fn get_stream(
        &self,
        url: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<Events, HttpError> {
        let headers = self.with_token(headers).await?;
        let events = self.client.get_stream(url, session, last_event, None, headers).await;
        events.map(repaired).map_err(without_url)
    }
}
