//! The loop, which serves stateless calls and sessions alike. Read [`Turn::run_to_end`] first.

mod ask;
pub(crate) mod config;
mod detach;
pub(crate) mod handle;
mod inbox;
pub(crate) mod instructions;
mod job;
pub(crate) mod launch;
mod model;
mod overflow;
mod prepare;
mod recorder;
mod reply;
pub(crate) mod resume;
mod review;
mod running;
mod slot;
mod stop;
pub(crate) mod stream;
mod summary;
mod time_limit;
mod tools;
#[cfg(feature = "json-schema")]
pub(crate) mod typed;
#[cfg(feature = "json-schema")]
mod validator;
mod view;
mod view_state;
mod watch;

use crate::data::{
    approval::DeferredCall, approval::PendingApproval, error::Result, message::StopReason,
    usage::Usage,
};
use crate::event::{Event, Outcome, TurnSummary};
use crate::persist::child;
use crate::state::next::Action;
use crate::tool::context::Deferral;
use crate::turn::{launch::Launch, running::Turn, watch::TurnWatch};
use crate::util::sync::lock;

/// Runs a turn from its lease to its commit.
async fn run(launch: Box<Launch>) -> Result<TurnSummary> {
    // The turn is declared last, so a drop ends its model and tool calls before it is reported.
    let mut watch = launch.watch();
    let mut turn = match Box::pin(launch.begin(&mut watch)).await {
        Ok(turn) => turn,
        Err(error) => return Err(watch.fail(error)),
    };
    let slot = turn.slot.clone();
    let outcome = slot.unless_stopped(std::pin::pin!(turn.run_to_end())).await;
    let outcome = outcome.unwrap_or_else(|| Ok(turn.keep_what_was_done()));
    Box::pin(turn.conclude(outcome, watch)).await
}

impl Turn {
    // Every open stream pays for the size of this future, so all but the model call is boxed.
    async fn run_to_end(&mut self) -> Result<Outcome> {
        if self.hooked.is_some() && matches!(self.state.next(&self.rules), Action::RunTools(_)) {
            // A resumed turn needs the tools that its open reply was offered.
            Box::pin(self.offer_tools()).await?;
        }
        loop {
            match self.state.next(&self.rules) {
                Action::CallModel => self.next_reply().await?,
                Action::RunTools(batch) => Box::pin(self.run_tools(batch)).await?,
                Action::Suspend => return Ok(Outcome::Suspended),
                Action::Commit => return Ok(Outcome::Completed),
                Action::Fail(error) => return Err(error),
            }
        }
    }

    /// Commits, suspends or releases, and only then tells the reader.
    async fn conclude(
        mut self: Box<Self>,
        outcome: Result<Outcome>,
        watch: TurnWatch,
    ) -> Result<TurnSummary> {
        lock(&self.slot.inbox).is_closed = true;
        let outcome = match outcome.and_then(|outcome| self.tell_caller(outcome)) {
            Ok(outcome) => outcome,
            Err(error) => {
                let error = watch.fail(error);
                if let Some(mut recorder) = self.recorder.take() {
                    recorder.save_last_spend(&self.scope);
                    recorder.leased.lease.release().await;
                }
                return Err(error);
            }
        };
        let (turn_id, ledger) = (self.scope.turn_id, self.scope.ledger());
        let summary = TurnSummary {
            turn_id,
            outcome,
            text: String::new(),
            messages: self.state.messages(),
            usage: Usage::sum(&ledger),
            ledger,
            stop_reason: self.state.stop_reason.clone().unwrap_or(StopReason::END_TURN),
            approval: self.state.approval().cloned(),
            deferred: self.state.deferred(),
        };
        if let Err(error) = self.slot.begin_commit() {
            return Err(watch.fail(error));
        }
        let summary = match self.recorder.take() {
            Some(recorder) => recorder.conclude(&self.state, &self.scope, summary, watch).await?,
            None => watch.finish(Ok(summary))?,
        };
        self.is_under_way = false;
        let events = &mut self.unreported;
        for DeferredCall { id, tool_use, payload, agent_path } in summary.deferred.clone() {
            let payload = Box::new(payload);
            events.push_back(Event::ToolDeferred {
                turn_id,
                deferred_id: id,
                tool_use,
                payload,
                agent_path,
            });
        }
        if let Some(PendingApproval { id, tool_use, agent_path }) = summary.approval.clone() {
            events.push_back(Event::ApprovalRequest {
                turn_id,
                approval_id: id,
                tool_use,
                agent_path,
            });
        }
        events.push_back(Event::TurnEnd { turn_id, outcome, usage: summary.usage });
        self.report().await;
        Ok(summary)
    }

    /// A sub-agent that is suspended leaves its steps with the call that runs it, to be stored there.
    fn tell_caller(&self, outcome: Outcome) -> Result<Outcome> {
        if let Some(caller) = self.caller.as_ref().filter(|_| outcome == Outcome::Suspended) {
            let child = child::suspend(&self.scope.agent_id, &self.state)?;
            *lock(&caller.0.deferral) = Some(Box::new(Deferral::Child(child)));
        }
        Ok(outcome)
    }
}

#[cfg(test)]
mod tests {
    fn size_of_result<A, F>(_: fn(A) -> F) -> usize {
        size_of::<F>()
    }

    /// Every open stream pays for these.
    #[test]
    fn a_running_turn_stays_small() {
        let sizes = (size_of_result(super::run), size_of::<super::Turn>());
        assert!(sizes.0 <= 576 && sizes.1 <= 864, "{sizes:?}");
    }
}
