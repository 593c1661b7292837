//! The history as the model sees it: a summary in place of the oldest messages, no refused turns,
//! old tool calls cleared, and oversized results shortened.

use std::{ops::Range, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    clear::Clearing, clear::Terms, compaction::Summary, fit::fit, is_cut_point, prompt_of,
    refusal::refused_turns,
};
use crate::data::{
    block::Block, estimate::estimate_tokens, history::History, message::Message, message::Role,
};
use crate::util::memo::Memo;

/// The work of earlier requests, kept so that each request costs only what is new in it. Every
/// part checks that its input has only grown, and starts again otherwise.
#[derive(Default)]
pub(crate) struct ViewCache {
    pub(crate) view: View,
    pub(crate) truncator: Memo,
    /// The truncator's latest messages, in which every call has its result.
    paired: History,
    asked_at: Option<Instant>,
}

impl ViewCache {
    /// Notes a request for `history`, and returns the time since the one before, if that was made here.
    pub(super) fn pause_before(&mut self, history: &History) -> Option<Duration> {
        let added = history.iter_from(self.view.history.len());
        let is_next = added.filter(|message| message.role == Role::Assistant).nth(1).is_none();
        self.asked_at.replace(Instant::now()).filter(|_| is_next).map(|at| at.elapsed())
    }

