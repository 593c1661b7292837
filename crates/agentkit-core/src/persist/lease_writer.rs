//! The writes of a lease's owner, and how it learns the outcome of one that failed.
//!
//! Each write expects the revision of the last. That fences an owner that was replaced, whatever
//! the clocks say, and it lets only one of a write and its retry happen.

use std::{sync::Arc, time::Duration, time::SystemTime};

use tokio::time::{Instant, sleep};

use super::{
    format::Claim, format::Committed, format::Lane, format::LeaseEntry, journal::Counts,
    journal::Journal, log::log_end, manager::SessionManager,
};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::storage::{Edit, Entry, Expect, Revision, SessionKey, Snapshot, Write, work::Due};

/// The waits before each retry of a journal write or a commit: 6.3 seconds in all.
const RETRY_DELAYS_MS: [u64; 7] = [0, 100, 200, 400, 800, 1600, 3200];
/// A journal keeps this many lease entries, or as many as it has steps, before it is rewritten.
const LEASES_ALWAYS_KEPT: usize = 8;

/// What happens to the journal when the lease is taken.
pub(super) enum Opening {
    /// Clear it, and add these steps.
    Fresh(Vec<Entry>),
    /// Keep the entries that it has, and add these steps.
    Continue(Counts, Steps),
}

/// Entries to add to the journal.
#[derive(Default)]
pub(crate) struct Steps {
    pub(crate) entries: Vec<Entry>,
    /// Whether all the journal's steps are void from here on unless a later write says otherwise.
    pub(crate) provisional: bool,
}

/// Where a journal stood when its lease was given back.
pub(super) type Position = (Revision, Counts);

#[derive(PartialEq)]
enum Standing {
    /// The store is at the revision of our last write, unless someone has taken over.
    Sure,
    /// A write failed without saying if it happened, and it may still be on its way.
    Unsure,
    /// The lease is not taken yet, or was given back, ended by the commit, or lost.
    NotHeld,
}

pub(super) struct LeaseWriter {
    pub(super) manager: SessionManager,
    pub(super) key: Arc<SessionKey>,
    owner: String,
    revision: Revision,
    /// The journal's entries at `revision`.
    counts: Counts,
    standing: Standing,
    /// Whether our claims mark the journal's steps as provisional.
    provisional: bool,
    /// When the latest claim that may have reached the store ends.
    expires_at: Instant,
    /// Why steps were given up. No later step may follow the gap that they left.
    gap: Option<Error>,
    /// If a worker may have to go on with the turn: how long after the lease's end the session is due.
    pub(super) due_delay: Option<Duration>,
    due: Due,
}

impl LeaseWriter {
    pub(super) fn new(
        manager: &SessionManager,
        key: &Arc<SessionKey>,
        owner: &str,
        at: Revision,
        due_delay: Option<Duration>,
    ) -> Self {
        Self {
            manager: manager.clone(),
            key: key.clone(),
            owner: owner.to_owned(),
            revision: at,
            counts: Counts::default(),
            standing: Standing::NotHeld,
            provisional: false,
            expires_at: Instant::now(),
            gap: None,
            due_delay,
            due: Due::Keep,
        }
    }

    pub(super) fn may_hold_lease(&self) -> bool {
        self.standing != Standing::NotHeld
    }

    pub(super) fn position(&self) -> Position {
        (self.revision, self.counts)
    }

    pub(super) fn has_run_out(&self) -> bool {
        self.expires_at <= Instant::now()
    }

    /// Takes the lease. It is not retried, since the turn has cost nothing yet.
    pub(super) async fn open(&mut self, opening: Opening) -> Result<()> {
        self.provisional = matches!(&opening, Opening::Continue(_, steps) if steps.provisional);
        let claim = [self.new_claim()?].into_iter();
        let edit = match opening {
            Opening::Fresh(steps) => Edit::Replace(claim.chain(steps).collect()),
            Opening::Continue(counts, steps) => {
                self.counts = counts;
                Edit::Append(claim.chain(steps.entries).collect())
            }
        };
        self.write(Edit::Keep, edit).await
    }

