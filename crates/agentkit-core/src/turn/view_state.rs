//! What a turn keeps from one request's view to the next.

use crate::context::{learned::Learned, view::ViewCache};

#[derive(Default)]
pub(super) struct ViewState {
    pub(super) learned: Learned,
    /// The cache of a stateless turn. A session's cache is on its handle, and outlasts the turn.
    pub(super) cache: Option<Box<ViewCache>>,
    /// Why this turn goes on without a summary that is due.
    pub(super) summary_failure: Option<SummaryFailure>,
}

impl ViewState {
    pub(super) fn new(learned: Learned) -> Self {
        Self { learned, ..Self::default() }
    }
}

/// Why a turn goes on without a summary that is due.
#[derive(Clone, Copy)]
pub(super) enum SummaryFailure {
    /// The summary was empty or broke off. The turn asks again once its messages do not fit.
    Unusable,
    /// The model refused, and would refuse the same transcript in every later turn. The turn drops
    /// its oldest messages instead.
    Refused,
}
