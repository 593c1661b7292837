//! Anthropic's Message Batches API.

use std::collections::BTreeMap;

use agentkit_core::{
    Error, Result, async_trait,
    http::error_from_body,
    kit::batch::{
        self, BatchApi, Connection, Exchange, LazyBody, Listed, Mark, Outcome, Page, Service,
        Status,
    },
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use crate::Claude;

const MAX_REQUESTS: usize = 100_000;
const MAX_BYTES: usize = 256_000_000;
const OPENING: &str = r#"{"requests":["#;
const CLOSING: &str = "]}";

pub(crate) fn api(claude: &Claude) -> Result<BatchApi> {
    match claude.host {
        Some(host) => Err(batch::refuse_host(&format!("{host:?}").to_lowercase())),
        None => Ok(BatchApi::new(&claude.endpoint, 0, MessageBatches)),
    }
}

/// Its paths are below that of the Messages endpoint.
struct MessageBatches;

#[derive(Deserialize)]
struct List {
    data: Vec<View>,
    #[serde(default)]
    has_more: bool,
}

#[derive(Deserialize)]
struct View {
    id: String,
    processing_status: String,
    request_counts: BTreeMap<String, u32>,
}

impl View {
    fn count(&self, counts: impl Fn(&str) -> bool) -> usize {
        self.request_counts.iter().filter(|(name, _)| counts(name)).map(|(_, n)| *n as usize).sum()
    }
}

#[derive(Deserialize)]
struct Line<'a> {
    custom_id: String,
    #[serde(borrow)]
    result: Ending<'a>,
}

#[derive(Deserialize)]
struct Ending<'a> {
    #[serde(rename = "type")]
    kind: String,
    #[serde(borrow)]
    message: Option<&'a RawValue>,
    #[serde(default)]
    error: Value,
}

#[async_trait]
impl Service for MessageBatches {
    fn limits(&self) -> (usize, usize) {
        (MAX_REQUESTS, MAX_BYTES - OPENING.len() - CLOSING.len())
    }

    fn line(&self, custom_id: &str, body: &str) -> (String, u8) {
        (format!(r#"{{"custom_id":"{custom_id}","params":{body}}}"#), b',')
    }

    async fn stage(&self, _: &Connection, _: &str, lines: LazyBody) -> Result<Exchange> {
        Ok(Exchange::upload(&["batches"], OPENING.into(), lines, CLOSING.into()))
    }

    async fn list(&self, http: &Connection, after: Option<&str>, limit: usize) -> Result<Page> {
        let request =
            Exchange::get(&["batches"]).query("limit", Some(limit)).query("after_id", after);
        let List { data, has_more } = http.json(request).await?;
        let listed = |view: View| Listed { mark: Mark::Size(view.count(|_| true)), id: view.id };
        Ok(Page { batches: data.into_iter().map(listed).collect(), has_more })
    }

    async fn status(&self, http: &Connection, id: &str) -> Result<Status> {
        let view: View = http.json(Exchange::get(&["batches", id])).await?;
        Ok(Status {
            has_ended: view.processing_status == "ended",
            processed: view.count(|name| name != "processing"),
            // The batch's own `results_url` could lead the key to another origin.
            results: vec![Exchange::download(&["batches", id, "results"])],
            ..Status::default()
        })
    }

    fn cancel(&self, id: &str) -> Exchange {
        Exchange::post(&["batches", id, "cancel"], String::new())
    }

    fn result(&self, line: &[u8]) -> Option<(String, Outcome)> {
        let Line { custom_id, result } = serde_json::from_slice(line).ok()?;
        let outcome = match &*result.kind {
            "succeeded" => Outcome::Reply(result.message?.get().into()),
            "errored" => Outcome::Failed(failure(&result.error)),
            "canceled" => Outcome::Failed(batch::cancelled()),
            "expired" => Outcome::Failed(batch::expired()),
            _ => return None,
        };
        Some((custom_id, outcome))
    }

    fn events(&self, reply: &str) -> serde_json::Result<Vec<String>> {
        Ok(vec![
            format!(r#"{{"type":"message_start","message":{reply}}}"#),
            // A message has the members of its last delta too, such as `stop_details`.
            format!(r#"{{"type":"message_delta","delta":{reply}}}"#),
            r#"{"type":"message_stop"}"#.into(),
        ])
    }
}

/// The error that the request would have got by itself, with the status that goes with its type.
fn failure(body: &Value) -> Error {
    let status = match body["error"]["type"].as_str().unwrap_or_default() {
        "invalid_request_error" => 400,
        "authentication_error" => 401,
        "billing_error" => 402,
        "permission_error" => 403,
        "not_found_error" => 404,
        "request_too_large" => 413,
        "rate_limit_error" => 429,
        "timeout_error" => 504,
        "overloaded_error" => 529,
        _ => 500,
    };
    let error = error_from_body(status, &body.to_string());
    body["request_id"].as_str().into_iter().fold(error, Error::with_request_id)
}
