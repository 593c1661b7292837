//! What a turn has done so far: a fold of its steps, the same live and after a crash.

use std::sync::Arc;

use crate::{
    Block, Decision, History, Message, PendingApproval, Role, StopReason, ToolResult, ToolUse,
    context::Summary, session::format::Step,
};

pub(super) const OUTCOME_UNKNOWN: &str = "This call was interrupted after it started, so its \
    outcome is unknown. It was not run again. Check what it did before you repeat it.";
const NOT_RUN: &str = "This call was interrupted before it had any effect.";

#[derive(Clone)]
pub(crate) struct Progress {
    /// Earlier turns and this one.
    pub(super) history: History,
    pub(crate) input: Arc<Message>,
    input_at: usize,
    pub(super) summary: Option<Summary>,
    summary_is_new: bool,
    /// The latest reply's calls, until all are answered.
    pub(super) calls: Vec<Call>,
    pub(super) stop_reason: Option<StopReason>,
    pub(super) replies: u32,
    pub(super) output_retries: u32,
}

#[derive(Clone)]
pub(super) struct Call {
    pub(super) tool_use: ToolUse,
    pub(super) awaiting: Option<PendingApproval>,
    pub(super) decision: Option<Decision>,
    pub(super) started: Option<Started>,
    pub(super) result: Option<ToolResult>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Started {
    ReadOnly,
    WithSideEffects,
}

impl Progress {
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
            replies: 0,
            output_retries: 0,
        }
    }

    /// False if the step cannot follow those before it, which only a damaged journal brings.
    pub(crate) fn apply(&mut self, step: Step) -> bool {
        let between_calls = self.calls.is_empty();
        match step {
            Step::Lease(_) | Step::Start(_) | Step::Spend(_) => true,
            Step::Reply(reply) => {
                let calls = reply.message.tool_uses().map(|tool_use| Call {
                    tool_use: tool_use.clone(),
                    awaiting: None,
                    decision: None,
                    started: None,
                    result: None,
                });
                self.calls = calls.collect();
                self.replies = self.replies.saturating_add(1);
                self.stop_reason = Some(reply.stop_reason);
                self.history.push(reply.message);
                between_calls
            }
            Step::Prompt(prompt) => {
                self.output_retries += 1;
                self.history.push(prompt);
                between_calls
            }
            Step::Compaction(summary) => {
                let fits = summary.fits(&self.history);
                (self.summary, self.summary_is_new) = (Some(summary), true);
                fits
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

    fn update(&mut self, index: usize, change: impl FnOnce(&mut Call)) -> bool {
        let open = self.calls.get_mut(index).filter(|call| call.result.is_none());
        let found = open.map(change).is_some();
        if found && self.calls.iter().all(|call| call.result.is_some()) {
            let results = self.calls.drain(..).filter_map(|call| call.result);
            self.history.push(Message::new(Role::User, results.map(Block::tool_result)));
        }
        found
    }

    /// Answers each open call with an error, without running it.
    pub(super) fn refuse_calls(&mut self, why: impl Fn(&Call) -> String) {
        for (index, call) in self.calls.clone().iter().enumerate() {
            let result = ToolResult::error(&call.tool_use, why(call));
            self.update(index, |call| call.result = Some(result));
        }
    }

    /// Makes what is finished a history that any request can follow.
    pub(crate) fn interrupt(&mut self) {
        self.refuse_calls(|call| match call.started {
            Some(Started::WithSideEffects) => OUTCOME_UNKNOWN.into(),
            _ => NOT_RUN.into(),
        });
        // A paused reply can hold a server tool's call without its result.
        let paused = self.history.iter().rev().take_while(|m| m.role == Role::Assistant).count();
        if paused > 0 {
            self.history = self.history.iter().take(self.history.len() - paused).cloned().collect();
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

    pub(crate) fn new_summary(&self) -> Option<&Summary> {
        self.summary.as_ref().filter(|_| self.summary_is_new)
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
