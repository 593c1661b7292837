//! Streams that real servers sent, from the folder that `AGENTKIT_STREAMS` names.

use std::path::Path;

use agentkit::{BlockKind, ErrorKind, Message, Provider, Usage, provider::Reply};
use agentkit_mock::{Mock, Protocol, Reply as Answer};
use serde_json::{Value, json};

use crate::rig::{self, Outcome, call, strings};

const SPLITS: u64 = 3;
/// These replies end with a call of a vendor's tool that the client has to run.
const WAIT_FOR_THE_CLIENT: [&str; 2] =
    ["openai-local-shell-tool-1-7625-1", "openai-client-tool-search-streaming-2494-1"];

#[tokio::test]
#[ignore = "needs recordings"]
async fn claude_streams() {
    replay_all(Protocol::Claude).await;
}

#[tokio::test]
#[ignore = "needs recordings"]
async fn responses_streams() {
    replay_all(Protocol::Responses).await;
}

#[tokio::test]
#[ignore = "needs recordings"]
async fn chat_streams() {
    replay_all(Protocol::Chat).await;
}

async fn replay_all(protocol: Protocol) {
    let cases = rig::recorded(protocol.backend());
    let mut followed = 0;
    for case in &cases {
        println!("{}", case.display());
        let mut expected = rig::read_json(case.join("expected.json")).unwrap();
        let body = std::fs::read(case.join("response.sse")).unwrap();
        add_passes(&mut expected["usage"], &body);
        if WAIT_FOR_THE_CLIENT.iter().any(|name| case.ends_with(name)) {
            expected["outcome"] = "error".into();
            expected["error_message"] = "waits for the client".into();
        }
        let mock = rig::agreeable();
        let provider = rig::provider(protocol, &mock);
        mock.push([Answer::raw(200, body.clone())]);
        let whole = call(&provider, rig::prompt()).await;
        check(&whole, &expected);
        for seed in 0..SPLITS {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut offsets: Vec<_> =
                (0..1 << (3 * seed + 1)).map(|_| random.usize(..body.len())).collect();
            offsets.sort_unstable();
            mock.push([Answer::raw(200, body.clone()).split_at(offsets)]);
            let split = call(&provider, rig::prompt()).await;
            check(&split, &expected);
            assert_eq!(split.end.as_ref().ok(), whole.end.as_ref().ok(), "seed {seed}");
        }
        if let Ok(reply) = &whole.end {
            let sent = send_back(&provider, &mock, reply).await;
            check_replay(&reply.message, &sent, &expected, &body);
            followed += usize::from(check_against_follow_up(case, &sent, &expected));
        }
    }
    println!("{} streams, {followed} with a recorded follow-up", cases.len());
}

fn events(body: &[u8]) -> impl Iterator<Item = Value> {
    let lines = str::from_utf8(body).unwrap().lines();
    lines.filter_map(|line| serde_json::from_str(line.strip_prefix("data:")?).ok())
}

/// A recording's expected usage is the top-level counts, which leave out Claude's own compactions
/// and its advisor.
fn add_passes(usage: &mut Value, body: &[u8]) {
    let passes = events(body).filter_map(|event| event["usage"]["iterations"].as_array().cloned());
    for pass in passes.last().unwrap_or_default().iter().filter(|p| p["type"] != "message") {
        for name in ["input_tokens", "output_tokens"] {
            usage[name] = (usage[name].as_u64().unwrap() + pass[name].as_u64().unwrap()).into();
        }
    }
}

fn check(outcome: &Outcome, expected: &Value) {
    let text = |name: &str| expected[name].as_str().unwrap_or_default();
    assert_eq!(outcome.text, [text("text"), text("refusal")].concat());
    assert_eq!(outcome.thinking, text("thinking"));
    let reply = match &outcome.end {
        Ok(reply) => reply,
        Err(error) => {
            assert_eq!(expected["outcome"], "error", "{error}");
            assert!(error.message().contains(text("error_message")), "{error}");
            let kind = match text("error_message") {
                said if said.contains("quota") => ErrorKind::Quota,
                said if said.starts_with("Tool call validation") => ErrorKind::InvalidOutput,
                "waits for the client" => ErrorKind::Unsupported,
                _ => ErrorKind::InvalidRequest,
            };
            assert_eq!((error.kind(), error.status()), (kind, Some(200)));
            return check_usage(error.usage().unwrap_or_default(), expected);
        }
    };
    assert_eq!(expected["outcome"], "ok");
    assert_eq!(reply.message.text(), outcome.text);
    let thoughts = reply.message.content.iter().filter_map(|block| match &block.kind {
        BlockKind::Thinking { thinking, .. } => Some(thinking.as_str()),
        _ => None,
    });
    assert_eq!(thoughts.collect::<String>(), outcome.thinking);
    let calls = reply.message.tool_uses();
    let calls = calls.map(|c| json!({"id": c.id, "name": c.name, "input": c.input().unwrap()}));
    assert_eq!(calls.collect::<Value>(), expected["tool_uses"]);
    check_usage(reply.usage, expected);
    let stop_reason = match text("provider_stop") {
        _ if !expected["refusal"].is_null() => "refusal",
        "length" | "incomplete" => "max_tokens",
        kept @ ("max_tokens" | "stop_sequence" | "pause_turn") => kept,
        _ if expected["tool_uses"] == json!([]) => "end_turn",
        _ => "tool_use",
    };
    assert_eq!(reply.stop_reason.as_str(), stop_reason);
}

