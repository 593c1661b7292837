//! Chat Completions.

use common::Backend;
use serde_json::{Value, json};

use super::{Reply, openai_input};

pub fn events(reply: &Reply) -> Vec<String> {
    let mut deltas = Vec::new();
    for (index, call) in reply.calls.iter().enumerate() {
        let function = json!({"name": call.name, "arguments": ""});
        deltas.push(
            json!({"index": index, "id": call.id(), "type": "function", "function": function}),
        );
        for piece in &call.argument_pieces {
            deltas.push(json!({"index": index, "function": {"arguments": piece}}));
        }
    }
    let texts = reply.deltas.iter().map(|text| json!({"content": text}));
    let calls = deltas.into_iter().map(|call| json!({"tool_calls": [call]}));
    let (input, details) = openai_input(reply.tokens);
    let usage = json!({
        "prompt_tokens": input, "prompt_tokens_details": details, "completion_tokens": 5,
        "total_tokens": input + 5,
    });

    let mut events = vec![choice(json!({"role": "assistant", "content": ""}), None)];
    events.extend(texts.chain(calls).map(|delta| choice(delta, None)));
    events.extend([
        choice(json!({}), Some(if reply.calls.is_empty() { "stop" } else { "tool_calls" })),
        chunk(json!([]), usage),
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
