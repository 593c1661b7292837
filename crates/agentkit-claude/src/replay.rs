//! What a reply remembers, so that later requests know which of its blocks may go back.
//!
//! Newer models accept a thinking block only after the very system prompt, tools and messages that
//! it followed. So each reply keeps a hash of its request, and its thinking goes back only where
//! the request being written has the same hash. A truncation or a change of tools needs no other
//! state, and the choice lasts through a resume.

use agentkit_core::{History, Message, Native, Role};
use serde::{Deserialize, Serialize};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::{NAME, images::Place};

/// A block's native slot holds the members of its wire form that the block has no field for.
pub(crate) const BLOCK_FORMAT: &str = "claude.block";
const NOTE_FORMAT: &str = "claude.reply";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Note {
    /// The hash of the request's tools, system prompt and messages.
    pub(crate) prefix: u64,
    /// The server had refused a signature, so no earlier thinking is ever sent again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) restarted: bool,
    /// Server tool calls, of this reply or an earlier one, whose results were still to come.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) waiting: Vec<String>,
    /// The container in which the server ran code for this reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) container: Option<Box<Container>>,
    /// The server no longer had the earlier container, so the calls that waited in it are over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) container_lost: bool,
}

/// Where the server runs code. Code that waits for a tool's result goes on only if the next request
/// names its container.
#[derive(Serialize, Deserialize)]
pub(crate) struct Container {
    pub(crate) id: String,
    expires_at: Option<String>,
}

impl Container {
    pub(crate) fn has_expired(&self) -> bool {
        let expiry =
            self.expires_at.as_ref().and_then(|at| OffsetDateTime::parse(at, &Rfc3339).ok());
        expiry.is_some_and(|expiry| expiry <= OffsetDateTime::now_utc())
    }
}

impl Note {
    pub(crate) fn of(message: &Message) -> Option<Self> {
        serde_json::from_str(Self::json(message)?).ok()
    }

    fn json(message: &Message) -> Option<&str> {
        message.native.as_ref().filter(|native| native.format == NOTE_FORMAT).map(|n| &*n.json)
    }

    pub(crate) fn to_native(&self) -> Option<Native> {
        Some(Native::new(NOTE_FORMAT, serde_json::to_string(self).ok()?))
    }
}

pub(crate) fn is_from(message: &Message, host: &str) -> bool {
    message.origin.as_ref().is_some_and(|origin| origin.provider == NAME && origin.host == host)
}

/// What later messages have made invalid in earlier ones.
#[derive(Default, PartialEq)]
pub(crate) struct Withheld {
    /// Messages before this position lose their thinking.
    pub(crate) thinking_before: usize,
    /// Server tool calls that will never get a result, since the conversation moved on.
    pub(crate) server_calls: Vec<String>,
    /// Images for which the request has no room.
    pub(crate) images: Vec<Place>,
}

/// What the notes of a history's replies mean for the next request.
#[derive(Default)]
pub(crate) struct Replay {
    pub(crate) withheld: Withheld,
    /// Server tool calls that the next reply may still answer.
    pub(crate) waiting: Vec<String>,
    pub(crate) container: Option<Box<Container>>,
}

impl Replay {
    pub(crate) fn of(history: &History, host: &str) -> Self {
        let mut replay = Self::default();
        for (position, message) in history.iter().enumerate() {
            // This runs for every request, and nearly every note has only its first member.
            let has_more = Note::json(message).is_some_and(|json| json.as_bytes().contains(&b','));
            let note = has_more.then(|| Note::of(message)).flatten();
            if note.as_ref().is_some_and(|note| note.container_lost) && is_from(message, host) {
                replay.lose_container();
            }
            if !replay.waiting.is_empty() {
                if message.role == Role::Assistant && is_from(message, host) {
                    replay.waiting.clear();
                } else if message.tool_results().count() < message.content.len() {
                    replay.withheld.server_calls.append(&mut replay.waiting);
                }
            }
            if let Some(note) = note {
                replay.waiting = note.waiting;
                if note.restarted {
                    replay.withheld.thinking_before = position;
                }
                if note.container.is_some() && is_from(message, host) {
                    replay.container = note.container;
                }
            }
        }
        replay
    }

    pub(crate) fn lose_container(&mut self) {
        self.container = None;
        self.withheld.server_calls.append(&mut self.waiting);
    }
}
