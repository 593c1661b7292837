//! What a request says, in terms that are the same for every protocol.

use serde_json::Value;

use crate::request::{Protocol, Request, list, string};

/// How agentkit's note of earlier side effects begins. It follows a prompt, and is none itself.
const SIDE_EFFECTS_NOTE: &str = "Note from the system:";

/// One piece of the conversation in a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    /// Instructions.
    System(String),
    /// The user's text.
    User(String),
    /// The model's text.
    Assistant(String),
    /// The model's reasoning; empty where it is hidden.
    Thinking(String),
    /// A tool call.
    Call {
        /// The call's id.
        id: String,
        /// The tool's name.
        name: String,
        /// The arguments, as JSON text.
        input: String,
    },
    /// A tool's result.
    Result {
        /// The id of the call that it answers.
        id: String,
        /// Its text.
        text: String,
    },
    /// Anything else, such as an image, by its type on the wire.
    Other(String),
}

impl Request {
    /// The conversation in order, instructions first.
    pub fn items(&self) -> Vec<Item> {
        let mut items = Vec::new();
        let key = if self.protocol == Protocol::Claude { "system" } else { "instructions" };
        content("system", &self.json[key], &mut items);
        if self.json["input"].is_string() {
            content("user", &self.json["input"], &mut items);
        }
        for message in self.messages() {
            match string(&message["role"]) {
                "" => items.push(block("", message)),
                "tool" => items.push(result(&message["tool_call_id"], &message["content"])),
                role => {
                    let thinking = message["reasoning_content"].as_str();
                    items.extend(thinking.map(|text| Item::Thinking(text.into())));
                    content(role, &message["content"], &mut items);
                    let calls = list(&message["tool_calls"]).iter();
                    items.extend(calls.map(|each| call(&each["id"], &each["function"])));
                }
            }
        }
        items
    }

    /// The instructions; empty if there are none.
    pub fn instructions(&self) -> String {
        let parts = self.items().into_iter().filter_map(|item| match item {
            Item::System(text) => Some(text),
            _ => None,
        });
        parts.collect()
    }

    /// The user's newest text.
    pub fn prompt(&self) -> String {
        let newest = self.items().into_iter().rev().find_map(|item| match item {
            Item::User(text) if !text.starts_with(SIDE_EFFECTS_NOTE) => Some(text),
            _ => None,
        });
        newest.unwrap_or_default()
    }

    /// The text of every tool result, oldest first.
    pub fn results(&self) -> Vec<String> {
        let results = self.items().into_iter().filter_map(|item| match item {
            Item::Result { text, .. } => Some(text),
            _ => None,
        });
        results.collect()
    }
}

fn content(role: &str, content: &Value, items: &mut Vec<Item>) {
    items.extend(content.as_str().filter(|text| !text.is_empty()).map(|text| said(role, text)));
    items.extend(list(content).iter().map(|part| block(role, part)));
}

fn block(role: &str, block: &Value) -> Item {
    match string(&block["type"]) {
        "text" | "input_text" | "output_text" => said(role, string(&block["text"])),
        "thinking" | "redacted_thinking" => Item::Thinking(text(&block["thinking"])),
        "reasoning" => Item::Thinking(text(&block["summary"])),
        "tool_use" => call(&block["id"], block),
        "function_call" => call(&block["call_id"], block),
        "tool_result" => result(&block["tool_use_id"], &block["content"]),
        "function_call_output" => result(&block["call_id"], &block["output"]),
        other => Item::Other(other.into()),
    }
}

fn said(role: &str, text: &str) -> Item {
    match role {
        "user" => Item::User(text.into()),
        "assistant" => Item::Assistant(text.into()),
        _ => Item::System(text.into()),
    }
}

fn call(id: &Value, call: &Value) -> Item {
    let input = call["arguments"].as_str().map_or_else(|| call["input"].to_string(), Into::into);
    Item::Call { id: string(id).into(), name: string(&call["name"]).into(), input }
}

fn result(id: &Value, content: &Value) -> Item {
    Item::Result { id: string(id).into(), text: text(content) }
}

/// A string, or the text of a list of parts.
fn text(content: &Value) -> String {
    let parts = list(content).iter().map(|part| string(&part["text"]));
    parts.chain([string(content)]).collect()
}
