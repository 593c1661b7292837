//! Anthropic Messages events.

use serde_json::{Value, json};

use super::{Scene, halves, named, words};
use crate::reply::{Part, Stop};
use crate::seal::{Binding, Prefix, hash, seal};

pub(super) fn events(scene: &Scene) -> Vec<String> {
    let counts = scene.usage();
    let usage = |output: u64| {
        json!({
            "input_tokens": counts.input - counts.cache_read - counts.cache_write,
            "cache_creation_input_tokens": counts.cache_write,
            "cache_read_input_tokens": counts.cache_read,
            "output_tokens": output,
        })
    };
    let mut events = vec![json!({"type": "message_start", "message": {
        "id": scene.id("msg", 0), "type": "message", "role": "assistant",
        "model": scene.request.model(), "content": [], "stop_reason": null, "usage": usage(1),
    }})];
    for (index, (block, deltas)) in blocks(scene).into_iter().enumerate() {
        events.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
        for delta in deltas {
            events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        }
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let stop = match scene.stop() {
        Stop::EndTurn => "end_turn",
        Stop::ToolUse => "tool_use",
        Stop::MaxTokens => "max_tokens",
        Stop::Refusal => "refusal",
        Stop::PauseTurn => "pause_turn",
        Stop::WindowFull => "model_context_window_exceeded",
    };
    let mut delta = json!({"stop_reason": stop, "stop_sequence": null});
    if let Some((id, expires_at)) = &scene.reply.container {
        delta["container"] = json!({"id": id, "expires_at": expires_at});
    }
    if let Some(explanation) = &scene.reply.explanation {
        delta["stop_details"] = json!({"type": "refusal", "explanation": explanation});
    }
    events.push(json!({"type": "message_delta", "delta": delta, "usage": usage(counts.output)}));
    events.push(json!({"type": "message_stop"}));
    events.iter().map(named).collect()
}

/// The block that starts or ends code execution, and the id of the code that runs in this reply.
fn code_execution(scene: &Scene) -> (Option<Value>, Option<String>) {
    match (scene.request.running_code(), &scene.reply.container) {
        (None, None) => (None, None),
        (Some(id), Some(_)) => (None, Some(id.into())),
        (Some(id), None) => {
            let content = json!({"type": "code_execution_result", "stdout": "", "return_code": 0});
            let kind = "code_execution_tool_result";
            (Some(json!({"type": kind, "tool_use_id": id, "content": content})), None)
        }
        (None, Some(_)) => {
            let id = scene.id("srvtoolu_code", 0);
            let start = json!({"type": "server_tool_use", "id": id, "name": "code_execution",
                "input": {"code": "await main()"}});
            (Some(start), Some(id))
        }
    }
}

/// Each block as it opens, with its deltas.
fn blocks(scene: &Scene) -> Vec<(Value, Vec<Value>)> {
    let mut prefix = None;
    let mut last_thought = None;
    let mut sign = |index: usize, thinking: &str| {
        let prefix = prefix.get_or_insert_with(|| Prefix::whole(scene.request));
        let id = hash(scene.id("thinking", index));
        let apart = last_thought.replace(index).is_some_and(|last| last + 1 < index);
        let binding = Binding { id, model: hash(scene.request.model()), prefix: *prefix, apart };
        prefix.add_thought(id);
        binding.sign(thinking)
    };
    let arguments = |input: &str| -> Vec<Value> {
        halves(input)
            .map(|half| json!({"type": "input_json_delta", "partial_json": half}))
            .collect()
    };
    let (opening, code_id) = code_execution(scene);
    let mut blocks = Vec::from_iter(opening.map(|block| (block, vec![])));
    for (index, part) in scene.reply.parts.iter().enumerate() {
        match part {
            Part::Text(text) => {
                let deltas = words(text).map(|word| json!({"type": "text_delta", "text": word}));
                blocks.push((json!({"type": "text", "text": ""}), deltas.collect()));
            }
            Part::Thinking(text) => {
                let deltas = words(text)
                    .map(|word| json!({"type": "thinking_delta", "thinking": word}))
                    .chain([json!({"type": "signature_delta", "signature": sign(index, text)})]);
                let block = json!({"type": "thinking", "thinking": "", "signature": ""});
                blocks.push((block, deltas.collect()));
            }
            Part::Redacted => {
                blocks
                    .push((json!({"type": "redacted_thinking", "data": sign(index, "")}), vec![]));
            }
            Part::Call { id, name, input } => {
                let id = id.clone().unwrap_or_else(|| scene.id("toolu", index));
                let mut block = json!({"type": "tool_use", "id": id, "name": name, "input": {}});
                if let Some(code_id) = &code_id {
                    block["caller"] =
                        json!({"type": "code_execution_20260120", "tool_id": code_id});
                }
                blocks.push((block, arguments(input)));
            }
            Part::Search(query) => {
                let id = scene.id("srvtoolu", index);
                let call =
                    json!({"type": "server_tool_use", "id": id, "name": "web_search", "input": {}});
                blocks.push((call, arguments(&json!({"query": query}).to_string())));
                let page = json!({
                    "type": "web_search_result", "title": "A page", "url": "https://example.com/",
                    "encrypted_content": seal("page", &id),
                });
                let result =
                    json!({"type": "web_search_tool_result", "tool_use_id": id, "content": [page]});
                blocks.push((result, vec![]));
            }
        }
    }
    blocks
}
