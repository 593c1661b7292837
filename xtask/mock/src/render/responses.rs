//! OpenAI Responses events.

use serde_json::{Value, json};

use super::{Scene, halves, named, words};
use crate::reply::{Part, Stop};
use crate::seal::seal;

/// One output item: as it opens, the events that build it, and as it ends.
struct Output {
    added: Value,
    progress: Vec<Value>,
    done: Value,
}

pub(super) fn events(scene: &Scene) -> Vec<String> {
    let mut response = json!({
        "id": scene.id("resp", 0), "object": "response", "model": scene.request.model(),
        "status": "in_progress", "output": [], "usage": null,
    });
    let mut events = vec![json!({"type": "response.created", "response": response})];
    let mut output = Vec::new();
    for index in 0..scene.reply.parts.len() {
        let Output { added, progress, done } = item(scene, index);
        let mut own = vec![json!({"type": "response.output_item.added", "item": added})];
        own.extend(progress.into_iter().map(|event| with(event, "item_id", done["id"].clone())));
        own.push(json!({"type": "response.output_item.done", "item": done}));
        events.extend(own.into_iter().map(|event| with(event, "output_index", index)));
        output.push(done);
    }
    let usage = scene.usage();
    let status = if scene.is_cut() { "incomplete" } else { "completed" };
    if status == "incomplete" {
        response["incomplete_details"] = json!({"reason": "max_output_tokens"});
    }
    response["status"] = status.into();
    response["output"] = output.into();
    response["usage"] = json!({
        "input_tokens": usage.input,
        "input_tokens_details":
            {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write},
        "output_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
    });
    events.push(json!({"type": format!("response.{status}"), "response": response}));
    let numbered = events.into_iter().enumerate();
    numbered.map(|(number, event)| named(&with(event, "sequence_number", number))).collect()
}

fn item(scene: &Scene, index: usize) -> Output {
    let parts = &scene.reply.parts;
    // An id that follows reasoning names it, so that a later request can be checked for both.
    let id = |kind| match index.checked_sub(1).map(|before| &parts[before]) {
        Some(Part::Thinking(_) | Part::Redacted) => {
            format!("{}_after_{}", scene.id(kind, index), scene.id("rs", index - 1))
        }
        _ => scene.id(kind, index),
    };
    let cut = scene.is_cut() && index + 1 == parts.len();
    let status = if cut { "incomplete" } else { "completed" };
    let open = |done: &Value, key, empty: Value| {
        with(with(done.clone(), key, empty), "status", "in_progress")
    };
    match &parts[index] {
        Part::Thinking(text) => reasoning(&scene.id("rs", index), text),
        Part::Redacted => reasoning(&scene.id("rs", index), ""),
        Part::Text(text) => {
            let (part, progress) = content(text, scene.stop() == Stop::Refusal);
            let phase = if scene.stop() == Stop::ToolUse { "commentary" } else { "final_answer" };
            let done = json!({"id": id("msg"), "type": "message", "status": status,
                "role": "assistant", "phase": phase, "content": [part]});
            Output { added: open(&done, "content", json!([])), progress, done }
        }
        Part::Call { id: call_id, name, input } => {
            let call_id = call_id.clone().unwrap_or_else(|| scene.id("call", index));
            let done = json!({"id": id("fc"), "type": "function_call", "status": status,
                "call_id": call_id, "name": name, "arguments": input});
            let progress = halves(input)
                .map(
                    |half| json!({"type": "response.function_call_arguments.delta", "delta": half}),
                )
                .chain([
                    json!({"type": "response.function_call_arguments.done", "arguments": input}),
                ])
                .collect();
            Output { added: open(&done, "arguments", json!("")), progress, done }
        }
        Part::Search(query) => {
            let done = json!({"id": id("ws"), "type": "web_search_call", "status": status,
                "action": {"type": "search", "query": query}});
            let progress = vec![json!({"type": "response.web_search_call.searching"})];
            Output { added: open(&done, "action", Value::Null), progress, done }
        }
    }
}

/// A message's only part, and the events that build it.
fn content(text: &str, refusal: bool) -> (Value, Vec<Value>) {
    let (kind, key) = if refusal { ("refusal", "refusal") } else { ("output_text", "text") };
    let part = |text: &str| {
        let part = json!({"type": kind, key: text});
        if refusal { part } else { with(part, "annotations", json!([])) }
    };
    let delta = format!("response.{kind}.delta");
    let mut events = vec![json!({"type": "response.content_part.added", "part": part("")})];
    events.extend(words(text).map(|word| json!({"type": delta, "delta": word})));
    events.push(json!({"type": format!("response.{kind}.done"), key: text}));
    events.push(json!({"type": "response.content_part.done", "part": part(text)}));
    (part(text), events.into_iter().map(|event| with(event, "content_index", 0)).collect())
}

fn reasoning(id: &str, text: &str) -> Output {
    let delta = "response.reasoning_summary_text.delta";
    let summary =
        if text.is_empty() { json!([]) } else { json!([{"type": "summary_text", "text": text}]) };
    Output {
        // As at OpenAI, only the finished item's encrypted content can be sent back.
        added: json!({"id": id, "type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}),
        progress: words(text)
            .map(|word| json!({"type": delta, "summary_index": 0, "delta": word}))
            .collect(),
        done: json!({"id": id, "type": "reasoning", "status": "completed", "summary": summary,
            "encrypted_content": seal("gAAAA", id)}),
    }
}

fn with(mut object: Value, key: &str, value: impl Into<Value>) -> Value {
    object[key] = value.into();
    object
}