    /// Adds steps to the journal exactly once, outlasting a short outage.
    pub(super) async fn append(&mut self, Steps { mut entries, provisional }: Steps) -> Result<()> {
        if let Some(error) = &self.gap {
            return Err(error.clone());
        }
        let was_provisional = std::mem::replace(&mut self.provisional, provisional);
        if provisional != was_provisional {
            entries.push(self.new_claim()?);
        }
        let before = self.counts.steps;
        let has_happened = |writer: &Self, snapshot: &Snapshot| {
            // Only this write adds steps, so their number tells it from a renewal that came late.
            matches!(writer.counts_if_ours(snapshot), Ok(Some(now)) if now.steps > before)
        };
        let result = self.write_with_retries(Edit::Keep, Edit::Append(entries), has_happened).await;
        self.gap = result.clone().err();
        if result.is_err() {
            self.provisional = was_provisional;
        }
        result
    }

    /// Appends to the log and clears the journal, outlasting a short outage.
    pub(super) async fn commit(&mut self, entries: Vec<Entry>) -> Result<()> {
        let has_happened = |writer: &Self, snapshot: &Snapshot| {
            snapshot.log.iter().any(|entry| writer.is_our_turn(entry))
        };
        self.make_due();
        let (log, journal) = (Edit::Append(entries), Edit::Replace(Vec::new()));
        let failure = match self.write_with_retries(log, journal, has_happened).await {
            Err(error) if error.kind() != ErrorKind::Conflict => error,
            certain => {
                self.standing = Standing::NotHeld;
                return certain;
            }
        };
        // A release that succeeds moves the revision, so no commit can happen after it.
        let (kind, verdict) = match self.release().await {
            Ok(()) => (ErrorKind::Store, "was not committed"),
            Err(_) => (ErrorKind::CommitUnknown, "may or may not be committed; check the history"),
        };
        let message = format!("the turn on {} {verdict}: {failure}", self.key);
        Err(Error::new(kind, message).with_source(failure))
    }

    pub(super) async fn renew(&mut self) -> Result<()> {
        self.catch_up().await?;
        let claim = self.new_claim()?;
        self.put_claim(claim).await
    }

    pub(super) async fn release(&mut self) -> Result<()> {
        self.catch_up().await?;
        self.make_due();
        match self.counts.steps == 0 || (self.provisional && !self.counts.has_evidence) {
            true => self.write(Edit::Keep, Edit::Replace(Vec::new())).await?,
            false => self.put_claim(self.claim(SystemTime::UNIX_EPOCH)?).await?,
        }
        self.standing = Standing::NotHeld;
        Ok(())
    }

    /// Makes `claim` the latest lease entry, and removes the stale ones once they are many.
    async fn put_claim(&mut self, claim: Entry) -> Result<()> {
        let Counts { leases, steps, .. } = self.counts;
        if steps == 0 {
            return self.write(Edit::Keep, Edit::Replace(vec![claim])).await;
        }
        if leases > steps.max(LEASES_ALWAYS_KEPT) {
            let journal = self.read().await?.journal;
            let mut entries = Journal::new(&self.key, journal).into_steps();
            entries.push(claim.clone());
            if self.write(Edit::Keep, Edit::Replace(entries)).await.is_ok() {
                return Ok(());
            }
            // A store with no room for the rewrite may still take one small entry.
            self.catch_up().await?;
        }
        self.write(Edit::Keep, Edit::Append(vec![claim])).await
    }

    fn make_due(&mut self) {
        self.due = self.due_delay.map_or(Due::Keep, |delay| Due::At(SystemTime::now() + delay));
    }

    fn new_claim(&mut self) -> Result<Entry> {
        self.expires_at = Instant::now() + self.manager.lease_time();
        let expires_at = SystemTime::now() + self.manager.lease_time();
        self.due = self.due_delay.map_or(Due::Keep, |_| Due::At(expires_at));
        self.claim(expires_at)
    }

