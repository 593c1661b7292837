//! Writes a session's turn to its store: its steps to the journal, and at its end all to the log.

use super::watch::TurnWatch;
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::event::TurnSummary;
use crate::persist::{format::to_entries, stored_session::LeasedSession};
use crate::state::{step::Step, turn_state::TurnState};
use crate::tool::scope::Scope;
use crate::util::sync::lock;

/// When a turn's steps are written to the journal.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Journaling {
    /// Each step is journalled before the turn goes on.
    EachStep,
    /// The steps are journalled only if the turn is suspended.
    OnSuspension,
}

pub(super) struct Recorder {
    pub(super) leased: LeasedSession,
    journaling: Journaling,
    /// The steps that are not in the journal yet.
    unsaved: Vec<Step>,
    /// How many rows of the ledger are in the journal, or among `unsaved`.
    saved_rows: usize,
}

impl Recorder {
    /// `steps` are those so far, which the journal already has if it gets each step.
    pub(super) fn new(
        leased: LeasedSession,
        scope: &Scope,
        journaling: Journaling,
        steps: Vec<Step>,
    ) -> Self {
        let unsaved = if journaling == Journaling::EachStep { Vec::new() } else { steps };
        Self { leased, journaling, unsaved, saved_rows: lock(&scope.ledger).len() }
    }

    pub(super) fn remember(&mut self, step: &Step) {
        self.unsaved.push(step.clone());
    }

    pub(super) async fn after_step(&mut self, scope: &Scope) -> Result<()> {
        match self.journaling {
            Journaling::EachStep => self.save(scope).await,
            Journaling::OnSuspension => Ok(()),
        }
    }

    /// Fails if the session was taken over. A turn that journals each step skips this check,
    /// because its next journal write fails in that case.
    pub(super) async fn check_lease(&self) -> Result<()> {
        match self.journaling {
            Journaling::EachStep => Ok(()),
            Journaling::OnSuspension => self.leased.lease.append(Vec::new()).await,
        }
    }

    /// Journals the spend of a turn that failed or was dropped, so that its resume counts it too.
    /// The lease's task makes the write before it gives the lease back.
    pub(super) fn save_last_spend(&mut self, scope: &Scope) {
        if self.journaling == Journaling::EachStep
            && let Some(spend) = self.new_spend(scope)
            && let Ok(entries) = to_entries([&spend])
        {
            drop(self.leased.lease.append(entries));
        }
    }

    fn new_spend(&mut self, scope: &Scope) -> Option<Step> {
        let rows = lock(&scope.ledger).get(self.saved_rows..).unwrap_or_default().to_vec();
        self.saved_rows += rows.len();
        (!rows.is_empty()).then_some(Step::Spend(rows))
    }

    async fn save(&mut self, scope: &Scope) -> Result<()> {
        let spend = self.new_spend(scope);
        self.unsaved.extend(spend);
        let steps = std::mem::take(&mut self.unsaved);
        self.leased.lease.append(to_entries(&steps)?).await
    }

    /// Suspends or commits. The commit ends in a task, so that it is reported even after a drop.
    pub(super) async fn conclude(
        mut self,
        state: &TurnState,
        scope: &Scope,
        summary: TurnSummary,
        watch: TurnWatch,
    ) -> Result<TurnSummary> {
        if summary.approval.is_some() {
            let saved = self.save(scope).await;
            let summary = watch.finish(saved.map(|()| summary));
            self.leased.lease.release().await;
            return summary;
        }
        let (ledger, stop_reason) = (summary.ledger.clone(), summary.stop_reason.clone());
        let committed = self.leased.commit(summary.turn_id, state, ledger, stop_reason);
        let task = tokio::spawn(async { watch.finish(committed.await.map(|()| summary)) });
        task.await.unwrap_or_else(|fault| {
            Err(Error::new(ErrorKind::CommitUnknown, format!("the commit's task failed: {fault}")))
        })
    }
}
