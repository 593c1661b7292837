//! What a turn has done so far: a fold of its steps, the same live and after a crash.

use std::sync::Arc;

use super::{
    open_call::OpenCall, open_call::Started, step::Answered, step::Decided, step::Pause,
    step::PauseCause, step::Start, step::Step,
};
use crate::context::compaction::Summary;
use crate::data::{
    approval::DecisionRecord, approval::DeferredCall, approval::PendingApproval, block::Block,
    error::Error, error::Result, history::History, message::Message, message::Role,
    message::StopReason, message::ToolResult, message::ToolUse, summary::Outcome,
    summary::TurnSummary, usage::ModelCall, usage::Usage,
};
use crate::tool::Answers;

pub(crate) const OUTCOME_UNKNOWN: &str = "This call was interrupted after it started, so its \
    outcome is unknown. It was not run again. Check what it did before you repeat it.";
const NOT_RUN: &str = "This call was interrupted before it had any effect.";

#[derive(Clone)]
pub(crate) struct TurnState {
    /// The messages of earlier turns and of this one.
    pub(crate) history: History,
    pub(crate) start: Arc<Start>,
    input_at: usize,
    pub(crate) summary: Option<Summary>,
    summary_is_new: bool,
    /// The latest reply's calls, until all are answered.
    pub(crate) calls: Vec<OpenCall>,
    pub(crate) stop_reason: Option<StopReason>,
    /// Whether the latest reply ends the turn.
    pub(crate) is_answered: bool,
    /// Whether the server refused the request that followed the latest reply.
    pub(crate) was_refused: bool,
    pub(crate) replies: u32,
    /// How many replies have been sent back.
    pub(super) retries: u32,
    /// Whether hooks have added messages since the latest reply.
    pub(crate) has_hook_input: bool,
    /// How many calls have their results in the history.
    answered_calls: usize,
    /// The positions, among those, of the ones that started a side effect.
    pub(crate) side_effects: Vec<usize>,
    pub(crate) decisions: Vec<Arc<DecisionRecord>>,
    /// The keys of the inbox's messages that the turn has taken.
    pub(crate) keys: Vec<String>,
    /// Whether a worker's callback is to hear of the turn.
    pub(crate) notifies: bool,
    /// Why the turn is not running, unless its process died. Any further step ends the pause.
    pub(crate) pause: Option<Box<Pause>>,
    /// How many of its runs have failed since its latest reply.
    pub(crate) failures: u32,
    /// How often a worker has found that its process died.
    pub(crate) crashes: u32,
}

impl TurnState {
    pub(crate) fn new(mut history: History, summary: Option<Summary>, start: Arc<Start>) -> Self {
        let input_at = history.len();
        history.push(start.input.clone());
        history.extend(start.note.clone());
        Self {
            summary: summary.filter(|summary| summary.fits(&history)),
            keys: Vec::from_iter(start.mail.clone()),
            notifies: start.notifies,
            pause: None,
            failures: 0,
            crashes: 0,
            history,
            start,
            input_at,
            summary_is_new: false,
            calls: Vec::new(),
            stop_reason: None,
            is_answered: false,
            was_refused: false,
            replies: 0,
            retries: 0,
            has_hook_input: false,
            answered_calls: 0,
            side_effects: Vec::new(),
            decisions: Vec::new(),
        }
    }

