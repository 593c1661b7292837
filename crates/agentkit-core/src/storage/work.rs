//! How a store is asked for records across owners: those that are due, and those that an operator wants.

use std::time::SystemTime;

use super::SessionKey;

/// A change to the time at which a record is due for a worker. A new record is not due. The set is
/// closed, since a store that has [`claim_due`](super::SessionStore::claim_due) must handle all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// Leave it as it is.
    Keep,
    /// The record is not due.
    Never,
    /// It is due from this time on.
    At(SystemTime),
    /// It is due from this time on, unless it is due earlier.
    NoLaterThan(SystemTime),
}

impl Due {
    /// The record's time after this change.
    pub fn applied_to(self, current: Option<SystemTime>) -> Option<SystemTime> {
        match self {
            Self::Keep => current,
            Self::Never => None,
            Self::At(time) => Some(time),
            Self::NoLaterThan(time) => Some(current.map_or(time, |current| current.min(time))),
        }
    }
}

/// A worker's request for due records; see [`claim_due`](super::SessionStore::claim_due).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    /// The records' [root agent](SessionKey::root_agent).
    pub agent: String,
    /// Records that are due at this time or earlier are taken.
    pub now: SystemTime,
    /// Their new time, at which another worker takes them if this one has died.
    pub until: SystemTime,
    /// The most records to take.
    pub limit: usize,
    /// The [owners](SessionKey::owner) whose records are left.
    pub except_owners: Vec<String>,
}

impl Claim {
    /// A claim that leaves out no owner.
    pub fn new(agent: impl Into<String>, now: SystemTime, until: SystemTime, limit: usize) -> Self {
        Self { agent: agent.into(), now, until, limit, except_owners: Vec::new() }
    }
}

/// A request for one page of records; see [`find`](super::SessionStore::find).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Search {
    /// The records' [root agent](SessionKey::root_agent).
    pub agent: String,
    /// Only the records of this [owner](SessionKey::owner).
    pub owner: Option<String>,
    /// Only records whose journal has an entry.
    pub with_journal: bool,
    /// Only records whose log last changed before this time.
    pub changed_before: Option<SystemTime>,
    /// Only records whose key is greater.
    pub after: Option<SessionKey>,
    /// The most records to return.
    pub limit: usize,
}

impl Search {
    /// A search for all the records of an agent and its owners, side records included.
    pub fn new(agent: impl Into<String>, limit: usize) -> Self {
        Self {
            agent: agent.into(),
            owner: None,
            with_journal: false,
            changed_before: None,
            after: None,
            limit,
        }
    }
}
