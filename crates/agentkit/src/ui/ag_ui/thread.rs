//! The messages that an AG-UI client holds.

use crate::ui::attachment;
use crate::{Block, Value, json};

/// The client's messages, kept in step with the events that it is sent. AG-UI can take a message
/// back only by a snapshot of all the others.
#[derive(Default)]
pub(super) struct Thread(pub(super) Vec<Value>);

impl Thread {
    /// Changes the messages as the client does for this event.
    pub(super) fn apply(&mut self, event: &Value) {
        let (id, call) = (&event["messageId"], &event["toolCallId"]);
        match event["type"].as_str().unwrap_or_default() {
            "TEXT_MESSAGE_START" | "REASONING_MESSAGE_START" => {
                self.message(id, &event["role"], event)["content"] = "".into();
            }
            "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT" => {
                let message = self.0.iter_mut().rfind(|message| message["id"] == *id);
                append(message.and_then(|message| message.get_mut("content")), &event["delta"]);
            }
            "TOOL_CALL_START" => {
                let function = json!({"name": event["toolCallName"], "arguments": ""});
                let new = json!({"id": call, "type": "function", "function": function});
                let holder = self.message(&event["parentMessageId"], &"assistant".into(), event);
                match &mut holder["toolCalls"] {
                    Value::Array(calls) => calls.push(new),
                    none => *none = json!([new]),
                }
            }
            "TOOL_CALL_ARGS" => {
                let lists = self.0.iter_mut().filter_map(|message| message.get_mut("toolCalls"));
                let found =
                    lists.filter_map(Value::as_array_mut).flatten().rfind(|c| c["id"] == *call);
                let arguments = found.and_then(|call| call.pointer_mut("/function/arguments"));
                append(arguments, &event["delta"]);
            }
            "TOOL_CALL_RESULT" => {
                let message = self.message(id, &"tool".into(), event);
                (message["toolCallId"], message["content"]) =
                    (call.clone(), event["content"].clone());
                if let Some(metadata) = event.get("metadata") {
                    message["metadata"] = metadata.clone();
                }
            }
            _ => {}
        }
    }

    fn message(&mut self, id: &Value, role: &Value, event: &Value) -> &mut Value {
        let at = self.0.iter().rposition(|message| message["id"] == *id).unwrap_or_else(|| {
            let mut message = json!({"id": id, "role": role});
            if let Some(run) = event.get("subagentRunId") {
                message["subagentRunId"] = run.clone();
            }
            self.0.push(message);
            self.0.len() - 1
        });
        &mut self.0[at]
    }

    /// Removes these messages. A client keeps reasoning that a snapshot lacks, so that is emptied.
    pub(super) fn discard(&mut self, ids: &[String]) {
        self.0.retain_mut(|message| {
            let is_discarded = ids.iter().any(|id| message["id"] == *id);
            if is_discarded && message["role"] == "reasoning" {
                message["content"] = "".into();
                return true;
            }
            !is_discarded
        });
    }

    /// The ids of the calls that are `base`, or `base` with a suffix for a repeat. The newest is first.
    pub(super) fn calls_like<'a>(&'a self, base: &'a str) -> impl Iterator<Item = &'a str> {
        let ids = self.0.iter().flat_map(calls).filter_map(|call| call["id"].as_str());
        ids.rev().filter(move |id| {
            id.strip_prefix(base).is_some_and(|rest| rest.is_empty() || rest.starts_with('~'))
        })
    }

    /// The tool message that follows the newest call with this id.
    pub(super) fn result_of(&self, call: &str) -> Option<&Value> {
        let newest_first = self.0.iter().rev();
        let mut after =
            newest_first.take_while(|message| calls(message).iter().all(|c| c["id"] != call));
        after.find(|message| message["role"] == "tool" && message["toolCallId"] == call)
    }
}

fn calls(message: &Value) -> &[Value] {
    message["toolCalls"].as_array().map_or(&[], Vec::as_slice)
}

fn append(text: Option<&mut Value>, delta: &Value) {
    if let Some(Value::String(text)) = text {
        text.push_str(delta.as_str().unwrap_or_default());
    }
}

/// The content of a user or tool message: a string if it is all text, and otherwise parts.
pub(super) fn content(blocks: &[Block]) -> Value {
    if let Some(texts) = blocks.iter().map(Block::as_text).collect::<Option<Vec<_>>>() {
        return texts.join("\n").into();
    }
    let part = |block: &Block| {
        if let Some(text) = block.as_text() {
            return Some(json!({"type": "text", "text": text}));
        }
        let (media_type, url) = attachment::media(block)?;
        let source = match url.strip_prefix("data:").and_then(|url| url.split_once(";base64,")) {
            Some((_, data)) => json!({"type": "data", "value": data, "mimeType": media_type}),
            None => json!({"type": "url", "value": url}),
        };
        let kind = if media_type.starts_with("image/") { "image" } else { "document" };
        Some(json!({"type": kind, "source": source}))
    };
    blocks.iter().filter_map(part).collect()
}
