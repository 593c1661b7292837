//! Steering and cancelling a detached turn, from this process or another.

use std::{sync::Arc, time::Duration, time::SystemTime};

use tokio::time::timeout;

use super::{entries::Control, entries::ControlAction, follower::Source, remote::lease_owner};
use crate::data::{error::Error, error::ErrorKind, error::Result, message::Message};
use crate::persist::{
    format::Claim, format::Lane, format::LeaseEntry, inbox::Inbox, inbox::Mail, record::TurnStatus,
    side::unless_lost, stored_session::StoredSession,
};
use crate::state::step::require_turn;
use crate::storage::{Edit, Expect, Write, work::Due};
use crate::util::ids;

/// The longest wait for a turn that holds its lease but does not stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(60);
/// A run looks for requests three times a second. One that is silent this long after a stop is presumed dead.
const STOP_SILENCE: Duration = Duration::from_secs(2);

pub(crate) async fn steer(
    session: &Arc<StoredSession>,
    meant: Option<&str>,
    message: Message,
) -> Result<()> {
    message.check_input()?;
    let source = running(session, meant).await?.ok_or_else(|| none_is_running(session))?;
    let (key, mut mail) = (ids::ulid(), Mail::new("", message));
    (mail.key, mail.is_steering) = (key.clone(), true);
    Inbox::send(session, mail).await?;
    // If the turn ended meanwhile, it may not have seen the message, which then goes back.
    let has_ended = lease_owner(session).await?.1.as_ref() != Some(&source.run().id);
    if has_ended && take_back(session, Some(&key)).await?.pop().is_some() {
        return Err(none_is_running(session));
    }
    Ok(())
}

/// Withdraws the steered messages that nothing will read: no worker, and no turn that goes on.
pub(crate) async fn take_back(session: &StoredSession, only: Option<&str>) -> Result<Vec<Message>> {
    if session.manager.has_worker() {
        return Ok(Vec::new());
    }
    let inbox = Inbox::read(session).await?;
    let is_meant = |mail: &&Mail| mail.is_steering && only.is_none_or(|key| key == mail.key);
    let meant = inbox.mail.iter().filter(is_meant);
    let (keys, messages): (Vec<_>, Vec<_>) =
        meant.map(|mail| (mail.key.clone(), mail.message.clone())).unzip();
    if !inbox.stores_mail || session.pending().await?.is_some() {
        return Ok(Vec::new());
    }
    inbox.withdraw(session, keys).await?;
    // No worker tidies this inbox. If that fails, the next turn tries again.
    let _ = async { Inbox::read(session).await?.save(session, Due::Keep).await }.await;
    Ok(messages)
}

/// `keep` commits the pending turn with the given key.
pub(crate) async fn cancel_turn<F: Future<Output = Result<()>>>(
    session: &Arc<StoredSession>,
    meant: Option<&str>,
    keep: impl Fn(String) -> F,
) -> Result<()> {
    let late = |_| {
        Error::new(ErrorKind::Timeout, "the turn did not stop within a minute, and may still do so")
    };
    timeout(STOP_TIMEOUT, stop(session, meant, keep)).await.map_err(late)?
}

/// Stops the turn's run, and the next if a worker has resumed it meanwhile, and keeps what is left.
async fn stop<F: Future<Output = Result<()>>>(
    session: &Arc<StoredSession>,
    meant: Option<&str>,
    keep: impl Fn(String) -> F,
) -> Result<()> {
    let mut stopped: Option<String> = None;
    loop {
        let source = match running(session, stopped.as_deref().or(meant)).await {
            Err(error) if error.kind() == ErrorKind::Conflict && stopped.is_some() => return Ok(()),
            source => source?,
        };
        if let Some(source) = source {
            stopped = Some(source.run().turn_key.clone());
            stop_run(session, source).await?;
        }
        let Some(turn) = session.pending().await? else {
            return stopped.map(drop).ok_or_else(|| none_is_running(session));
        };
        match (&stopped, turn.status) {
            (Some(key), _) if *key != turn.key => return Ok(()),
            (None, TurnStatus::Running | TurnStatus::Suspended) => {
                return Err(none_is_running(session));
            }
            (_, TurnStatus::Running) => tokio::time::sleep(Duration::from_millis(100)).await,
            _ => match keep(meant.unwrap_or(&turn.key).to_owned()).await {
                Err(error) if error.kind() == ErrorKind::TurnInProgress => stopped = Some(turn.key),
                kept => return kept,
            },
        }
    }
}

async fn stop_run(session: &StoredSession, source: Source) -> Result<()> {
    let mut remote = match source {
        Source::Local(feed) => {
            feed.ask(ControlAction::Stop);
            feed.ended.cancelled().await;
            return Ok(());
        }
        Source::Remote(remote) => remote,
    };
    let run = remote.run.id.clone();
    remote.send(Control { run: run.clone(), id: ids::ulid(), action: ControlAction::Stop }).await?;
    loop {
        match timeout(STOP_SILENCE, remote.next_batch()).await {
            Ok(Ok(batch)) if batch.end.is_none() => {}
            Ok(Err(error)) if error.kind() != ErrorKind::Cancelled => return Err(error),
            // The run has ended, or its process has died.
            Ok(_) => return Ok(()),
            Err(_) if revoke_lease(session, &run).await? => return Ok(()),
            Err(_) => {}
        }
    }
}

/// Ends the lease of a run that is presumed dead, if its turn can be kept without it, and returns whether
/// that turn is now free. The write fences the run, should it be alive after all.
async fn revoke_lease(session: &StoredSession, run: &str) -> Result<bool> {
    let seen = session.view(|log, journal| {
        let is_held = journal.claim()?.is_some_and(|claim| claim.owner == run);
        Ok((is_held && journal.has_turn()).then_some(log.revision))
    });
    let Some(revision) = seen.await? else { return Ok(false) };
    let claim = Claim { owner: ids::ulid(), expires_at: SystemTime::now(), provisional: false };
    let journal = Edit::Append(vec![LeaseEntry::Claim(claim).to_entry()?]);
    let write = Write::new(Expect::At(revision)).journal(journal);
    Ok(unless_lost(session.manager.store().write(&session.key, write).await)?.is_some())
}

async fn running(session: &Arc<StoredSession>, meant: Option<&str>) -> Result<Option<Source>> {
    let source = Source::find(session, None).await?.filter(Source::is_running);
    source.iter().try_for_each(|source| require_turn(meant, &source.run().turn_key))?;
    Ok(source)
}

fn none_is_running(session: &StoredSession) -> Error {
    Error::invalid_request(format!("no detached turn is running on {}", session.key))
}
