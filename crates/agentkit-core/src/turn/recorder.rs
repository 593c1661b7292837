//! Records what a turn does: applies each step to its state, journals it, and tells the reader.

use std::{collections::VecDeque, sync::Arc, time::SystemTime};

use super::control::EventSlot;
use crate::data::summary::{Outcome, TurnSummary};
use crate::data::{
    block::Block, error::Error, error::ErrorKind, error::Result, message::Message, message::Role,
};
use crate::event::{Event, InputSource};
use crate::persist::{
    export::suspend_child, format::Lane, format::result_entry, format::to_entries,
    journal::Recovered, lease_writer::Steps, leased_session::LeasedSession,
};
use crate::state::{
    step::Added, step::Feedback, step::PauseCause, step::Replied, step::Step, turn::TurnState,
};
use crate::storage::Entry;
use crate::telemetry::watch::TurnWatch;
use crate::tool::{context::Deferral, context::ToolContext, scope::Scope};
use crate::util::sync::lock;

/// Where a turn's steps go.
pub(super) enum Destination {
    /// A stateless turn keeps none, nor does any turn once it has ended.
    Nowhere,
    /// A sub-agent hands them to the call that runs it, if it is suspended.
    Caller {
        call: ToolContext,
        is_resumed: bool,
    },
    Session(LeasedSession, Journaling),
}

/// When a session's turn writes its steps.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Journaling {
    /// A resumable turn writes each step before it goes on.
    EachStep,
    /// Any other writes before and after a side effect. It marks the journal as provisional, so that
    /// a failure leaves only the knowledge of what ran.
    AroundSideEffects,
    /// Its suspension still stands, because nothing has started since. It writes each answer.
    WhileSuspended,
}

/// A step that is not written yet. Most never are, so a tool's result is not copied for it.
enum Unsaved {
    Step(Step),
    /// The result of this call of the reply with this position in the history.
    Result {
        reply: usize,
        call: usize,
    },
}

pub(super) struct Recorder {
    scope: Arc<Scope>,
    slot: Arc<EventSlot>,
    destination: Destination,
    unsaved: Vec<Unsaved>,
    /// How many rows of the ledger are in the journal.
    saved_rows: usize,
    /// Whether the turn has no reader, and so hears of steering only through the inbox.
    is_detached: bool,
    /// The events that the reader has yet to get. Those of a final reply wait here for the commit.
    events: VecDeque<Event>,
}

impl Recorder {
    /// `unsaved` are steps that the state has and the destination lacks.
    pub(super) fn new(
        scope: Arc<Scope>,
        slot: Arc<EventSlot>,
        destination: Destination,
        unsaved: Vec<Step>,
        is_detached: bool,
    ) -> Self {
        let saved_rows = lock(&scope.ledger).len();
        let unsaved = unsaved.into_iter().map(Unsaved::Step).collect();
        Self { scope, slot, destination, unsaved, saved_rows, is_detached, events: VecDeque::new() }
    }

    /// Whether a suspended turn can be stored.
    pub(super) fn can_suspend(&self) -> bool {
        !matches!(self.destination, Destination::Nowhere)
    }

    /// The inbox's messages that join the turn now. After a final reply only steering does, since any
    /// other message has an answer of its own. So does one that asks for, or follows, typed output.
    pub(super) async fn mail(&self, state: &TurnState, is_answered: bool) -> Vec<Step> {
        let Destination::Session(leased, _) = &self.destination else { return Vec::new() };
        // A turn with a reader looks only between its steps, so that a plain one costs no read.
        if !self.is_detached && (is_answered || state.replies == 0) {
            return Vec::new();
        }
        leased.mail(state, is_answered || state.start.output.is_some()).await
    }

    /// Applies, journals and emits `steps`. A final reply is stored only by the commit, so its events
    /// wait for that. Its calls are shown at once, as those of any other reply are.
    pub(super) async fn record(
        &mut self,
        state: &mut TurnState,
        steps: impl IntoIterator<Item = Step>,
    ) -> Result<()> {
        self.save(state, steps).await?;
        while let Some(event) = self
            .events
            .pop_front_if(|event| !state.is_answered || matches!(event, Event::ToolUse { .. }))
        {
            self.slot.emit(event).await;
        }
        self.events.shrink_to_fit();
        Ok(())
    }