fn check_usage(usage: Usage, expected: &Value) {
    let usage = json!(usage);
    for (name, count) in expected["usage"].as_object().unwrap() {
        assert_eq!(&usage[name], count, "{name}");
    }
}

/// The messages of the next request. The server's verdict is not asked: it did not sign them.
async fn send_back(provider: &dyn Provider, mock: &Mock, reply: &Reply) -> Value {
    let mut request = rig::follow_up(&reply.message);
    if reply.stop_reason.as_str() == "pause_turn" {
        request.messages = vec![Message::user("Hello"), reply.message.clone()].into();
    }
    let first = mock.requests().len();
    call(provider, request).await;
    mock.requests()[first].messages().into()
}

fn check_replay(message: &Message, sent: &Value, expected: &Value, body: &[u8]) {
    let stored = serde_json::to_string(message).unwrap();
    assert_eq!(&serde_json::from_str::<Message>(&stored).unwrap(), message);
    let forbidden = never_sent_back(body);
    for value in expected["must_replay"].as_array().unwrap().iter().filter_map(Value::as_str) {
        assert!(stored.contains(value), "not stored: {value}");
        let is_sent = strings(sent).iter().any(|(_, text)| *text == value);
        assert_eq!(is_sent, !forbidden.iter().any(|text| text == value), "sent back: {value}");
    }
}

/// Responses refuses reasoning that no item follows, and the id of an item whose reasoning cannot
/// go back for lack of encrypted content.
fn never_sent_back(body: &[u8]) -> Vec<String> {
    let mut done: Vec<_> =
        events(body).filter(|e| e["type"] == "response.output_item.done").collect();
    done.sort_by_key(|event| event["output_index"].as_u64());
    let items: Vec<_> = done.iter().map(|event| &event["item"]).collect();
    let is_reasoning = |item: &Value| item["type"] == "reasoning";
    let trailing = items.iter().rev().take_while(|item| is_reasoning(item));
    let orphans =
        items.iter().skip_while(|i| !is_reasoning(i) || i["encrypted_content"].is_string());
    let values = trailing.map(|item| &item["encrypted_content"]).chain(orphans.map(|i| &i["id"]));
    values.filter_map(Value::as_str).map(str::to_owned).collect()
}

/// Replay data, call ids, names and arguments stand where they stood in a request that the server
/// accepted. Tells whether there is such a request.
fn check_against_follow_up(case: &Path, sent: &Value, expected: &Value) -> bool {
    let Some(next) = rig::read_json(case.join("next_request.json")) else { return false };
    let recorded = strings(next.get("messages").unwrap_or(&next["input"]));
    let ours = strings(sent);
    let calls = expected["tool_uses"].as_array().unwrap();
    let values = (expected["must_replay"].as_array().unwrap().iter())
        .chain(calls.iter().flat_map(|call| [&call["id"], &call["name"]]));
    for value in values.filter_map(Value::as_str) {
        let places = ours.iter().filter(|(_, text)| *text == value);
        assert!(places.clone().count() > 0, "not sent: {value}");
        places.for_each(|place| assert!(recorded.contains(place), "{place:?}"));
    }
    let thinking = expected["thinking"].as_str().unwrap();
    let stream = std::fs::read_to_string(case.join("response.sse")).unwrap();
    for place in recorded.iter().filter(|(_, text)| *text == thinking && !text.is_empty()) {
        // xAI took a summary without encrypted content, which OpenAI refuses. And one client
        // renamed the server's `reasoning`, which we send back under its own name.
        let renamed = place.0 == "/reasoning_content" && !stream.contains("reasoning_content");
        let place = if renamed { &("/reasoning".to_owned(), thinking) } else { place };
        assert!(ours.contains(place) || place.0 == "/summary/text", "{place:?}");
    }
    let arguments = |strings: &[(String, &str)]| -> Vec<Value> {
        let texts = strings.iter().filter(|(path, _)| path.ends_with("/arguments"));
        texts.filter_map(|(_, text)| serde_json::from_str(text).ok()).collect()
    };
    assert!(arguments(&ours).iter().all(|input| arguments(&recorded).contains(input)));
    true
}
