//! Anthropic Messages.

use common::{Backend, tool};
use serde_json::{Value, json};

use super::{ARGUMENT_PIECES, named};

pub fn text(round: usize, deltas: &[&str]) -> Vec<String> {
    let deltas = deltas.iter().map(|text| json!({"type": "text_delta", "text": text}));
    message(round, json!({"type": "text", "text": ""}), deltas, "end_turn")
}

pub fn tool_call(round: usize, call_id: &str) -> Vec<String> {
    let block = json!({"type": "tool_use", "id": call_id, "name": tool::NAME, "input": {}});
    let deltas =
        ARGUMENT_PIECES.map(|piece| json!({"type": "input_json_delta", "partial_json": piece}));
    message(round, block, deltas, "tool_use")
}

fn message(
    round: usize,
    block: Value,
    deltas: impl IntoIterator<Item = Value>,
    stop_reason: &str,
) -> Vec<String> {
    let message = json!({
        "id": format!("msg_{round}"), "type": "message", "role": "assistant",
        "model": Backend::Claude.model(), "content": [], "stop_reason": null, "stop_sequence": null,
        "usage": {"input_tokens": 10, "output_tokens": 1},
    });
    let mut events = vec![
        named("message_start", json!({"message": message})),
        named("content_block_start", json!({"index": 0, "content_block": block})),
    ];
    for delta in deltas {
        events.push(named("content_block_delta", json!({"index": 0, "delta": delta})));
    }
    let stop = json!({"stop_reason": stop_reason, "stop_sequence": null});
    events.extend([
        named("content_block_stop", json!({"index": 0})),
        named("message_delta", json!({"delta": stop, "usage": {"output_tokens": 5}})),
        named("message_stop", json!({})),
    ]);
    events
}
