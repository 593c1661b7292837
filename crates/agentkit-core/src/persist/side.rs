//! Side records: state that belongs to a session but changes while its turn runs.
//!
//! Any other write to a running session would move its revision and fail the turn. So such state has
//! a record of its own in the same store, under a reserved agent id. It uses only the required
//! methods of `SessionStore`, and no listing of an agent's sessions shows it.

use std::time::Duration;

use super::manager::MAX_ID_BYTES;
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::storage::{Edit, Expect, Revision, SessionKey, SessionStore, Snapshot, Write};
use crate::util::ids;

pub(crate) const EVENTS: &str = "events";
pub(crate) const METADATA: &str = "metadata";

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
        // A random pause, which grows, parts writers that keep colliding.
        tokio::time::sleep(Duration::from_millis(ids::random() % (lost + 1))).await;
    }
    Err(Error::new(ErrorKind::Conflict, format!("{key} kept changing during the update")))
}

/// Deletes a session, and first its side records, so that a failure leaves none without an owner.
pub(crate) async fn delete_session(store: &dyn SessionStore, session: &SessionKey) -> Result<()> {
    for record in [EVENTS, METADATA].into_iter().filter_map(|purpose| key(purpose, session).ok()) {
        store.delete(&record).await?;
    }
    store.delete(session).await
}
