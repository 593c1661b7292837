//! The loop, which serves stateless calls and sessions alike. Read [`Turn::run_to_end`] first.

pub(crate) mod compact;
pub(crate) mod config;
pub(crate) mod control;
#[cfg(feature = "detached")]
mod detach;
mod model;
mod offers;
mod recorder;
pub(crate) mod resume;
pub(crate) mod start;
pub(crate) mod stream;
mod tools;
#[cfg(feature = "json-schema")]
pub(crate) mod typed;

use std::{pin::pin, sync::Arc};

use self::{control::EventSlot, model::ModelCaller, recorder::Recorder, tools::ToolRunner};
use crate::context::refusal::cancelled_reply;
use crate::data::summary::{Outcome, TurnSummary};
use crate::data::{error::Error, error::ErrorKind, error::Result, message::StopReason};
use crate::state::{next::Action, next::Rules, step::Replied, step::Step, turn::TurnState};
use crate::telemetry::watch::TurnWatch;
use crate::tool::scope::Scope;
use crate::util::sync::lock;

/// A turn that has begun.
struct Turn {
    state: TurnState,
    rules: Rules,
    model: ModelCaller,
    tools: ToolRunner,
    recorder: Recorder,
    scope: Arc<Scope>,
    slot: Arc<EventSlot>,
    /// Whether it has been committed or suspended.
    is_concluded: bool,
}

impl Turn {
    /// Runs the turn to its commit, or until its reader asks it to stop.
    async fn run(&mut self) -> Result<Outcome> {
        let slot = self.slot.clone();
        let outcome = slot.unless_stopped(pin!(self.run_to_end())).await;
        outcome.unwrap_or_else(|| Ok(self.keep_what_was_done()))
    }

    // Every open stream pays for the size of this future, so all but the model call is boxed.
    async fn run_to_end(&mut self) -> Result<Outcome> {
        let Self { state, rules, model, tools, recorder, slot, .. } = self;
        if !recorder.can_suspend() && self.scope.hooks.is_some() {
            Box::pin(tools.rewrite_given_results(state, rules)).await?;
        }
        if matches!(state.next(rules), Action::RunTools(_)) {
            // A resumed turn needs the tools that its open reply was offered.
            Box::pin(model.offer_tools(state, rules)).await?;
        }
        loop {
            match state.next(rules) {
                Action::CallModel | Action::RunTools(_)
                    if state.start.resumable && slot.must_park() =>
                {
                    return Err(Error::new(
                        ErrorKind::Cancelled,
                        "the turn is parked, since its process shuts down",
                    ));
                }
                Action::CallModel => model.reply(state, rules, recorder).await?,
                Action::RunTools(calls) => {
                    Box::pin(tools.run(calls, state, rules, recorder)).await?
                }
                Action::Suspend => return Ok(Outcome::Suspended),
                Action::Commit => return Ok(Outcome::Completed),
                Action::Fail(error) => return Err(error),
            }
        }
    }

    /// Makes history of a turn whose loop was dropped at one of its waits.
    fn keep_what_was_done(&mut self) -> Outcome {
        if self.state.is_answered {
            return Outcome::Completed;
        }
        for result in self.state.interrupted_results() {
            self.recorder.apply(&mut self.state, result);
        }
        self.state.stop(StopReason::CANCELLED);
        let text = self
            .slot
            .stop
            .get()
            .filter(|text| self.model.may_keep_partial_text() && !text.trim().is_empty());
        if let Some(text) = text {
            let (message, stop_reason) = (Arc::new(cancelled_reply(text)), StopReason::CANCELLED);
            let reply = Replied { message, stop_reason, usage: Box::default(), is_rejected: false };
            self.recorder.apply(&mut self.state, Step::Reply(reply));
        }
        Outcome::Cancelled
    }

    /// Commits, suspends or releases, and only then tells the reader.
    async fn conclude(
        mut self: Box<Self>,
        outcome: Result<Outcome>,
        watch: TurnWatch,
    ) -> Result<TurnSummary> {
        lock(&self.slot.inbox).close();
        let outcome = match outcome.and_then(|outcome| self.slot.begin_commit().map(|()| outcome)) {
            Ok(outcome) => outcome,
            Err(error) => {
                let error = watch.fail(error);
                if let Some(leased) = self.recorder.abandon(&error) {
                    leased.lease.release().await;
                }
                return Err(error);
            }
        };
        let summary = self.state.summary(self.scope.turn_id, outcome, self.scope.ledger());
        let summary = self.recorder.conclude(&mut self.state, summary, watch).await?;
        self.is_concluded = true;
        self.recorder.emit().await;
        Ok(summary)
    }
}

/// A turn that failed or was cancelled leaves its spend in the journal, and its messages for its error.
impl Drop for Turn {
    fn drop(&mut self) {
        if !self.is_concluded {
            self.recorder.abandon(&Error::cancelled());
            self.state.interrupt();
            let _ = self.slot.messages.set(self.state.messages());
        }
    }
}
