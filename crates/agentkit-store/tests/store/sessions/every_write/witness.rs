//! A wrapper around a real store that notes each write, and can kill its process at one.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use agentkit_core::{
    Result, SessionStore, async_trait,
    store::{Edit, Entry, Revision, SessionKey, Snapshot, Write},
};
use nix::sys::signal::{Signal, raise};
use serde::{Deserialize, Serialize};

use super::evidence::{Evidence, Fact, SeenEntry};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Side {
    Before,
    After,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KillPoint {
    /// The write's position among those of its process, from 0.
    pub write: usize,
    pub side: Side,
}

pub struct Witness {
    store: Arc<dyn SessionStore>,
    evidence: Evidence,
    kill: Option<KillPoint>,
    writes: AtomicUsize,
}

impl Witness {
    pub fn new(store: Arc<dyn SessionStore>, evidence: Evidence, kill: Option<KillPoint>) -> Self {
        Self { store, evidence, kill, writes: AtomicUsize::new(0) }
    }

    fn pass(&self, write: usize, side: Side) {
        if self.kill.is_some_and(|kill| (kill.write, kill.side) == (write, side)) {
            raise(Signal::SIGKILL).unwrap();
        }
    }
}

#[async_trait]
impl SessionStore for Witness {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        // A journal that is rewritten to drop stale leases has its new lease last, and no new step.
        let is_rewrite =
            matches!(&write.journal, Edit::Replace(all) if all.last().is_some_and(is_lease));
        let entries: Vec<_> = [&write.log, &write.journal].into_iter().flat_map(entries).collect();
        // The number of renewals depends on timing, so writes of the lease alone are not counted.
        if is_rewrite || (!entries.is_empty() && entries.iter().copied().all(is_lease)) {
            return self.store.write(key, write).await;
        }
        let entries: Vec<_> = entries.into_iter().map(seen).collect();
        let position = self.writes.fetch_add(1, SeqCst);
        self.evidence.note(&Fact::Writing(entries.clone()));
        self.pass(position, Side::Before);
        let revision = self.store.write(key, write).await?;
        self.evidence.note(&Fact::Written(entries));
        self.pass(position, Side::After);
        Ok(revision)
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        self.store.read(key, since).await
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.store.delete(key).await
    }
}

fn is_lease(entry: &Entry) -> bool {
    entry.kind() == "lease"
}

fn entries(edit: &Edit) -> &[Entry] {
    match edit {
        Edit::Keep => &[],
        Edit::Append(entries) | Edit::Replace(entries) => entries,
    }
}

fn seen(entry: &Entry) -> SeenEntry {
    let data = serde_json::from_slice(entry.data()).unwrap();
    SeenEntry { kind: entry.kind().into(), version: entry.version(), data }
}
