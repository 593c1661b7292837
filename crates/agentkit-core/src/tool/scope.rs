//! What all tools, hooks and model calls of one turn share.

use std::{any::Any, collections::BTreeMap, sync::Arc, sync::Mutex, time::Duration};

use tokio::time::Instant;

use super::notes::Notes;
use crate::data::{query::Extensions, usage::ModelCall};
use crate::util::{clock::LONGEST_WAIT, sync::lock};

#[derive(Debug, Default)]
pub(crate) struct Scope {
    pub(crate) agent_id: String,
    pub(crate) agent_path: Vec<String>,
    pub(crate) session_id: Option<String>,
    pub(crate) turn_id: u64,
    pub(crate) tags: BTreeMap<String, String>,
    pub(crate) extensions: Extensions,
    pub(crate) ledger: Mutex<Vec<ModelCall>>,
    pub(crate) notes: Notes,
    /// The turn's `Hooks`, where its sub-agents find them. Their type belongs to a higher layer.
    pub(crate) hooks: Option<Arc<dyn Any + Send + Sync>>,
    /// How long this turn's tools have gone unpolled, waiting for its reader or its store.
    pub(crate) stalled: Mutex<Duration>,
    /// The turn that runs this one as a tool. It gets each ledger row at once, so a cancellation loses none.
    pub(crate) parent: Option<Arc<Scope>>,
}

impl Scope {
    /// The agent path that a question shows: empty, unless a sub-agent asks it.
    pub(crate) fn sub_agent_path(&self) -> Vec<String> {
        if self.parent.is_some() { self.agent_path.clone() } else { Vec::new() }
    }

    /// How long the outermost turn has stalled, which stalls the tools of its sub-agents too.
    fn stalled(&self) -> Duration {
        self.parent.as_ref().map_or_else(|| *lock(&self.stalled), |parent| parent.stalled())
    }

    /// Gives `work` this much time, not counting any in which the turn was stalled.
    pub(crate) async fn timeout<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let (mut work, mut stalled) = (std::pin::pin!(work), self.stalled());
        let mut deadline = Instant::now() + limit.min(LONGEST_WAIT);
        loop {
            if let Ok(done) = tokio::time::timeout_at(deadline, &mut work).await {
                return Some(done);
            }
            let earlier = std::mem::replace(&mut stalled, self.stalled());
            if stalled == earlier {
                return None;
            }
            deadline += stalled - earlier;
        }
    }

    pub(crate) fn ledger(&self) -> Vec<ModelCall> {
        lock(&self.ledger).clone()
    }

    pub(crate) fn charge(&self, mut call: ModelCall) {
        call.usage.normalize();
        call.agent_path.clone_from(&self.agent_path);
        call.tags = self.tags.clone().into_iter().chain(call.tags).collect();
        for parent in std::iter::successors(self.parent.as_ref(), |scope| scope.parent.as_ref()) {
            lock(&parent.ledger).push(call.clone());
        }
        lock(&self.ledger).push(call);
    }
}
