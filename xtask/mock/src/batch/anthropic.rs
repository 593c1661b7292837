//! Anthropic's Message Batches.

use serde_json::{Value, json};

use super::{Batch, Batches, Ending, Served, not_found, require};
use crate::request::{Protocol, Request, list, string};
use crate::rules::is_name;
use crate::server::Shared;

pub(super) fn serve(
    server: &Shared,
    batches: &mut Batches,
    call: &Request,
    path: &[&str],
) -> Served {
    require(call.header("anthropic-version").is_some(), "anthropic-version is missing")?;
    let batch = match (&*call.method, path) {
        ("POST", ["batches"]) => {
            require(call.body.len() <= 256_000_000, "the batch is over 256 MB")?;
            let pair = |r: &Value| (string(&r["custom_id"]).to_owned(), r["params"].clone());
            let requests: Vec<_> = list(&call.json["requests"]).iter().map(pair).collect();
            let is_valid = |(id, params): &(String, Value)| is_name(id, 64) && params.is_object();
            require(requests.iter().all(is_valid), "a request lacks a valid custom_id or params")?;
            batches.create(call, Protocol::Claude, requests, 100_000)?
        }
        ("GET", ["batches"]) => return batches.page(call, "after_id", 1000, view),
        ("GET", ["batches", id]) => batches.advance(server, id)?,
        ("POST", ["batches", id, "cancel"]) => batches.cancel(id)?,
        ("GET", ["batches", id, "results"]) => {
            let endings =
                batches.find(id)?.endings.as_ref().ok_or_else(|| not_found("a result"))?;
            return Ok(endings.iter().map(|(id, ending)| line(id, ending)).collect());
        }
        _ => return Err((400, "there is no such route".into())),
    };
    Ok(view(batch).to_string())
}

fn view(batch: &Batch) -> Value {
    let status = match batch.endings {
        Some(_) => "ended",
        None if batch.is_cancelled => "canceling",
        None => "in_progress",
    };
    json!({
        "id": batch.id, "type": "message_batch", "processing_status": status,
        "request_counts": {
            "processing": batch.size - batch.count(|_| true),
            "succeeded": batch.count(|ending| matches!(ending, Ending::Answered(200, _))),
            "errored": batch.count(|ending| matches!(ending, Ending::Answered(201.., _))),
            "canceled": batch.count(|ending| matches!(ending, Ending::Cancelled)),
            "expired": batch.count(|ending| matches!(ending, Ending::Expired)),
        },
    })
}

fn line(custom_id: &str, ending: &Ending) -> String {
    let result = match ending {
        Ending::Answered(200, message) => json!({"type": "succeeded", "message": message}),
        Ending::Answered(_, error) => json!({"type": "errored", "error": error}),
        Ending::Expired => json!({"type": "expired"}),
        Ending::Cancelled => json!({"type": "canceled"}),
    };
    format!("{}\n", json!({"custom_id": custom_id, "result": result}))
}
