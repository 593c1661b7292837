//! The compaction policy, the summary that it stores, and the transcript that the summariser reads.

use std::{fmt::Write, sync::Arc};

use serde::{Deserialize, Serialize};

use super::is_cut_point;
use crate::data::{
    block::BlockKind, history::History, message::Message, message::Role, truncator::ContextLimits,
};
use crate::util::text;

/// The most of one tool input or result that the summariser reads.
const MAX_TOOL_BYTES: usize = 4000;

const DEFAULT_CLEAR_FROM: u64 = 40_000;

const INSTRUCTIONS: &str = "You summarise the earlier part of a conversation, so that an \
    assistant can go on with the work from your summary alone. Keep the user's goals and \
    constraints, decisions, exact names, paths and figures, what is done, and what is left. \
    Reply with the summary only.";

/// Keeps what the model sees small: first by clearing old tool calls, and then by a summary. A session
/// keeps its whole history.
///
/// From 40,000 estimated tokens on, short notes replace the results and long inputs of the calls before the
/// last ten steps, whenever that saves more than the prompt cache loses. The model can fetch each back.
///
/// Once the messages fill four fifths of their token budget, a summary that the model writes replaces the
/// oldest, between tool steps too. The newest quarter and the prompt that is being worked on stay word
/// for word. The cost is in the ledger.
///
/// While the context window is not known it waits for the server to report an overflow. Without a truncator,
/// a session does all this by default, and a stateless turn clears.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, Compaction};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let story = "Once upon a time. ".repeat(110);
/// let provider = ScriptedProvider::new([&story, "A story was told.", "Glad to."].map(ScriptedReply::text));
/// let compaction = Compaction::new().max_message_tokens(1000);
/// let session = Agent::builder().provider(provider.clone()).compaction(compaction).build()?.default_session();
///
/// session.stream("Tell me a story.").finish().await?;
/// session.stream("Thank you! ".repeat(50)).finish().await?;
/// let sent = &provider.requests()[2].messages;
/// assert!(sent.iter().any(|message| message.text().ends_with("A story was told.")));
/// assert_eq!(session.history().await?.len(), 4);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Compaction {
    max_message_tokens: Option<u64>,
    pub(crate) model: Option<String>,
    instructions: Option<Arc<str>>,
    pub(crate) clear_from: Option<u64>,
    pub(crate) summarizes: bool,
}

impl Default for Compaction {
    fn default() -> Self {
        Self {
            max_message_tokens: None,
            model: None,
            instructions: None,
            clear_from: Some(DEFAULT_CLEAR_FROM),
            summarizes: true,
        }
    }
}

impl Compaction {
    /// Compaction that fits the model's window, with summaries by the turn's own model.
    pub fn new() -> Self {
        Self::default()
    }

    /// No clearing and no summary, so that a session which outgrows the window fails with `ContextOverflow`.
    pub fn off() -> Self {
        Self { clear_from: None, summarizes: false, ..Self::default() }
    }

    /// Clears old tool calls from a view of this many estimated tokens on. `None` turns clearing off,
    /// and with it the limit on a single result.
    pub fn clear_from(self, tokens: impl Into<Option<u64>>) -> Self {
        Self { clear_from: tokens.into(), ..self }
    }

    /// The policy of a turn whose agent names none. A truncator takes its place, and a stateless turn
    /// would have to pay for its summary each time.
    pub(crate) fn default_for(is_session: bool, has_truncator: bool) -> Self {
        if has_truncator { Self::off() } else { Self { summarizes: is_session, ..Self::default() } }
    }

    /// Also keeps the messages under this many estimated tokens.
    pub fn max_message_tokens(self, tokens: u64) -> Self {
        Self { max_message_tokens: Some(tokens), ..self }
    }

    /// Has another model of the same provider write the summaries.
    pub fn model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Replaces the summariser's instructions.
    pub fn instructions(self, text: impl Into<String>) -> Self {
        Self { instructions: Some(text.into().into()), ..self }
    }

    pub(crate) fn summariser_instructions(&self) -> Arc<str> {
        self.instructions.clone().unwrap_or_else(|| INSTRUCTIONS.into())
    }

    pub(crate) fn token_budget(&self, limits: &ContextLimits) -> Option<u64> {
        limits.capped(self.max_message_tokens)
    }
}

/// What compaction has done that the history alone does not tell: a summary, which replaces the first
/// `covers` messages in the model's view, and a clearing out of turn. Either can be missing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) covers: usize,
    pub(crate) text: Arc<str>,
    /// How many of those messages the summariser did not read, because their turns were refused.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) left_out: usize,
    /// The history's length when old calls were last cleared because the cache was lost anyway.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) cleared_at: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Summary {
    /// Whether this has no other text than `earlier`, and so is no news to a reader.
    pub(crate) fn only_clears(&self, earlier: Option<&Self>) -> bool {
        self.covers == 0
            || earlier.is_some_and(|old| (old.covers, &old.text) == (self.covers, &self.text))
    }

    /// Whether the rest of `history` can follow this summary in a request.
    pub(crate) fn fits(&self, history: &History) -> bool {
        [0, history.len()].contains(&self.covers) || is_cut_point(history, self.covers)
    }
}

/// Messages as plain text, which any model can read with no tools on offer.
pub(crate) fn transcript<'a>(messages: impl Iterator<Item = &'a Message>) -> String {
    let short = |text: &str| text::head_and_tail(text, MAX_TOOL_BYTES).into_owned();
    let mut out = String::new();
    for message in messages {
        let speaker = if message.role == Role::User { "User" } else { "Assistant" };
        for block in &message.content {
            for source in block.parts().iter().filter_map(|part| part.source.as_ref()) {
                let _ = writeln!(out, "Source: {}", short(&source.names().join(", ")));
            }
            let _ = match &block.kind {
                BlockKind::Text { text } => writeln!(out, "{speaker}: {text}"),
                BlockKind::Image { .. } => writeln!(out, "{speaker} attached an image."),
                BlockKind::Document { .. } => writeln!(out, "{speaker} attached a document."),
                BlockKind::ToolUse { tool_use: call }
                | BlockKind::ServerToolUse { server_tool_use: call } => {
                    writeln!(out, "Assistant called {}: {}", call.name, short(&call.arguments))
                }
                BlockKind::ToolResult { tool_result: result } => {
                    let verb = if result.is_error { "failed" } else { "returned" };
                    writeln!(out, "{} {verb}: {}", result.name, short(&result.text()))
                }
                BlockKind::Thinking { .. } | BlockKind::RedactedThinking | BlockKind::Opaque => {
                    Ok(())
                }
            };
        }
    }
    out
}
