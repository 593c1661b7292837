//! A session as plain data.

use std::{sync::Arc, time::Duration, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{journal::Recovered, log::Retained};
use crate::data::{
    approval::DecisionRecord, approval::DeferredCall, approval::PendingApproval, error::Error,
    history::History, message::Message, message::StopReason, message::ToolUse,
    options::QueryOptions, usage::ModelCall, usage::Usage,
};
#[cfg(feature = "detached")]
use crate::data::{error::Result, summary::Outcome, summary::TurnSummary};
use crate::state::step::PauseCause;
use crate::storage::SessionKey;

/// The version of [`SessionState`]'s layout.
pub const SESSION_STATE_VERSION: u32 = 2;

/// What a session sends with its next turn.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SessionState {
    /// [`SESSION_STATE_VERSION`].
    pub version: u32,
    /// Every committed message, whatever a truncator or compaction shows the model.
    pub history: History,
    /// The session's own options, with the model if one was named for it. The agent's apply beneath them.
    pub options: QueryOptions,
}

/// A committed turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TurnRecord {
    /// Its number. A fork goes on from its parent's.
    pub turn_id: u64,
    /// The user's message.
    pub input: Arc<Message>,
    /// The replies and tool results that followed.
    pub output: Vec<Arc<Message>>,
    /// The sum of the ledger.
    pub usage: Usage,
    /// A row for each model call, those of sub-agents and summaries included.
    pub ledger: Vec<ModelCall>,
    /// Why the last reply stopped.
    pub stop_reason: StopReason,
    /// When it was committed.
    #[serde(with = "crate::util::clock")]
    pub committed_at: SystemTime,
    /// Whether [`rewind`](crate::Session::rewind) has dropped its messages from the history. Its
    /// usage still counts.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rewound: bool,
    /// The decisions that it was resumed with, those on a sub-agent's calls included.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub decisions: Vec<Arc<DecisionRecord>>,
    /// The keys of the messages that it took from the inbox.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub keys: Vec<String>,
    /// Whether a worker's callback is to hear of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) notifies: bool,
    /// The positions, among its calls, of those that started a side effect. Earlier releases do not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) side_effects: Option<Vec<usize>>,
    /// The ULID of the attempt that committed it, by which a doubtful commit is found again.
    pub(crate) attempt: String,
    #[serde(rename = "error", skip_serializing_if = "Option::is_none")]
    pub(super) failure: Option<Failure>,
}

/// An error that can be compared, by what is stored of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Failure(pub(super) Error);

impl PartialEq for Failure {
    fn eq(&self, other: &Self) -> bool {
        serde_json::to_value(self).ok() == serde_json::to_value(other).ok()
    }
}

impl TurnRecord {
    /// Why the turn had failed, if it was [kept](crate::Session::keep_pending) after that. The error
    /// has the server's request id. A rewrite of the session drops it, since it may quote a message.
    pub fn error(&self) -> Option<&Error> {
        self.failure.as_ref().map(|failure| &failure.0)
    }

    pub(crate) fn messages(&self) -> impl Iterator<Item = &Arc<Message>> {
        [&self.input].into_iter().chain(&self.output)
    }

    /// The turn as `finish` gives it, or an error that carries it if it has no whole answer.
    #[cfg(feature = "detached")]
    pub(crate) fn answer(&self) -> Result<TurnSummary> {
        let is_cut_short =
            [StopReason::CANCELLED, StopReason::INTERRUPTED].contains(&self.stop_reason);
        let summary = TurnSummary {
            turn_id: self.turn_id,
            outcome: if is_cut_short { Outcome::Cancelled } else { Outcome::Completed },
            text: String::new(),
            messages: self.messages().cloned().collect(),
            usage: self.usage,
            ledger: self.ledger.clone(),
            stop_reason: self.stop_reason.clone(),
            approval: None,
            deferred: Vec::new(),
        };
        let failure = self.error().map(|error| error.clone().with_retryable(false));
        let error = failure.or_else(|| Error::partial_answer(&self.stop_reason));
        match error.or_else(|| is_cut_short.then(Error::cancelled)) {
            Some(error) => Err(error.with_summary(summary.with_text())),
            None => Ok(summary.with_text()),
        }
    }
}

/// The usage of a number of turns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SessionUsageSummary {
    /// How many turns.
    pub turn_count: u64,
    /// How many of them read from the prompt cache.
    pub cache_read_turn_count: u64,
    /// How many of them wrote to the prompt cache.
    pub cache_creation_turn_count: u64,
    /// Their token counts.
    #[serde(flatten)]
    pub usage: Usage,
}

