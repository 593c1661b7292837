//! Compaction: what is summarised, and what the model sees afterwards.

use std::{fmt::Write, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{fit_results, is_cut_point, prompt_of};
use crate::data::{
    estimate::estimate_tokens, history::History, message::Block, message::BlockKind,
    message::Message, message::Role, truncator::ContextLimits,
};
use crate::util::text;

/// The most of one tool input or result that the summariser reads.
const MAX_TOOL_BYTES: usize = 4000;

const INSTRUCTIONS: &str = "You summarise the earlier part of a conversation, so that an \
    assistant can go on with the work from your summary alone. Keep the user's goals and \
    constraints, decisions, exact names, paths and figures, what is done, and what is left. \
    Reply with the summary only.";

/// Replaces the oldest messages, in what the model sees, with a summary that the model writes.
///
/// It acts before any model call, between tool steps too, once the messages fill four fifths of
/// their token budget. The newest quarter and the prompt that is being worked on stay word for word. A
/// session stores the summary with the turn and keeps its whole history; the cost is in the ledger.
///
/// While the context window is not known it waits for the server to report an overflow.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Compaction {
    max_message_tokens: Option<u64>,
    pub(crate) model: Option<String>,
    instructions: Option<Arc<str>>,
}

impl Compaction {
    /// Compaction that fits the model's window, with summaries by the turn's own model.
    pub fn new() -> Self {
        Self::default()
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

/// Stands for the first `covers` messages of a history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) covers: usize,
    pub(crate) text: Arc<str>,
}

impl Summary {
    pub(crate) fn fits(&self, history: &History) -> bool {
        is_cut_point(history, self.covers)
    }

    /// The history as the model sees it. With `room`, oversized results are shortened too.
    pub(crate) fn view(
        summary: Option<&Self>,
        history: &History,
        token_budget: Option<u64>,
    ) -> History {
        if summary.is_none() && token_budget.is_none() {
            return history.clone();
        }
        let mut view = History::new();
        if let Some(Self { covers, text }) = summary {
            let prompt = prompt_of(history, *covers).filter(|prompt| prompt < covers);
            // One message with the prompt, so that a truncator keeps both or neither.
            let prompt = prompt.and_then(|prompt| history.get(prompt));
            let blocks = prompt.into_iter().flat_map(|prompt| prompt.content.iter().cloned());
            let summary = Block::text(format!("Summary of the conversation so far:\n\n{text}"));
            view.push(Message::new(Role::User, blocks).with(summary));
        }
        let rest = history.iter_from(summary.map_or(0, |summary| summary.covers));
        view.extend(rest.map(|message| fit_results(message, token_budget.unwrap_or(u64::MAX))));
        view
    }

    /// How many messages the next summary should cover, if one is due.
    pub(crate) fn next_cut(
        summary: Option<&Self>,
        history: &History,
        token_budget: u64,
    ) -> Option<usize> {
        let size =
            estimate_tokens(Self::view(summary, history, Some(token_budget)).iter().cloned());
        if size <= token_budget / 5 * 4 {
            return None;
        }
        let covered = summary.map_or(0, |summary| summary.covers);
        let (mut cut, mut tail) = (None, 0);
        for index in (covered + 1..history.len()).rev() {
            tail += estimate_tokens(
                history.get(index).map(|message| fit_results(message, token_budget)),
            );
            if cut.is_some() && tail > token_budget / 4 {
                break;
            }
            cut = Some(index).filter(|index| is_cut_point(history, *index)).or(cut);
        }
        let cut = cut?;
        let kept_prompt = prompt_of(history, cut);
        let dropped = (covered..cut).filter(|index| Some(*index) != kept_prompt);
        let freed = estimate_tokens(dropped.filter_map(|index| history.get(index).cloned()));
        // When a long prompt fills most of the token budget, a summary at every step would gain nothing.
        (freed > token_budget / 8 || (size > token_budget && freed > 0)).then_some(cut)
    }
}

/// Messages as plain text, which any model can read with no tools on offer.
pub(crate) fn transcript<'a>(messages: impl Iterator<Item = &'a Arc<Message>>) -> String {
    let short = |text: &str| text::head_and_tail(text, MAX_TOOL_BYTES).into_owned();
    let mut out = String::new();
    for message in messages {
        let speaker = if message.role == Role::User { "User" } else { "Assistant" };
        for block in &message.content {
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
