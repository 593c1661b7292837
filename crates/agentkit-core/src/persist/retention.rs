//! Deletes idle sessions, without losing a message that is sent meanwhile.
//!
//! The deleter marks the session as closing and then reads its inbox. A sender writes the inbox and
//! then reads the session. So at least one sees the other: the deleter gives up, or the sender moves
//! the session's revision, on which the deletion depends, since the mark alone could not fence a
//! deleter that is paused. Nobody waits for the other, and the mark of a deleter that was killed
//! stops nothing.

use std::time::SystemTime;

#[cfg(feature = "detached")]
use super::inbox::Inbox;
use super::stored_session::StoredSession;
use super::{format::Claim, format::Lane, format::LeaseEntry, side};
use crate::data::{error::ErrorKind, error::Result};
use crate::storage::{Edit, Expect, Write};
use crate::util::ids;

/// The mark is a lease that has run out, and whose owner begins with this.
const CLOSING: &str = "closing:";

/// Deletes the session if it has not changed since `time` and has nothing left to do.
pub(crate) async fn delete_if_idle(session: &StoredSession, time: SystemTime) -> Result<bool> {
    match close(session, time).await {
        Ok(true) => {}
        Err(error)
            if ![ErrorKind::Conflict, ErrorKind::SessionNotFound].contains(&error.kind()) =>
        {
            return Err(error);
        }
        _ => return Ok(false),
    }
    session.manager.forget(&session.key);
    side::delete_orphans(session.manager.store(), &session.key).await.map(|()| true)
}

async fn close(session: &StoredSession, time: SystemTime) -> Result<bool> {
    let store = session.manager.store();
    let idle = session.view(|log, journal| {
        let is_idle = log.updated_at < time && !journal.has_turn() && journal.held_for()?.is_none();
        Ok(is_idle.then_some((log.revision, journal.claim()?)))
    });
    let Some((revision, latest)) = idle.await? else { return Ok(false) };
    #[cfg(feature = "detached")]
    if !Inbox::read(session).await?.mail.is_empty() {
        return Ok(false);
    }
    let (expires_at, provisional) = latest
        .map_or((SystemTime::UNIX_EPOCH, false), |claim| (claim.expires_at, claim.provisional));
    let mark = Claim { owner: format!("{CLOSING}{}", ids::ulid()), expires_at, provisional };
    let mark = Edit::Append(vec![LeaseEntry::Claim(mark).to_entry()?]);
    let marked = store.write(&session.key, Write::new(Expect::At(revision)).journal(mark)).await?;
    // The inbox goes first, or a new session of this id could inherit it.
    #[cfg(feature = "detached")]
    if !Inbox::read(session).await?.delete_if_empty(session).await? {
        return Ok(false);
    }
    store.delete_at(&session.key, marked).await.map(|()| true)
}

/// Calls off a deletion that may have missed a message which is now in the inbox. It returns when
/// the session was created, or `None` if that must be asked again.
#[cfg(feature = "detached")]
pub(super) async fn keep_open(session: &StoredSession) -> Result<Option<SystemTime>> {
    let seen = session.view(|log, journal| {
        let is_closing = journal.claim()?.is_some_and(|claim| claim.owner.starts_with(CLOSING));
        Ok((log.created_at, is_closing.then_some(log.revision)))
    });
    let (created_at, closing) = seen.await?;
    let Some(revision) = closing else { return Ok(Some(created_at)) };
    let moved = session.manager.store().write(&session.key, Write::new(Expect::At(revision)));
    Ok(side::unless_lost(moved.await)?.map(|_| created_at))
}
