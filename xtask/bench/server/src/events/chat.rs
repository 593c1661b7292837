//! Chat Completions.

use common::Backend;
use serde_json::{Value, json};

use super::Call;

pub fn text(deltas: &[&str]) -> Vec<String> {
    completion(deltas.iter().map(|text| json!({"content": text})), "stop")
}

pub fn tool_calls(calls: &[Call]) -> Vec<String> {
    let mut deltas = Vec::new();
    for (index, call) in calls.iter().enumerate() {
        let function = json!({"name": call.name, "arguments": ""});
        deltas.push(
            json!({"index": index, "id": call.id(), "type": "function", "function": function}),
        );
        for piece in &call.argument_pieces {
            deltas.push(json!({"index": index, "function": {"arguments": piece}}));
        }
    }
    completion(deltas.into_iter().map(|call| json!({"tool_calls": [call]})), "tool_calls")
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
