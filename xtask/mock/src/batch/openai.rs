//! OpenAI's Batch and Files APIs.

use serde_json::{Value, json};

use super::{Batch, Batches, Ending, Served, not_found, require};
use crate::request::{Protocol, Request, string};
use crate::server::Shared;

pub(super) fn serve(
    server: &Shared,
    batches: &mut Batches,
    call: &Request,
    path: &[&str],
) -> Served {
    let batch = match (&*call.method, path) {
        ("POST", ["files"]) => return upload(batches, call),
        ("DELETE", ["files", id]) => {
            batches.files.remove(*id).ok_or_else(|| not_found(id))?;
            return Ok(json!({"id": id, "deleted": true}).to_string());
        }
        ("GET", ["files", id, "content"]) => {
            let (kind, batch) = id.split_once('-').ok_or_else(|| not_found(id))?;
            let endings = batches.find(batch)?.endings.iter().flatten();
            let wanted = endings.filter(|(_, ending)| succeeded(ending) == (kind == "output"));
            return Ok(wanted.map(|(id, ending)| line(id, ending)).collect());
        }
        ("POST", ["batches"]) => create(batches, call)?,
        ("GET", ["batches"]) => return batches.page(call, "after", 100, view),
        ("GET", ["batches", id]) => batches.advance(server, id)?,
        ("POST", ["batches", id, "cancel"]) => batches.cancel(id)?,
        _ => return Err((400, "there is no such route".into())),
    };
    Ok(view(batch).to_string())
}

fn upload(batches: &mut Batches, call: &Request) -> Served {
    let kind = call.header("content-type").unwrap_or_default();
    let boundary = kind.strip_prefix("multipart/form-data; boundary=").unwrap_or_default();
    require(call.body.ends_with(&format!("\r\n--{boundary}--\r\n")), "the body is no form")?;
    let delimiter = format!("\r\n--{boundary}");
    let part = |name: &str| {
        let mut parts = call.body.split(&delimiter).filter_map(|part| part.split_once("\r\n\r\n"));
        parts.find(|(head, _)| head.contains(&format!("; name=\"{name}\""))).unwrap_or_default()
    };
    let (head, content) = part("file");
    require(part("purpose").1 == "batch", "purpose must be batch")?;
    require(head.contains(".jsonl\""), "the file's name must end in .jsonl")?;
    require(content.len() <= 200_000_000, "the file is over 200 MB")?;
    batches.uploads += 1;
    let id = format!("file-{}", batches.uploads);
    batches.files.insert(id.clone(), content.into());
    Ok(json!({"id": id, "object": "file", "purpose": "batch"}).to_string())
}

fn create<'a>(batches: &'a mut Batches, call: &Request) -> Result<&'a Batch, (u16, String)> {
    let (endpoint, file) = (&call.json["endpoint"], string(&call.json["input_file_id"]));
    let protocol = [Protocol::Responses, Protocol::Chat].into_iter().find(|p| endpoint == p.path());
    let protocol = protocol.ok_or((400, "there is no such endpoint".into()))?;
    require(call.json["completion_window"] == "24h", "completion_window must be 24h")?;
    let mut requests: Vec<(String, Value)> = Vec::new();
    for line in batches.files.get(file).ok_or_else(|| not_found(file))?.lines() {
        let mut line: Value = serde_json::from_str(line).unwrap_or_default();
        require(line["method"] == "POST" && line["url"] == *endpoint, "a line is not valid")?;
        let model = requests.first().map_or(&line["body"], |(_, first)| first).get("model");
        require(model.is_some() && model == line["body"].get("model"), "a batch has one model")?;
        requests.push((string(&line["custom_id"]).into(), line["body"].take()));
    }
    batches.create(call, protocol, requests, 50_000)
}

fn succeeded(ending: &Ending) -> bool {
    matches!(ending, Ending::Answered(200, _))
}

fn view(batch: &Batch) -> Value {
    let status = match (&batch.endings, batch.is_cancelled) {
        (None, false) => "in_progress",
        (None, true) => "cancelling",
        (Some(_), true) => "cancelled",
        _ if batch.count(|ending| matches!(ending, Ending::Expired)) > 0 => "expired",
        _ => "completed",
    };
    let (completed, failed) = (batch.count(succeeded), batch.count(|ending| !succeeded(ending)));
    let file = |kind, lines| (lines > 0).then(|| format!("{kind}-{}", batch.id));
    json!({
        "id": batch.id, "object": "batch", "status": status, "errors": null,
        "input_file_id": batch.settings["input_file_id"], "metadata": batch.settings["metadata"],
        "output_file_id": file("output", completed), "error_file_id": file("errors", failed),
        "request_counts": {"total": batch.size, "completed": completed, "failed": failed},
    })
}

fn line(custom_id: &str, ending: &Ending) -> String {
    let not_run =
        |code| (Value::Null, json!({"code": code, "message": "The request did not run."}));
    let (response, error) = match ending {
        Ending::Answered(status, body) => {
            (json!({"status_code": status, "body": body}), Value::Null)
        }
        Ending::Expired => not_run("batch_expired"),
        Ending::Cancelled => not_run("batch_cancelled"),
    };
    format!("{}\n", json!({"custom_id": custom_id, "response": response, "error": error}))
}
