//! What a reply remembers, so that later requests know which of its blocks may go back.
//!
//! Newer models accept a thinking block only after the very system prompt, tools and messages that
//! it followed. So each reply keeps a hash of its request, and its thinking goes back only where
//! the request being written has the same hash. A truncation or a change of tools needs no other
//! state, and the choice lasts through a resume.

use agentkit_core::{History, Message, Native, Role};
use serde::{Deserialize, Serialize};

use crate::NAME;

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
    /// Server tool calls whose results were still to come.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) waiting: Vec<String>,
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
}

impl Withheld {
    pub(crate) fn find(history: &History, host: &str) -> Self {
        let (mut withheld, mut waiting) = (Self::default(), Vec::new());
        for (position, message) in history.iter().enumerate() {
            if !waiting.is_empty() {
                if message.role == Role::Assistant && is_from(message, host) {
                    waiting.clear();
                } else if message.tool_results().count() < message.content.len() {
                    withheld.server_calls.append(&mut waiting);
                }
            }
            // This runs for every request, and nearly every note has only its first member.
            if Note::json(message).is_some_and(|json| json.as_bytes().contains(&b','))
                && let Some(note) = Note::of(message)
            {
                waiting = note.waiting;
                if note.restarted {
                    withheld.thinking_before = position;
                }
            }
        }
        withheld
    }
}
