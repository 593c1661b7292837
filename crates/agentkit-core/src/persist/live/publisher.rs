//! Copies a feed to the session's `events` record, and brings back the requests that others left there.
//!
//! No failure here fails the turn. What could not be written stays in the feed for the next attempt.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use super::{
    entries::Batch, entries::LiveEntry, entries::Run, entries::width, feed::Feed,
    registry::Admission,
};
use crate::data::{error::ErrorKind, error::Result};
use crate::persist::{format::Lane, manager::SessionManager, side};
use crate::storage::{Edit, Entry, Expect, Revision, SessionKey, Snapshot, Write};
use crate::util::clock::since_epoch;

/// The pause between two writes, or between two looks for requests while the turn is silent.
const PERIOD: Duration = Duration::from_millis(300);
/// How long a run can be followed after its end, and how long its last write is retried.
pub(super) const KEPT_FOR: Duration = Duration::from_secs(60);
const MAX_EVENTS_PER_WRITE: usize = 4096;

pub(crate) struct Publisher {
    manager: SessionManager,
    key: SessionKey,
    feed: Arc<Feed>,
    /// The record's revision after our last look, once it has this run's header.
    revision: Option<Revision>,
    /// How far the feed is stored.
    position: u64,
    /// The requests that have been passed on, since one can be read or stored twice.
    seen: HashSet<String>,
    /// What the record's journal should hold once this run's requests are removed from it.
    other_requests: Option<Vec<Entry>>,
    /// Whether a later run has begun in the record, which is then that run's to clear.
    has_successor: bool,
}

enum Standing {
    Running,
    Finished,
    /// The session was deleted or rewritten, and the run's events with it.
    Deleted,
}

impl Publisher {
    pub(crate) fn new(manager: &SessionManager, key: SessionKey, feed: Arc<Feed>) -> Self {
        Self {
            manager: manager.clone(),
            key,
            feed,
            revision: None,
            position: 0,
            seen: HashSet::new(),
            other_requests: None,
            has_successor: false,
        }
    }

    /// Adds this run's header. The run before it stays, and any of the last minute, so that their
    /// followers can read them to the end.
    pub(crate) async fn announce(&mut self) -> Result<()> {
        let (store, run, turns) = (self.manager.store(), &self.feed.run, &self.manager.detached);
        let ours = run.header().to_entry()?;
        // Reading the record for each run would make many quick runs cost the square of their number.
        if let Some(trimmed_at) = turns.trimmed_at(&self.key).filter(|at| at.elapsed() < KEPT_FOR) {
            let write = Write::new(Expect::Any)
                .log(Edit::Append(vec![ours]))
                .journal(Edit::Replace(Vec::new()));
            self.revision = Some(store.write(&self.key, write).await?);
            turns.announce(&self.key, &run.id, trimmed_at);
            return Ok(());
        }
        let add_header = side::update(store, &self.key, None, |record| {
            let mut log = record.map(|record| record.log).unwrap_or_default();
            let headers = log.iter().enumerate().filter_map(|(index, entry)| match header(entry) {
                Some(earlier) if earlier.session_created_at == run.session_created_at => {
                    Some((index, earlier))
                }
                _ => None,
            });
            let is_old = |started_at| {
                run.started_at.duration_since(started_at).is_ok_and(|age| age > KEPT_FOR)
            };
            let headers: Vec<_> = headers.collect();
            let first_kept =
                headers.iter().rfind(|(_, earlier)| is_old(earlier.started_at)).or(headers.first());
            let first_kept = first_kept.map_or(log.len(), |(index, _)| *index);
            let ours = ours.clone();
            let edit = match first_kept {
                0 => Edit::Append(vec![ours]),
                _ => Edit::Replace(log.drain(first_kept..).chain([ours]).collect()),
            };
            Ok(Some((edit, Edit::Replace(Vec::new()))))
        });
        self.revision = add_header.await?;
        turns.announce(&self.key, &run.id, Instant::now());
        Ok(())
    }

    /// Publishes until the run's end is stored, and clears the record a minute later.
    pub(crate) async fn serve(mut self, admission: Admission) {
        let mut give_up_at = None;
        loop {
            match give_up_at {
                Some(_) => sleep(PERIOD).await,
                None => {
                    give_up_at = timeout(PERIOD, self.feed.ended.cancelled())
                        .await
                        .ok()
                        .map(|()| Instant::now() + KEPT_FOR)
                }
            }
            match self.publish().await {
                Ok(Standing::Finished) => break,
                Ok(Standing::Deleted) => {
                    // The turn would otherwise run on until its next write, out of everyone's reach.
                    self.feed.abandon();
                    self.manager.detached.retire(&self.key, &self.feed.run.id);
                    return self.feed.ended.cancelled().await;
                }
                Ok(Standing::Running) => {}
                Err(error) => {
                    tracing::warn!(target: "agentkit", %error, "a detached turn's events were not stored")
                }
            }
            if give_up_at.is_some_and(|at| at <= Instant::now()) {
                break;
            }
        }
        let Self { manager, key, feed, revision, has_successor, .. } = self;
        let run = feed.run.id.clone();
        drop((feed, admission));
        if !has_successor {
            sleep(KEPT_FOR).await;
        }
        if manager.detached.retire(&key, &run) && !has_successor {
            let _ = clear(&manager, &key, &run, revision).await;
        }
    }

