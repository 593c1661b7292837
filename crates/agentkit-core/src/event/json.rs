//! The form that messages take inside an event: inputs as JSON, and no replay data.

use std::{sync::Arc, time::Duration};

use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::data::{
    message::Block, message::BlockKind, message::Message, message::Role, message::ToolResult,
    message::ToolUse,
};
use crate::util::clock;

#[derive(Serialize)]
struct ToolUseJson<'a> {
    id: &'a str,
    name: &'a str,
    /// A string, if the model did not write JSON.
    input: Value,
}

#[derive(Serialize)]
struct Answer<'a> {
    tool_use_id: &'a str,
    name: &'a str,
    content: Content<'a>,
    is_error: bool,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    Text(std::borrow::Cow<'a, str>),
    Blocks(Vec<Shown<'a>>),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Shown<'a> {
    ToolUse {
        tool_use: ToolUseJson<'a>,
    },
    ServerToolUse {
        server_tool_use: ToolUseJson<'a>,
    },
    #[serde(untagged)]
    AsStored(&'a BlockKind),
}

fn call(call: &ToolUse) -> ToolUseJson<'_> {
    let input = call.input().unwrap_or_else(|_| call.arguments.as_str().into());
    ToolUseJson { id: &call.id, name: &call.name, input }
}

fn shown(block: &Block) -> Shown<'_> {
    match &block.kind {
        BlockKind::ToolUse { tool_use } => Shown::ToolUse { tool_use: call(tool_use) },
        BlockKind::ServerToolUse { server_tool_use } => {
            Shown::ServerToolUse { server_tool_use: call(server_tool_use) }
        }
        other => Shown::AsStored(other),
    }
}

pub(super) fn tool_use<S: Serializer>(tool_use: &ToolUse, out: S) -> Result<S::Ok, S::Error> {
    call(tool_use).serialize(out)
}

pub(super) fn tool_result<S: Serializer>(result: &ToolResult, out: S) -> Result<S::Ok, S::Error> {
    let ToolResult { tool_use_id, name, content, is_error } = result;
    let content = if content.iter().all(|block| block.as_text().is_some()) {
        Content::Text(result.text())
    } else {
        Content::Blocks(content.iter().map(shown).collect())
    };
    Answer { tool_use_id, name, content, is_error: *is_error }.serialize(out)
}

pub(super) fn message<S: Serializer>(message: &Arc<Message>, out: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Json<'a> {
        role: Role,
        content: Vec<Shown<'a>>,
    }
    Json { role: message.role, content: message.content.iter().map(shown).collect() }.serialize(out)
}

pub(super) fn millis<S: Serializer>(duration: &Duration, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_u64(clock::millis(*duration))
}
