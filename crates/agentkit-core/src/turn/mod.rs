//! The loop, which serves stateless calls and sessions alike. Read [`Turn::run_to_end`] first.

mod ask;
pub(crate) mod config;
pub(crate) mod instructions;
pub(crate) mod launch;
mod model;
mod recorder;
mod reply;
pub(crate) mod resume;
mod running;
mod slot;
pub(crate) mod stream;
mod summary;
mod tools;
#[cfg(feature = "json-schema")]
pub(crate) mod typed;
mod view;
mod watch;

use crate::data::{approval::PendingApproval, error::Result, message::StopReason, usage::Usage};
use crate::event::{Event, Outcome, TurnSummary};
use crate::state::next::Action;
use crate::turn::{launch::Launch, running::Turn, watch::TurnWatch};

/// Runs a turn from its lease to its commit.
async fn run(launch: Box<Launch>) -> Result<TurnSummary> {
    // The turn is declared last, so a drop ends its model and tool calls before it is reported.
    let mut watch = launch.watch();
    let mut turn = match Box::pin(launch.begin(&mut watch)).await {
        Ok(turn) => turn,
        Err(error) => return Err(watch.fail(error)),
    };
    let outcome = turn.run_to_end().await;
    Box::pin(turn.conclude(outcome, watch)).await
}

impl Turn {
    // Every open stream pays for the size of this future, so all but the model call is boxed.
    async fn run_to_end(&mut self) -> Result<Outcome> {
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
        let outcome = match outcome {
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
            approval: self.state.awaited().map(|(_, approval)| approval.clone()),
        };
        if let Err(error) = self.slot.begin_commit() {
            return Err(watch.fail(error));
        }
        let summary = match self.recorder.take() {
            Some(recorder) => recorder.conclude(&self.state, &self.scope, summary, watch).await?,
            None => watch.finish(Ok(summary))?,
        };
        self.succeeded = true;
        let mut events = std::mem::take(&mut self.after_commit);
        if let Some(PendingApproval { id, tool_use }) = summary.approval.clone() {
            events.push(Event::ApprovalRequest { turn_id, approval_id: id, tool_use });
        }
        events.push(Event::TurnEnd { turn_id, outcome, usage: summary.usage });
        for event in events {
            self.slot.emit(event).await;
        }
        Ok(summary)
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
        assert!(sizes.0 <= 1024 && sizes.1 <= 1024, "{sizes:?}");
    }
}
