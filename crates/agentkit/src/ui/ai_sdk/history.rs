//! A stored session as the messages that `useChat` starts from.

use super::chunks::{Chunks, part};
use crate::ui::{
    attachment,
    conversation::{Conversation, Turn},
    failure::sentence,
    update::Translator,
};
use crate::{PendingTurn, Result, Session, TurnStatus, Value, json};

/// The session's history as `UIMessage`s, for the `messages` option of `useChat`.
///
/// It includes an unfinished turn with its open questions, so the page can still answer them, and
/// the messages that wait for it. The last message's `metadata` has `unfinished` while an answer is
/// on its way, and `error` if its latest attempt failed.
///
/// # Errors
/// As [`Session::history`].
pub async fn messages(session: &Session) -> Result<Vec<Value>> {
    let conversation = Conversation::load(session).await?;
    let (mut messages, mut translator) = (Vec::new(), Translator::default());
    for turn in &conversation.turns {
        let mut chunks = Chunks::new(turn.name.clone());
        conversation.replay_with_unread(turn, &mut translator, &mut chunks);
        messages.extend([prompt(turn), answer(&turn.name, chunks)]);
    }
    messages.extend(conversation.unstarted().iter().map(prompt));
    // An answer with nothing in it would be an empty bubble, or fail the AI SDK's validation.
    messages.retain(|message| {
        let mut parts = message["parts"].as_array().into_iter().flatten();
        parts.any(|part| part["type"] != "step-start")
    });
    if let Some(last) = messages.last_mut() {
        let pending = conversation.pending.as_ref();
        let goes_on = |turn: &PendingTurn| {
            [TurnStatus::Running, TurnStatus::Interrupted].contains(&turn.status)
        };
        if pending.map_or(!conversation.unread.is_empty(), goes_on) {
            last["metadata"]["unfinished"] = true.into();
        }
        if let Some(error) = pending.and_then(|turn| turn.error.as_ref()) {
            last["metadata"]["error"] = sentence(error).into();
        }
    }
    Ok(messages)
}

fn prompt(turn: &Turn) -> Value {
    let parts = turn.prompt.content.iter().enumerate().filter_map(|(at, block)| {
        let Some(name) = turn.label.files.get(&at) else { return part(block) };
        let mut file = match block.as_text().and_then(|text| text.split_once('\n')) {
            Some((_heading, text)) => {
                let url = attachment::data_url("text/plain", text.as_bytes());
                json!({"type": "file", "mediaType": "text/plain", "url": url})
            }
            None => part(block)?,
        };
        if let Some(name) = name {
            file["filename"] = name.as_str().into();
        }
        Some(file)
    });
    json!({"id": turn.label.id, "role": "user", "parts": parts.collect::<Value>()})
}

/// Folds the chunks of a replayed answer into its message, as the client does.
fn answer(id: &str, Chunks { chunks, waiting, .. }: Chunks) -> Value {
    let (mut message, mut parts) = (json!({"id": id, "role": "assistant"}), Vec::<Value>::new());
    for mut chunk in chunks {
        let kind = chunk["type"].as_str().unwrap_or_default().to_owned();
        match kind.as_str() {
            "start-step" => parts.push(json!({"type": "step-start"})),
            "text-start" => parts.push(json!({"type": "text", "text": "", "state": "done"})),
            "reasoning-start" => {
                parts.push(json!({"type": "reasoning", "text": "", "state": "done"}));
            }
            "text-delta" | "reasoning-delta" => {
                if let Some(Value::String(text)) = parts.last_mut().map(|part| &mut part["text"]) {
                    text.push_str(chunk["delta"].as_str().unwrap_or_default());
                }
            }
            "data-input" | "source-url" | "source-document" => parts.push(chunk),
            "finish" => message["metadata"] = chunk["messageMetadata"].take(),
            _ if kind.starts_with("tool-") => fold_tool_chunk(&kind, chunk, &mut parts),
            _ => {}
        }
    }
    if let Some(call) = waiting {
        message["metadata"] = json!({"waiting": call});
    }
    message["parts"] = parts.into();
    message
}

fn fold_tool_chunk(kind: &str, mut chunk: Value, parts: &mut Vec<Value>) {
    let call = chunk["toolCallId"].take();
    let step = parts.iter_mut().rev().take_while(|part| part["type"] != "step-start");
    let Some(part) = { step }.find(|part| part["toolCallId"] == call) else {
        return parts.push(new_tool_part(call, chunk));
    };
    let (state, field, value) = match kind {
        "tool-input-available" => return *part = new_tool_part(call, chunk),
        "tool-approval-request" => {
            ("approval-requested", "approval", json!({"id": chunk["approvalId"]}))
        }
        // The history does not keep an approval's id, and the AI SDK requires one here.
        "tool-output-denied" => {
            ("output-denied", "approval", json!({"id": call, "approved": false}))
        }
        "tool-output-error" => ("output-error", "errorText", chunk["errorText"].take()),
        _ => ("output-available", "output", chunk["output"].take()),
    };
    (part["state"], part[field]) = (state.into(), value);
}

fn new_tool_part(call: Value, mut chunk: Value) -> Value {
    json!({
        "type": format!("tool-{}", chunk["toolName"].as_str().unwrap_or_default()),
        "toolCallId": call,
        "state": "input-available",
        "input": chunk["input"].take(),
        "providerExecuted": chunk["providerExecuted"],
    })
}
