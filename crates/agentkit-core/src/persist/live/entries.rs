//! The entries of a session's `events` record.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::data::{error::Error, history::History, message::Role};
use crate::event::Event;
use crate::persist::{format::kinds, leased_session::LeasedSession};
use crate::state::turn::TurnState;

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum LiveEntry {
    Run(Arc<Run>),
    Batch(Batch),
    /// The one kind in the record's journal.
    Control(Control),
}

kinds!(LiveEntry, "events", {
    Run: "run", 1, REQUIRED;
    Batch: "events", 1, REQUIRED;
    Control: "control", 1, OPTIONAL;
});

/// One stretch of a turn, from its start or a resume to its end or a suspension.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Run {
    /// The owner of the session's lease during the run.
    pub(crate) id: String,
    pub(crate) turn_id: u64,
    pub(crate) turn_key: String,
    #[serde(with = "crate::util::clock")]
    pub(crate) started_at: SystemTime,
    /// Tells the record from that of a deleted session with the same id, which release 0.1.0 leaves.
    #[serde(with = "crate::util::clock")]
    pub(crate) session_created_at: SystemTime,
    /// The turn's messages before the run's first event.
    pub(crate) messages: History,
    /// How many those are, if only the first is here and the session has the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) message_count: Option<usize>,
}

impl Run {
    pub(crate) fn new(leased: &LeasedSession, state: &TurnState) -> Self {
        Self {
            id: leased.lease.owner.clone(),
            turn_id: leased.turn_id,
            turn_key: state.start.key().to_owned(),
            started_at: SystemTime::now(),
            session_created_at: leased.created_at,
            messages: state.messages(),
            message_count: None,
        }
    }

    /// The header to store. A resumed turn's steps stay out, or each resume would store them again.
    pub(super) fn header(&self) -> LiveEntry {
        let mut stored = self.clone();
        if self.messages.iter().any(|message| message.role == Role::Assistant) {
            (stored.messages, stored.message_count) =
                (self.messages.first(1), Some(self.messages.len()));
        }
        LiveEntry::Run(Arc::new(stored))
    }
}

/// Consecutive events of a run. A batch may be stored twice, and readers skip what they have seen.
#[derive(Serialize, Deserialize)]
pub(crate) struct Batch {
    pub(crate) run: String,
    /// The position before the first event; see [`width`].
    pub(crate) from: u64,
    pub(crate) events: Vec<Event>,
    /// When it was stored, in seconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) at: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) end: Option<End>,
}

/// How far an event moves a position: a delta by its bytes, and any other event by one. So a position
/// means the same however the deltas around it were joined.
pub(crate) fn width(event: &Event) -> u64 {
    event.delta_text().map_or(1, |text| text.len() as u64)
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct End {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) error: Option<Error>,
}

/// A request to a run. It names the run, so that a late one cannot reach the next.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Control {
    pub(crate) run: String,
    pub(crate) id: String,
    pub(crate) action: ControlAction,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ControlAction {
    /// End the turn and commit what it has done.
    Stop,
    /// End the turn as dropping its stream would.
    Abandon,
    /// End a resumable turn before its next step.
    Park,
}
