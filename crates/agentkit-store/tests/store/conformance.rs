use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use agentkit_core::{
    ErrorKind, Result, SessionStore, async_trait,
    store::{
        Claim, Due, Edit, Entry, Expect, ListedSession, Revision, Search, SessionKey, Snapshot,
        Write,
    },
    testing::check_store,
};
use agentkit_store::MemoryStore;
use tokio::task::yield_now;

use crate::database::{Database, append, fails, key, notes};

on_both!(conforms_and_leaves_nothing, far_positions_and_times_are_stored_right);

async fn conforms_and_leaves_nothing(database: Database) {
    check_store(&database.open().await).await.unwrap();
    assert_eq!(database.number("SELECT count(*) FROM agentkit_entries").await, 0);
}

/// PostgreSQL derives a checksum from the position's bits, and the client checks it on reading.
async fn far_positions_and_times_are_stored_right(database: Database) {
    let (store, key) = (database.open().await, key("s"));
    let mut at = store.write(&key, append(&[])).await.unwrap();
    for bit in 1..63 {
        at.log_len = (1 << bit) - 1;
        database
            .execute(&format!(
                "DELETE FROM agentkit_entries; UPDATE agentkit_sessions SET log_len = {}",
                at.log_len
            ))
            .await;
        store.write(&key, append(&["before", "after"])).await.unwrap();
        assert_eq!(store.read(&key, Some(at)).await.unwrap().log, notes(&["before", "after"]));
    }
    let ages = Duration::from_secs(1 << 50);
    for (due, is_due_now) in [(UNIX_EPOCH - ages, true), (UNIX_EPOCH + ages, false)] {
        store.write(&key, Write::new(Expect::Any).due(Due::At(due))).await.unwrap();
        let claim = |now| store.claim_due(Claim::new("agent", now, due, 1));
        assert_eq!(claim(SystemTime::now()).await.unwrap().len(), usize::from(is_due_now));
        assert_eq!(claim(due).await.unwrap().len(), 1);
    }
}

#[tokio::test]
async fn memory_conforms() {
    check_store(&MemoryStore::new()).await.unwrap();
}

/// Has only the methods that the trait requires.
struct Minimal(MemoryStore);

#[async_trait]
impl SessionStore for Minimal {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        self.0.write(key, write).await
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        self.0.read(key, since).await
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.0.delete(key).await
    }
}

#[tokio::test]
async fn a_store_without_the_optional_methods_conforms() {
    check_store(&Minimal(MemoryStore::new())).await.unwrap();
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    IgnoresExpectations,
    NeverClearsTheJournal,
    AlwaysReadsEverything,
    DropsNul,
    FoldsCase,
    ChecksThenWrites,
    ReadsLanesApart,
    ListsOldestFirst,
    PostponesDueTimes,
    ClaimsForEveryOwner,
    SharesRacingClaims,
    FindsEmptyJournals,
}

/// The number is that of the claims under way.
struct Flawed(MemoryStore, Flaw, AtomicUsize);

impl Flawed {
    fn key(&self, key: &SessionKey) -> SessionKey {
        match self.1 {
            Flaw::FoldsCase => SessionKey::new(&key.agent_id, key.session_id.to_lowercase()),
            _ => key.clone(),
        }
    }
}

#[async_trait]
impl SessionStore for Flawed {
    async fn write(&self, key: &SessionKey, mut write: Write) -> Result<Revision> {
        match (self.1, &mut write.log, &write.journal) {
            (Flaw::IgnoresExpectations, ..) => write.expect = Expect::Any,
            (Flaw::NeverClearsTheJournal, _, Edit::Replace(_)) => write.journal = Edit::Keep,
            (Flaw::DropsNul, Edit::Append(entries), _) => {
                for entry in entries {
                    let data = entry.data().iter().copied().filter(|byte| *byte != 0).collect();
                    *entry = Entry::new(entry.kind(), entry.version(), entry.is_required(), data);
                }
            }
            (Flaw::ChecksThenWrites, ..) => {
                write
                    .next_revision(key, self.0.read(key, None).await.ok().map(|at| at.revision))?;
                yield_now().await;
                write.expect = Expect::Any;
            }
            (Flaw::ReadsLanesApart, ..) => yield_now().await,
            (Flaw::PostponesDueTimes, ..) => {
                if let Due::NoLaterThan(time) = write.due {
                    write.due = Due::At(time);
                }
            }
            _ => {}
        }
        self.0.write(&self.key(key), write).await
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        let since = since.filter(|_| self.1 != Flaw::AlwaysReadsEverything);
        let mut snapshot = self.0.read(&self.key(key), since).await?;
        if self.1 == Flaw::ReadsLanesApart {
            yield_now().await;
            snapshot.journal = self.0.read(key, None).await?.journal;
        }
        Ok(snapshot)
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.0.delete(&self.key(key)).await
    }

    async fn list(
        &self,
        agent_id: &str,
        after: Option<&ListedSession>,
        limit: usize,
    ) -> Result<Vec<ListedSession>> {
        let mut rows = self.0.list(agent_id, after, limit).await?;
        if self.1 == Flaw::ListsOldestFirst {
            rows.reverse();
        }
        Ok(rows)
    }

    async fn claim_due(&self, mut claim: Claim) -> Result<Vec<SessionKey>> {
        if self.1 == Flaw::ClaimsForEveryOwner {
            claim.except_owners.clear();
        } else if self.1 == Flaw::SharesRacingClaims {
            // Claims that overlap leave their records due.
            let under_way = self.2.fetch_add(1, Ordering::Relaxed);
            yield_now().await;
            self.2.fetch_sub(1, Ordering::Relaxed);
            if under_way > 0 {
                claim.until = claim.now;
            }
        }
        self.0.claim_due(claim).await
    }

    async fn find(&self, mut search: Search) -> Result<Vec<SessionKey>> {
        search.with_journal &= self.1 != Flaw::FindsEmptyJournals;
        self.0.find(search).await
    }
}

#[tokio::test]
async fn the_suite_names_the_check_that_a_flawed_store_fails() {
    for (flaw, check) in [
        (Flaw::IgnoresExpectations, "expectations"),
        (Flaw::NeverClearsTheJournal, "edits"),
        (Flaw::AlwaysReadsEverything, "partial reads"),
        (Flaw::DropsNul, "any bytes"),
        (Flaw::FoldsCase, "any ids"),
        (Flaw::ChecksThenWrites, "races"),
        (Flaw::ReadsLanesApart, "atomicity"),
        (Flaw::ListsOldestFirst, "listing"),
        (Flaw::PostponesDueTimes, "due times"),
        (Flaw::ClaimsForEveryOwner, "claims"),
        (Flaw::SharesRacingClaims, "racing claims"),
        (Flaw::FindsEmptyJournals, "searches"),
    ] {
        let outcome = check_store(&Flawed(MemoryStore::new(), flaw, AtomicUsize::new(0))).await;
        fails(outcome, ErrorKind::Store, &format!("the check of {check}:"));
    }
}
