//! Writes a session's turn down: each step if it is resumable, and all of it at its end.

use super::{Progress, Turn, TurnWatch};
use crate::{
    Error, ErrorKind, Result, TurnSummary,
    session::{
        Held,
        format::{Step, to_entries},
    },
    sync::lock,
    tool::Scope,
};

pub(super) struct Recorder {
    pub(super) held: Held,
    mode: Mode,
    /// Steps that are not in the journal yet.
    unsaved: Vec<Step>,
    /// How many rows of the ledger are in the journal, or among `unsaved`.
    saved_rows: usize,
}

#[derive(PartialEq)]
enum Mode {
    /// Each step is journalled before the turn goes on.
    Durable,
    /// Steps are remembered, and journalled only if an approver suspends the turn.
    OnSuspension,
    /// Only the commit is written.
    CommitOnly,
}

impl Recorder {
    /// `steps` are those so far, which the journal already has if the turn is `durable`.
    pub(super) fn new(
        held: Held,
        turn: &Turn,
        durable: bool,
        steps: impl FnOnce() -> Vec<Step>,
    ) -> Self {
        let (mode, unsaved) = match (durable, turn.reviewed) {
            (true, _) => (Mode::Durable, Vec::new()),
            (false, true) => (Mode::OnSuspension, steps()),
            (false, false) => (Mode::CommitOnly, Vec::new()),
        };
        Self { held, mode, unsaved, saved_rows: lock(&turn.scope.ledger).len() }
    }

    async fn save(&mut self, scope: &Scope) -> Result<()> {
        let rows = lock(&scope.ledger).get(self.saved_rows..).unwrap_or_default().to_vec();
        self.saved_rows += rows.len();
        self.unsaved.extend((!rows.is_empty()).then_some(Step::Spend(rows)));
        let steps = std::mem::take(&mut self.unsaved);
        self.held.lease.append(to_entries(&steps)?).await
    }

    /// Suspends or commits. The commit ends in a task, so that it is reported even after a drop.
    pub(super) async fn conclude(
        mut self,
        progress: &Progress,
        scope: &Scope,
        summary: TurnSummary,
        watch: TurnWatch,
    ) -> Result<TurnSummary> {
        if summary.approval.is_some() {
            let saved = self.save(scope).await;
            let summary = watch.finish(saved.map(|()| summary));
            self.held.lease.release().await;
            return summary;
        }
        let (ledger, stop_reason) = (summary.ledger.clone(), summary.stop_reason.clone());
        let committed = self.held.commit(summary.turn_id, progress, ledger, stop_reason);
        let task = tokio::spawn(async { watch.finish(committed.await.map(|()| summary)) });
        task.await.unwrap_or_else(|fault| {
            Err(Error::new(ErrorKind::CommitUnknown, format!("the commit's task failed: {fault}")))
        })
    }
}

impl Turn {
    /// Takes steps, and for a resumable turn makes them durable.
    pub(super) async fn record(&mut self, steps: impl IntoIterator<Item = Step>) -> Result<()> {
        for step in steps {
            if let Some(recorder) = self.recorder.as_mut().filter(|r| r.mode != Mode::CommitOnly) {
                recorder.unsaved.push(step.clone());
            }
            self.progress.apply(step);
        }
        match &mut self.recorder {
            Some(recorder) if recorder.mode == Mode::Durable => recorder.save(&self.scope).await,
            _ => Ok(()),
        }
    }

    /// Fails if the session was taken over. A resumable turn's `record` has just proved it was not.
    pub(super) async fn prove_lease(&mut self) -> Result<()> {
        match &self.recorder {
            Some(Recorder { held, mode, .. }) if *mode != Mode::Durable => {
                held.lease.append(Vec::new()).await
            }
            _ => Ok(()),
        }
    }
}