    /// Applies `steps`, and writes what must be durable before the turn goes on. Their events wait.
    pub(super) async fn save(
        &mut self,
        state: &mut TurnState,
        steps: impl IntoIterator<Item = Step>,
    ) -> Result<()> {
        let (mut starts, mut has_side_effect) = (false, false);
        for step in steps {
            starts |= matches!(step, Step::ToolStart(_));
            has_side_effect |= state.concerns_side_effects(&step);
            self.apply(state, step);
        }
        let Destination::Session(_, journaling) = &mut self.destination else { return Ok(()) };
        match *journaling {
            _ if state.is_answered => return Ok(()),
            // The write also fails if the session was taken over, so that the side effect does not run.
            Journaling::AroundSideEffects if !has_side_effect => return Ok(()),
            Journaling::WhileSuspended if starts || !state.is_waiting() => {
                *journaling = Journaling::AroundSideEffects
            }
            _ => {}
        }
        // A write finishes even if the turn is dropped, so steered messages count as sent from its start.
        let is_resumable = *journaling == Journaling::EachStep;
        let steered = is_resumable.then(|| lock(&self.slot.inbox).take_unconfirmed());
        let written = self.write(state).await;
        if let Some(steered) = steered.filter(|_| written.is_err()) {
            lock(&self.slot.inbox).restore_unconfirmed(steered);
        }
        written
    }

    /// Applies a step that the next write or the commit stores.
    pub(super) fn apply(&mut self, state: &mut TurnState, step: Step) {
        if !matches!(&step, Step::Compaction(new) if new.only_clears(state.summary.as_ref())) {
            self.queue_events(&step);
        }
        if self.can_suspend() {
            self.unsaved.push(match &step {
                Step::ToolResult(done) => {
                    Unsaved::Result { reply: state.history.len() - 1, call: done.call }
                }
                step => Unsaved::Step(step.clone()),
            });
        }
        state.apply(step);
    }

    /// Emits the events that wait.
    pub(super) async fn emit(&mut self) {
        while let Some(event) = self.events.pop_front() {
            self.slot.emit(event).await;
        }
    }

    /// Emits a reply that fails the turn, and so is not recorded.
    pub(super) async fn emit_rejected(&mut self, reply: Replied) {
        self.queue_events(&Step::Reply(Replied { is_rejected: true, ..reply }));
        self.emit().await;
    }

    fn queue_events(&mut self, step: &Step) {
        let turn_id = self.scope.turn_id;
        let event = match step.clone() {
            Step::Reply(Replied { message, stop_reason, usage, is_rejected }) => {
                let calls = message.tool_uses().cloned();
                self.events.extend(calls.map(|tool_use| Event::ToolUse { turn_id, tool_use }));
                Event::MessageStop { turn_id, message, usage: *usage, stop_reason, is_rejected }
            }
            Step::ToolResult(answered) => {
                Event::ToolResult { turn_id, tool_result: answered.result }
            }
            Step::Input(Added { message, from_hook, .. }) => {
                let source = if from_hook { InputSource::Hook } else { InputSource::User };
                Event::Input {
                    turn_id,
                    is_public: from_hook && message.is_public(),
                    message,
                    source,
                }
            }
            Step::Prompt(Feedback { message, from_hook: true }) => {
                Event::Input { turn_id, message, source: InputSource::Retry, is_public: false }
            }
            Step::Compaction(summary) => Event::Compaction {
                turn_id,
                summarized_messages: summary.covers,
                summary: summary.text.to_string(),
            },
            // A question or a deferral has no event until the turn is suspended.
            _ => return,
        };
        self.events.push_back(event);
    }

    async fn write(&mut self, state: &TurnState) -> Result<()> {
        let entries = self.take_unsaved(state)?;
        let Destination::Session(leased, journaling) = &self.destination else { return Ok(()) };
        let provisional = *journaling == Journaling::AroundSideEffects;
        leased.lease.append(Steps { entries, provisional }).await
    }

    fn take_steps(&mut self, state: &TurnState) -> Result<Vec<Entry>> {
        let steps = std::mem::take(&mut self.unsaved).into_iter().map(|unsaved| match unsaved {
            Unsaved::Step(step) => step.to_entry(),
            Unsaved::Result { reply, call } => Ok(match state.history.get(reply + 1) {
                Some(results) => result_entry(call, results.clone(), call),
                None => {
                    let result = state.calls.get(call).and_then(|call| call.result.clone());
                    result_entry(
                        call,
                        Arc::new(Message::new(Role::User, result.map(Block::tool_result))),
                        0,
                    )
                }
            }),
        });
        steps.collect()
    }

    fn take_unsaved(&mut self, state: &TurnState) -> Result<Vec<Entry>> {
        let mut steps = self.take_steps(state)?;
        steps.extend(to_entries(&self.new_spend())?);
        Ok(steps)
    }

