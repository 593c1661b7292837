//! Writes a session's turn to its store: its steps to the journal, and at its end all to the log.

use super::watch::TurnWatch;
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::event::{Outcome, TurnSummary};
use crate::persist::{
    format::to_entries, journal::Recovered, lease_writer::Steps, stored_session::LeasedSession,
};
use crate::state::{open_call::Started, step::Step, turn_state::TurnState};
use crate::tool::scope::Scope;
use crate::util::sync::lock;

/// When a turn's steps are written to the journal.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Journaling {
    /// Each step is journalled before the turn goes on.
    EachStep,
    /// The steps count only while the turn is suspended, so a failure leaves nothing behind.
    OnSuspension(InJournal),
}

/// What the journal holds of a turn that is journalled only on suspension.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InJournal {
    Nothing,
    /// A suspension that still stands, because nothing has started since.
    Suspension,
    /// The steps up to an earlier suspension, marked as void unless another follows.
    Provisional,
}

impl InJournal {
    pub(super) fn after_write(provisional: bool) -> Self {
        if provisional { Self::Provisional } else { Self::Suspension }
    }
}

pub(super) struct Recorder {
    pub(super) leased: LeasedSession,
    pub(super) journaling: Journaling,
    /// The steps since the last write, once the journal holds any.
    unsaved: Vec<Step>,
    /// How many rows of the ledger are in the journal.
    saved_rows: usize,
}

impl Recorder {
    pub(super) fn new(leased: LeasedSession, scope: &Scope, journaling: Journaling) -> Self {
        Self { leased, journaling, unsaved: Vec::new(), saved_rows: lock(&scope.ledger).len() }
    }

    pub(super) fn remember(&mut self, step: &Step) {
        if self.journaling != Journaling::OnSuspension(InJournal::Nothing) {
            self.unsaved.push(step.clone());
        }
    }

    /// Writes what must be durable before the turn goes on. `starts` tells what is about to run.
    /// Every mode writes before a side effect, because a write fails if the session was taken over.
    pub(super) async fn after_steps(
        &mut self,
        starts: Option<Started>,
        state: &TurnState,
        scope: &Scope,
    ) -> Result<()> {
        let provisional = match self.journaling {
            Journaling::EachStep => false,
            Journaling::OnSuspension(InJournal::Suspension) => {
                starts.is_some() || !state.is_waiting()
            }
            _ if starts != Some(Started::WithSideEffects) => return Ok(()),
            Journaling::OnSuspension(InJournal::Provisional) => true,
            Journaling::OnSuspension(InJournal::Nothing) => {
                return self.leased.lease.append(Steps::default()).await;
            }
        };
        if let Journaling::OnSuspension(in_journal) = &mut self.journaling {
            *in_journal = InJournal::after_write(provisional);
        }
        let entries = to_entries(&self.take_unsaved(scope))?;
        self.leased.lease.append(Steps { entries, provisional }).await
    }

    /// Journals the spend of a turn that failed or was dropped, so that its resume counts it too.
    /// The lease's task makes the write before it gives the lease back.
    pub(super) fn save_last_spend(&mut self, scope: &Scope) {
        if self.journaling == Journaling::EachStep
            && let Some(spend) = self.new_spend(scope)
            && let Ok(entries) = to_entries([&spend])
        {
            drop(self.leased.lease.append(Steps { entries, provisional: false }));
        }
    }

    fn new_spend(&mut self, scope: &Scope) -> Option<Step> {
        let rows = lock(&scope.ledger).get(self.saved_rows..).unwrap_or_default().to_vec();
        self.saved_rows += rows.len();
        (!rows.is_empty()).then_some(Step::Spend(rows))
    }

    fn take_unsaved(&mut self, scope: &Scope) -> Vec<Step> {
        let mut steps = std::mem::take(&mut self.unsaved);
        steps.extend(self.new_spend(scope));
        steps
    }

    /// Suspends or commits. The commit ends in a task, so that it is reported even after a drop.
    pub(super) async fn conclude(
        mut self,
        state: &TurnState,
        scope: &Scope,
        summary: TurnSummary,
        watch: TurnWatch,
    ) -> Result<TurnSummary> {
        if summary.outcome == Outcome::Suspended {
            if self.journaling == Journaling::OnSuspension(InJournal::Nothing) {
                self.unsaved = state.steps();
            }
            let steps = self.take_unsaved(scope);
            let (reported_rows, saved_rows) = (summary.ledger.len(), self.saved_rows);
            // The turn is over, so its ledger is moved. A copy at each suspension would add up.
            let turn = move || {
                let mut ledger = std::mem::take(&mut *lock(&scope.ledger));
                ledger.truncate(saved_rows);
                Recovered { state: state.clone(), reported_rows, ledger }
            };
            return watch.finish(self.leased.suspend(steps, turn).await.map(|()| summary));
        }
        let (ledger, stop_reason) = (summary.ledger.clone(), summary.stop_reason.clone());
        let committed = self.leased.commit(summary.turn_id, state, ledger, stop_reason);
        let task = tokio::spawn(async { watch.finish(committed.await.map(|()| summary)) });
        task.await.unwrap_or_else(|fault| {
            Err(Error::new(ErrorKind::CommitUnknown, format!("the commit's task failed: {fault}")))
        })
    }
}
