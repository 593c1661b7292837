//! A session while a turn holds its lease: the inbox's messages, and the suspension or the commit.

use std::{sync::Arc, time::SystemTime};

use super::format::{Committed, to_entries, turn_entry};
#[cfg(feature = "detached")]
use super::inbox::Inbox;
use super::record::{Failure, TurnRecord};
use super::{journal::Recovered, lease::Lease, log::log_end, stored_session::StoredSession};
use crate::data::{error::Result, message::StopReason, usage::ModelCall, usage::Usage};
use crate::state::{step::Step, turn::TurnState};
use crate::storage::{Entry, Revision};
use crate::util::sync::lock;
#[cfg(feature = "detached")]
use crate::{data::message::Mark, state::step::Added};

/// A session whose lease this turn holds.
pub(crate) struct LeasedSession {
    pub(crate) session: Arc<StoredSession>,
    pub(crate) lease: Lease,
    pub(crate) turn_id: u64,
    #[cfg_attr(not(feature = "detached"), expect(dead_code))]
    pub(crate) created_at: SystemTime,
    /// The revision that the turn builds on.
    pub(super) base: Revision,
}

impl LeasedSession {
    /// The steps for the inbox's messages that are due. If it cannot be read, they wait for the next look.
    #[cfg(feature = "detached")]
    pub(crate) async fn mail(&self, state: &TurnState, only_steering: bool) -> Vec<Step> {
        let read = async {
            let mut inbox = Inbox::stored(&self.session).await?;
            // Mostly that leaves nothing to look up in the log.
            inbox.mail.retain(|mail| mail.is_due() && !state.keys.contains(&mail.key));
            inbox.without_answered(&self.session).await
        };
        let Ok(inbox) = Box::pin(read).await else { return Vec::new() };
        let mail = inbox.mail.iter().filter(|mail| mail.is_steering || !only_steering);
        let steps = mail.take_while(|mail| mail.output.is_none()).map(|mail| {
            let message = Arc::new(mail.message.clone().marked(Mark::Steered));
            Step::Input(Added { message, from_hook: false, mail: Some(mail.key.clone()) })
        });
        steps.collect()
    }

    #[cfg(not(feature = "detached"))]
    pub(crate) async fn mail(&self, _: &TurnState, _: bool) -> Vec<Step> {
        Vec::new()
    }

    /// Journals a turn's last `steps`, gives the lease back, and remembers `turn` for its resume.
    pub(crate) async fn suspend(
        self,
        steps: Vec<Entry>,
        turn: impl FnOnce() -> Recovered,
    ) -> Result<()> {
        let position = self.lease.suspend(steps).await?;
        *lock(&self.session.cache.suspended) =
            position.map(|position| Box::new((position, turn())));
        Ok(())
    }

    /// Starts the commit, which finishes even if the returned future is dropped.
    pub(crate) fn commit(
        self,
        state: &TurnState,
        ledger: Vec<ModelCall>,
        stop_reason: StopReason,
    ) -> impl Future<Output = Result<()>> + use<> {
        let Self { session, lease, turn_id, base, .. } = self;
        let failure = state.pause.as_ref().filter(|_| stop_reason == StopReason::INTERRUPTED);
        let turn = TurnRecord {
            failure: failure.and_then(|pause| pause.error().cloned().map(Failure)),
            turn_id,
            input: state.start.input.clone(),
            output: state.output().cloned().collect(),
            usage: Usage::sum(&ledger),
            ledger,
            stop_reason,
            committed_at: SystemTime::now(),
            rewound: false,
            keys: state.keys.clone(),
            notifies: state.notifies,
            decisions: state.decisions.clone(),
            side_effects: state
                .output()
                .any(|message| message.tool_uses().next().is_some())
                .then(|| state.side_effects.clone()),
            attempt: lease.owner.clone(),
        };
        let summary = state.new_summary().cloned().map(Committed::Compaction);
        let limits = lock(&session.cache.context.learned).take().into_iter().map(Committed::Limits);
        let (before_turn, turn): (Vec<_>, _) =
            (limits.chain(summary).collect(), Committed::Turn(Box::new(turn)));
        let written = to_entries(&before_turn).map(|mut entries| {
            entries.push(turn_entry(turn.clone()));
            lease.commit(entries)
        });
        async move {
            let revision = written?.await?;
            *lock(&session.cache.journal) = None;
            // The handle need not read and parse what it has just written.
            if let Some(log) = lock(&session.cache.log).as_mut()
                && log_end(log.revision) == log_end(base)
            {
                before_turn.into_iter().chain([turn]).for_each(|item| log.apply(item));
                // After a write whose answer was lost, the lease knows only an earlier revision.
                *log.was_idle.get_mut() = log_end(log.revision) == log_end(revision);
                log.revision.sequence = revision.sequence;
            }
            Ok(())
        }
    }
}
