//! Streams of kinds that no recording holds.

use agentkit::{BlockKind, ErrorKind, StopReason};
use agentkit_mock::{Protocol, Reply};
use serde_json::{Value, json};

use crate::rig::{self, Outcome};

pub fn stream(events: impl IntoIterator<Item = Value>) -> Reply {
    let data = |event: Value| event.as_str().map_or_else(|| event.to_string(), str::to_owned);
    Reply::raw(
        200,
        events.into_iter().map(|e| format!("data: {}\n\n", data(e))).collect::<String>(),
    )
}

pub async fn read(protocol: Protocol, events: impl IntoIterator<Item = Value>) -> Outcome {
    let mock = agentkit_mock::Mock::script([stream(events)]);
    rig::call(&rig::provider(protocol, &mock), rig::prompt()).await
}

fn calls(outcome: &Outcome) -> Vec<(&str, &str)> {
    let calls: Vec<_> = outcome.end.as_ref().unwrap().message.tool_uses().collect();
    for (position, call) in calls.iter().enumerate() {
        assert!(!call.id.is_empty() && calls[..position].iter().all(|other| other.id != call.id));
    }
    calls.iter().map(|call| (&*call.name, &*call.arguments)).collect()
}

pub fn claude(blocks: Vec<Value>, stop: Value) -> Vec<Value> {
    let usage = json!({"input_tokens": 7, "output_tokens": 1});
    let starts = blocks.into_iter().enumerate().map(|(index, block)| {
        json!({"type": "content_block_start", "index": index, "content_block": block})
    });
    let end = [json!({"type": "message_delta", "delta": stop}), json!({"type": "message_stop"})];
    let start = json!({"type": "message_start", "message": {"usage": usage}});
    [start].into_iter().chain(starts).chain(end).collect()
}

#[tokio::test]
async fn claudes_refusal_arrives_as_text_and_drops_its_calls() {
    let call = json!({"type": "tool_use", "id": "a", "name": "first"});
    let stop = json!({"stop_reason": "refusal", "stop_details": {"explanation": "Not this."}});
    let outcome = read(Protocol::Claude, claude(vec![call], stop)).await;
    assert_eq!((&*outcome.text, calls(&outcome)), ("Not this.", vec![]));
    let reply = outcome.end.unwrap();
    assert_eq!((&*reply.message.text(), reply.stop_reason), ("Not this.", StopReason::REFUSAL));
}

#[tokio::test]
async fn failed_schema_enforcement_can_be_retried_and_carries_usage() {
    let stop = json!({"stop_reason": "schema_enforcement_failed"});
    let error = read(Protocol::Claude, claude(vec![], stop)).await.end.unwrap_err();
    assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::InvalidOutput, true));
    assert_eq!(error.usage().unwrap().total_tokens, Some(8));
}

#[tokio::test]
async fn claudes_calls_get_ids_of_their_own_and_their_number_is_bounded() {
    let call = json!({"type": "tool_use", "id": "same", "name": "first"});
    let stop = json!({"stop_reason": "end_turn"});
    let outcome = read(Protocol::Claude, claude(vec![call; 2], stop.clone())).await;
    assert_eq!(calls(&outcome), [("first", "{}"); 2]);
    assert_eq!(outcome.end.unwrap().stop_reason, StopReason::TOOL_USE);
    let flood = read(Protocol::Claude, claude(vec![json!({"type": "text"}); 4097], stop)).await;
    assert_eq!(flood.end.unwrap_err().kind(), ErrorKind::LimitExceeded);
}

#[tokio::test]
async fn an_unknown_event_may_have_any_shape_but_a_known_one_may_not() {
    let odd = |kind| json!({"type": kind, "index": "x", "delta": 5, "item": [], "message": "x"});
    let end = json!({"type": "response.completed", "response": {}});
    for (protocol, known, rest) in [
        (Protocol::Claude, "content_block_delta", claude(vec![], json!({}))),
        (Protocol::Responses, "response.output_text.delta", vec![end]),
    ] {
        read(protocol, [odd("novel")].into_iter().chain(rest.clone())).await.end.unwrap();
        let broken = read(protocol, [odd(known)].into_iter().chain(rest)).await;
        assert_eq!(broken.end.unwrap_err().kind(), ErrorKind::Protocol);
    }
}

#[tokio::test]
async fn responses_takes_from_its_last_event_what_never_came_before() {
    let message = json!({"type": "message", "content": [{"type": "output_text", "text": "Hello"}]});
    let output = json!([
        {"type": "reasoning", "id": "rs_1", "summary": [{"text": "Hm."}], "encrypted_content": "e"},
        message,
        {"type": "function_call", "call_id": "a", "name": "first", "arguments": "{}"},
    ]);
    let events = [
        json!({"type": "response.output_text.delta", "delta": "He"}),
        json!({"type": "response.completed", "response": {"output": output}}),
    ];
    let outcome = read(Protocol::Responses, events).await;
    assert_eq!((&*outcome.text, &*outcome.thinking), ("Hello", "Hm."));
    assert_eq!(calls(&outcome), [("first", "{}")]);
    let message = outcome.end.unwrap().message;
    assert!(matches!(message.content[0].kind, BlockKind::Thinking { .. }));
    assert_eq!((message.content.len(), &*message.text()), (3, "Hello"));
}

