//! The default store.

use std::{collections::BTreeSet, collections::HashMap, sync::Arc, sync::Mutex, time::SystemTime};

use async_trait::async_trait;

use super::work::{Claim, Search};
use super::{
    Edit, Entry, Expect, ListedSession, Revision, SessionKey, SessionStore, Snapshot, Write,
};
use crate::data::error::Result;
use crate::util::sync::lock;

/// Keeps sessions in this process's memory until they are deleted. Clones share them.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Records>>);

#[derive(Default)]
struct Records {
    by_key: HashMap<SessionKey, Lanes>,
    by_due_time: BTreeSet<(SystemTime, SessionKey)>,
}

impl Records {
    fn remove(&mut self, key: &SessionKey) {
        self.set_due(key, None);
        self.by_key.remove(key);
    }

    fn set_due(&mut self, key: &SessionKey, due: Option<SystemTime>) {
        let Some(lanes) = self.by_key.get_mut(key) else { return };
        if let Some(earlier) = std::mem::replace(&mut lanes.due, due) {
            self.by_due_time.remove(&(earlier, key.clone()));
        }
        self.by_due_time.extend(due.map(|time| (time, key.clone())));
    }
}

struct Lanes {
    revision: Revision,
    updated_at: SystemTime,
    due: Option<SystemTime>,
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
        let mut records = lock(&self.0);
        let sessions = &mut records.by_key;
        let revision = write.next_revision(key, sessions.get(key).map(|lanes| lanes.revision))?;
        let lanes = sessions.entry(key.clone()).or_insert_with(|| Lanes {
            revision,
            updated_at: SystemTime::now(),
            due: None,
            log: Vec::new(),
            journal: Vec::new(),
        });
        if write.log != Edit::Keep {
            lanes.updated_at = SystemTime::now();
        }
        lanes.revision = revision;
        apply(&mut lanes.log, write.log);
        apply(&mut lanes.journal, write.journal);
        let due = write.due.applied_to(lanes.due);
        records.set_due(key, due);
        Ok(revision)
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        self.read_tail(key, since, 0).await
    }

    async fn read_tail(
        &self,
        key: &SessionKey,
        since: Option<Revision>,
        skip: usize,
    ) -> Result<Snapshot> {
        let sessions = &lock(&self.0).by_key;
        let lanes = sessions.get(key).ok_or_else(|| key.not_found())?;
        let start = usize::try_from(lanes.revision.log_start(since)).unwrap_or(0);
        let tail = |lane: &[Entry], start| lane.get(start..).unwrap_or_default().to_vec();
        Ok(Snapshot::new(lanes.revision, tail(&lanes.log, start), tail(&lanes.journal, skip)))
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        lock(&self.0).remove(key);
        Ok(())
    }

    async fn delete_at(&self, key: &SessionKey, revision: Revision) -> Result<()> {
        let mut records = lock(&self.0);
        let current = records.by_key.get(key).map(|lanes| lanes.revision);
        Write::new(Expect::At(revision)).next_revision(key, current)?;
        records.remove(key);
        Ok(())
    }

    async fn list(
        &self,
        agent_id: &str,
        after: Option<&ListedSession>,
        limit: usize,
    ) -> Result<Vec<ListedSession>> {
        let sessions = &lock(&self.0).by_key;
        let mut rows: Vec<_> = sessions
            .iter()
            .filter(|(key, _)| key.agent_id == agent_id)
            .map(|(key, lanes)| (lanes.updated_at, &key.session_id))
            .filter(|row| after.is_none_or(|after| *row < (after.updated_at, &after.session_id)))
            .collect();
        rows.sort_unstable_by(|a, b| b.cmp(a));
        Ok(rows.into_iter().take(limit).map(|(at, id)| ListedSession::new(id, at)).collect())
    }

    async fn claim_due(&self, claim: Claim) -> Result<Vec<SessionKey>> {
        let mut records = lock(&self.0);
        let due = records
            .by_due_time
            .iter()
            .take_while(|(time, _)| *time <= claim.now)
            .map(|(_, key)| key);
        let is_wanted = |key: &&SessionKey| {
            key.root_agent() == claim.agent
                && !claim.except_owners.iter().any(|owner| owner == key.owner())
        };
        let keys: Vec<_> = due.filter(is_wanted).take(claim.limit).cloned().collect();
        keys.iter().for_each(|key| records.set_due(key, Some(claim.until)));
        Ok(keys)
    }

    async fn find(&self, search: Search) -> Result<Vec<SessionKey>> {
        let records = lock(&self.0);
        let found = records.by_key.iter().filter(|(key, lanes)| {
            key.root_agent() == search.agent
                && search.owner.as_ref().is_none_or(|owner| owner == key.owner())
                && !(search.with_journal && lanes.journal.is_empty())
                && search.changed_before.is_none_or(|time| lanes.updated_at < time)
                && search.after.as_ref().is_none_or(|after| *key > after)
        });
        let keys: BTreeSet<_> = found.map(|(key, _)| key).collect();
        Ok(keys.into_iter().take(search.limit).cloned().collect())
    }
}

debug_as!(MemoryStore, |store, f| write!(
    f,
    "MemoryStore({} sessions)",
    lock(&store.0).by_key.len()
));
