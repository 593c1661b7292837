//! What every session store must do, as checks that any store can run.

mod work;

use std::{collections::BTreeSet, fmt::Debug, task::Poll, time::Duration};

use futures::future::{self, BoxFuture, join_all};
use tokio::time::{sleep, timeout};

use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::storage::{
    Edit, Entry, Expect, Fork, Revision, SessionKey, SessionStore, Snapshot, Write,
};
use crate::util::ids;

const CHECK_LIMIT: Duration = Duration::from_secs(300);
const RACERS: usize = 8;

type Verdict = Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// Checks that `store` keeps the contract of [`SessionStore`]: conditional and atomic writes, also
/// when they race or are dropped; partial reads; any bytes and ids; forks; and listing, due work,
/// searches and conditional deletion, each unless the store answers `Unsupported`.
///
/// It works under a new random agent id, so the store may hold other sessions, and writes about
/// 20 MB. When it passes it has deleted what it wrote; when it fails or is dropped, that stays.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> agentkit_core::Result<()> {
/// agentkit_core::testing::check_store(&agentkit_core::MemoryStore::new()).await
/// # }
/// ```
///
/// # Errors
/// `Store`, naming the first check that failed or took over five minutes, and what it saw.
pub async fn check_store(store: &dyn SessionStore) -> Result<()> {
    let suite = Suite { store, agent: format!("conformance-{}", ids::ulid()) };
    let checks: [(&str, BoxFuture<'_, Verdict>); 16] = [
        ("expectations", Box::pin(suite.expectations())),
        ("edits", Box::pin(suite.edits())),
        ("partial reads", Box::pin(suite.partial_reads())),
        ("deletion", Box::pin(suite.deletion())),
        ("journal tails", Box::pin(suite.journal_tails())),
        ("conditional deletion", Box::pin(suite.conditional_deletion())),
        ("any bytes", Box::pin(suite.any_bytes())),
        ("any ids", Box::pin(suite.any_ids())),
        ("forks", Box::pin(suite.forks())),
        ("races", Box::pin(suite.races())),
        ("atomicity", Box::pin(suite.atomicity())),
        ("listing", Box::pin(suite.listing())),
        ("due times", Box::pin(work::due_times(&suite))),
        ("claims", Box::pin(work::claims(&suite))),
        ("racing claims", Box::pin(work::racing_claims(&suite))),
        ("searches", Box::pin(work::searches(&suite))),
    ];
    for (name, check) in checks {
        timeout(CHECK_LIMIT, check).await.unwrap_or_else(|late| Err(late.into())).map_err(
            |why| {
                Error::new(ErrorKind::Store, format!("the store fails the check of {name}: {why}"))
            },
        )?;
    }
    Ok(())
}

struct Suite<'a> {
    store: &'a dyn SessionStore,
    agent: String,
}

