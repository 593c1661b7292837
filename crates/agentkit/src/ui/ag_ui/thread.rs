//! The messages that an AG-UI client holds.

use std::collections::HashMap;

use crate::ui::attachment;
use crate::{Block, Value, json};

/// The client's messages, kept in step with the events that it is sent. AG-UI can take a message
/// back only by a snapshot of all the others.
#[derive(Default)]
pub(super) struct Thread {
    messages: Vec<Value>,
    /// The position of the newest message with each id.
    positions: HashMap<String, usize>,
    /// The ids of the calls, the oldest first, by their id without a repeat's suffix.
    calls: HashMap<String, Vec<String>>,
    /// The position of the tool message that follows the newest call with each id.
    results: HashMap<String, usize>,
}

impl Thread {
    pub(super) fn new(messages: impl IntoIterator<Item = Value>) -> Self {
        let mut thread = Self::default();
        messages.into_iter().for_each(|message| thread.push(message));
        thread
    }

    pub(super) fn messages(&self) -> &[Value] {
        &self.messages
    }

    pub(super) fn append(&mut self, later: Self) {
        later.messages.into_iter().for_each(|message| self.push(message));
    }

    pub(super) fn push(&mut self, message: Value) {
        let at = self.messages.len();
        self.positions.insert(text(&message["id"]).into(), at);
        for call in message["toolCalls"].as_array().into_iter().flatten() {
            self.note_call(text(&call["id"]));
        }
        if message["role"] == "tool" {
            self.results.insert(text(&message["toolCallId"]).into(), at);
        }
        self.messages.push(message);
    }

    fn note_call(&mut self, id: &str) {
        self.results.remove(id);
        let bases = id.rsplit_once('~').map(|(base, _)| base).into_iter().chain([id]);
        bases.for_each(|base| self.calls.entry(base.into()).or_default().push(id.into()));
    }

    /// Changes the messages as the client does for this event.
    pub(super) fn apply(&mut self, event: &Value) {
        let (id, call) = (&event["messageId"], &event["toolCallId"]);
        match event["type"].as_str().unwrap_or_default() {
            "TEXT_MESSAGE_START" | "REASONING_MESSAGE_START" => {
                self.message(id, &event["role"], event)["content"] = "".into();
            }
            "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT" => {
                let message =
                    self.positions.get(text(id)).and_then(|at| self.messages.get_mut(*at));
                append(message.and_then(|message| message.get_mut("content")), &event["delta"]);
            }
            "TEXT_MESSAGE_END" if let Some(metadata) = event.get("metadata") => {
                self.message(id, &"assistant".into(), event)["metadata"] = metadata.clone();
            }
            "TOOL_CALL_START" => {
                let function = json!({"name": event["toolCallName"], "arguments": ""});
                let new = json!({"id": call, "type": "function", "function": function});
                self.note_call(text(call));
                let holder = self.message(&event["parentMessageId"], &"assistant".into(), event);
                match &mut holder["toolCalls"] {
                    Value::Array(calls) => calls.push(new),
                    none => *none = json!([new]),
                }
            }
            "TOOL_CALL_ARGS" => {
                let lists =
                    self.messages.iter_mut().filter_map(|message| message.get_mut("toolCalls"));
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
                self.results
                    .extend(self.positions.get(text(id)).map(|at| (text(call).into(), *at)));
            }
            _ => {}
        }
    }

    fn message(&mut self, id: &Value, role: &Value, event: &Value) -> &mut Value {
        let at = self.positions.get(text(id)).copied().unwrap_or_else(|| {
            let mut message = json!({"id": id, "role": role});
            if let Some(run) = event.get("subagentRunId") {
                message["subagentRunId"] = run.clone();
            }
            self.push(message);
            self.messages.len() - 1
        });
        &mut self.messages[at]
    }

    /// Removes these messages. A client keeps reasoning that a snapshot lacks, so that is emptied.
    pub(super) fn discard(&mut self, ids: &[String]) {
        let mut messages = std::mem::take(&mut self.messages);
        messages.retain_mut(|message| {
            let is_discarded = ids.iter().any(|id| message["id"] == *id);
            if is_discarded && message["role"] == "reasoning" {
                message["content"] = "".into();
                return true;
            }
            !is_discarded
        });
        *self = Self::new(messages);
    }

    /// The ids of the calls that are `base`, or `base` with a suffix for a repeat. The newest is last.
    pub(super) fn calls_like(&self, base: &str) -> &[String] {
        self.calls.get(base).map_or(&[], Vec::as_slice)
    }

    /// The tool message that follows the newest call with this id.
    pub(super) fn result_of(&self, call: &str) -> Option<&Value> {
        self.messages.get(*self.results.get(call)?)
    }
}

fn text(id: &Value) -> &str {
    id.as_str().unwrap_or_default()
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
        let source = match attachment::base64_of(&url) {
            Some(data) => json!({"type": "data", "value": data, "mimeType": media_type}),
            None => json!({"type": "url", "value": url}),
        };
        let kind = if media_type.starts_with("image/") { "image" } else { "document" };
        Some(json!({"type": kind, "source": source}))
    };
    blocks.iter().filter_map(part).collect()
}
