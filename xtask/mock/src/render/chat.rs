//! Chat Completions chunks.

use serde_json::{Value, json};

use super::{Scene, halves, words};
use crate::reply::{Part, Stop};
use crate::rules::Dialect;
use crate::seal::{hash, seal};

pub(super) fn events(scene: &Scene) -> Vec<String> {
    let chunk = |choices: Value| {
        json!({"id": scene.id("chatcmpl", 0), "object": "chat.completion.chunk",
            "model": scene.request.model(), "choices": choices})
    };
    let choice = |delta, finish: Option<&str>| {
        chunk(json!([{"index": 0, "delta": delta, "finish_reason": finish}]))
    };
    let mut chunks: Vec<_> = deltas(scene).into_iter().map(|delta| choice(delta, None)).collect();
    let finish = match scene.stop() {
        Stop::ToolUse if scene.dialect != Dialect::Gemini => "tool_calls",
        Stop::WindowFull if scene.dialect == Dialect::Mistral => "model_length",
        Stop::MaxTokens | Stop::WindowFull => "length",
        _ => "stop",
    };
    chunks.push(choice(json!({}), Some(finish)));

    let asked = scene.request.json["stream_options"]["include_usage"] == true;
    if asked && scene.dialect == Dialect::OpenAi {
        chunks.push(chunk(json!([])));
    }
    if let Some(last) = chunks.last_mut().filter(|_| asked || scene.dialect == Dialect::Mistral) {
        let usage = scene.usage();
        last["usage"] = json!({
            "prompt_tokens": usage.input,
            "prompt_tokens_details":
                {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write},
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
        });
    }
    let events = chunks.iter().map(|chunk| format!("data: {chunk}\n\n"));
    events.chain(["data: [DONE]\n\n".into()]).collect()
}

fn deltas(scene: &Scene) -> Vec<Value> {
    let mut deltas = vec![json!({"role": "assistant", "content": ""})];
    let mut calls = 0;
    for (index, part) in scene.reply.parts.iter().enumerate() {
        match part {
            Part::Text(text) => {
                let key = if scene.stop() == Stop::Refusal { "refusal" } else { "content" };
                deltas.extend(words(text).map(|word| json!({key: word})));
            }
            Part::Thinking(text) => {
                deltas.extend(words(text).filter_map(|word| match scene.dialect {
                    Dialect::Gemini => None,
                    Dialect::Mistral => Some(json!({"content": [
                        {"type": "thinking", "thinking": [{"type": "text", "text": word}]},
                    ]})),
                    _ => Some(json!({"reasoning_content": word})),
                }))
            }
            Part::Call { id, name, input } => {
                let id = id.clone().unwrap_or_else(|| match scene.dialect {
                    Dialect::Mistral => format!("{:09x}", hash(scene.id("call", index)) >> 28),
                    _ => scene.id("call", index),
                });
                let fragments = call(scene.dialect, calls, &id, name, input);
                deltas.extend(fragments.iter().map(|fragment| json!({"tool_calls": [fragment]})));
                calls += 1;
            }
            Part::Redacted | Part::Search(_) => {}
        }
    }
    deltas
}

fn call(dialect: Dialect, index: usize, id: &str, name: &str, input: &str) -> Vec<Value> {
    let mut first =
        json!({"id": id, "type": "function", "function": {"name": name, "arguments": ""}});
    if dialect == Dialect::Gemini {
        first["function"]["arguments"] = input.into();
        if index == 0 {
            first["extra_content"] = json!({"google": {"thought_signature": seal(id, "")}});
        }
        return vec![first];
    }
    first["index"] = index.into();
    let rest = halves(input).map(|half| json!({"index": index, "function": {"arguments": half}}));
    [first].into_iter().chain(rest).collect()
}