impl Suite<'_> {
    fn key(&self, id: &str) -> SessionKey {
        SessionKey::new(&self.agent, id)
    }

    async fn create(&self, key: &SessionKey, log: &str, journal: &str) -> Result<Revision> {
        self.store.write(key, append(Expect::Absent, log, journal)).await
    }

    async fn holds(&self, key: &SessionKey, at: Revision, log: &str, journal: &str) -> Verdict {
        same("the log's length", at.log_len, log.len() as u64)?;
        let found = self.store.read(key, None).await?;
        same("the revision read", found.revision, at)?;
        same("the log", spell(&found.log), log.to_owned())?;
        same("the journal", spell(&found.journal), journal.to_owned())
    }

    async fn expectations(&self) -> Verdict {
        let (store, key) = (self.store, &self.key("expectations"));
        let first = self.create(key, "a", "x").await?;
        refused("creating twice", self.create(key, "b", "y").await, ErrorKind::Conflict)?;
        let second = store.write(key, Write::new(Expect::At(first))).await?;
        same("whether an empty write moved the revision", second != first, true)?;
        let stale = store.write(key, append(Expect::At(first), "b", "y")).await;
        refused("a write at an old revision", stale, ErrorKind::Conflict)?;
        self.holds(key, second, "a", "x").await?;
        let third = store.write(key, append(Expect::Any, "c", "z")).await?;
        self.holds(key, third, "ac", "xz").await?;
        Ok(store.delete(key).await?)
    }

    async fn edits(&self) -> Verdict {
        let key = &self.key("edits");
        let edits = |text: &str| {
            [
                (Edit::Keep, text.to_owned()),
                (Edit::Append(entries("")), text.to_owned()),
                (Edit::Append(entries("cd")), format!("{text}cd")),
                (Edit::Replace(entries("")), String::new()),
                (Edit::Replace(entries("efg")), "efg".to_owned()),
            ]
        };
        for (log_edit, log) in edits("ab") {
            for (journal_edit, journal) in edits("xy") {
                let before = self.create(key, "ab", "xy").await?;
                let write = Write::new(Expect::At(before)).log(log_edit.clone());
                let after = self.store.write(key, write.journal(journal_edit)).await?;
                self.holds(key, after, &log, &journal).await?;
                let replaced = matches!(log_edit, Edit::Replace(_));
                same("whether the epoch changed", after.epoch != before.epoch, replaced)?;
                self.store.delete(key).await?;
            }
        }
        Ok(())
    }

    async fn partial_reads(&self) -> Verdict {
        let (store, key) = (self.store, &self.key("partial"));
        let first = self.create(key, "ab", "x").await?;
        let second = store.write(key, append(Expect::At(first), "cd", "y")).await?;
        let ahead = Revision::new(second.epoch, second.sequence + 1, second.log_len + 1);
        for (since, log) in [(first, "cd"), (second, ""), (ahead, "abcd")] {
            let wanted = Snapshot::new(second, entries(log), entries("xy"));
            same("a partial read", store.read(key, Some(since)).await?, wanted)?;
        }
        store.write(key, Write::new(Expect::Any).log(Edit::Replace(entries("efghi")))).await?;
        let found = store.read(key, Some(second)).await?;
        same("the log read since an older epoch", spell(&found.log).as_str(), "efghi")?;
        Ok(store.delete(key).await?)
    }

    async fn deletion(&self) -> Verdict {
        let (store, key) = (self.store, &self.key("deletion"));
        let old = self.create(key, "a", "x").await?;
        store.delete(key).await?;
        store.delete(key).await?;
        let stale = || store.write(key, append(Expect::At(old), "b", ""));
        refused("a write to a deleted session", stale().await, ErrorKind::Conflict)?;
        refused("a read after deletion", store.read(key, None).await, ErrorKind::SessionNotFound)?;
        let new = store.write(key, append(Expect::Any, "c", "")).await?;
        refused("a write at a deleted namesake's revision", stale().await, ErrorKind::Conflict)?;
        self.holds(key, new, "c", "").await?;
        Ok(store.delete(key).await?)
    }

    async fn journal_tails(&self) -> Verdict {
        let key = &self.key("tails");
        let first = self.create(key, "a", "xy").await?;
        let second = self.store.write(key, append(Expect::At(first), "b", "z")).await?;
        for (skip, tail) in [(0, "xyz"), (2, "z"), (3, ""), (usize::MAX, "")] {
            let read = self.store.read_tail(key, Some(first), skip).await?;
            let found = (read.revision, spell(&read.log), spell(&read.journal));
            same("a read of a tail", found, (second, "b".to_owned(), tail.to_owned()))?;
        }
        Ok(self.store.delete(key).await?)
    }

    async fn conditional_deletion(&self) -> Verdict {
        let (store, key) = (self.store, &self.key("conditional"));
        let first = self.create(key, "a", "x").await?;
        let second = store.write(key, Write::new(Expect::At(first))).await?;
        match store.delete_at(key, first).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                return Ok(store.delete(key).await?);
            }
            stale => refused("a deletion at an old revision", stale, ErrorKind::Conflict)?,
        }
        self.holds(key, second, "a", "x").await?;
        store.delete_at(key, second).await?;
        refused("a read after it", store.read(key, None).await, ErrorKind::SessionNotFound)?;
        refused("a second deletion", store.delete_at(key, second).await, ErrorKind::Conflict)
    }

    async fn any_bytes(&self) -> Verdict {
        let key = &self.key("bytes");
        let journal = vec![
            Entry::new("", 0, false, Vec::new()),
            Entry::new("k\0'\"\\é", u32::MAX, true, (0..=255).collect()),
            Entry::new("json", 1, false, br#"{"b": "\u0000", "a":1.0}"#.to_vec()),
        ];
        let mut log = journal.clone();
        log.push(Entry::new("large", 1, true, (0..=250).collect::<Vec<u8>>().repeat(80_000)));
        log.extend((0..1200).map(|version| Entry::new("many", version, true, Vec::new())));
        let write = Write::new(Expect::Absent).log(Edit::Append(log.clone()));
        self.store.write(key, write.journal(Edit::Append(journal.clone()))).await?;
        let found = self.store.read(key, None).await?;
        same("the journal", found.journal, journal)?;
        same("the number of log entries", found.log.len(), log.len())?;
        found
            .log
            .iter()
            .zip(&log)
            .try_for_each(|(found, wanted)| same("an entry", found, wanted))?;
        Ok(self.store.delete(key).await?)
    }

    async fn any_ids(&self) -> Verdict {
        let longest = "é".repeat(256);
        let odd =
            ["a", "A", "a ", "a\0", "a\0b", "a/b", "../a", "'\"; --", "%", "\\", "é", "e\u{301}"];
        let mut keys: Vec<_> =
            odd.iter().chain(&["1", "01", "🦀"]).map(|id| self.key(id)).collect();
        keys.push(SessionKey::new(format!("{:x<512}", self.agent), longest));
        for (agent, session) in [("/a", "b"), ("\0a", "b"), ("a", "b"), ("a", "a")] {
            keys.push(SessionKey::new(format!("{}{agent}", self.agent), session));
        }
        let mut created = Vec::new();
        for (key, letter) in keys.iter().zip('a'..) {
            let letter = letter.to_string();
            created.push((key, self.create(key, &letter, "").await?, letter));
        }
        for (key, at, letter) in created {
            self.holds(key, at, &letter, "").await?;
            self.store.delete(key).await?;
        }
        Ok(())
    }

    async fn forks(&self) -> Verdict {
        let store = self.store;
        let [parent, whole, part, none] =
            &["parent", "whole", "part", "none"].map(|id| self.key(id));
        let at = self.create(parent, "abc", "x").await?;
        let later = store.write(parent, append(Expect::At(at), "d", "")).await?;
        let fork = |to: &SessionKey, count, extra| Fork {
            entries: count,
            extra: entries(extra),
            ..Fork::new(parent.clone(), at, to.clone())
        };
        let whole_at = store.fork(fork(whole, 3, "")).await?;
        let part_at = store.fork(fork(part, 1, "pq")).await?;
        let part_at = store.write(part, append(Expect::At(part_at), "r", "")).await?;
        let conflict = ErrorKind::Conflict;
        refused("a fork onto a session", store.fork(fork(whole, 1, "")).await, conflict)?;
        refused("a fork onto its parent", store.fork(fork(parent, 1, "")).await, conflict)?;
        refused("a fork past the end", store.fork(fork(none, 5, "")).await, conflict)?;
        self.holds(parent, later, "abcd", "x").await?;
        store.write(parent, Write::new(Expect::Any).log(Edit::Replace(entries("efg")))).await?;
        refused("a fork of an older epoch", store.fork(fork(none, 1, "")).await, conflict)?;
        store.delete(parent).await?;
        let absent = ErrorKind::SessionNotFound;
        refused("a fork of a deleted session", store.fork(fork(none, 1, "")).await, absent)?;
        refused("a read of a refused fork", store.read(none, None).await, absent)?;
        self.holds(whole, whole_at, "abc", "").await?;
        self.holds(part, part_at, "apqr", "").await?;
        store.delete(whole).await?;
        Ok(store.delete(part).await?)
    }

    async fn races(&self) -> Verdict {
        let (store, key) = (self.store, &self.key("races"));
        let race = |expect| {
            join_all(('a'..).take(RACERS).map(move |letter| async move {
                let text = letter.to_string();
                store.write(key, append(expect, &text, &text)).await.map(|at| (letter, at))
            }))
        };
        let (mut expect, mut winners) = (Expect::Absent, String::new());
        for _ in 0..5 {
            let (won, lost): (Vec<_>, Vec<_>) =
                race(expect).await.into_iter().partition(Result::is_ok);
            same("the number of winners", won.len(), 1)?;
            lost.into_iter().try_for_each(|lost| refused("a loser", lost, ErrorKind::Conflict))?;
            for (letter, at) in won.into_iter().flatten() {
                winners.push(letter);
                expect = Expect::At(at);
                self.holds(key, at, &winners, &winners).await?;
            }
        }
        store.delete(key).await?;

        race(Expect::Any).await.into_iter().collect::<Result<Vec<_>>>()?;
        let kept: BTreeSet<_> = spell(&store.read(key, None).await?.log).chars().collect();
        same("the unconditional writes kept", kept, ('a'..).take(RACERS).collect())?;
        Ok(store.delete(key).await?)
    }

    /// Every write adds to both lanes, so a reader must always find them equal.
    async fn atomicity(&self) -> Verdict {
        let (store, key) = (self.store, &self.key("atomicity"));
        self.create(key, "", "").await?;
        let look = || async {
            let found = store.read(key, None).await?;
            same("the log's length", found.log.len() as u64, found.revision.log_len)?;
            same("the journal beside the log", spell(&found.journal), spell(&found.log))
        };
        for polls in 0..24 {
            let write = || store.write(key, append(Expect::Any, "ab", "ab"));
            let (written, seen) = future::join(write(), look()).await;
            written?;
            seen?;
            // Each round drops a write at a later one of its waits.
            let mut dropped = write();
            let mut left = polls % 12;
            let cut = future::poll_fn(|context| match dropped.as_mut().poll(context) {
                Poll::Pending if left > 0 => {
                    left -= 1;
                    Poll::Pending
                }
                _ => Poll::Ready(()),
            });
            cut.await;
        }
        store.write(key, Write::new(Expect::Any)).await?;
        look().await?;
        Ok(store.delete(key).await?)
    }

    async fn listing(&self) -> Verdict {
        let (store, agent) = (self.store, &format!("{}-listing", self.agent));
        match store.list(agent, None, 10).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(()),
            rows => same("a new agent's sessions", rows?, Vec::new())?,
        }
        let key = |id: &str| SessionKey::new(agent, id);
        let other = self.key("of another agent");
        self.create(&other, "a", "").await?;
        let steps = ["b", "é\0", "a", "gone", "c", "d"].map(|id| (id, Edit::Append(entries("a"))));
        for (id, log) in
            steps.into_iter().chain([("a", Edit::Append(entries("b"))), ("b", Edit::Keep)])
        {
            // Leaves room for a clock that counts milliseconds.
            sleep(Duration::from_millis(3)).await;
            let write = Write::new(Expect::Any).log(log).journal(Edit::Append(entries("x")));
            store.write(&key(id), write).await?;
        }
        store.delete(&key("gone")).await?;

        let all = store.list(agent, None, usize::MAX).await?;
        let ids: Vec<_> = all.iter().map(|row| row.session_id.as_str()).collect();
        same("the order", ids.as_slice(), &["a", "d", "c", "é\0", "b"])?;
        same("a page of no rows", store.list(agent, None, 0).await?, Vec::new())?;
        let mut after = None;
        for page in all.chunks(2).chain([&[][..]]) {
            same("a page", store.list(agent, after, 2).await?.as_slice(), page)?;
            after = page.last();
        }
        for row in &all {
            let mut twin = row.clone();
            twin.session_id.push('z');
            let next = store.list(agent, Some(&twin), 1).await?;
            same("the row after a greater id of the same time", next.first(), Some(row))?;
            store.delete(&key(&row.session_id)).await?;
        }
        Ok(store.delete(&other).await?)
    }
}

/// An entry for each letter.
fn entries(letters: &str) -> Vec<Entry> {
    letters.bytes().map(|letter| Entry::new("letter", 1, true, vec![letter])).collect()
}

fn spell(entries: &[Entry]) -> String {
    entries.iter().map(|entry| String::from_utf8_lossy(entry.data())).collect()
}

fn append(expect: Expect, log: &str, journal: &str) -> Write {
    Write::new(expect).log(Edit::Append(entries(log))).journal(Edit::Append(entries(journal)))
}

fn same<T: PartialEq + Debug>(what: &str, found: T, wanted: T) -> Verdict {
    if found == wanted {
        return Ok(());
    }
    Err(format!("{what}: found {found:?}, expected {wanted:?}").into())
}

fn refused<T: Debug>(what: &str, outcome: Result<T>, kind: ErrorKind) -> Verdict {
    match outcome {
        Err(error) if error.kind() == kind => Ok(()),
        outcome => Err(format!("{what} gave {outcome:?}, expected the error {kind}").into()),
    }
}
