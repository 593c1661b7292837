//! The session handles that requests share, so that a long history is loaded once.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use agentkit::{Agent, Error, ErrorKind, QueryOptions, Result, Session};

/// How many sessions stay loaded while no request uses them.
const MAX_IDLE_SESSIONS: usize = 32;
const MAX_ID_BYTES: usize = 512;

/// Its lock lets one request load the session while the others wait.
type Slot = tokio::sync::Mutex<Option<Session>>;

pub(crate) struct Sessions {
    pub(crate) agent: Agent,
    /// The most recently used comes first.
    slots: Mutex<VecDeque<(String, Arc<Slot>)>>,
}

/// A session that stays in the cache for as long as this value lives.
pub(crate) struct InUse {
    pub(crate) session: Session,
    _slot: Arc<Slot>,
}

impl Sessions {
    pub(crate) fn new(agent: Agent) -> Self {
        Self { agent, slots: Mutex::default() }
    }

    /// The session, which is created if there is none.
    pub(crate) async fn open(&self, id: &str) -> Result<InUse> {
        self.cached_or(id, self.agent.open_session(id, QueryOptions::new())).await
    }

    pub(crate) async fn resume(&self, id: &str) -> Result<InUse> {
        self.cached_or(id, self.agent.resume_session(id)).await
    }

    /// The session, if there is one. A page looks at a new chat before its first message makes it.
    pub(crate) async fn find(&self, id: &str) -> Result<Option<InUse>> {
        match self.resume(id).await {
            Err(error) if error.kind() == ErrorKind::SessionNotFound => Ok(None),
            found => found.map(Some),
        }
    }

    pub(crate) async fn delete(&self, id: &str) -> Result<()> {
        let slot = self.slot(checked(id)?);
        self.agent.delete_session(id).await?;
        *slot.lock().await = None;
        Ok(())
    }

    /// Waits until the cancelled turns have given back their leases.
    pub(crate) async fn close(&self) {
        let slots = std::mem::take(&mut *self.slots());
        for (_, slot) in slots {
            if let Some(session) = slot.lock().await.take() {
                session.close().await;
            }
        }
    }

    async fn cached_or(
        &self,
        id: &str,
        load: impl Future<Output = Result<Session>>,
    ) -> Result<InUse> {
        let slot = self.slot(checked(id)?);
        let mut cached = slot.lock().await;
        // This reads only what other replicas have added, and shows whether one has deleted it.
        if let Some(session) = &*cached {
            match session.history().await {
                Ok(_) => return Ok(InUse { session: session.clone(), _slot: slot.clone() }),
                Err(error) if error.kind() == ErrorKind::SessionNotFound => *cached = None,
                Err(error) => return Err(error),
            }
        }
        let session = cached.insert(load.await?).clone();
        Ok(InUse { session, _slot: slot.clone() })
    }

    /// Moves the session's slot to the front, and drops the idle slots that are empty or too many.
    fn slot(&self, id: &str) -> Arc<Slot> {
        let mut slots = self.slots();
        let known = slots.iter().position(|(other, _)| other == id).and_then(|at| slots.remove(at));
        let (id, slot) = known.unwrap_or_else(|| (id.to_owned(), Arc::default()));
        slots.push_front((id, slot.clone()));
        let mut idle = 0;
        slots.retain(|(_, slot)| {
            if Arc::strong_count(slot) > 1 {
                return true;
            }
            let is_loaded = slot.try_lock().is_ok_and(|session| session.is_some());
            idle += usize::from(is_loaded);
            is_loaded && idle <= MAX_IDLE_SESSIONS
        });
        slot
    }

    fn slots(&self) -> MutexGuard<'_, VecDeque<(String, Arc<Slot>)>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// To the library a bad id is a fault of the program; here it is the client's.
fn checked(id: &str) -> Result<&str> {
    if id.is_empty() || id.len() > MAX_ID_BYTES {
        let message = format!("a session id has from 1 to {MAX_ID_BYTES} bytes");
        return Err(Error::new(ErrorKind::InvalidRequest, message));
    }
    Ok(id)
}
