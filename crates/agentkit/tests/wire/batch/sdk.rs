//! Our calls beside those that the official Python SDKs (anthropic 2.25.0, openai 3.76.1) sent to a
//! loopback server.

use std::collections::BTreeSet;

use agentkit::{Value, json};
use agentkit_mock::{Mishap, Protocol, Reply};

use super::Job;

on_each_protocol!(each_call_has_the_form_of_the_official_sdks);

/// A call without what is the caller's own: ids, numbers, and the model requests inside.
fn form(
    method: &str,
    target: &str,
    header: impl Fn(&str) -> Option<String>,
    body: &Value,
) -> String {
    let is_id = |part: &str| part != "v1" && part.contains(|c: char| c.is_ascii_digit());
    let target: Vec<_> =
        target.split(['/', '?', '=', '&']).map(|p| if is_id(p) { "*" } else { p }).collect();
    let mut kind = header("content-type").unwrap_or_default();
    let body = match (body, kind.split_once("boundary=")) {
        (Value::String(form), Some((name, boundary))) => {
            let line = |line: &str| match serde_json::from_str(line) {
                Ok(request) => outline(&request).to_string(),
                Err(_) => {
                    line.replace(&format!("{boundary}.jsonl"), "in.jsonl").replace(boundary, "*")
                }
            };
            let mut lines: Vec<_> = form.split('\n').map(line).collect();
            lines.dedup();
            kind = name.into();
            lines.join("\n")
        }
        _ => outline(body).to_string(),
    };
    let is_versioned = header("anthropic-version").is_some();
    format!("{method} {} {:?} {kind} {is_versioned} {body}", target.join("/"), header("accept"))
}

fn outline(value: &Value) -> Value {
    let member = |(name, value): (&String, &Value)| match name.as_str() {
        "params" | "body" | "metadata" => (name.clone(), json!(value.is_object())),
        "custom_id" | "input_file_id" => (name.clone(), json!(value.is_string())),
        _ => (name.clone(), outline(value)),
    };
    match value {
        Value::Object(members) => {
            members.iter().map(member).collect::<serde_json::Map<_, _>>().into()
        }
        Value::Array(elements) => json!([outline(&elements[0])]),
        other => other.clone(),
    }
}

async fn each_call_has_the_form_of_the_official_sdks(protocol: Protocol) {
    let (recorded, kinds) = match protocol {
        Protocol::Claude => (include_str!("fixtures/sdk-anthropic.jsonl"), 6),
        _ => (include_str!("fixtures/sdk-openai.jsonl"), 8),
    };
    let official = recorded.lines().map(|line| {
        let call: Value = serde_json::from_str(line).unwrap();
        let header = |name: &str| call["headers"][name].as_str().map(str::to_owned);
        let target = call["url"].as_str().unwrap().split_once(".com").unwrap().1;
        form(call["method"].as_str().unwrap(), target, header, &call["body"])
    });
    let official: BTreeSet<_> = official.collect();

    // The reply to the create is lost, and the search for the batch needs a second page.
    let job = Job::new(protocol);
    let counts = json!({"succeeded": 9});
    let other = json!({"id": "batch_9", "status": "completed", "processing_status": "ended", "request_counts": counts});
    job.rig.mock.disturb_batches(move |call| {
        let page = Reply::raw(200, json!({"data": [other], "has_more": true}).to_string());
        match call.target.split_once('?') {
            Some((_, "limit=100")) if call.index < 4 => Some(Mishap::Refused(page)),
            Some((_, query)) if query.ends_with("=batch_9") => {
                Some(Mishap::Refused(Reply::error(agentkit_mock::Fault::Server)))
            }
            _ => call.creates_batch().then(|| Mishap::ReplyLost(Reply::hang_up())),
        }
    });
    job.texts(&job.batch(), &["a", "b"]).await;
    job.rig.mock.disturb_batches(|_| None);
    let batch = job.batch();
    job.submit_and_leave(&batch, &["c"]).await;
    batch.cancel().await.unwrap();

    let ours = job.rig.mock.batch_calls().into_iter().map(|call| {
        let key = call.header("x-api-key").or(call.header("authorization"));
        assert!(key.is_some_and(|key| key.ends_with(crate::rig::KEY)));
        let is_text = call.json.is_null() && !call.body.is_empty();
        let body = if is_text { call.body.as_str().into() } else { call.json.clone() };
        form(&call.method, &call.target, |name| call.header(name).map(str::to_owned), &body)
    });
    let ours: BTreeSet<_> = ours.collect();
    assert!(ours.is_subset(&official), "{:#?}\nis not in {official:#?}", &ours - &official);
    assert_eq!(ours.len(), kinds, "{ours:#?}");
}
