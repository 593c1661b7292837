//! Whole-record operations, written once for every store.

use std::{collections::HashSet, time::SystemTime};

use async_trait::async_trait;

use super::{journal::Journal, record::SessionRecord, side};
use crate::data::{error::Error, error::Result};
use crate::storage::{Edit, Entry, Expect, SessionKey, SessionStore, Write, work::Due};

/// Reads and writes whole sessions, for migrations, redaction and other upkeep. Every
/// [`SessionStore`] has these methods; turns never use them.
///
/// A rewrite keeps the optional entries of later releases. It turns the turns that a fork inherited
/// into plain history, and removes the stored events of detached turns and the inbox's answered messages.
#[async_trait]
pub trait SessionStoreExt: SessionStore {
    /// Stores a new session.
    ///
    /// # Errors
    /// `Conflict` if it exists; `InvalidRequest` if a call in the history lacks its result; `Store`.
    async fn create(&self, record: &SessionRecord) -> Result<()>;

    /// Reads a session.
    ///
    /// # Errors
    /// `SessionNotFound`; `Store`; `Unsupported` if it needs a later release.
    async fn get(&self, key: &SessionKey) -> Result<SessionRecord>;

    /// Stores a session in place of any with its key. A turn that is running or pending on it is
    /// lost, and commits nothing.
    ///
    /// # Errors
    /// `InvalidRequest` if a call in the history lacks its result; `Store`.
    async fn put(&self, record: &SessionRecord) -> Result<()>;

    /// Reads a session, applies `update` and stores the result, unless the session changed in
    /// between; then it starts over, up to 100 times. Returns what was stored.
    ///
    /// # Errors
    /// That of `update`, and nothing is written. `TurnInProgress` or `TurnPending` while a turn is
    /// unfinished; `Conflict` if it never won; else as [`get`](Self::get) and [`put`](Self::put).
    async fn atomic_update<F>(&self, key: &SessionKey, update: F) -> Result<SessionRecord>
    where
        F: for<'a> FnMut(&'a mut SessionRecord) -> Result<()> + Send;
}

fn rewrite(expect: Expect, record: &SessionRecord) -> Result<Write> {
    Ok(Write::new(expect).log(Edit::Replace(record.to_log()?)).journal(Edit::Replace(Vec::new())))
}

fn keys_in(record: &SessionRecord) -> HashSet<String> {
    record.turns.iter().flat_map(|turn| turn.keys.iter().cloned()).collect()
}

/// Removes the side records' copies of what a rewrite has replaced.
#[cfg_attr(not(feature = "detached"), expect(unused_variables))]
async fn remove_copies(
    store: &(impl SessionStore + ?Sized),
    key: &SessionKey,
    latest_run: Option<Entry>,
    answered: HashSet<String>,
) -> Result<()> {
    #[cfg(feature = "detached")]
    super::inbox::remove_answered(store, key, &answered).await?;
    side::remove_events(store, key, latest_run).await
}

#[async_trait]
impl<S: SessionStore + ?Sized> SessionStoreExt for S {
    async fn create(&self, record: &SessionRecord) -> Result<()> {
        self.write(&record.key(), rewrite(Expect::Absent, record)?).await.map(drop)
    }

    async fn get(&self, key: &SessionKey) -> Result<SessionRecord> {
        SessionRecord::from_snapshot(key, &self.read(key, None).await?)
    }

    async fn put(&self, record: &SessionRecord) -> Result<()> {
        let key = record.key();
        let latest_run = side::latest_run(self, &key).await?;
        let mut answered = keys_in(record);
        // A damaged session can be replaced too.
        answered.extend(self.get(&key).await.iter().flat_map(keys_in));
        // Messages may have been waiting behind a turn that this ends.
        self.write(&key, rewrite(Expect::Any, record)?.due(Due::At(SystemTime::now()))).await?;
        remove_copies(self, &key, latest_run, answered).await
    }

    async fn atomic_update<F>(&self, key: &SessionKey, mut update: F) -> Result<SessionRecord>
    where
        F: for<'a> FnMut(&'a mut SessionRecord) -> Result<()> + Send,
    {
        let (latest_run, mut stored) = (side::latest_run(self, key).await?, None);
        let mut answered = HashSet::new();
        let change = side::update(self, key, None, |snapshot| {
            let snapshot = snapshot.ok_or_else(|| key.not_found())?;
            let record = stored.insert(SessionRecord::from_snapshot(key, &snapshot)?);
            let journal = Journal::new(key, snapshot.journal);
            journal.require_free()?;
            journal.require_no_turn()?;
            answered = keys_in(record);
            update(record)?;
            if record.key() != *key {
                return Err(Error::invalid_request("an update cannot change a session's ids"));
            }
            Ok(Some((Edit::Replace(record.to_log()?), Edit::Replace(Vec::new()))))
        });
        change.await?;
        remove_copies(self, key, latest_run, answered).await?;
        stored.ok_or_else(|| key.not_found())
    }
}
