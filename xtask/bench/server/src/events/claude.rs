//! Anthropic Messages.

use common::Backend;
use serde_json::{Value, json};

use super::{Reply, named};

pub fn events(reply: &Reply) -> Vec<String> {
    let (mut blocks, has_text) = (Vec::new(), !reply.deltas.is_empty());
    if has_text {
        let deltas = reply.deltas.iter().map(|text| json!({"type": "text_delta", "text": text}));
        blocks = block(0, json!({"type": "text", "text": ""}), deltas);
    }
    for (call, index) in reply.calls.iter().zip(usize::from(has_text)..) {
        let start = json!({"type": "tool_use", "id": call.id(), "name": call.name, "input": {}});
        let delta = |piece| json!({"type": "input_json_delta", "partial_json": piece});
        blocks.extend(block(index, start, call.argument_pieces.iter().map(delta)));
    }
    message(reply, blocks)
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

fn message(Reply { round, calls, tokens, .. }: &Reply, blocks: Vec<String>) -> Vec<String> {
    let stop_reason = if calls.is_empty() { "end_turn" } else { "tool_use" };
    let message = json!({
        "id": format!("msg_{round}"), "type": "message", "role": "assistant",
        "model": Backend::Claude.model(), "content": [], "stop_reason": null, "stop_sequence": null,
        "usage": {
            "input_tokens": tokens.plain, "cache_read_input_tokens": tokens.read,
            "cache_creation_input_tokens": tokens.written, "output_tokens": 1,
        },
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
