//! What a process remembers of its sessions, so that a new handle reads only what is new.
//!
//! A turn takes the lease without reading first if the session was last seen idle, or was suspended
//! here. A stale cache only loses that write.

use std::{collections::HashMap, collections::VecDeque, sync::Arc, sync::Mutex};

#[cfg(feature = "detached")]
use super::inbox::KnownKeys;
use super::journal::{Folded, Journal, Recovered, is_lease};
use super::{lease_writer::Position, log::Log};
use crate::context::manager::ContextCache;
use crate::storage::{Entry, SessionKey};
use crate::util::sync::lock;

/// How many sessions stay loaded while they have no handle.
const MAX_IDLE_SESSIONS: usize = 32;
/// A shorter journal is cheap to read whole, and is not kept.
const LONG_JOURNAL: usize = 16;

/// Any part may be stale. The store's revision tells.
#[derive(Default)]
pub(super) struct SessionCache {
    pub(super) log: Mutex<Option<Box<Log>>>,
    /// The turn that was last suspended. Without it, each of a turn's approvals would read and fold
    /// all the steps before it.
    pub(super) suspended: Mutex<Option<Box<(Position, Recovered)>>>,
    pub(super) journal: Mutex<Option<Box<KnownJournal>>>,
    #[cfg(feature = "detached")]
    pub(super) inbox: Mutex<Option<Box<KnownKeys>>>,
    pub(super) context: Arc<ContextCache>,
}

impl SessionCache {
    pub(super) fn clear(&self) {
        *lock(&self.log) = None;
        *lock(&self.suspended) = None;
        *lock(&self.journal) = None;
        #[cfg(feature = "detached")]
        lock(&self.inbox).take();
        self.context.clear();
    }
}

/// A long journal as it was last read, so that the next look reads and folds only what is new.
#[derive(Default)]
pub(super) struct KnownJournal {
    entries: Vec<Entry>,
    folded: Mutex<Option<Folded>>,
}

impl KnownJournal {
    /// Where the next read begins: at the latest lease entry. No other journal has that entry in that
    /// place, so while it is there, all before it is unchanged.
    pub(super) fn anchor(&self) -> usize {
        self.entries.iter().rposition(is_lease).unwrap_or(0)
    }

    pub(super) fn is_continued_by(&self, anchor: usize, tail: &[Entry]) -> bool {
        tail.first().is_some_and(|first| is_lease(first) && self.entries.get(anchor) == Some(first))
    }

    /// The whole journal, given the `tail` that was read from `anchor` on.
    pub(super) fn update<'a>(
        known: &'a mut Option<Box<Self>>,
        key: &'a SessionKey,
        anchor: usize,
        tail: Vec<Entry>,
    ) -> Journal<'a> {
        known.take_if(|_| anchor == 0);
        if anchor + tail.len() < LONG_JOURNAL && known.is_none() {
            return Journal::new(key, tail);
        }
        let Self { entries, folded } = &mut **known.get_or_insert_default();
        entries.truncate(anchor);
        entries.extend(tail);
        Journal::known(key, entries, folded)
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
