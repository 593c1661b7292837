//! Unfinished turns: looking at one, and committing what it has done.

use std::{sync::Arc, time::Duration};

use super::{journal::Recovered, lease_writer::Steps, log::Log, stored_session::StoredSession};
use crate::data::{
    approval::DeferredCall, approval::PendingApproval, error::Result, history::History,
    message::StopReason, message::ToolUse, usage::Usage,
};
use crate::state::step::require_turn;
use crate::storage::Edit;

/// A turn that is in the journal but not committed: suspended, or resumable and
/// running or broken off.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PendingTurn {
    /// Its number.
    pub turn_id: u64,
    /// Names it for [`Session::for_turn`](crate::Session::for_turn). Its number does not, since the
    /// next turn gets the same one if this is discarded.
    pub key: String,
    /// Its input, its replies, and the results that have come so far.
    pub messages: History,
    /// The call that waits for a decision.
    pub approval: Option<PendingApproval>,
    /// The calls that wait for their results.
    pub deferred: Vec<DeferredCall>,
    /// Calls with side effects that started and have no result. They never run again.
    pub unknown_outcomes: Vec<ToolUse>,
    /// What its journalled model calls reported.
    pub usage: Usage,
    /// How much longer its lease lasts, if it is running or its process has just died.
    pub leased_for: Option<Duration>,
}

impl StoredSession {
    pub(crate) async fn pending(&self) -> Result<Option<PendingTurn>> {
        self.view(|log, journal| {
            let Some(Recovered { state, ledger, .. }) = journal.recover(log)? else {
                return Ok(None);
            };
            Ok(Some(PendingTurn {
                turn_id: log.next_turn_id(),
                key: state.start.key().to_owned(),
                messages: state.messages(),
                approval: state.approval().cloned(),
                deferred: state.deferred(),
                unknown_outcomes: state.unknown_outcomes().cloned().collect(),
                usage: Usage::sum(&ledger),
                leased_for: journal.held_for()?,
            }))
        })
        .await
    }

    pub(crate) async fn keep_pending(self: &Arc<Self>, meant: Option<&str>) -> Result<()> {
        let prepare = |log: &Log, turn: Recovered| {
            require_turn(meant, turn.state.start.key())?;
            Ok(((log.next_turn_id(), turn), Steps::default()))
        };
        let ((turn_id, Recovered { mut state, ledger, .. }), leased) =
            self.take_for_pending_turn(prepare).await?;
        state.interrupt();
        leased.commit(turn_id, &state, ledger, StopReason::INTERRUPTED).await
    }

    /// Without `meant` it reads no step, and so can discard a turn that is damaged or too new.
    pub(crate) async fn discard_pending(&self, meant: Option<&str>) -> Result<()> {
        self.change(|log, journal| {
            if meant.is_some()
                && let Some(turn) = journal.recover(log)?
            {
                require_turn(meant, turn.state.start.key())?;
            }
            Ok((Edit::Keep, Edit::Replace(Vec::new())))
        })
        .await
    }
}