    /// As [`History::check_view`], for what the truncator's latest messages did not have.
    pub(crate) fn check_view(&mut self, messages: &History) -> Result<(), String> {
        let is_paired = !self.paired.is_empty() && messages.starts_with(&self.paired) && {
            let added: History = messages.iter_from(self.paired.len()).cloned().collect();
            added.check_pairing().is_ok()
        };
        if !is_paired {
            messages.check_view()?;
        }
        self.paired = messages.clone();
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct View {
    history: History,
    token_budget: Option<u64>,
    terms: Option<Terms>,
    clearing: Clearing,
    /// Whether the model has been shown a note that it can recall.
    pub(super) has_notes: bool,
    refused_turns: Vec<Range<usize>>,
    /// The summary that the view begins with.
    pub(crate) summary: Option<Summary>,
    /// The position of the prompt that was being worked on where the summary ends.
    prompt: Option<usize>,
    pub(crate) messages: History,
    /// The position in the history of each message after the summary.
    positions: Vec<usize>,
    /// The estimated size of `messages`.
    pub(crate) tokens: u64,
}

impl View {
    /// Makes this the view of `history`. Nothing is cleared without `terms`.
    pub(super) fn update(
        &mut self,
        history: &History,
        summary: Option<&Summary>,
        token_budget: Option<u64>,
        terms: Option<&Terms>,
    ) {
        let refused_turns = refused_turns(history);
        // A summary that was written from a refused turn would bring that turn back.
        let summary = summary
            .filter(|summary| summary.left_out == count_before(&refused_turns, summary.covers));
        if !history.starts_with(&self.history) {
            *self = Self::default();
        }
        let mut next = self.history.len();
        if (summary, token_budget, terms, &refused_turns)
            != (self.summary.as_ref(), self.token_budget, self.terms.as_ref(), &self.refused_turns)
        {
            let prompt = summary.and_then(|summary| self.prompt_at(history, summary.covers));
            *self = Self { token_budget, refused_turns, prompt, ..Self::default() };
            (self.summary, self.terms) = (summary.cloned(), terms.cloned());
            // A model that was reading a result in pages can go on after a summary.
            self.has_notes =
                terms.is_some() && summary.is_some_and(|summary| summary.cleared_at > 0);
            self.push_summary(history);
            next = self.covered();
        }
        for (index, message) in (next..).zip(history.iter_from(next)) {
            let turn = self.refused_turns.partition_point(|turn| turn.end <= index);
            if self.refused_turns.get(turn).is_none_or(|turn| index < turn.start) {
                self.add(index, message);
            }
            if self.summary.as_ref().is_some_and(|summary| summary.cleared_at == index + 1) {
                self.examine();
                self.clear();
            }
        }
        self.history = history.clone();
    }

    fn add(&mut self, position: usize, message: &Arc<Message>) {
        let follows_reply = self.messages.last().is_some_and(|last| last.role == Role::Assistant);
        let recallable = self.terms.as_ref().map(|terms| (terms, position));
        let (fitted, has_notes) = fit(message, self.token_budget.unwrap_or(u64::MAX), recallable);
        self.has_notes |= has_notes;
        self.clearing.note_message(message, self.messages.len());
        self.positions.push(position);
        self.push(fitted);
        if follows_reply && message.role == Role::User && self.is_long() {
            self.examine();
            // A clearing that would leave a summary nearly due would only lose the cache once more.
            let left = self.tokens - self.clearing.freeable;
            let spares_summary = self.budget_if_due().is_some_and(|budget| left <= budget / 5 * 3);
            if self.clearing.pays(self.tokens) || spares_summary {
                self.clear();
            }
        }
    }

    fn is_long(&self) -> bool {
        self.terms.as_ref().is_some_and(|terms| self.tokens >= terms.from_tokens)
    }

    fn can_clear(&self) -> bool {
        self.is_long() && self.clearing.has_pending()
    }

    /// The token budget, if the messages fill so much of it that a summary is due.
    fn budget_if_due(&self) -> Option<u64> {
        self.token_budget.filter(|budget| self.tokens > budget / 5 * 4)
    }

    fn examine(&mut self) {
        let Some(terms) = &self.terms else { return };
        let summaries = self.messages.len() - self.positions.len();
        let position = |place: usize| self.positions.get(place.checked_sub(summaries)?).copied();
        self.clearing.examine(terms, &self.messages, position);
    }

    fn clear(&mut self) {
        self.has_notes |= self.clearing.has_pending();
        self.tokens -= self.clearing.clear(&mut self.messages);
    }

    /// The summary that has this view cleared now, if it is long and has anything to clear.
    pub(super) fn cleared_now(&self) -> Option<Summary> {
        let cleared_at = self.history.len();
        self.can_clear().then(|| Summary { cleared_at, ..self.summary.clone().unwrap_or_default() })
    }

    /// How many messages the clearing before the last, and the last, have settled for good.
    pub(super) fn settled(&self) -> [usize; 2] {
        self.clearing.settled
    }

    pub(super) fn covered(&self) -> usize {
        self.summary.as_ref().map_or(0, |summary| summary.covers)
    }

    /// As `prompt_of`, but it searches back only as far as this view's summary.
    fn prompt_at(&self, history: &History, index: usize) -> Option<usize> {
        if index < self.covered() {
            return prompt_of(history, index);
        }
        let is_prompt = |at: &usize| history.get(*at).is_some_and(|message| message.is_prompt());
        (self.covered()..=index).rfind(is_prompt).or(self.prompt)
    }

    fn push_summary(&mut self, history: &History) {
        let Some(Summary { covers: covers @ 1.., text, .. }) = &self.summary else { return };
        // The prompt and the summary are one message, so that a truncator keeps both or neither.
        let prompt = self.prompt.filter(|prompt| prompt < covers).and_then(|at| history.get(at));
        let blocks = prompt.into_iter().flat_map(|prompt| prompt.content.iter().cloned());
        let summary = Block::text(format!("Summary of the conversation so far:\n\n{text}"));
        self.push(Arc::new(Message::new(Role::User, blocks).with(summary)));
    }

    fn push(&mut self, message: Arc<Message>) {
        self.tokens += estimate_tokens([&*message]);
        self.messages.push(message);
    }

    /// How many messages of the history the next summary should cover, if one is due.
    pub(crate) fn next_cut(&self) -> Option<usize> {
        let token_budget = self.budget_if_due()?;
        let (mut cut, mut tail) = (None, 0);
        for (index, message) in self.positions.iter().skip(1).rev().zip(self.messages.iter().rev())
        {
            tail += estimate_tokens([&**message]);
            if cut.is_some() && tail > token_budget / 4 {
                break;
            }
            cut = Some(*index).filter(|index| is_cut_point(&self.history, *index)).or(cut);
        }
        let cut = cut?;
        let kept_prompt = self.prompt_at(&self.history, cut);
        let dropped = self.before(cut).filter(|(index, _)| Some(*index) != kept_prompt);
        let freed = estimate_tokens(dropped.map(|(_, message)| message));
        // When a long prompt fills most of the budget, a summary at every step would gain nothing.
        (freed > token_budget / 8 || (self.tokens > token_budget && freed > 0)).then_some(cut)
    }

    /// The whole messages, with their positions, that a summary which ends at `cut` must take in.
    pub(crate) fn before(&self, cut: usize) -> impl Iterator<Item = (usize, &Message)> {
        let positions = self.positions.iter().take_while(move |index| **index < cut);
        positions.filter_map(|index| Some((*index, &**self.history.get(*index)?)))
    }

    /// The summary that `text` makes of this view up to `cut`.
    pub(crate) fn summary_up_to(&self, cut: usize, text: &str) -> Summary {
        Summary {
            covers: cut,
            text: text.into(),
            left_out: count_before(&self.refused_turns, cut),
            cleared_at: if self.has_notes || self.can_clear() { self.history.len() } else { 0 },
        }
    }
}

/// The position in `history` from which `sent` has every message.
///
/// It counts back from the end, since a truncator or a hook may have rewritten what it kept. Only
/// the user's messages before the first reply are compared, as they may come from before the cut.
pub(crate) fn hidden_messages(history: &History, sent: &History) -> usize {
    if sent.len() >= history.len() {
        return 0;
    }
    let opening = sent.iter().take_while(|message| message.role == Role::User).count();
    let first_reply = history.len() - (sent.len() - opening);
    let is_in_place = |back: &usize| sent.get(opening - back) == history.get(first_reply - back);
    let cut = first_reply - (1..=opening).take_while(is_in_place).count();
    refused_turns(history).last().map_or(cut, |turn| turn.end.max(cut))
}

/// How many positions of `ranges` lie before `end`.
fn count_before(ranges: &[Range<usize>], end: usize) -> usize {
    ranges.iter().map(|range| range.end.min(end).saturating_sub(range.start)).sum()
}