#[tokio::test]
async fn responses_without_indexes_finds_calls_by_id_and_notices_the_limit() {
    let item = |id| json!({"type": "function_call", "call_id": id, "name": id, "arguments": ""});
    let added = |id| json!({"type": "response.output_item.added", "item": item(id)});
    let delta = |id, text| json!({"type": "response.function_call_arguments.delta", "item_id": id, "delta": text});
    let end = json!({"type": "response.completed", "response": {"usage": {"output_tokens": 16}}});
    let whole =
        json!({"type": "response.function_call_arguments.done", "item_id": "a", "arguments": "{}"});
    let events = [added("a"), added("b"), whole, delta("b", "{\"cut"), end];
    let mock = agentkit_mock::Mock::script([stream(events)]);
    let request = rig::with_options(rig::MODEL, agentkit::QueryOptions::new().max_tokens(16));
    let outcome = rig::call(&rig::provider(Protocol::Responses, &mock), request).await;
    assert_eq!(calls(&outcome), [("a", "{}"), ("b", "{\"cut")]);
    assert_eq!(outcome.end.unwrap().stop_reason, StopReason::MAX_TOKENS);
}

#[tokio::test]
async fn chat_joins_fragments_however_the_server_labels_them() {
    let part = |index: Value, id: Value, name: Value, arguments: Value| {
        let call =
            json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
        json!({"choices": [{"delta": {"tool_calls": [call]}}]})
    };
    let one = vec![("f", r#"{"a":1}"#)];
    let two = vec![("f", "{}"), ("f", r#"{"a":1}"#)];
    let cases = [
        (json!([[0, "x", "f", "{\"a\""], [0, "x", "f", ":1}"]]), &one),
        (json!([[0, "x", "f", "{\"a\""], [0, "y", null, ":1}"]]), &one),
        (json!([[0, "x", "f", "{\"a\""], [null, "", "", ":1}"]]), &one),
        (json!([[0, null, "f", {"a": 1}]]), &one),
        (json!([[null, null, "f", "{}"], [null, null, "f", "{\"a\":1}"]]), &two),
        (json!([[0, "x", "f", "{}"], [0, "x", "f", "{\"a\":1}"]]), &two),
        (json!([[0, "x", "f", "{"], [1, "x", "f", "{\"a\":1}"], [0, null, null, "}"]]), &two),
    ];
    for (rows, expected) in cases {
        let rows = rows.as_array().unwrap().iter();
        let chunks = rows.map(|r| part(r[0].clone(), r[1].clone(), r[2].clone(), r[3].clone()));
        let outcome = read(Protocol::Chat, chunks.chain([json!("[DONE]")])).await;
        assert_eq!(&calls(&outcome), expected);
    }
}

#[tokio::test]
async fn chat_fails_where_a_reply_only_seems_to_end() {
    let finish = |reason| json!({"choices": [{"delta": {}, "finish_reason": reason}]});
    let half = json!({"id": "a", "function": {"name": "first", "arguments": "{\"pa"}});
    for (chunk, kind) in [
        (json!({"choices": []}), ErrorKind::Transport),
        (json!({"choices": [{"delta": {"tool_calls": [half]}}]}), ErrorKind::Transport),
        (finish("insufficient_system_resource"), ErrorKind::Overloaded),
        (json!({"object": "error", "message": "No.", "code": 400}), ErrorKind::InvalidRequest),
        (json!([{"error": {"code": 429, "message": "Slow down."}}]), ErrorKind::RateLimited),
    ] {
        let outcome = read(Protocol::Chat, [chunk.clone(), json!("[DONE]")]).await;
        assert_eq!(outcome.end.unwrap_err().kind(), kind, "{chunk}");
    }
}

/// After enough like deltas a decoder compares them and no longer parses them.
#[tokio::test]
async fn a_delta_that_differs_from_a_long_run_keeps_its_meaning() {
    let pieces = || (0..20).map(|n| format!("\"{n}\"\n"));
    let run: String = pieces().collect();

    let blocks = vec![json!({"type": "text", "text": ""}); 2];
    let mut events = claude(blocks, json!({"stop_reason": "end_turn"}));
    let delta = |index: u32, text: String| {
        let delta = json!({"type": "text_delta", "text": text});
        json!({"type": "content_block_delta", "index": index, "delta": delta})
    };
    let deltas = pieces().map(|text| delta(1, text)).chain([delta(0, "First".into())]);
    events.splice(3..3, deltas);
    let reply = read(Protocol::Claude, events).await.end.unwrap();
    assert_eq!(reply.message.text(), format!("First{run}"));

    let delta = |kind: &str, number: usize, text: String| json!({"type": format!("response.{kind}.delta"), "sequence_number": number, "delta": text});
    let deltas = pieces().enumerate().map(|(n, text)| delta("reasoning_text", n, text));
    let end = json!({"type": "response.completed", "response": {}});
    let events = deltas.chain([delta("output_text", 20, "Yes".into()), end]);
    let outcome = read(Protocol::Responses, events).await;
    assert_eq!((outcome.thinking, &*outcome.text), (run.clone(), "Yes"));

    let chunk = |text: String, finish: Value| {
        let choice = json!({"delta": {"content": text}, "finish_reason": finish});
        json!({"choices": [choice], "obfuscation": text})
    };
    let chunks = pieces().map(|text| chunk(text, Value::Null));
    let outcome = read(Protocol::Chat, chunks.chain([chunk("Cut".into(), json!("length"))])).await;
    assert_eq!(outcome.text, format!("{run}Cut"));
    assert_eq!(outcome.end.unwrap().stop_reason, StopReason::MAX_TOKENS);
}
