//! Chat Completions.

use common::{Backend, tool};
use serde_json::{Value, json};

use super::ARGUMENT_PIECES;

pub fn text(deltas: &[&str]) -> Vec<String> {
    completion(deltas.iter().map(|text| json!({"content": text})), "stop")
}

pub fn tool_call(call_id: &str) -> Vec<String> {
    let function = json!({"name": tool::NAME, "arguments": ""});
    let start = json!({"index": 0, "id": call_id, "type": "function", "function": function});
    let pieces = ARGUMENT_PIECES.map(|piece| json!({"index": 0, "function": {"arguments": piece}}));
    let deltas = [start].into_iter().chain(pieces).map(|call| json!({"tool_calls": [call]}));
    completion(deltas, "tool_calls")
}

fn completion(deltas: impl Iterator<Item = Value>, finish_reason: &str) -> Vec<String> {
    let mut events = vec![choice(json!({"role": "assistant", "content": ""}), None)];
    events.extend(deltas.map(|delta| choice(delta, None)));
    events.extend([
        choice(json!({}), Some(finish_reason)),
        chunk(json!([]), json!({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15})),
        "data: [DONE]\n\n".into(),
    ]);
    events
}

fn choice(delta: Value, finish_reason: Option<&str>) -> String {
    let choice =
        json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": finish_reason});
    chunk(json!([choice]), Value::Null)
}

fn chunk(choices: Value, usage: Value) -> String {
    let data = json!({
        "id": "chatcmpl-0123456789abcdefghijklmnopqrs", "object": "chat.completion.chunk",
        "created": 1_700_000_000, "model": Backend::OpenaiChat.model(),
        "system_fingerprint": "fp_0123456789", "choices": choices, "usage": usage,
    });
    format!("data: {data}\n\n")
}
