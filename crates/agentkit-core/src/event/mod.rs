//! What a turn tells its reader.

#[cfg(feature = "detached")]
mod delta;
mod json;

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::data::{
    citation::Citation, error::Error, message::Message, message::StopReason, message::ToolResult,
    message::ToolUse, preview::Preview, summary::Outcome, usage::Usage,
};

/// One step of a turn. Match variants with `..`.
///
/// Each model call gives `MessageStart`, deltas, its citations, a `ToolUse` for each call, and `MessageStop`.
/// A `ToolResult` for each call follows, after a `ToolStart` if it runs. `TurnEnd` comes last, unless the turn fails.
///
/// Events serialise to flat JSON objects for a browser, such as
/// `{"type":"text_delta","turn_id":1,"text":"Hel"}`. They deserialise from it too. That form leaves
/// out replay data; to keep a
/// conversation, serialise the [`Message`]s themselves.
///
/// ```
/// use agentkit_core::Event;
///
/// let event: Event = serde_json::from_str(r#"{"type":"text_delta","turn_id":1,"text":"Hel"}"#).unwrap();
/// assert!(matches!(event, Event::TextDelta { text, .. } if text == "Hel"));
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// A model call begins.
    #[non_exhaustive]
    MessageStart {
        /// The turn's number.
        turn_id: u64,
        /// Whether a hook or a validator will judge the reply, and may reject it after its deltas.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        awaits_verdict: bool,
    },
    /// More of the answer.
    #[non_exhaustive]
    TextDelta {
        /// The turn's number.
        turn_id: u64,
        /// The new text.
        text: String,
    },
    /// More of the model's reasoning.
    #[non_exhaustive]
    ThinkingDelta {
        /// The turn's number.
        turn_id: u64,
        /// The new text.
        text: String,
    },
    /// The reply cites a source. These follow its last delta and, like deltas, precede any verdict.
    #[non_exhaustive]
    Citation {
        /// The turn's number.
        turn_id: u64,
        /// The citation, whose span counts from the start of this reply's text.
        citation: Citation,
    },
    /// More of a call's input, for showing it as it is written.
    #[non_exhaustive]
    ToolInputDelta {
        /// The turn's number.
        turn_id: u64,
        /// The call's id.
        tool_use_id: String,
        /// The tool's name.
        name: String,
        /// The new text.
        text: String,
    },
    /// The model called a tool, which has not run yet.
    #[non_exhaustive]
    ToolUse {
        /// The turn's number.
        turn_id: u64,
        /// The call.
        #[serde(with = "json::tool_use")]
        tool_use: ToolUse,
    },
    /// A call was allowed, and its tool has begun.
    #[non_exhaustive]
    ToolStart {
        /// The turn's number.
        turn_id: u64,
        /// The call as it runs, with the tool's corrections and the hooks' changes.
        #[serde(with = "json::tool_use")]
        tool_use: ToolUse,
        /// Whether a hook or a decision changed the input, which may then hold what the model never saw.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_rewritten: bool,
        /// What the tool says that it will do. Changes of over 256 KiB are left out, and so are
        /// those that a hook [withholds](crate::Hook::edit_progress).
        #[serde(default, skip_serializing_if = "Option::is_none")]
        preview: Option<Box<Preview>>,
    },
    /// A running tool has something to show.
    #[non_exhaustive]
    ToolProgress {
        /// The turn's number.
        turn_id: u64,
        /// The call's id.
        tool_use_id: String,
        /// The note.
        text: String,
    },
    /// A call was answered. Calls that run beside each other are answered as they finish.
    #[non_exhaustive]
    ToolResult {
        /// The turn's number.
        turn_id: u64,
        /// The result.
        #[serde(with = "json::tool_result")]
        tool_result: ToolResult,
    },
    /// A model call is over. By the last one of a turn, the turn is committed.
    #[non_exhaustive]
    MessageStop {
        /// The turn's number.
        turn_id: u64,
        /// The whole reply.
        #[serde(with = "json::message")]
        message: Arc<Message>,
        /// What the provider reported for this reply.
        usage: Usage,
        /// Why the model stopped.
        stop_reason: StopReason,
        /// Whether the reply does not stand: it is sent back, or the turn fails for it.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_rejected: bool,
    },
    /// The model call failed and is tried again.
    #[non_exhaustive]
    Retry {
        /// The turn's number.
        turn_id: u64,
        /// The wait before the next attempt.
        #[serde(rename = "delay_ms", with = "json::millis")]
        delay: Duration,
        /// Whether deltas since `MessageStart` came from the failed attempt and must be dropped.
        discard_partial: bool,
        /// The failure.
        error: Error,
    },
    /// The turn is stored, and waits for a decision on a call. `TurnEnd` follows.
    #[non_exhaustive]
    ApprovalRequest {
        /// The turn's number.
        turn_id: u64,
        /// Names the question for [`Resume::decide`](crate::Resume::decide).
        approval_id: String,
        /// The call.
        #[serde(with = "json::tool_use")]
        tool_use: ToolUse,
        /// If a sub-agent made the call, the agents' names from the turn's own down to it.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        agent_path: Vec<String>,
        /// Whether the chat's user may decide. Otherwise only the application may.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        user_may_decide: bool,
        /// What the tool says that the call would do, as in `ToolStart`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        preview: Option<Box<Preview>>,
    },
    /// From here on the model sees a summary in place of the oldest messages.
    #[non_exhaustive]
    Compaction {
        /// The turn's number.
        turn_id: u64,
        /// How many messages of the history the summary stands for.
        summarized_messages: usize,
        /// The summary.
        summary: String,
    },
    /// The turn is over.
    #[non_exhaustive]
    TurnEnd {
        /// The turn's number.
        turn_id: u64,
        /// How it ended.
        outcome: Outcome,
        /// The sum over all its model calls, those of sub-agents and summaries included.
        usage: Usage,
    },
    /// The turn is suspended, and this call waits for its result. Each suspension reports every
    /// call that still waits. `TurnEnd` follows.
    #[non_exhaustive]
    ToolDeferred {
        /// The turn's number.
        turn_id: u64,
        /// Names the call for [`Resume::result`](crate::Resume::result).
        deferred_id: String,
        /// The call.
        #[serde(with = "json::tool_use")]
        tool_use: ToolUse,
        /// What the tool passed to [`defer`](crate::ToolContext::defer).
        payload: Box<Value>,
        /// If a sub-agent made the call, the agents' names from the turn's own down to it.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        agent_path: Vec<String>,
        /// Whether the chat's user may supply the result. Otherwise only the application may.
        #[serde(default = "crate::data::approval::anyone_may_answer")]
        user_may_answer: bool,
    },
    /// A message has joined the turn's history: one that was steered or queued, or one from a hook.
    #[non_exhaustive]
    Input {
        /// The turn's number.
        turn_id: u64,
        /// The message.
        #[serde(with = "json::message")]
        message: Arc<Message>,
        /// Where it came from.
        source: InputSource,
        /// Whether a hook's message is one that a chat's user may see. Their own always is.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_public: bool,
    },
    /// A detached turn is ending without having taken this steered or queued message.
    #[non_exhaustive]
    Unsent {
        /// The turn's number.
        turn_id: u64,
        /// The message.
        #[serde(with = "json::message")]
        message: Arc<Message>,
    },
    /// An event of a [`SubAgent`](crate::SubAgent), or of one of its own sub-agents.
    #[non_exhaustive]
    Nested {
        /// The turn's number.
        turn_id: u64,
        /// The id of this turn's call that runs the sub-agent.
        tool_use_id: String,
        /// The agents' names, from the turn's own down to the one whose event this is.
        agent_path: Vec<String>,
        /// The event, which is never itself `Nested`.
        event: Box<Event>,
    },
    /// An event of a type that this release does not know. Only deserialising gives one.
    #[non_exhaustive]
    #[serde(untagged)]
    Unknown {
        /// Its `type`.
        #[serde(rename = "type", deserialize_with = "json::unknown_type")]
        name: String,
        /// Its other fields.
        #[serde(flatten)]
        fields: Box<Map<String, Value>>,
    },
}

