//! Where sessions are kept, and how their turns are guarded.

use std::{sync::Arc, sync::Mutex, time::Duration};

#[cfg(feature = "detached")]
use super::live::registry::DetachedTurns;
use super::{cache::SessionCaches, side};
use crate::data::{error::Error, error::Result};
use crate::storage::{SessionKey, SessionStore, forward::Timed, memory::MemoryStore};
use crate::util::sync::lock;

pub(crate) const MAX_ID_BYTES: usize = 512;

/// A [`SessionStore`] and the rules for turns on it. Clones share the store.
///
/// It keeps its 32 latest sessions loaded, so opening one for each request reads only what is new.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, MemoryStore, SessionManager};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let sessions = SessionManager::new(MemoryStore::new()).resumable(true);
/// let provider = ScriptedProvider::new([ScriptedReply::text("Half an").then_stall()]);
/// let session = Agent::builder().provider(provider).session_manager(sessions).build()?.default_session();
///
/// // The stream is dropped after its first event, so the turn is left pending.
/// session.stream("Tell me a story.").next().await;
/// assert!(session.pending().await?.is_some());
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct SessionManager {
    store: Timed,
    pub(crate) resumable: bool,
    lease: Option<Duration>,
    pub(super) caches: Arc<Mutex<SessionCaches>>,
    #[cfg(feature = "detached")]
    pub(crate) detached: Arc<DetachedTurns>,
}

impl SessionManager {
    /// Keeps sessions in `store`.
    pub fn new(store: impl SessionStore) -> Self {
        Self {
            store: Timed(Arc::new(store)),
            resumable: false,
            lease: None,
            caches: Arc::default(),
            #[cfg(feature = "detached")]
            detached: Arc::default(),
        }
    }

    /// Journals each step of a turn, so that one that fails, is dropped or dies with its process
    /// stays [pending](crate::Session::pending) to be resumed. Off by default: such a turn then
    /// leaves the session free, which knows only the side effects that it had.
    pub fn resumable(self, resumable: bool) -> Self {
        Self { resumable, ..self }
    }

    /// How long a dead process keeps its claim on a session: 30 seconds by default, 10 in a process
    /// with a worker, and from 30 milliseconds to a day.
    /// A live one renews its claim three times in that span.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: Some(lease), ..self }
    }

    /// Prepares for shutdown. It stops the workers, refuses new [detached](crate::EventStream::detach)
    /// turns, gives the running ones `grace` to end, and cancels the rest. When it returns, their leases
    /// are given back and their followers told, unless the store has not answered for 10 seconds.
    ///
    /// A resumable turn parks before its next step, so that no call is cut short: at once in a process
    /// with a worker, and otherwise after half of `grace`.
    #[cfg(feature = "detached")]
    pub async fn drain(&self, grace: Duration) {
        self.detached.drain(grace).await;
    }

    /// The store, with a limit of 2 minutes on each call.
    pub fn store(&self) -> &dyn SessionStore {
        &self.store
    }

    pub(crate) fn lease_time(&self) -> Duration {
        self.lease.unwrap_or(Duration::from_secs(if self.has_worker() { 10 } else { 30 }))
    }

    pub(crate) fn has_worker(&self) -> bool {
        #[cfg(feature = "detached")]
        return self.detached.has_worker();
        #[cfg(not(feature = "detached"))]
        false
    }

    /// Deletes a session with its side records, and what this process holds of it.
    pub(crate) async fn delete(&self, key: &SessionKey) -> Result<()> {
        side::delete_session(self.store(), key).await?;
        self.forget(key);
        Ok(())
    }

    pub(super) fn forget(&self, key: &SessionKey) {
        let cache = lock(&self.caches).get(key);
        cache.inspect(|cache| cache.clear());
        #[cfg(feature = "detached")]
        self.detached.forget(key);
    }

    /// The same number for managers that are clones of each other, while any of them lives.
    pub(super) fn store_id(&self) -> usize {
        Arc::as_ptr(&self.store.0).addr()
    }

    pub(crate) fn check(&self) -> Result<()> {
        if (Duration::from_millis(30)..=Duration::from_secs(86_400)).contains(&self.lease_time()) {
            return Ok(());
        }
        Err(Error::config(format!(
            "a `lease` of {:?} is not between 30 ms and a day",
            self.lease_time()
        )))
    }
}

/// A new [`MemoryStore`].
impl Default for SessionManager {
    fn default() -> Self {
        Self::new(MemoryStore::new())
    }
}

debug_as!(SessionManager, |manager, f| {
    f.debug_struct("SessionManager")
        .field("resumable", &manager.resumable)
        .field("lease", &manager.lease_time())
        .finish_non_exhaustive()
});

pub(crate) fn check_id(of: &str, id: &str) -> Result<()> {
    match id.len() {
        1..=MAX_ID_BYTES => Ok(()),
        len => Err(Error::config(format!("the {of} id has {len} bytes; give one of 1 to 512"))),
    }
}
