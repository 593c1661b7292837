//! OpenAI's Batch and Files APIs.

use agentkit_core::kit::batch::{
    Connection, Exchange, LazyBody, Listed, Mark, Outcome, Page, Service, Status, cancelled,
    expired, not_run,
};
use agentkit_core::{Error, ErrorKind, Result, async_trait, http::error_from_body};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

const MAX_REQUESTS: usize = 50_000;
const MAX_BYTES: usize = 200_000_000;
/// The member of a batch's metadata that holds our id for it.
const LABEL: &str = "agentkit_batch";

/// The batches of one protocol.
#[derive(Debug)]
pub struct OpenAiBatches {
    /// The protocol's path, such as `/v1/responses`.
    pub endpoint: &'static str,
    /// As [`Service::events`].
    pub events: fn(&str) -> serde_json::Result<Vec<String>>,
}

#[derive(Deserialize)]
struct File {
    id: String,
}

#[derive(Deserialize)]
struct List {
    data: Vec<View>,
    #[serde(default)]
    has_more: bool,
}

#[derive(Deserialize)]
struct View {
    id: String,
    status: String,
    input_file_id: Option<String>,
    output_file_id: Option<String>,
    error_file_id: Option<String>,
    #[serde(default)]
    metadata: Value,
    #[serde(default)]
    errors: Value,
    #[serde(default)]
    request_counts: Value,
}

#[derive(Deserialize)]
struct Line<'a> {
    custom_id: String,
    #[serde(borrow)]
    response: Option<Response<'a>>,
    #[serde(default)]
    error: Value,
}

#[derive(Deserialize)]
struct Response<'a> {
    status_code: u16,
    request_id: Option<String>,
    #[serde(borrow)]
    body: &'a RawValue,
}

#[async_trait]
impl Service for OpenAiBatches {
    fn limits(&self) -> (usize, usize) {
        (MAX_REQUESTS, MAX_BYTES)
    }

    fn line(&self, custom_id: &str, body: &str) -> (String, u8) {
        // JSON that is sent back verbatim can have line breaks between its tokens.
        let (url, body) = (self.endpoint, body.replace(['\n', '\r'], " "));
        (
            format!(r#"{{"custom_id":"{custom_id}","method":"POST","url":"{url}","body":{body}}}"#),
            b'\n',
        )
    }

    async fn stage(&self, http: &Connection, label: &str, lines: LazyBody) -> Result<Exchange> {
        // No line holds a carriage return, so none can end the form's part.
        let part = format!("--{label}\r\nContent-Disposition: form-data; name=");
        let head = format!(
            "{part}\"purpose\"\r\n\r\nbatch\r\n{part}\"file\"; filename=\"{label}.jsonl\"\r\n\
             Content-Type: application/octet-stream\r\n\r\n"
        );
        let tail = format!("\n\r\n--{label}--\r\n");
        let kind = format!("multipart/form-data; boundary={label}");
        let file: File =
            http.json(Exchange::upload(&["files"], head, lines, tail).content_type(kind)).await?;
        let batch = json!({
            "completion_window": "24h",
            "endpoint": self.endpoint,
            "input_file_id": file.id,
            "metadata": { LABEL: label },
        });
        Ok(Exchange::post(&["batches"], batch.to_string()))
    }

    async fn list(&self, http: &Connection, after: Option<&str>, limit: usize) -> Result<Page> {
        let request = Exchange::get(&["batches"]).query("limit", Some(limit)).query("after", after);
        let List { data, has_more } = http.json(request).await?;
        let listed = |view: View| Listed {
            mark: Mark::Label(view.metadata[LABEL].as_str().map(str::to_owned)),
            id: view.id,
        };
        Ok(Page { batches: data.into_iter().map(listed).collect(), has_more })
    }

    async fn status(&self, http: &Connection, id: &str) -> Result<Status> {
        let view: View = http.json(Exchange::get(&["batches", id])).await?;
        let count = |name: &str| view.request_counts[name].as_u64().unwrap_or(0) as usize;
        let files = [&view.output_file_id, &view.error_file_id].into_iter().flatten();
        let faults = view.errors["data"].as_array().map_or(&[][..], Vec::as_slice);
        let position = |fault: &Value| (fault["line"].as_u64()? as usize).checked_sub(1);
        Ok(Status {
            has_ended: matches!(&*view.status, "completed" | "failed" | "expired" | "cancelled"),
            processed: count("completed").saturating_add(count("failed")),
            results: files.map(|file| Exchange::download(&["files", file, "content"])).collect(),
            bad_lines: faults.iter().filter_map(|f| Some((position(f)?, refusal(id, f)))).collect(),
            failure: match &*view.status {
                "failed" => Some(refusal(id, faults.first().unwrap_or(&Value::Null))),
                "expired" => Some(expired()),
                "cancelled" => Some(cancelled()),
                _ => None,
            },
            clean_up: view.input_file_id.map(|file| Exchange::delete(&["files", &file])),
        })
    }

    fn cancel(&self, id: &str) -> Exchange {
        Exchange::post(&["batches", id, "cancel"], String::new())
    }

    fn result(&self, line: &[u8]) -> Option<(String, Outcome)> {
        let Line { custom_id, response, error } = serde_json::from_slice(line).ok()?;
        let error = match (response, error["code"].as_str()) {
            (Some(Response { status_code: 200..300, body, .. }), _) => {
                return Some((custom_id, Outcome::Reply(body.get().into())));
            }
            (_, Some("batch_expired")) => expired(),
            (_, Some("batch_cancelled")) => cancelled(),
            (Some(Response { status_code, request_id, body }), _) => {
                let error = error_from_body(status_code, body.get());
                request_id.into_iter().fold(error, Error::with_request_id)
            }
            (None, _) => error_from_body(200, &error.to_string()),
        };
        Some((custom_id, Outcome::Failed(error)))
    }

    fn events(&self, reply: &str) -> serde_json::Result<Vec<String>> {
        (self.events)(reply)
    }
}

/// Why the vendor did not start a batch.
fn refusal(id: &str, fault: &Value) -> Error {
    let [code, said] = ["code", "message"].map(|name| fault[name].as_str().unwrap_or("unknown"));
    let kind = match code {
        // The account has too many tokens waiting in batches.
        "token_limit_exceeded" => ErrorKind::RateLimited,
        _ => error_from_body(400, &fault.to_string()).kind(),
    };
    not_run(kind, format!("the server refused the batch {id} ({code}): {said}"))
}
