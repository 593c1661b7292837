//! Side records: state that belongs to a session but changes while its turn runs.
//!
//! Any other write to a running session would move its revision and fail the turn. So such state has
//! a record of its own in the same store, under a reserved agent id. It uses only the required
//! methods of `SessionStore`, and no listing of an agent's sessions shows it.

use std::time::{Duration, SystemTime};

use serde_json::{Map, Value};

use super::{format::Lane, format::Metadata, format::MetadataEntry, manager::MAX_ID_BYTES};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::storage::{
    Edit, Entry, Expect, Revision, SIDE_RECORDS, SessionKey, SessionStore, Snapshot, Write,
};
use crate::util::ids;

pub(crate) const EVENTS: &str = "events";
#[cfg(feature = "detached")]
pub(crate) const INBOX: &str = "inbox";
const METADATA: &str = "metadata";
const MAX_METADATA_BYTES: usize = 64 << 10;

/// How often an update starts over after losing a race.
const MAX_RACES: u64 = 100;

/// The key of the record that serves `purpose` for `session`.
pub(crate) fn key(purpose: &str, session: &SessionKey) -> Result<SessionKey> {
    let agent_id = format!("agentkit:{purpose}:{}", session.agent_id);
    if agent_id.len() > MAX_ID_BYTES {
        let excess = agent_id.len() - MAX_ID_BYTES;
        return Err(Error::config(format!(
            "the agent's id and owner are {excess} bytes too long for a session's {purpose} to be stored"
        )));
    }
    Ok(SessionKey::new(agent_id, &session.session_id))
}

/// Returns `None` for a record that does not exist.
pub(crate) async fn read(
    store: &(impl SessionStore + ?Sized),
    key: &SessionKey,
    since: Option<Revision>,
) -> Result<Option<Snapshot>> {
    match store.read(key, since).await {
        Err(error) if error.kind() == ErrorKind::SessionNotFound => Ok(None),
        read => read.map(Some),
    }
}

/// Reads a record from `since`, and writes the edits to log and journal that `change` returns for it.
/// It starts over if another writer came between. Returns the new revision, if it wrote.
pub(crate) async fn update(
    store: &(impl SessionStore + ?Sized),
    key: &SessionKey,
    since: Option<Revision>,
    mut change: impl FnMut(Option<Snapshot>) -> Result<Option<(Edit, Edit)>>,
) -> Result<Option<Revision>> {
    for lost in 0..MAX_RACES {
        let record = read(store, key, since).await?;
        let expect = record.as_ref().map_or(Expect::Absent, |record| Expect::At(record.revision));
        let Some((log, journal)) = change(record)? else { return Ok(None) };
        match store.write(key, Write::new(expect).log(log).journal(journal)).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            written => return written.map(Some),
        }
        // A random pause, which doubles up to a quarter of a second, parts colliding writers.
        tokio::time::sleep(Duration::from_millis(ids::random() % (4 << lost.min(6)))).await;
    }
    Err(Error::new(ErrorKind::Conflict, format!("{key} kept changing during the update")))
}

/// Deletes a session, and first its side records, so that a failure leaves none without an owner.
pub(crate) async fn delete_session(store: &dyn SessionStore, session: &SessionKey) -> Result<()> {
    for record in records(session) {
        store.delete(&record).await?;
    }
    store.delete(session).await?;
    // A sender or a worker may have written one again, while the session was still there.
    delete_orphans(store, session).await
}

/// Deletes the side records of `session` if that is gone. A record that is written meanwhile stays,
/// since it may serve a new session of the same id.
pub(crate) async fn delete_orphans(store: &dyn SessionStore, session: &SessionKey) -> Result<()> {
    for record in records(session) {
        if let Some(found) = read(store, &record, None).await? {
            if read(store, session, None).await?.is_some() {
                break;
            }
            unless_lost(store.delete_at(&record, found.revision).await)?;
        }
    }
    Ok(())
}

fn records(session: &SessionKey) -> impl Iterator<Item = SessionKey> {
    SIDE_RECORDS.into_iter().filter_map(|purpose| key(purpose, session).ok())
}

/// Returns `None` for a write that another writer came before.
pub(crate) fn unless_lost<T>(written: Result<T>) -> Result<Option<T>> {
    match written {
        Err(error) if error.kind() == ErrorKind::Conflict => Ok(None),
        written => written.map(Some),
    }
}

/// A session's metadata. With its time of creation, that of an earlier session of its id is ignored.
pub(crate) async fn metadata(
    store: &dyn SessionStore,
    session: &SessionKey,
    created_at: Option<SystemTime>,
) -> Result<Map<String, Value>> {
    // A key that is too long to be written can have no record.
    let Ok(key) = key(METADATA, session) else { return Ok(Map::new()) };
    metadata_in(read(store, &key, None).await?, created_at)
}

/// Sets these keys in one write, and removes those whose value is null.
pub(super) async fn set_metadata(
    store: &dyn SessionStore,
    session: &SessionKey,
    session_created_at: SystemTime,
    changes: Map<String, Value>,
) -> Result<()> {
    let key = key(METADATA, session)?;
    let change = update(store, &key, None, |record| {
        let mut values = metadata_in(record, Some(session_created_at))?;
        values.extend(changes.clone());
        values.retain(|_, value| !value.is_null());
        let entry = MetadataEntry::Values(Metadata { session_created_at, values }).to_entry()?;
        if entry.data().len() > MAX_METADATA_BYTES {
            let message = format!(
                "the metadata of {session} would be over 64 KiB; keep large values elsewhere"
            );
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        Ok(Some((Edit::Replace(vec![entry]), Edit::Keep)))
    });
    change.await.map(drop)
}

fn metadata_in(
    record: Option<Snapshot>,
    created_at: Option<SystemTime>,
) -> Result<Map<String, Value>> {
    let entry = record.as_ref().and_then(|record| record.log.first());
    Ok(match entry.map(|entry| MetadataEntry::from_entry(entry, 0)).transpose()?.flatten() {
        Some(MetadataEntry::Values(stored))
            if created_at.is_none_or(|at| at == stored.session_created_at) =>
        {
            stored.values
        }
        _ => Map::new(),
    })
}

/// The header of the latest run in a session's `events` record.
pub(crate) async fn latest_run(
    store: &(impl SessionStore + ?Sized),
    session: &SessionKey,
) -> Result<Option<Entry>> {
    let Ok(key) = key(EVENTS, session) else { return Ok(None) };
    Ok(read(store, &key, None).await?.and_then(|record| record.log.into_iter().rfind(is_run)))
}

/// Removes the events up to those of `latest`, since they tell of a history that has been replaced.
/// A run that has begun since then stays.
pub(crate) async fn remove_events(
    store: &(impl SessionStore + ?Sized),
    session: &SessionKey,
    latest: Option<Entry>,
) -> Result<()> {
    let Some((latest, key)) = latest.zip(key(EVENTS, session).ok()) else { return Ok(()) };
    let remove = update(store, &key, None, |record| {
        let Some(Snapshot { mut log, .. }) = record else { return Ok(None) };
        let Some(at) = log.iter().position(|entry| *entry == latest) else { return Ok(None) };
        let later = log.drain(at + 1..).skip_while(|entry| !is_run(entry));
        Ok(Some((Edit::Replace(later.collect()), Edit::Keep)))
    });
    remove.await.map(drop)
}

pub(crate) fn is_run(entry: &Entry) -> bool {
    entry.kind() == "run"
}
