//! The built-in truncators.

use super::{fit_results, is_cut_point, prompt_of};
use crate::data::{history::History, truncator::ContextLimits, truncator::ContextTruncator};

/// Sends the newest `max_messages` messages.
///
/// It sends fewer, so as to begin at a user's prompt. Within one long turn it can send more: always
/// the turn's prompt, and at least the newest call with its result. The start moves with every
/// message, which defeats prompt caches; [`TokenTruncator`] does not.
#[derive(Clone, Debug)]
pub struct SlidingWindowTruncator {
    max_messages: usize,
}

impl SlidingWindowTruncator {
    /// A window of this many messages.
    pub fn new(max_messages: usize) -> Self {
        Self { max_messages }
    }
}

impl ContextTruncator for SlidingWindowTruncator {
    fn truncate(&self, messages: &History, _: &ContextLimits) -> History {
        let end = messages.len();
        let start = end.saturating_sub(self.max_messages);
        let Some(prompt) = prompt_of(messages, end).filter(|_| start > 0) else {
            return messages.clone();
        };
        if prompt >= start {
            return messages.iter_from(start).skip_while(|m| !m.is_prompt()).cloned().collect();
        }
        // The prompt takes one place in the window.
        let within = (start + 1..end).find(|index| is_cut_point(messages, *index));
        let newest = || (prompt + 1..end).rev().find(|index| is_cut_point(messages, *index));
        let cut = within.or_else(newest).unwrap_or(prompt + 1);
        messages.get(prompt).into_iter().chain(messages.iter_from(cut)).cloned().collect()
    }
}

/// Drops the oldest messages when the conversation outgrows the context window.
///
/// It keeps the conversation's first prompt and the one that is being worked on, and never parts a
/// call from its result. Each cut frees half of the token budget, and where it falls depends only on the
/// history, so the requests between two cuts extend each other and hit the prompt cache, after a
/// resume too. A tool result larger than half of the token budget loses its middle.
///
/// While the window is not known it cuts nothing, until the server reports an overflow.
#[derive(Clone, Debug, Default)]
pub struct TokenTruncator {
    max_message_tokens: Option<u64>,
}

impl TokenTruncator {
    /// A truncator that fits the model's window.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also keeps the messages under this many estimated tokens.
    #[must_use]
    pub fn max_message_tokens(self, tokens: u64) -> Self {
        Self { max_message_tokens: Some(tokens) }
    }
}

/// The messages that a request keeps: two prompts, and all from `cut` on.
#[derive(Clone, Copy, Default)]
struct Kept {
    first: Option<usize>,
    prompt: Option<usize>,
    cut: usize,
}

impl Kept {
    fn prompts(self) -> impl Iterator<Item = usize> {
        let prompt = self.prompt.filter(|prompt| Some(*prompt) != self.first);
        self.first.into_iter().chain(prompt).filter(move |index| *index < self.cut)
    }
}

impl ContextTruncator for TokenTruncator {
    fn truncate(&self, messages: &History, limits: &ContextLimits) -> History {
        let Some(token_budget) = limits.capped(self.max_message_tokens) else {
            return messages.clone();
        };
        let messages: History =
            messages.iter().map(|message| fit_results(message, token_budget)).collect();
        let mut before = vec![0];
        for message in messages.iter() {
            before.push(before.last().unwrap_or(&0) + limits.estimate(message));
        }
        let span = |from: usize, to: usize| before[to] - before[from];
        let size = |kept: Kept, end: usize| {
            kept.prompts().map(|index| span(index, index + 1)).sum::<u64>() + span(kept.cut, end)
        };
        let first = prompt_of(&messages, 0).filter(|_| span(0, 1) <= token_budget / 4);

        // Replays the conversation's growth, so that every earlier cut falls where it fell before.
        let mut kept = Kept { first, ..Kept::default() };
        for end in 1..=messages.len() {
            if size(kept, end) <= token_budget {
                continue;
            }
            for cut in (kept.cut + 1..end).filter(|index| is_cut_point(&messages, *index)) {
                let is_prompt = messages.get(cut).is_some_and(|message| message.is_prompt());
                let prompt = match kept.prompt {
                    Some(prompt) if !is_prompt => Some(prompt),
                    _ => prompt_of(&messages, cut),
                };
                kept = Kept { first, prompt, cut };
                if size(kept, end) <= token_budget / 2 {
                    break;
                }
            }
        }
        let prompts = kept.prompts().filter_map(|index| messages.get(index));
        prompts.chain(messages.iter_from(kept.cut)).cloned().collect()
    }
}
