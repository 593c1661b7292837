//! Side records: state that belongs to a session but changes while its turn runs.
//!
//! Any other write to a running session would move its revision and fail the turn. So such state has
//! a record of its own in the same store, under a reserved agent id. It uses only the required
//! methods of `SessionStore`, and no listing of an agent's sessions shows it.

use super::manager::MAX_ID_BYTES;
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::storage::{Revision, SessionKey, SessionStore, Snapshot};

pub(crate) const EVENTS: &str = "events";
pub(crate) const METADATA: &str = "metadata";

/// How often a conditional write to a side record starts over after losing a race.
pub(crate) const MAX_RACES: usize = 32;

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
    store: &dyn SessionStore,
    key: &SessionKey,
    since: Option<Revision>,
) -> Result<Option<Snapshot>> {
    match store.read(key, since).await {
        Err(error) if error.kind() == ErrorKind::SessionNotFound => Ok(None),
        read => read.map(Some),
    }
}

/// Deletes a session, and first its side records, so that a failure leaves none without an owner.
pub(crate) async fn delete_session(store: &dyn SessionStore, session: &SessionKey) -> Result<()> {
    for record in [EVENTS, METADATA].into_iter().filter_map(|purpose| key(purpose, session).ok()) {
        store.delete(&record).await?;
    }
    store.delete(session).await
}

pub(crate) fn kept_changing(key: &SessionKey) -> Error {
    Error::new(ErrorKind::Conflict, format!("{key} kept changing during the write"))
}