    /// Returns false if the step cannot follow those before it, as in a damaged journal.
    pub(crate) fn apply(&mut self, step: Step) -> bool {
        let between_calls = self.calls.is_empty();
        let is_bookkeeping = matches!(step, Step::Spend(_) | Step::Reported(_));
        let was_paused = self.pause.take_if(|_| !is_bookkeeping).is_some();
        match step {
            Step::Start(_) | Step::Spend(_) | Step::Reported(_) => true,
            Step::Pause(pause) => {
                // A worker that gives up stores the last failure again.
                self.failures +=
                    u32::from(!was_paused && matches!(pause.cause, PauseCause::Failed { .. }));
                self.pause = Some(pause);
                true
            }
            Step::Attempt(_) => {
                (self.crashes, self.notifies) = (self.crashes + u32::from(!was_paused), true);
                true
            }
            Step::Reply(reply) => {
                (self.is_answered, self.was_refused) = (reply.is_final(), false);
                (self.has_hook_input, self.failures) = (false, 0);
                self.calls = reply.message.tool_uses().cloned().map(OpenCall::new).collect();
                self.replies = self.replies.saturating_add(1);
                self.stop_reason = Some(reply.stop_reason);
                self.history.push(reply.message);
                between_calls
            }
            Step::Prompt(prompt) => {
                self.is_answered = false;
                self.retries = self.retries.saturating_add(1);
                self.history.push(prompt.message);
                between_calls
            }
            Step::Input(input) => {
                self.is_answered = false;
                self.has_hook_input |= input.from_hook;
                self.notifies |= input.mail.is_some();
                self.keys.extend(input.mail);
                self.history.push(input.message);
                between_calls
            }
            Step::Compaction(summary) => {
                let fits = summary.fits(&self.history);
                (self.summary, self.summary_is_new) = (Some(summary), true);
                fits
            }
            Step::DecisionRecord(record) => {
                self.decisions.push(record);
                true
            }
            Step::Refused(_) => {
                self.was_refused = true;
                true
            }
            // Starting again uses up a sub-agent's stored steps, so no crash can replay them.
            Step::ToolStart(start) => self.update(start.call, |call| {
                (call.started, call.deferred, call.answers) =
                    (Some(Started::new(start.read_only)), None, None);
            }),
            Step::Suspend(asked) => {
                self.update(asked.call, |call| (call.asked, call.decision) = (Some(asked), None))
            }
            Step::Decide(done) => {
                self.update(done.call, |call| call.decision = Some(done.decision))
            }
            Step::Defer(wait) => self.update(wait.call, |call| call.defer(wait)),
            Step::ToolResult(done) => self.update(done.call, |call| {
                (call.result, call.deferred, call.answers) = (Some(done.result), None, None);
            }),
        }
    }

    fn update(&mut self, index: usize, change: impl FnOnce(&mut OpenCall)) -> bool {
        let open = self.calls.get_mut(index).filter(|call| call.result.is_none());
        let found = open.map(change).is_some();
        if found && self.calls.iter().all(|call| call.result.is_some()) {
            let calls = (self.answered_calls..).zip(&self.calls);
            self.side_effects
                .extend(calls.filter(|(_, call)| call.has_side_effect()).map(|(at, _)| at));
            self.answered_calls += self.calls.len();
            let results = self.calls.drain(..).filter_map(|call| call.result);
            self.history.push(Message::new(Role::User, results.map(Block::tool_result)));
        }
        found
    }

    /// An error result for each open call, which says whether it may have had an effect.
    pub(crate) fn interrupted_results(&self) -> Vec<Step> {
        let open = self.calls.iter().enumerate().filter(|(_, call)| call.result.is_none());
        let results = open.map(|(index, call)| {
            let has_effect = call.has_side_effect() || call.deferred.is_some();
            let result = ToolResult::error(
                &call.tool_use,
                if has_effect { OUTCOME_UNKNOWN } else { NOT_RUN },
            );
            // That a call never started gives nothing away, so a client may be told.
            let result = ToolResult { is_public: !has_effect, ..result };
            Step::ToolResult(Box::new(Answered { call: index, result }))
        });
        results.collect()
    }

    /// Gives each open call its result and drops a paused reply, so that the history is valid to send.
    pub(crate) fn interrupt(&mut self) {
        for result in self.interrupted_results() {
            self.apply(result);
        }
        // A paused reply can hold a server tool's call without its result.
        self.history = self.history.first(self.history.len() - self.paused_reply().count());
        if self.was_refused {
            let mut refusal = Message::new(Role::Assistant, []);
            refusal.mark_as_refusal();
            self.history.push(refusal);
        }
    }

    /// Ends the turn without a final reply.
    pub(crate) fn stop(&mut self, reason: StopReason) {
        self.was_refused = false;
        self.interrupt();
        (self.is_answered, self.stop_reason) = (true, Some(reason));
    }

    /// Ends the turn because a hook said so, perhaps for a message that must never reach a model.
    pub(crate) fn stop_for_hook(&mut self) {
        self.stop(StopReason::STOPPED);
        let is_unsent =
            |last: &Arc<Message>| last.role == Role::User && last.tool_results().next().is_none();
        if self.history.last().is_some_and(is_unsent) {
            self.history.push(Message::stop_marker());
        }
    }

    /// Whether `step` bears on what the session must know of its side effects, should the turn fail.
    pub(crate) fn concerns_side_effects(&self, step: &Step) -> bool {
        match step {
            Step::ToolStart(start) => !start.read_only,
            Step::ToolResult(done) => {
                self.calls.get(done.call).is_some_and(OpenCall::has_side_effect)
            }
            Step::Refused(_) => self.start.note.is_some() || !self.side_effects.is_empty(),
            _ => false,
        }
    }

