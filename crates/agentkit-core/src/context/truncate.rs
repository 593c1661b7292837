//! The built-in truncators.

use std::{collections::VecDeque, sync::Arc};

use super::{fit::fit, is_cut_point, prompt_of};
use crate::data::{
    estimate::estimate_tokens, history::History, message::Message, truncator::ContextLimits,
    truncator::ContextTruncator,
};

/// The most steered messages that stay with their turn's prompt after a cut has passed them. A
/// model that saw the task without its corrections would go back to what the user had ruled out.
const MAX_KEPT_STEERING: usize = 8;

/// The newest of the `steered` positions between `prompt` and `cut`, oldest first.
fn steering_between(steered: &[usize], prompt: usize, cut: usize) -> &[usize] {
    let end = steered.partition_point(|at| *at < cut);
    let start = steered.partition_point(|at| *at < prompt);
    steered.get(start.max(end.saturating_sub(MAX_KEPT_STEERING))..end).unwrap_or_default()
}

/// Sends the newest `max_messages` messages.
///
/// It sends fewer, so as to begin at a user's prompt. Within one long turn it can send more: always
/// the turn's prompt with up to 8 steered messages, and at least the newest call with its result.
/// The start moves with every message, which defeats prompt caches; [`TokenTruncator`] does not.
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
    fn truncate(&self, messages: &History, limits: &ContextLimits) -> History {
        let end = messages.len();
        let start = end.saturating_sub(self.max_messages);
        let (prompt, steered) = limits
            .with_memo(|newest: &mut NewestPrompt| (newest.find(messages), newest.steered.clone()));
        let Some(prompt) = prompt.filter(|_| start > 0) else {
            return messages.clone();
        };
        if prompt >= start {
            return messages.iter_from(start).skip_while(|m| !m.is_prompt()).cloned().collect();
        }
        // The prompt takes one place in the window.
        let within = (start + 1..end).find(|index| is_cut_point(messages, *index));
        let newest = || (prompt + 1..end).rev().find(|index| is_cut_point(messages, *index));
        let cut = within.or_else(newest).unwrap_or(prompt + 1);
        let kept = [&prompt].into_iter().chain(steering_between(&steered, prompt, cut));
        kept.filter_map(|at| messages.get(*at)).chain(messages.iter_from(cut)).cloned().collect()
    }
}

/// The newest prompt of the previous request, so that a long turn is not searched at every step.
#[derive(Default)]
struct NewestPrompt {
    messages: History,
    position: Option<usize>,
    /// The positions of the steered messages after it.
    steered: Vec<usize>,
}

impl NewestPrompt {
    fn find(&mut self, messages: &History) -> Option<usize> {
        if !messages.starts_with(&self.messages) {
            *self = Self::default();
        }
        let is_prompt = |at: &usize| messages.get(*at).is_some_and(|message| message.is_prompt());
        let mut unread = self.messages.len()..messages.len();
        if let Some(prompt) = unread.clone().rfind(is_prompt) {
            (self.position, unread.start) = (Some(prompt), prompt);
            self.steered.clear();
        }
        let is_steered = |at: &usize| messages.get(*at).is_some_and(|message| message.is_steered());
        self.steered.extend(unread.filter(is_steered));
        self.messages = messages.clone();
        self.position
    }
}

/// Drops the oldest messages when the conversation outgrows the context window.
///
/// It keeps the conversation's first prompt and the one that is being worked on, and never parts a
/// call from its result. Each cut frees half of the token budget, and where it falls depends only
/// on the history, so the requests between two cuts extend each other and hit the prompt cache,
/// after a resume too. A tool result larger than half of the token budget loses its middle. The
/// turn's newest steered messages stay with its prompt: up to 8, in an eighth of the token budget.
///
/// While the window is not known it cuts nothing, until the server reports an overflow.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, QueryOptions, TokenTruncator};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let provider = ScriptedProvider::from_fn(|_| ScriptedReply::text("Noted."));
/// let options = QueryOptions::new().context_truncator(TokenTruncator::new().max_message_tokens(200));
/// let session = Agent::builder().provider(provider.clone()).options(options).build()?.default_session();
///
/// for number in 0..20 {
///     session.stream(format!("Remember {number}.")).finish().await?;
/// }
/// assert!(provider.requests()[19].messages.len() < 12);
/// assert_eq!(session.history().await?.len(), 40);
/// # Ok(()) }
/// ```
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

