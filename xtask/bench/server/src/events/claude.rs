//! Anthropic Messages.

use common::Backend;
use serde_json::{Value, json};

use super::{Call, named};

pub fn text(round: usize, deltas: &[&str]) -> Vec<String> {
    let deltas = deltas.iter().map(|text| json!({"type": "text_delta", "text": text}));
    message(round, block(0, json!({"type": "text", "text": ""}), deltas), "end_turn")
}

pub fn tool_calls(round: usize, calls: &[Call]) -> Vec<String> {
    let blocks = calls.iter().enumerate().flat_map(|(index, call)| {
        let start = json!({"type": "tool_use", "id": call.id(), "name": call.name, "input": {}});
        let delta = |piece| json!({"type": "input_json_delta", "partial_json": piece});
        block(index, start, call.argument_pieces.iter().map(delta))
    });
    message(round, blocks.collect(), "tool_use")
}

fn block(index: usize, start: Value, deltas: impl Iterator<Item = Value>) -> Vec<String> {
    let mut events =
        vec![named("content_block_start", json!({"index": index, "content_block": start}))];
    for delta in deltas {
        events.push(named("content_block_delta", json!({"index": index, "delta": delta})));
    }
    events.push(named("content_block_stop", json!({"index": index})));
    events
}

fn message(round: usize, blocks: Vec<String>, stop_reason: &str) -> Vec<String> {
    let message = json!({
        "id": format!("msg_{round}"), "type": "message", "role": "assistant",
        "model": Backend::Claude.model(), "content": [], "stop_reason": null, "stop_sequence": null,
        "usage": {"input_tokens": 10, "output_tokens": 1},
    });
    let mut events = vec![named("message_start", json!({"message": message}))];
    events.extend(blocks);
    let stop = json!({"stop_reason": stop_reason, "stop_sequence": null});
    events.extend([
        named("message_delta", json!({"delta": stop, "usage": {"output_tokens": 5}})),
        named("message_stop", json!({})),
    ]);
    events
}
