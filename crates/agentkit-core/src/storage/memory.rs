//! The default store.

use std::{collections::HashMap, sync::Arc, sync::Mutex, time::SystemTime};

use async_trait::async_trait;

use super::{Edit, Entry, ListedSession, Revision, SessionKey, SessionStore, Snapshot, Write};
use crate::data::error::Result;
use crate::util::sync::lock;

/// Keeps sessions in this process's memory until they are deleted. Clones share them.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<HashMap<SessionKey, Lanes>>>);

struct Lanes {
    revision: Revision,
    updated_at: SystemTime,
    log: Vec<Entry>,
    journal: Vec<Entry>,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }
}

fn apply(lane: &mut Vec<Entry>, edit: Edit) {
    match edit {
        Edit::Keep => {}
        Edit::Append(entries) if !lane.is_empty() => lane.extend(entries),
        Edit::Append(entries) | Edit::Replace(entries) => *lane = entries,
    }
}

#[async_trait]
impl SessionStore for MemoryStore {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        let mut sessions = lock(&self.0);
        let revision = write.next_revision(key, sessions.get(key).map(|lanes| lanes.revision))?;
        let lanes = sessions.entry(key.clone()).or_insert_with(|| Lanes {
            revision,
            updated_at: SystemTime::now(),
            log: Vec::new(),
            journal: Vec::new(),
        });
        if write.log != Edit::Keep {
            lanes.updated_at = SystemTime::now();
        }
        lanes.revision = revision;
        apply(&mut lanes.log, write.log);
        apply(&mut lanes.journal, write.journal);
        Ok(revision)
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        let sessions = lock(&self.0);
        let lanes = sessions.get(key).ok_or_else(|| key.not_found())?;
        let start = usize::try_from(lanes.revision.log_start(since)).unwrap_or(0);
        let log = lanes.log.get(start..).unwrap_or_default().to_vec();
        Ok(Snapshot::new(lanes.revision, log, lanes.journal.clone()))
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        lock(&self.0).remove(key);
        Ok(())
    }

    async fn list(
        &self,
        agent_id: &str,
        after: Option<&ListedSession>,
        limit: usize,
    ) -> Result<Vec<ListedSession>> {
        let sessions = lock(&self.0);
        let mut rows: Vec<_> = sessions
            .iter()
            .filter(|(key, _)| key.agent_id == agent_id)
            .map(|(key, lanes)| (lanes.updated_at, &key.session_id))
            .filter(|row| after.is_none_or(|after| *row < (after.updated_at, &after.session_id)))
            .collect();
        rows.sort_unstable_by(|a, b| b.cmp(a));
        Ok(rows.into_iter().take(limit).map(|(at, id)| ListedSession::new(id, at)).collect())
    }
}

debug_as!(MemoryStore, |store, f| write!(f, "MemoryStore({} sessions)", lock(&store.0).len()));