/// The positions of the messages that a request keeps: the conversation's first prompt, the prompt
/// that is being worked on at `cut`, and every message from `cut` on.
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
        limits.with_memo(|cuts: &mut Cuts| {
            if cuts.token_budget != token_budget || !messages.starts_with(&cuts.messages) {
                *cuts = Cuts { token_budget, ..Cuts::default() };
            }
            cuts.extend(messages);
            cuts.view.clone()
        })
    }
}

/// Follows a conversation's growth one message at a time. A new `Cuts` that is given the whole
/// conversation therefore cuts in the same places as one that saw every request.
#[derive(Default)]
struct Cuts {
    token_budget: u64,
    /// The messages that have been followed so far.
    messages: History,
    /// For each message, the estimated tokens up to its end.
    totals: Vec<u64>,
    kept: Kept,
    /// The positions of the steered messages.
    steered: Vec<usize>,
    /// The messages from the cut on, with oversized results shortened.
    tail: VecDeque<Arc<Message>>,
    /// The kept prompts, followed by the tail.
    view: History,
}

impl Cuts {
    fn extend(&mut self, messages: &History) {
        let (known, earlier_cut) = (self.messages.len(), self.kept.cut);
        self.messages = messages.clone();
        for (index, message) in (known..).zip(messages.iter_from(known)) {
            let (fitted, _) = fit(message, self.token_budget, None);
            let tokens = estimate_tokens([&*fitted]);
            if index == 0 && fitted.is_prompt() && tokens <= self.token_budget / 4 {
                self.kept.first = Some(0);
            }
            self.steered.extend(fitted.is_steered().then_some(index));
            self.totals.push(self.tokens_before(index) + tokens);
            self.tail.push_back(fitted);
            if self.kept_tokens() > self.token_budget {
                self.cut();
            }
        }
        if self.kept.cut == earlier_cut {
            self.view.extend(self.tail.range(known - earlier_cut..).cloned());
        } else {
            let prompts = self.kept_before_cut().filter_map(|index| messages.get(index));
            self.view = prompts.chain(&self.tail).cloned().collect();
        }
    }

    /// Moves the cut forward until half of the token budget is free, or as far as it can go.
    fn cut(&mut self) {
        let earlier_cut = self.kept.cut;
        for cut in earlier_cut + 1..self.totals.len() {
            if !is_cut_point(&self.messages, cut) {
                continue;
            }
            let is_prompt = self.messages.get(cut).is_some_and(|message| message.is_prompt());
            if is_prompt || self.kept.prompt.is_none() {
                self.kept.prompt = prompt_of(&self.messages, cut);
            }
            self.kept.cut = cut;
            if self.kept_tokens() <= self.token_budget / 2 {
                break;
            }
        }
        self.tail.drain(..self.kept.cut - earlier_cut);
    }

    /// The positions of the kept prompts, and of the steered messages that stay with the later one.
    fn kept_before_cut(&self) -> impl Iterator<Item = usize> {
        let Kept { prompt, cut, .. } = self.kept;
        let mut steered = steering_between(&self.steered, prompt.unwrap_or(0), cut);
        while let [_, newer @ ..] = steered
            && self.tokens_at(steered.iter().copied()) > self.token_budget / 8
        {
            steered = newer;
        }
        self.kept.prompts().chain(steered.iter().copied())
    }

    fn kept_tokens(&self) -> u64 {
        let tail = self.tokens_before(self.totals.len()) - self.tokens_before(self.kept.cut);
        self.tokens_at(self.kept_before_cut()) + tail
    }

    fn tokens_at(&self, positions: impl Iterator<Item = usize>) -> u64 {
        positions.map(|index| self.tokens_before(index + 1) - self.tokens_before(index)).sum()
    }

    fn tokens_before(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(0, |previous| self.totals[previous])
    }
}
