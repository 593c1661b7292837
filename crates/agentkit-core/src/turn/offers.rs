//! Since when each tool has been on offer.
//!
//! Tools come first in a request, so one that a hook adds later would lose the whole cached prefix
//! unless the provider declares it where it joined. The replies say which tools they were offered.
//! That travels with the history, so a resume, a fork and the next turn find the same places.

use std::{collections::HashMap, sync::Arc};

use crate::data::{definition::ToolDefinition, history::History};

#[derive(Default)]
pub(super) struct Offers {
    /// How many messages of the history have been read.
    read: usize,
    /// The latest offer that they name. Each tool has the position of the first reply that was offered
    /// it with no gap since, or `None` if it was in the first offer.
    latest: Option<HashMap<String, Option<usize>>>,
}

impl Offers {
    /// The value of `Request::added_tools` for a view of `history` that has `view_len` messages.
    pub(super) fn added(
        &mut self,
        history: &History,
        tools: &[ToolDefinition],
        view_len: usize,
    ) -> Arc<[(String, usize)]> {
        for (position, message) in (self.read..).zip(history.iter_from(self.read)) {
            if let Some(names) = &message.offered_tools {
                let offer = names.iter().map(|name| (name.clone(), self.since(name, position)));
                self.latest = Some(offer.collect());
            }
        }
        self.read = history.len();
        // A view leaves out old messages, so a place in it is counted from the end.
        let in_view = |position: usize| (position + view_len).saturating_sub(history.len());
        let since = tools.iter().map(|tool| (&tool.name, self.since(&tool.name, history.len())));
        let mut added: Vec<_> = since.filter_map(|(name, since)| Some((name, since?))).collect();
        added.sort_by_key(|(_, position)| *position);
        added.into_iter().map(|(name, position)| (name.clone(), in_view(position))).collect()
    }

    /// The names that the next reply must store, if it is offered `tools`.
    pub(super) fn change(&self, tools: &[ToolDefinition]) -> Option<Box<[String]>> {
        let is_same = self.latest.as_ref().is_some_and(|latest| {
            latest.len() == tools.len() && tools.iter().all(|tool| latest.contains_key(&tool.name))
        });
        (!is_same).then(|| tools.iter().map(|tool| tool.name.clone()).collect())
    }

    /// Since when a tool that is offered at `position` has been on offer.
    fn since(&self, name: &str, position: usize) -> Option<usize> {
        self.latest.as_ref()?.get(name).copied().unwrap_or(Some(position))
    }
}
