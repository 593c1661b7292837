//! What a process remembers of its sessions, so that a new handle reads only what is new.

use std::{collections::HashMap, collections::VecDeque, sync::Arc, sync::Mutex};

use super::{journal::Recovered, lease_writer::Position, log::Log};
use crate::context::manager::ContextCache;
use crate::storage::SessionKey;
use crate::util::sync::lock;

/// How many sessions stay loaded while they have no handle.
const MAX_IDLE_SESSIONS: usize = 32;

/// Any part may be stale. The store's revision tells.
#[derive(Default)]
pub(super) struct SessionCache {
    pub(super) log: Mutex<Option<Box<Log>>>,
    /// The turn that was last suspended. Without it, each of a turn's approvals would read and fold
    /// all the steps before it.
    pub(super) suspended: Mutex<Option<Box<(Position, Recovered)>>>,
    pub(super) context: Arc<ContextCache>,
}

impl SessionCache {
    pub(super) fn clear(&self) {
        *lock(&self.log) = None;
        *lock(&self.suspended) = None;
        self.context.clear();
    }
}

/// The caches of one manager's sessions: those that have a handle, and the latest that had one.
#[derive(Default)]
pub(super) struct SessionCaches {
    /// Each cache with the number of its handles.
    by_key: HashMap<Arc<SessionKey>, (Arc<SessionCache>, usize)>,
    idle: VecDeque<Arc<SessionKey>>,
}

impl SessionCaches {
    pub(super) fn open(&mut self, key: &Arc<SessionKey>) -> Arc<SessionCache> {
        self.idle.retain(|idle| idle != key);
        let (cache, handles) = self.by_key.entry(key.clone()).or_default();
        *handles += 1;
        cache.clone()
    }

    /// Returns the cache that this pushes out, for the caller to drop outside the lock.
    pub(super) fn close(&mut self, key: &Arc<SessionKey>) -> Option<Arc<SessionCache>> {
        let (cache, handles) = self.by_key.get_mut(key)?;
        *handles -= 1;
        if *handles > 0 {
            return None;
        }
        let evicted = if lock(&cache.log).is_none() {
            key.clone()
        } else {
            self.idle.push_back(key.clone());
            (self.idle.len() > MAX_IDLE_SESSIONS).then(|| self.idle.pop_front())??
        };
        self.by_key.remove(&evicted).map(|(cache, _)| cache)
    }

    pub(super) fn get(&self, key: &SessionKey) -> Option<Arc<SessionCache>> {
        self.by_key.get(key).map(|(cache, _)| cache.clone())
    }
}
