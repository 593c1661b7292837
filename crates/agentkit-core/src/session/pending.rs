//! Unfinished turns: looking at one, and resuming, keeping or discarding it.

use std::{any::Any, time::Duration};

use super::{Journal, Log, Recovered, Session};
use crate::{
    Decision, Error, EventStream, History, PendingApproval, Result, StopReason, ToolUse, Usage,
    store::Edit, tool::Extensions, turn::Input,
};

/// A turn that is in the journal but not committed: suspended for approval, or resumable and
/// running or broken off.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PendingTurn {
    /// Its number.
    pub turn_id: u64,
    /// Its input, its replies, and the results that have come so far.
    pub messages: History,
    /// The call that waits for a decision.
    pub approval: Option<PendingApproval>,
    /// Calls with side effects that started and have no result. They never run again.
    pub unknown_outcomes: Vec<ToolUse>,
    /// What its journalled model calls reported.
    pub usage: Usage,
    /// How much longer its lease lasts, if it is running or its process has just died.
    pub leased_for: Option<Duration>,
}

/// How to go on with a pending turn; see [`Session::resume_turn`].
#[derive(Clone, Debug, Default)]
pub struct Resume {
    pub(crate) decision: Option<(String, Decision)>,
    pub(crate) wait: Duration,
    pub(crate) extensions: Extensions,
}

impl Resume {
    /// Goes on with no decision. A suspended turn then only asks its question again.
    pub fn new() -> Self {
        Self::default()
    }

    /// Answers the question with this [id](PendingApproval).
    #[must_use]
    pub fn decide(self, approval_id: impl Into<String>, decision: Decision) -> Self {
        Self { decision: Some((approval_id.into(), decision)), ..self }
    }

    /// Waits up to this long for a lease to end, as a dead process's does, rather than failing
    /// with `TurnInProgress` at once.
    #[must_use]
    pub fn wait_for_lease(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Adds a value for tools, as [`Query::context`](crate::Query::context) does. Those of the
    /// original query were not stored.
    #[must_use]
    pub fn context(mut self, value: impl Any + Send + Sync) -> Self {
        self.extensions.insert(value);
        self
    }
}

impl Session {
    /// The unfinished turn, if there is one.
    pub async fn pending(&self) -> Result<Option<PendingTurn>> {
        self.view(|log, journal| {
            let Some(Recovered { progress, ledger, .. }) = journal.recover(log)? else {
                return Ok(None);
            };
            Ok(Some(PendingTurn {
                turn_id: log.next_turn_id(),
                messages: progress.messages(),
                approval: progress.awaited().map(|(_, approval)| approval.clone()),
                unknown_outcomes: progress.unknown_outcomes().cloned().collect(),
                usage: Usage::sum(&ledger),
                leased_for: journal.held_for()?,
            }))
        })
        .await
    }

    /// Goes on with the pending turn, from any process. Finished results are reused. A call that
    /// started and did not finish runs again only if it is read-only; otherwise the model is told
    /// that its outcome is unknown. The stream has the events from here on.
    ///
    /// # Errors
    /// As [`stream`](Self::stream); `InvalidRequest` if no turn is pending, or if the decision
    /// names a question that is not open.
    pub fn resume_turn(&self, resume: Resume) -> EventStream {
        self.launch(Input::Resume(resume))
    }

    /// Commits what the pending turn has finished, with the stop reason `interrupted`. Each call
    /// without a result gets an error result that says whether it had started. Nothing runs.
    ///
    /// # Errors
    /// `TurnInProgress`; `InvalidRequest` if no turn is pending; `Conflict`; `CommitUnknown`.
    pub async fn keep_pending(&self) -> Result<()> {
        let prepare = |log: &Log, journal: &Journal| {
            Ok(((log.next_turn_id(), self.require_pending(log, journal)?), Some(Vec::new())))
        };
        let ((turn_id, Recovered { mut progress, ledger, .. }), held) = self.take(prepare).await?;
        progress.interrupt();
        held.commit(turn_id, &progress, ledger, StopReason::INTERRUPTED).await
    }

    /// Forgets the pending turn, if there is one. What its tools did is not undone.
    ///
    /// # Errors
    /// `TurnInProgress`.
    pub async fn discard_pending(&self) -> Result<()> {
        self.change(|_, _| Ok((Edit::Keep, Edit::Replace(Vec::new())))).await
    }

    pub(crate) fn require_pending(&self, log: &Log, journal: &Journal) -> Result<Recovered> {
        let none = || Error::invalid_request(format!("{} has no pending turn", self.0.key));
        journal.recover(log)?.ok_or_else(none)
    }
}