    fn new_spend(&mut self) -> Option<Step> {
        let rows = lock(&self.scope.ledger).get(self.saved_rows..).unwrap_or_default().to_vec();
        self.saved_rows += rows.len();
        (!rows.is_empty()).then_some(Step::Spend(rows))
    }

    /// Ends a turn that failed or was dropped. A resumable one journals why, and its spend, so that its
    /// resume counts that too. The lease's task makes the write before it gives the lease back.
    pub(super) fn abandon(&mut self, error: &Error) -> Option<LeasedSession> {
        let Destination::Session(leased, journaling) =
            std::mem::replace(&mut self.destination, Destination::Nowhere)
        else {
            return None;
        };
        let cause = match error.kind() {
            ErrorKind::Cancelled if self.slot.must_park() => PauseCause::Parked,
            kind => PauseCause::Failed {
                error: error.clone(),
                retryable: error.is_retryable() || kind == ErrorKind::Store,
            },
        };
        if journaling == Journaling::EachStep
            && let Ok(entries) =
                to_entries(self.new_spend().iter().chain([&Step::pause(cause, SystemTime::now())]))
        {
            drop(leased.lease.append(Steps { entries, provisional: false }));
        }
        Some(leased)
    }

    /// Suspends or commits, and queues the turn's last events.
    pub(super) async fn conclude(
        &mut self,
        state: &mut TurnState,
        summary: TurnSummary,
        watch: TurnWatch,
    ) -> Result<TurnSummary> {
        let is_suspended = summary.outcome == Outcome::Suspended;
        // A resume that only asks again must not move the time from which the turn has waited.
        let has_waited =
            state.pause.as_ref().is_some_and(|pause| matches!(pause.cause, PauseCause::Suspended));
        if is_suspended && !has_waited && matches!(self.destination, Destination::Session(..)) {
            self.apply(state, Step::pause(PauseCause::Suspended, SystemTime::now()));
        }
        let summary = match std::mem::replace(&mut self.destination, Destination::Nowhere) {
            Destination::Caller { call, is_resumed } if is_suspended => {
                let child = self.take_steps(state).and_then(|steps| {
                    suspend_child(&self.scope.agent_id, state, &steps, is_resumed)
                });
                let left = child
                    .map(|child| *lock(&call.0.deferral) = Some(Box::new(Deferral::Child(child))));
                watch.finish(left.map(|()| summary))
            }
            Destination::Session(leased, _) if is_suspended => {
                let (steps, reported_rows) = (self.take_unsaved(state), summary.ledger.len());
                // The turn is over, so its ledger and its calls are moved. A copy at each suspension would add up.
                let turn = || {
                    let mut ledger = std::mem::take(&mut *lock(&self.scope.ledger));
                    ledger.truncate(self.saved_rows);
                    let (calls, mut kept) = (std::mem::take(&mut state.calls), state.clone());
                    kept.calls = calls;
                    Recovered { state: kept, reported_rows, ledger }
                };
                let suspended = async { leased.suspend(steps?, turn).await };
                watch.finish(suspended.await.map(|()| summary))
            }
            Destination::Session(leased, _) => {
                let committed =
                    leased.commit(state, summary.ledger.clone(), summary.stop_reason.clone());
                // The commit ends in a task, so that it is reported even after a drop.
                let task = tokio::spawn(async { watch.finish(committed.await.map(|()| summary)) });
                task.await.unwrap_or_else(|fault| {
                    Err(Error::new(
                        ErrorKind::CommitUnknown,
                        format!("the commit's task failed: {fault}"),
                    ))
                })
            }
            _ => watch.finish(Ok(summary)),
        }?;
        self.queue_last_events(&summary);
        Ok(summary)
    }

    fn queue_last_events(&mut self, summary: &TurnSummary) {
        let TurnSummary { turn_id, outcome, usage, .. } = *summary;
        self.events.extend(summary.deferred.iter().cloned().map(|call| Event::ToolDeferred {
            turn_id,
            deferred_id: call.id,
            tool_use: call.tool_use,
            payload: Box::new(call.payload),
            agent_path: call.agent_path,
            user_may_answer: call.user_may_answer,
        }));
        self.events.extend(summary.approval.clone().map(|approval| Event::ApprovalRequest {
            turn_id,
            approval_id: approval.id,
            tool_use: approval.tool_use,
            agent_path: approval.agent_path,
            user_may_decide: approval.user_may_decide,
            preview: approval.preview,
        }));
        self.events.push_back(Event::TurnEnd { turn_id, outcome, usage });
    }
}