    fn claim(&self, expires_at: SystemTime) -> Result<Entry> {
        LeaseEntry::Claim(Claim {
            owner: self.owner.clone(),
            expires_at,
            provisional: self.provisional,
        })
        .to_entry()
    }

    /// After a failure, looks whether the write `has_happened`, and if not sends it again.
    async fn write_with_retries(
        &mut self,
        log: Edit,
        journal: Edit,
        has_happened: impl Fn(&Self, &Snapshot) -> bool,
    ) -> Result<()> {
        let mut result = self.write(log.clone(), journal.clone()).await;
        for delay in RETRY_DELAYS_MS {
            if result.is_ok() || self.standing == Standing::NotHeld {
                break;
            }
            sleep(Duration::from_millis(delay)).await;
            let snapshot = match self.read().await {
                Ok(snapshot) => snapshot,
                Err(error) if error.kind() == ErrorKind::Conflict => return Err(error),
                Err(_) => continue,
            };
            let (happened, adopted) = (has_happened(self, &snapshot), self.adopt(&snapshot));
            if happened {
                return Ok(());
            }
            adopted?;
            result = self.write(log.clone(), journal.clone()).await;
        }
        result
    }

    /// One attempt. It fails with `Conflict` only if the lease is lost.
    async fn write(&mut self, log: Edit, journal: Edit) -> Result<()> {
        let counts = match &journal {
            Edit::Keep => self.counts,
            Edit::Append(entries) => self.counts.plus(entries),
            Edit::Replace(entries) => Counts::default().plus(entries),
        };
        let write = Write::new(Expect::At(self.revision)).log(log).journal(journal).due(self.due);
        match self.manager.store().write(&self.key, write).await {
            Ok(revision) => {
                (self.revision, self.counts, self.standing) = (revision, counts, Standing::Sure);
                Ok(())
            }
            Err(error) if error.kind() != ErrorKind::Conflict => {
                self.standing = Standing::Unsure;
                Err(error)
            }
            // The other writer may be our own earlier attempt. The next read tells.
            Err(error) if self.standing == Standing::Unsure => {
                Err(Error::new(ErrorKind::Store, error.message()))
            }
            Err(_) => Err(self.lose()),
        }
    }

    async fn read(&mut self) -> Result<Snapshot> {
        match self.manager.store().read(&self.key, Some(self.revision)).await {
            Err(error) if error.kind() == ErrorKind::SessionNotFound => Err(self.lose()),
            read => read,
        }
    }

    /// Learns what became of a write that failed.
    async fn catch_up(&mut self) -> Result<()> {
        match self.standing {
            Standing::Sure => Ok(()),
            Standing::Unsure => self.read().await.and_then(|snapshot| self.adopt(&snapshot)),
            Standing::NotHeld => Err(self.lose()),
        }
    }

    /// Goes on from the store's revision, if nothing but our own writes led to it.
    fn adopt(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.counts = self.counts_if_ours(snapshot)?.ok_or_else(|| self.lose())?;
        self.revision = snapshot.revision;
        Ok(())
    }

    fn counts_if_ours(&self, snapshot: &Snapshot) -> Result<Option<Counts>> {
        let journal = Journal::new(&self.key, snapshot.journal.clone());
        let same_log = log_end(snapshot.revision) == log_end(self.revision);
        let is_ours = same_log && journal.claim()?.is_some_and(|claim| claim.owner == self.owner);
        Ok(is_ours.then(|| journal.counts()))
    }

    fn lose(&mut self) -> Error {
        self.standing = Standing::NotHeld;
        let message = format!(
            "{} was taken over, rewritten or deleted during the turn, which commits nothing",
            self.key
        );
        Error::new(ErrorKind::Conflict, message)
    }

    fn is_our_turn(&self, entry: &Entry) -> bool {
        matches!(Committed::from_entry(entry, 0), Ok(Some(Committed::Turn(turn))) if turn.attempt == self.owner)
    }
}