    async fn publish(&mut self) -> Result<Standing> {
        if self.revision.is_none() {
            self.announce().await?;
        }
        let batch = self.feed.batch(self.position, MAX_EVENTS_PER_WRITE);
        let width: u64 = batch.events.iter().map(width).sum();
        let standing = if batch.end.is_some() { Standing::Finished } else { Standing::Running };
        let is_news = !batch.events.is_empty() || batch.end.is_some();
        let entry = is_news
            .then(|| {
                LiveEntry::Batch(Batch { at: Some(since_epoch().as_secs()), ..batch }).to_entry()
            })
            .transpose()?;
        let (manager, key) = (self.manager.clone(), self.key.clone());
        // The write succeeds unless someone has left a request, so a streaming turn needs no read.
        let mut written = None;
        if let Some((revision, (log, journal))) = self.revision.zip(self.edits(&entry)) {
            let write = Write::new(Expect::At(revision)).log(log).journal(journal);
            written = match manager.store().write(&key, write).await {
                Err(error) if error.kind() == ErrorKind::Conflict => None,
                written => Some(written?),
            };
        }
        let mut is_gone = false;
        if written.is_none() {
            let append = side::update(manager.store(), &key, self.revision, |record| {
                is_gone = !record.is_some_and(|record| self.catch_up(record));
                Ok(self.edits(&entry).filter(|_| !is_gone))
            });
            written = append.await?;
        }
        if written.is_some() {
            (self.revision, self.other_requests) = (written, None);
            self.position += width;
        }
        Ok(if is_gone { Standing::Deleted } else { standing })
    }

    /// The edits that store a batch, and remove the requests that have been passed on.
    fn edits(&self, batch: &Option<Entry>) -> Option<(Edit, Edit)> {
        let journal = self.other_requests.clone().map_or(Edit::Keep, Edit::Replace);
        Some((Edit::Append(vec![batch.clone()?]), journal))
    }

    /// Takes in what others have written. Returns false if the record no longer holds this run.
    fn catch_up(&mut self, record: Snapshot) -> bool {
        let run = &self.feed.run;
        let is_rewritten = self.revision.is_some_and(|known| known.epoch != record.revision.epoch);
        if is_rewritten && !record.log.iter().filter_map(header).any(|kept| kept.id == run.id) {
            return false;
        }
        if let Some(latest) = record.log.iter().rev().find_map(header) {
            // The id has been used again, and the record is that of the new session.
            if latest.session_created_at > run.session_created_at {
                return false;
            }
            self.has_successor = latest.id != run.id;
        }
        self.take_requests(record);
        true
    }

    fn take_requests(&mut self, Snapshot { revision, mut journal, .. }: Snapshot) {
        let before = journal.len();
        journal.retain(|entry| match LiveEntry::from_entry(entry, 0) {
            Ok(Some(LiveEntry::Control(control))) if control.run == self.feed.run.id => {
                if self.seen.insert(control.id.clone()) {
                    self.feed.send(control);
                }
                false
            }
            _ => true,
        });
        (self.revision, self.other_requests) =
            (Some(revision), (journal.len() < before).then_some(journal));
    }
}

/// Reads an entry only if it is a run's header, since batches are many and large.
pub(super) fn header(entry: &Entry) -> Option<Arc<Run>> {
    match side::is_run(entry).then(|| LiveEntry::from_entry(entry, 0))? {
        Ok(Some(LiveEntry::Run(run))) => Some(run),
        _ => None,
    }
}

/// Empties the record, unless a later run has begun in it.
pub(super) async fn clear(
    manager: &SessionManager,
    key: &SessionKey,
    run: &str,
    since: Option<Revision>,
) -> Result<()> {
    let empty = side::update(manager.store(), key, since, |record| {
        let is_ours = |record: &Snapshot| {
            record.log.iter().rev().find_map(header).is_none_or(|latest| latest.id == run)
        };
        Ok(record.filter(is_ours).map(|_| (Edit::Replace(Vec::new()), Edit::Replace(Vec::new()))))
    });
    empty.await.map(drop)
}