impl SessionUsageSummary {
    pub(crate) fn plus(mut self, turns: &[TurnRecord]) -> Self {
        for TurnRecord { usage, .. } in turns {
            let count = |count: &mut u64, yes: bool| *count = count.saturating_add(yes.into());
            count(&mut self.turn_count, true);
            count(&mut self.cache_read_turn_count, usage.has_cache_read());
            count(&mut self.cache_creation_turn_count, usage.has_cache_creation());
            self.usage.accumulate(*usage);
        }
        self
    }
}

/// A session at a glance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SessionInfo {
    /// Its id.
    pub session_id: String,
    /// Its agent's id.
    pub agent_id: String,
    /// The session that it was forked from, which may no longer exist.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_id: Option<String>,
    /// The model of its next turn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// When it was created or forked.
    #[serde(with = "crate::util::clock")]
    pub created_at: SystemTime,
    /// When its history or options last changed.
    #[serde(with = "crate::util::clock")]
    pub updated_at: SystemTime,
    /// The turns committed on this session.
    pub direct_usage: SessionUsageSummary,
    /// Those, and its parent's total at the fork.
    pub total_usage: SessionUsageSummary,
}

/// All that is committed of a session; see [`SessionStoreExt`](crate::store::SessionStoreExt).
/// To move one between stores, use [`Session::export`](crate::Session::export).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SessionRecord {
    /// Its agent's id.
    pub agent_id: String,
    /// Its id.
    pub session_id: String,
    /// The session that it was forked from.
    pub parent_id: Option<String>,
    /// When it was created or forked.
    pub created_at: SystemTime,
    /// When its history or options last changed.
    pub updated_at: SystemTime,
    /// Its history and options.
    pub state: SessionState,
    /// The agent's and the workspace's instructions, as they were at its creation. Turns follow the
    /// agent's present ones, unless you store another text here.
    pub instructions: Option<String>,
    /// Its parent's total at the fork.
    pub base_usage: SessionUsageSummary,
    /// The turns committed on it. Their messages are also in the history; to remove a text, remove
    /// it from both.
    pub turns: Vec<TurnRecord>,
    pub(super) retained: Retained,
}

impl SessionRecord {
    /// A session with no history.
    pub fn new(agent_id: impl Into<String>, session_id: impl Into<String>) -> Self {
        let now = SystemTime::now();
        let (history, options) = Default::default();
        Self {
            agent_id: agent_id.into(),
            session_id: session_id.into(),
            parent_id: None,
            created_at: now,
            updated_at: now,
            state: SessionState { version: SESSION_STATE_VERSION, history, options },
            instructions: None,
            base_usage: SessionUsageSummary::default(),
            turns: Vec::new(),
            retained: Retained::default(),
        }
    }

    /// Its key in a store.
    pub fn key(&self) -> SessionKey {
        SessionKey::new(&self.agent_id, &self.session_id)
    }
}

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
    /// Why it is not committed.
    pub status: TurnStatus,
    /// When it was suspended, parked or failed.
    pub since: Option<SystemTime>,
    /// How many of its runs have crashed, or have failed since its latest reply.
    pub attempts: u32,
    /// Why its latest run failed.
    pub error: Option<Error>,
    /// The keys of the messages that it has taken from the inbox.
    pub keys: Vec<String>,
}

/// Why a turn is unfinished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TurnStatus {
    /// A process holds its lease.
    Running,
    /// It waits for a decision or a result.
    Suspended,
    /// Its process died or shut down, or it failed in a way that may pass. A worker resumes it.
    Interrupted,
    /// It failed, and a worker leaves it.
    Failed,
}

impl PendingTurn {
    pub(crate) fn new(turn_id: u64, turn: &Recovered, leased_for: Option<Duration>) -> Self {
        let Recovered { state, ledger, .. } = turn;
        let pause = state.pause.as_ref().filter(|_| leased_for.is_none());
        let error = pause.and_then(|pause| match &pause.cause {
            PauseCause::Failed { error, retryable } => {
                Some(error.clone().with_retryable(*retryable))
            }
            _ => None,
        });
        let status = match (&error, pause.map(|pause| &pause.cause)) {
            _ if leased_for.is_some() => TurnStatus::Running,
            (Some(error), _) if !error.is_retryable() => TurnStatus::Failed,
            (_, Some(PauseCause::Suspended)) => TurnStatus::Suspended,
            // Earlier releases store no pause. A turn that can go on with nothing was suspended.
            (_, None) if state.is_blocked() => TurnStatus::Suspended,
            _ => TurnStatus::Interrupted,
        };
        Self {
            turn_id,
            key: state.start.key().to_owned(),
            messages: state.messages(),
            approval: state.approval().cloned(),
            deferred: state.deferred(),
            unknown_outcomes: state.unknown_outcomes().cloned().collect(),
            usage: Usage::sum(ledger),
            leased_for,
            status,
            since: pause.map(|pause| pause.at),
            attempts: state.failures + state.crashes,
            error,
            keys: state.keys.clone(),
        }
    }
}
