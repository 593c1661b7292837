//! Reads a run from the session's `events` record, as a process that does not run it must.

use std::{collections::VecDeque, sync::Arc, time::Duration, time::SystemTime};

use tokio::time::{Instant, sleep_until};

use super::{
    entries::Batch, entries::Control, entries::LiveEntry, entries::Run, publisher::KEPT_FOR,
    publisher::clear, publisher::header,
};
use crate::data::{error::Error, error::ErrorKind, error::Result, history::History};
use crate::persist::{format::Lane, side, stored_session::StoredSession};
use crate::storage::{Edit, Entry, Expect, Revision, SessionKey, Snapshot, Write};

const POLL: Duration = Duration::from_millis(200);
/// After this much silence, a follower looks whether the run still holds the session's lease.
const SILENCE: Duration = Duration::from_secs(2);
/// How long a run's last events may come after its lease has ended, and how long a store may fail.
const PATIENCE: Duration = Duration::from_secs(7);

pub(super) struct Remote {
    session: Arc<StoredSession>,
    key: SessionKey,
    pub(super) run: Arc<Run>,
    /// Whether the run was going on when it was found.
    pub(super) is_running: bool,
    revision: Revision,
    /// Entries that have been read and not yet handed out.
    unread: VecDeque<Entry>,
    polled_at: Instant,
    heard_at: Instant,
    /// Since when the run has been without its lease, or the store has failed.
    in_doubt_since: Option<Instant>,
}

impl Remote {
    /// Finds the run with this id, or else the latest.
    pub(super) async fn find(
        session: &Arc<StoredSession>,
        id: Option<&str>,
    ) -> Result<Option<Self>> {
        let key = side::key(side::EVENTS, &session.key)?;
        let record = side::read(session.manager.store(), &key, None).await?;
        let (created_at, owner) = lease_owner(session).await?;
        let Some(Snapshot { revision, log, .. }) = record else { return Ok(None) };
        let mut runs = log.iter().rev().filter_map(header);
        let run = runs.find(|run| id.is_none_or(|id| id == run.id));
        let Some(run) = run.filter(|run| run.session_created_at == created_at) else {
            return Ok(None);
        };
        let (session, now, is_running) =
            (session.clone(), Instant::now(), owner.as_ref() == Some(&run.id));
        // The process that would have cleared the record may have exited first.
        if !is_running && has_expired(&run, &log) {
            let _ = clear(&session.manager, &key, &run.id, None).await;
            return Ok(None);
        }
        Ok(Some(Self {
            session,
            key,
            run,
            is_running,
            revision,
            unread: log.into(),
            polled_at: now,
            heard_at: now,
            in_doubt_since: None,
        }))
    }

    /// Takes from the session the messages that the header leaves out. A failed turn's may be gone.
    pub(super) async fn load_messages(&mut self) -> Result<()> {
        let Some(count) = self.run.message_count else { return Ok(()) };
        let run = &self.run;
        let messages = self.session.view(|log, journal| {
            let unfinished =
                journal.fold_after(None, 0, &History::new(), None)?.map(|turn| turn.state);
            let committed = log.turns.iter().rfind(|turn| turn.turn_id == run.turn_id);
            Ok(match unfinished.filter(|state| state.start.key() == run.turn_key) {
                Some(state) => Some(state.messages()),
                None => committed
                    .filter(|turn| run.messages.get(0) == Some(&turn.input))
                    .map(|turn| turn.messages().cloned().collect()),
            })
        });
        if let Some(messages) = messages.await?.filter(|messages| messages.len() >= count) {
            Arc::make_mut(&mut self.run).messages = messages.first(count);
        }
        Ok(())
    }

    /// Stops using the caller's handle, which may be closed while others still follow.
    pub(super) fn with_own_handle(mut self: Box<Self>) -> Box<Self> {
        let key = SessionKey::clone(&self.session.key);
        self.session = Arc::new(StoredSession::new(&self.session.manager, key));
        self
    }

    /// The run's next batch, which may repeat earlier ones. Dropping this future loses nothing.
    pub(super) async fn next_batch(&mut self) -> Result<Batch> {
        loop {
            while let Some(entry) = self.unread.pop_front() {
                if let Some(LiveEntry::Batch(batch)) = LiveEntry::from_entry(&entry, 0)?
                    && batch.run == self.run.id
                {
                    (self.heard_at, self.in_doubt_since) = (Instant::now(), None);
                    return Ok(batch);
                }
            }
            let doubt = match self.poll().await {
                Ok(None) => continue,
                Ok(Some(doubt)) => doubt,
                Err(error) if error.kind() == ErrorKind::Store => error,
                Err(error) => return Err(error),
            };
            if self.in_doubt_since.get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
                return Err(doubt);
            }
        }
    }

    /// Reads what is new. Returns the error to report if the run stays as it is now.
    async fn poll(&mut self) -> Result<Option<Error>> {
        sleep_until(self.polled_at + POLL).await;
        self.polled_at = Instant::now();
        self.read().await?;
        if !self.unread.is_empty() || self.heard_at.elapsed() < SILENCE {
            return Ok(None);
        }
        let (created_at, owner) = lease_owner(&self.session).await?;
        // The run's session was deleted, and its id has been used again.
        if created_at != self.run.session_created_at {
            return Err(self.session.key.not_found());
        }
        if owner.as_ref() == Some(&self.run.id) {
            (self.heard_at, self.in_doubt_since) = (Instant::now(), None);
            return Ok(None);
        }
        let message = format!(
            "the process that ran the turn on {} has stopped or lost its lease; read `pending` and `history` for what is left",
            self.session.key
        );
        Ok(Some(Error::new(ErrorKind::Cancelled, message)))
    }

    async fn read(&mut self) -> Result<()> {
        let record =
            side::read(self.session.manager.store(), &self.key, Some(self.revision)).await?;
        let record = record.ok_or_else(|| self.session.key.not_found())?;
        self.revision = record.revision;
        self.unread.extend(record.log);
        Ok(())
    }

    /// Leaves a request for the run's publisher. It has no condition, which the run's own writes could fail.
    pub(super) async fn send(&self, control: Control) -> Result<()> {
        let write = Write::new(Expect::Any)
            .journal(Edit::Append(vec![LiveEntry::Control(control).to_entry()?]));
        self.session.manager.store().write(&self.key, write).await.map(drop)
    }
}

/// Whether the run's last batch, or else its header, was stored more than a minute ago.
fn has_expired(run: &Run, log: &[Entry]) -> bool {
    let last_batch = log.iter().rev().find_map(|entry| match LiveEntry::from_entry(entry, 0) {
        Ok(Some(LiveEntry::Batch(batch))) if batch.run == run.id => Some(batch),
        _ => None,
    });
    let stored_at = last_batch
        .and_then(|batch| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(batch.at?)));
    stored_at.unwrap_or(run.started_at).elapsed().is_ok_and(|age| age > KEPT_FOR)
}

/// When the session was created, and who holds its lease.
pub(super) async fn lease_owner(session: &StoredSession) -> Result<(SystemTime, Option<String>)> {
    session
        .view(|log, journal| {
            let held = journal.claim()?.filter(|claim| claim.expires_at > SystemTime::now());
            Ok((log.created_at, held.map(|claim| claim.owner)))
        })
        .await
}