impl Event {
    /// The turn's number in its session, from 1. A stateless call is turn 1.
    pub fn turn_id(&self) -> u64 {
        match *self {
            Self::MessageStart { turn_id, .. }
            | Self::TextDelta { turn_id, .. }
            | Self::ThinkingDelta { turn_id, .. }
            | Self::Citation { turn_id, .. }
            | Self::ToolInputDelta { turn_id, .. }
            | Self::ToolUse { turn_id, .. }
            | Self::ToolStart { turn_id, .. }
            | Self::ToolProgress { turn_id, .. }
            | Self::ToolResult { turn_id, .. }
            | Self::MessageStop { turn_id, .. }
            | Self::Retry { turn_id, .. }
            | Self::ApprovalRequest { turn_id, .. }
            | Self::Compaction { turn_id, .. }
            | Self::ToolDeferred { turn_id, .. }
            | Self::Input { turn_id, .. }
            | Self::Unsent { turn_id, .. }
            | Self::Nested { turn_id, .. }
            | Self::TurnEnd { turn_id, .. } => turn_id,
            Self::Unknown { ref fields, .. } => {
                fields.get("turn_id").and_then(Value::as_u64).unwrap_or(0)
            }
        }
    }
}

/// Where the message of an [`Event::Input`] came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum InputSource {
    /// The user steered or queued it.
    User,
    /// A hook added it.
    Hook,
    /// It is a hook's feedback on the latest reply, which was sent back and does not stand.
    Retry,
}
