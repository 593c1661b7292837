//! An agent as one user or tenant sees it.

use std::{ops::Deref, sync::Arc};

use super::Agent;
use crate::data::error::{Error, Result};
use crate::persist::manager::check_id;
use crate::turn::config::AgentConfig;

/// An agent's configuration, with the owner that this handle acts for.
#[derive(Clone)]
pub(super) struct Owned {
    pub(super) config: Arc<AgentConfig>,
    pub(super) owner: Option<Arc<Owner>>,
}

pub(super) struct Owner {
    /// The outermost owner, if there are several.
    pub(super) name: Arc<str>,
    /// The agent id in the keys of the owner's sessions.
    store_id: String,
    has_empty_name: bool,
}

impl Deref for Owned {
    type Target = AgentConfig;

    fn deref(&self) -> &AgentConfig {
        &self.config
    }
}

impl Agent {
    /// This agent, as seen by one owner, such as a user or a tenant. Its sessions are kept apart from
    /// those of every other owner and of the agent itself: the same id names a different session, and
    /// no listing, fork, follower or deletion crosses over. It is as cheap as a clone.
    ///
    /// Its turns have the tag `owner`, which no option overrides, so tools, traces and a
    /// [shared budget](crate::SharedBudget::per_tag) know whose they are. An owner's agent can have
    /// owners in turn, such as a tenant's users; the tag stays the first one.
    ///
    /// If `owner` is empty, or too long to fit a key of 512 bytes with the agent's id, every use of
    /// a session fails with `Config`.
    #[must_use]
    pub fn for_owner(&self, owner: &str) -> Agent {
        let (id, outer) = (self.store_id(), self.0.owner.as_deref());
        let owner = Owner {
            name: outer.map_or_else(|| owner.into(), |outer| outer.name.clone()),
            // The length keeps every pair of an id and an owner apart from every other.
            store_id: format!("agentkit:owner:{}:{id}:{owner}", id.len()),
            has_empty_name: owner.is_empty() || outer.is_some_and(|outer| outer.has_empty_name),
        };
        Self(Owned { config: self.0.config.clone(), owner: Some(Arc::new(owner)) })
    }

    /// The agent id in the keys of this agent's sessions.
    pub(super) fn store_id(&self) -> &str {
        self.0.owner.as_ref().map_or(self.id(), |owner| &owner.store_id)
    }

    pub(super) fn check_owner(&self) -> Result<()> {
        match &self.0.owner {
            Some(owner) if owner.has_empty_name => {
                Err(Error::config("the owner's name is empty; give `for_owner` the user's id"))
            }
            Some(owner) => check_id("agent and owner's", &owner.store_id),
            None => Ok(()),
        }
    }
}