    /// The parts so far of a reply that the server has paused, the newest first.
    pub(crate) fn paused_reply(&self) -> impl Iterator<Item = &Arc<Message>> {
        let is_paused = !self.is_answered && self.calls.is_empty();
        self.history.iter().rev().take_while(move |last| is_paused && last.role == Role::Assistant)
    }

    /// Whether the turn goes on from a caller's tool results, which are then no new message of its.
    pub(crate) fn is_continuation(&self) -> bool {
        self.start.input.tool_results().next().is_some()
    }

    pub(crate) fn output(&self) -> impl Iterator<Item = &Arc<Message>> {
        self.history.iter_from(self.input_at + 1)
    }

    /// This turn's messages, with the results that an open reply has so far.
    pub(crate) fn messages(&self) -> History {
        let first = self.input_at + usize::from(self.is_continuation());
        let mut messages: History = self.history.iter_from(first).cloned().collect();
        let results = self.calls.iter().filter_map(|call| call.result.clone());
        let results = Message::new(Role::User, results.map(Block::tool_result));
        messages.extend((!results.content.is_empty()).then_some(results));
        messages
    }

    /// The turn so far, without its text.
    pub(crate) fn summary(
        &self,
        turn_id: u64,
        outcome: Outcome,
        ledger: Vec<ModelCall>,
    ) -> TurnSummary {
        TurnSummary {
            turn_id,
            outcome,
            text: String::new(),
            messages: self.messages(),
            usage: Usage::sum(&ledger),
            ledger,
            stop_reason: self.stop_reason.clone().unwrap_or(StopReason::END_TURN),
            approval: self.approval().cloned(),
            deferred: self.deferred(),
        }
    }

    pub(crate) fn summarized_messages(&self) -> usize {
        self.summary.as_ref().map_or(0, |summary| summary.covers)
    }

    /// The summary to store with this turn. One that tells of a refused turn could never be sent.
    pub(crate) fn new_summary(&self) -> Option<&Summary> {
        let is_refused = self.history.refusals().last().is_some_and(|at| *at > self.input_at);
        let summary = self.summary.as_ref().filter(|_| self.summary_is_new);
        summary.filter(|summary| !is_refused || summary.covers <= self.input_at)
    }

    /// The one question that is shown. Any other waits behind it.
    pub(crate) fn approval(&self) -> Option<&PendingApproval> {
        self.calls.iter().find_map(OpenCall::approval)
    }

    pub(crate) fn deferred(&self) -> Vec<DeferredCall> {
        self.calls.iter().flat_map(OpenCall::deferred_calls).cloned().collect()
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.calls.iter().any(|call| call.deferred.is_some() || call.approval().is_some())
    }

    pub(crate) fn unknown_outcomes(&self) -> impl Iterator<Item = &ToolUse> {
        self.calls.iter().filter(|call| call.has_unknown_outcome()).map(|call| &call.tool_use)
    }

    /// Hands each answer to the call that waits for it. A decision on one of the turn's own calls is
    /// applied, and returned as a step to store. It fails if any answer has no open question.
    pub(crate) fn take_answers(&mut self, answers: &Answers) -> Result<Option<Step>> {
        for (id, result) in &answers.results {
            let waiting = self.calls.iter_mut().find(|call| call.takes_result(id));
            let given = waiting.map(|call| call.answers.get_or_insert_default());
            let Some(given) =
                given.filter(|given| given.results.iter().all(|(other, _)| other != id))
            else {
                return Err(Error::invalid_request(format!(
                    "no call waits for the result {id:?}; it may be answered already"
                )));
            };
            given.results.push((id.clone(), result.clone()));
        }
        let Some((id, decision)) = &answers.decision else { return Ok(None) };
        let asks = |call: &OpenCall| call.approval().is_some_and(|asked| asked.id == *id);
        let Some((index, call)) = self.calls.iter_mut().enumerate().find(|(_, call)| asks(call))
        else {
            return Err(Error::invalid_request(format!(
                "the approval {id:?} is not open; it may be decided already"
            )));
        };
        if decision.suspends() {
            return Ok(None);
        }
        if call.deferred.is_some() {
            call.answers.get_or_insert_default().decision.clone_from(&answers.decision);
            return Ok(None);
        }
        let step = Step::Decide(Box::new(Decided { call: index, decision: decision.clone() }));
        self.apply(step.clone());
        Ok(Some(step))
    }
}
