//! The form that messages take inside an event: inputs as JSON, and no replay data.
//!
//! It is for browsers. A message's own form keeps tool input as the model's text, since serialising it
//! again would change bytes that a signature covers.

use std::{borrow::Cow, sync::Arc, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

use crate::data::{
    block::Block, block::BlockKind, citation::Citation, citation::Source, message::Message,
    message::Role, message::ToolResult, message::ToolUse,
};
use crate::util::clock;

const KNOWN_TYPES: &[&str] = &[
    "message_start",
    "text_delta",
    "thinking_delta",
    "citation",
    "tool_input_delta",
    "tool_use",
    "tool_start",
    "tool_progress",
    "tool_result",
    "message_stop",
    "retry",
    "approval_request",
    "compaction",
    "turn_end",
    "tool_deferred",
    "input",
    "unsent",
    "nested",
];

/// Refuses a known type, so that a malformed event is an error and not an unknown event.
pub(super) fn unknown_type<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let name = String::deserialize(input)?;
    match KNOWN_TYPES.contains(&name.as_str()) {
        true => Err(de::Error::custom(format!("the `{name}` event is malformed"))),
        false => Ok(name),
    }
}

#[derive(Serialize, Deserialize)]
struct ToolUseJson<'a> {
    id: Cow<'a, str>,
    name: Cow<'a, str>,
    input: Value,
}

impl<'a> ToolUseJson<'a> {
    fn new(call: &'a ToolUse) -> Self {
        Self {
            id: call.id.as_str().into(),
            name: call.name.as_str().into(),
            input: call.shown_input(),
        }
    }

    fn into_tool_use(self) -> ToolUse {
        let as_written = self.input.as_str().map(|text| ToolUse::new(&*self.id, &*self.name, text));
        let not_json = as_written.filter(|call| call.input().is_err());
        not_json.unwrap_or_else(|| ToolUse::new(self.id, self.name, self.input.to_string()))
    }
}

#[derive(Serialize, Deserialize)]
struct ToolResultJson<'a> {
    tool_use_id: Cow<'a, str>,
    name: Cow<'a, str>,
    content: ContentJson<'a>,
    is_error: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_public: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum ContentJson<'a> {
    Text(Cow<'a, str>),
    Blocks(Vec<BlockJson<'a>>),
}

impl<'a> ToolResultJson<'a> {
    fn new(result: &'a ToolResult) -> Self {
        let ToolResult { tool_use_id, name, content, is_error, is_public } = result;
        let is_plain = |block: &Block| block.as_text().is_some() && block.source.is_none();
        let content = match content.iter().all(is_plain) {
            true => ContentJson::Text(result.text()),
            false => ContentJson::Blocks(content.iter().map(BlockJson::new).collect()),
        };
        Self {
            tool_use_id: tool_use_id.into(),
            name: name.into(),
            content,
            is_error: *is_error,
            is_public: *is_public,
        }
    }

    fn into_result(self) -> ToolResult {
        let content = match self.content {
            ContentJson::Text(text) => vec![Block::text(text)],
            ContentJson::Blocks(blocks) => blocks.into_iter().map(BlockJson::into_block).collect(),
        };
        let (tool_use_id, name) = (self.tool_use_id.into(), self.name.into());
        ToolResult {
            tool_use_id,
            name,
            content,
            is_error: self.is_error,
            is_public: self.is_public,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct BlockJson<'a> {
    #[serde(flatten)]
    kind: KindJson<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cite_as: Option<Box<Source>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    citations: Vec<Citation>,
}

impl<'a> BlockJson<'a> {
    fn new(block: &'a Block) -> Self {
        Self {
            kind: KindJson::new(block),
            cite_as: block.source.clone(),
            citations: block.citations(),
        }
    }

    fn into_block(self) -> Block {
        Block { source: self.cite_as, ..self.kind.into_block() }.with_citations(self.citations)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum KindJson<'a> {
    ToolUse {
        tool_use: ToolUseJson<'a>,
    },
    ServerToolUse {
        server_tool_use: ToolUseJson<'a>,
    },
    #[serde(untagged)]
    AsStored(Cow<'a, BlockKind>),
    /// A type of block that a later release added. It is read as an opaque block.
    #[serde(untagged, skip_serializing)]
    Unknown {},
}

impl<'a> KindJson<'a> {
    fn new(block: &'a Block) -> Self {
        match &block.kind {
            BlockKind::ToolUse { tool_use } => {
                Self::ToolUse { tool_use: ToolUseJson::new(tool_use) }
            }
            BlockKind::ServerToolUse { server_tool_use } => {
                Self::ServerToolUse { server_tool_use: ToolUseJson::new(server_tool_use) }
            }
            other => Self::AsStored(Cow::Borrowed(other)),
        }
    }

    fn into_block(self) -> Block {
        match self {
            Self::ToolUse { tool_use } => Block::tool_use(tool_use.into_tool_use()),
            Self::ServerToolUse { server_tool_use: call } => {
                Block::server_tool_use(call.into_tool_use())
            }
            Self::AsStored(kind) => Block::of(kind.into_owned()),
            Self::Unknown {} => Block::of(BlockKind::Opaque),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct MessageJson<'a> {
    role: Role,
    content: Vec<BlockJson<'a>>,
}

impl<'a> MessageJson<'a> {
    fn new(message: &'a Message) -> Self {
        Self { role: message.role, content: message.content.iter().map(BlockJson::new).collect() }
    }

    fn into_message(self) -> Arc<Message> {
        Arc::new(Message::new(self.role, self.content.into_iter().map(BlockJson::into_block)))
    }
}

/// Declares a module for `#[serde(with = "...")]` from the conversions to and from a JSON form.
macro_rules! json_form {
    ($module:ident, $type:ty, $write:expr, $read:expr) => {
        pub(super) mod $module {
            use super::*;

            pub(crate) fn serialize<S: Serializer>(
                value: &$type,
                out: S,
            ) -> Result<S::Ok, S::Error> {
                $write(value).serialize(out)
            }

            pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
                input: D,
            ) -> Result<$type, D::Error> {
                Deserialize::deserialize(input).map($read)
            }
        }
    };
}

json_form!(tool_use, ToolUse, ToolUseJson::new, ToolUseJson::into_tool_use);
json_form!(tool_result, ToolResult, ToolResultJson::new, ToolResultJson::into_result);
json_form!(message, Arc<Message>, MessageJson::new, MessageJson::into_message);
json_form!(millis, Duration, |delay: &Duration| clock::millis(*delay), Duration::from_millis);
