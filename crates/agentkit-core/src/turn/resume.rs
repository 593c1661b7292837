//! How a caller goes on with a pending turn.

use std::{any::Any, time::Duration};

use crate::data::{approval::Decision, query::Extensions};

/// How to go on with a pending turn; see [`Session::resume_turn`](crate::Session::resume_turn).
#[derive(Clone, Debug, Default)]
#[must_use]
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

    /// Answers the question with this [id](crate::PendingApproval).
    pub fn decide(self, approval_id: impl Into<String>, decision: Decision) -> Self {
        Self { decision: Some((approval_id.into(), decision)), ..self }
    }

    /// Waits up to this long for a lease to end, as a dead process's does, rather than failing
    /// with `TurnInProgress` at once.
    pub fn wait_for_lease(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Adds a value for tools, as [`Query::context`](crate::Query::context) does. Those of the
    /// original query were not stored.
    pub fn context(mut self, value: impl Any + Send + Sync) -> Self {
        self.extensions.insert(value);
        self
    }
}
