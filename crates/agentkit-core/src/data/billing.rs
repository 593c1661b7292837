//! The one rule for whether an attempt may be billed. The ledger, budgets and limiters all use it.

use super::{error::Error, error::ErrorKind, usage::Usage};

/// One attempt of a model call that has ended.
pub(crate) struct Attempt<'a> {
    pub(crate) usage: Usage,
    pub(crate) error: Option<&'a Error>,
    pub(crate) has_content: bool,
}

impl Attempt<'_> {
    /// False only if the attempt surely failed before a model saw it: in our own checks, while
    /// connecting, or with an HTTP error.
    pub(crate) fn may_be_billed(&self) -> bool {
        use ErrorKind::{Cancelled, LimitExceeded, Protocol, Timeout, Transport};
        let in_doubt = [Timeout, Transport, Protocol, LimitExceeded, Cancelled];
        let was_turned_away = |error: &Error| match error.status() {
            Some(status) => status >= 300,
            None => error.is_unsent() || !in_doubt.contains(&error.kind()),
        };
        self.has_content || !self.usage.is_zero() || !self.error.is_some_and(was_turned_away)
    }
}
