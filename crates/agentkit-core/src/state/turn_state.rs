//! What a turn has done so far: a fold of its steps, the same live and after a crash.

use std::sync::Arc;

use super::step::Step;
use crate::context::compaction::Summary;
use crate::data::{
    approval::Decision, approval::PendingApproval, history::History, message::Block,
    message::Message, message::Role, message::StopReason, message::ToolResult, message::ToolUse,
};

pub(crate) const OUTCOME_UNKNOWN: &str = "This call was interrupted after it started, so its \
    outcome is unknown. It was not run again. Check what it did before you repeat it.";
const NOT_RUN: &str = "This call was interrupted before it had any effect.";

#[derive(Clone)]
pub(crate) struct TurnState {
    /// The messages of earlier turns and of this one.
    pub(crate) history: History,
    pub(crate) input: Arc<Message>,
    input_at: usize,
    pub(crate) summary: Option<Summary>,
    summary_is_new: bool,
    /// The latest reply's calls, until all are answered.
    pub(crate) calls: Vec<OpenCall>,
    pub(crate) stop_reason: Option<StopReason>,
    /// Whether the latest reply ends the turn.
    pub(crate) is_answered: bool,
    /// Whether the server refused the request that followed the latest reply.
    was_refused: bool,
    pub(crate) replies: u32,
    pub(crate) output_retries: u32,
}

#[derive(Clone)]
pub(crate) struct OpenCall {
    pub(crate) tool_use: ToolUse,
    pub(crate) awaiting: Option<PendingApproval>,
    pub(crate) decision: Option<Decision>,
    pub(crate) started: Option<Started>,
    pub(crate) result: Option<ToolResult>,
}

impl OpenCall {
    fn new(tool_use: ToolUse) -> Self {
        Self { tool_use, awaiting: None, decision: None, started: None, result: None }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Started {
    ReadOnly,
    WithSideEffects,
}

impl TurnState {
    pub(crate) fn new(
        mut history: History,
        summary: Option<Summary>,
        input: &Arc<Message>,
    ) -> Self {
        let input_at = history.len();
        history.push(input.clone());
        Self {
            summary: summary.filter(|summary| summary.fits(&history)),
            history,
            input: input.clone(),
            input_at,
            summary_is_new: false,
            calls: Vec::new(),
            stop_reason: None,
            is_answered: false,
            was_refused: false,
            replies: 0,
            output_retries: 0,
        }
    }

    /// Returns false if the step cannot follow those before it, as in a damaged journal.
    pub(crate) fn apply(&mut self, step: Step) -> bool {
        let between_calls = self.calls.is_empty();
        match step {
            Step::Start(_) | Step::Spend(_) | Step::Reported(_) => true,
            Step::Reply(reply) => {
                (self.is_answered, self.was_refused) = (reply.is_final(), false);
                self.calls = reply.message.tool_uses().cloned().map(OpenCall::new).collect();
                self.replies = self.replies.saturating_add(1);
                self.stop_reason = Some(reply.stop_reason);
                self.history.push(reply.message);
                between_calls
            }
            Step::Prompt(prompt) => {
                (self.is_answered, self.output_retries) = (false, self.output_retries + 1);
                self.history.push(prompt);
                between_calls
            }
            Step::Compaction(summary) => {
                let fits = summary.fits(&self.history);
                (self.summary, self.summary_is_new) = (Some(summary), true);
                fits
            }
            Step::Refused(_) => {
                self.was_refused = true;
                true
            }
            Step::ToolStart(start) => self.update(start.call, |call| {
                call.started = Some(if start.read_only {
                    Started::ReadOnly
                } else {
                    Started::WithSideEffects
                });
            }),
            Step::Suspend(ask) => self.update(ask.call, |call| call.awaiting = Some(ask.approval)),
            Step::Decide(answer) => self.update(answer.call, |call| {
                (call.awaiting, call.decision) = (None, Some(answer.decision));
            }),
            Step::ToolResult(done) => {
                self.update(done.call, |call| call.result = Some(done.result))
            }
        }
    }

    fn update(&mut self, index: usize, change: impl FnOnce(&mut OpenCall)) -> bool {
        let open = self.calls.get_mut(index).filter(|call| call.result.is_none());
        let found = open.map(change).is_some();
        if found && self.calls.iter().all(|call| call.result.is_some()) {
            let results = self.calls.drain(..).filter_map(|call| call.result);
            self.history.push(Message::new(Role::User, results.map(Block::tool_result)));
        }
        found
    }

    /// Gives each open call an error result and drops a paused reply, so that the history is valid
    /// to send.
    pub(crate) fn interrupt(&mut self) {
        for (index, call) in self.calls.clone().iter().enumerate() {
            let has_effect = call.started == Some(Started::WithSideEffects);
            let why = if has_effect { OUTCOME_UNKNOWN } else { NOT_RUN };
            self.update(index, |call| call.result = Some(ToolResult::error(&call.tool_use, why)));
        }
        // A paused reply can hold a server tool's call without its result.
        let this_turn = self.history.iter().rev().take(self.history.len() - self.input_at);
        let paused = this_turn.take_while(|message| message.role == Role::Assistant).count();
        if paused > 0 && !self.is_answered {
            self.history = self.history.iter().take(self.history.len() - paused).cloned().collect();
        }
        if self.was_refused {
            let mut refusal = Message::new(Role::Assistant, []);
            refusal.mark_as_refusal();
            self.history.push(refusal);
        }
    }

    pub(crate) fn output(&self) -> impl Iterator<Item = &Arc<Message>> {
        self.history.iter_from(self.input_at + 1)
    }

    /// This turn's messages, with the results that an open reply has so far.
    pub(crate) fn messages(&self) -> History {
        let mut messages: History = self.history.iter_from(self.input_at).cloned().collect();
        let results = self.calls.iter().filter_map(|call| call.result.clone());
        let results = Message::new(Role::User, results.map(Block::tool_result));
        messages.extend((!results.content.is_empty()).then_some(results));
        messages
    }

    /// The summary to store with this turn. One that tells of a refused turn could never be sent.
    pub(crate) fn new_summary(&self) -> Option<&Summary> {
        let is_refused = self.history.refusals().last().is_some_and(|at| *at > self.input_at);
        let summary = self.summary.as_ref().filter(|_| self.summary_is_new);
        summary.filter(|summary| !is_refused || summary.covers <= self.input_at)
    }

    pub(crate) fn awaited(&self) -> Option<(usize, &PendingApproval)> {
        self.calls
            .iter()
            .enumerate()
            .find_map(|(index, call)| Some((index, call.awaiting.as_ref()?)))
    }

    pub(crate) fn unknown_outcomes(&self) -> impl Iterator<Item = &ToolUse> {
        let open = self.calls.iter().filter(|call| call.result.is_none());
        open.filter(|call| call.started == Some(Started::WithSideEffects))
            .map(|call| &call.tool_use)
    }
}
