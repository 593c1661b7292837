//! A turn's claim on its session, and the only way that a turn writes.
//!
//! A task of its own makes every write, one at a time. So dropping the turn cuts none short, the
//! lease is renewed while the reader is slow, and it is given back after a drop. Each write expects
//! the revision of the last, which fences an owner that was replaced whatever the clocks say.

use std::{collections::HashMap, sync::LazyLock, sync::Mutex, time::Duration, time::SystemTime};

use futures::{StreamExt, channel::mpsc};
use tokio::sync::{oneshot, watch};

use super::{
    format::Claim, format::Committed, format::Lane, format::LeaseEntry, journal::Journal,
    log::log_end, manager::STORE_TIMEOUT, manager::SessionManager,
};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::storage::{Edit, Entry, Expect, Revision, SessionKey, Snapshot, Write};
use crate::util::{ids, sync::lock};

/// The waits between looks at a commit whose outcome is in doubt: 6.3 seconds in all.
const COMMIT_CHECK_DELAYS_MS: [u64; 7] = [0, 100, 200, 400, 800, 1600, 3200];

/// Leases whose turn has ended while their task still commits or releases. It spans the process,
/// because the next turn can come through another manager.
static WINDING_DOWN: LazyLock<Mutex<HashMap<SessionKey, Vec<watch::Receiver<()>>>>> =
    LazyLock::new(Mutex::default);

/// Waits until this process has finished with its earlier turns on the session.
pub(crate) async fn settled(key: &SessionKey) {
    let tasks = lock(&WINDING_DOWN).get(key).cloned();
    for mut task in tasks.into_iter().flatten() {
        let _ = Box::pin(tokio::time::timeout(STORE_TIMEOUT, task.changed())).await;
    }
}

/// What happens to the journal when the lease is taken.
pub(super) enum Opening {
    /// Clear it, and add these steps.
    Fresh(Vec<Entry>),
    /// Keep the steps that it has, and add these.
    Continue(Vec<Entry>),
}

enum Command {
    Open(Opening),
    Append(Vec<Entry>),
    Commit(Vec<Entry>),
}

type Envelope = Box<(Command, oneshot::Sender<Result<()>>)>;

pub(crate) struct Lease {
    pub(crate) owner: String,
    key: SessionKey,
    /// The channel never holds more than one command, since each command is awaited.
    commands: mpsc::UnboundedSender<Envelope>,
    task: watch::Receiver<()>,
}

impl Lease {
    /// Fails with `Conflict` if the session has moved on from `revision`.
    pub(super) async fn take(
        manager: &SessionManager,
        key: &SessionKey,
        revision: Revision,
        opening: Opening,
    ) -> Result<Self> {
        let (commands, inbox) = mpsc::unbounded();
        let (alive, task) = watch::channel(());
        let lease = Self { owner: ids::ulid(), key: key.clone(), commands, task };
        let task = LeaseTask {
            manager: manager.clone(),
            key: key.clone(),
            owner: lease.owner.clone(),
            revision,
            has_steps: false,
            unsure: false,
            alive: Some(alive),
        };
        tokio::spawn(Box::new(task).serve(inbox));
        lease.command(Command::Open(opening)).await?;
        Ok(lease)
    }

    /// Makes steps durable. With none, it still proves that the lease is ours.
    /// The write is under way when this returns.
    pub(crate) fn append(&self, steps: Vec<Entry>) -> impl Future<Output = Result<()>> + use<> {
        self.command(Command::Append(steps))
    }

    /// Appends to the log and clears the journal. It is under way when this returns.
    pub(super) fn commit(self, entries: Vec<Entry>) -> impl Future<Output = Result<()>> + use<> {
        self.command(Command::Commit(entries))
    }

    /// Gives the lease back, as dropping it does, and waits for that.
    pub(crate) async fn release(self) {
        let mut task = self.task.clone();
        drop(self);
        let _ = task.changed().await;
    }

    fn command(&self, command: Command) -> impl Future<Output = Result<()>> + use<> {
        let kind = match command {
            Command::Commit(_) => ErrorKind::CommitUnknown,
            _ => ErrorKind::Store,
        };
        let (reply, result) = oneshot::channel();
        let _ = self.commands.unbounded_send(Box::new((command, reply)));
        async move {
            let stopped = |_| Err(Error::new(kind, "the task that writes the session has stopped"));
            result.await.unwrap_or_else(stopped)
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut table = lock(&WINDING_DOWN);
        if self.task.has_changed().is_ok() {
            table.entry(self.key.clone()).or_default().push(self.task.clone());
        }
    }
}

struct LeaseTask {
    manager: SessionManager,
    key: SessionKey,
    owner: String,
    revision: Revision,
    /// Whether the journal holds steps, which a renewal or release must then keep.
    has_steps: bool,
    /// Whether a write failed without saying if it happened.
    unsure: bool,
    alive: Option<watch::Sender<()>>,
}

impl Drop for LeaseTask {
    fn drop(&mut self) {
        let mut table = lock(&WINDING_DOWN);
        self.alive = None;
        if let Some(tasks) = table.get_mut(&self.key) {
            tasks.retain(|task| task.has_changed().is_ok());
            if tasks.is_empty() {
                table.remove(&self.key);
            }
        }
    }
}

impl LeaseTask {
    // The writes are boxed because this future lives as long as the turn, and they rarely run.
    async fn serve(mut self: Box<Self>, mut inbox: mpsc::UnboundedReceiver<Envelope>) {
        let period = self.manager.lease / 3;
        let mut renew_at = tokio::time::Instant::now() + period;
        loop {
            tokio::select! {
                biased;
                envelope = inbox.next() => match envelope {
                    Some(envelope) => if !Box::pin(self.handle_command(envelope)).await { return },
                    None => break,
                },
                () = tokio::time::sleep_until(renew_at) => {}
            }
            if renew_at <= tokio::time::Instant::now() {
                renew_at = tokio::time::Instant::now() + period;
                // A failure shows at the turn's next write, if it matters.
                let _ = Box::pin(self.claim_for(self.manager.lease)).await;
            }
        }
        // If this fails too, the lease runs out by itself.
        let _ = Box::pin(self.release()).await;
    }

    /// Returns false once a commit has ended or the lease could not be taken.
    async fn handle_command(&mut self, envelope: Envelope) -> bool {
        let (command, reply) = *envelope;
        let (result, held) = match command {
            Command::Open(opening) => {
                let result = self.open(opening).await;
                let held = result.is_ok() || self.unsure;
                (result, held)
            }
            Command::Append(steps) => {
                self.has_steps |= !steps.is_empty();
                (self.write(Edit::Append(steps)).await, true)
            }
            Command::Commit(entries) => (self.commit(entries).await, false),
        };
        let _ = reply.send(result);
        held
    }

    async fn open(&mut self, opening: Opening) -> Result<()> {
        let claim = self.claim(SystemTime::now() + self.manager.lease)?;
        self.has_steps = !matches!(&opening, Opening::Fresh(steps) if steps.is_empty());
        let edit = match opening {
            Opening::Fresh(steps) => Edit::Replace([claim].into_iter().chain(steps).collect()),
            Opening::Continue(steps) => Edit::Append([claim].into_iter().chain(steps).collect()),
        };
        self.write(edit).await
    }

    fn claim(&self, expires_at: SystemTime) -> Result<Entry> {
        LeaseEntry::Claim(Claim { owner: self.owner.clone(), expires_at }).to_entry()
    }

    async fn claim_for(&mut self, duration: Duration) -> Result<()> {
        let claim = vec![self.claim(SystemTime::now() + duration)?];
        self.write(if self.has_steps { Edit::Append(claim) } else { Edit::Replace(claim) }).await
    }

    async fn release(&mut self) -> Result<()> {
        let edit = match self.has_steps {
            true => Edit::Append(vec![self.claim(SystemTime::UNIX_EPOCH)?]),
            false => Edit::Replace(Vec::new()),
        };
        self.write(edit).await
    }

    async fn write(&mut self, journal: Edit) -> Result<()> {
        if self.unsure {
            let snapshot = self.manager.store().read(&self.key, Some(self.revision)).await?;
            self.adopt(snapshot)?;
        }
        self.write_at_revision(Edit::Keep, journal).await
    }

    async fn write_at_revision(&mut self, log: Edit, journal: Edit) -> Result<()> {
        let write = Write::new(Expect::At(self.revision)).log(log).journal(journal);
        match self.manager.store().write(&self.key, write).await {
            Ok(revision) => {
                (self.revision, self.unsure) = (revision, false);
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::Conflict => Err(self.lost()),
            Err(error) => {
                self.unsure = true;
                Err(error)
            }
        }
    }

    /// Goes on from the store's revision, if nothing but our own writes led to it.
    fn adopt(&mut self, snapshot: Snapshot) -> Result<()> {
        let Snapshot { revision, journal, .. } = snapshot;
        let claim = Journal::new(&self.key, journal).claim()?;
        let same_log = log_end(revision) == log_end(self.revision);
        if !same_log || claim.is_none_or(|claim| claim.owner != self.owner) {
            return Err(self.lost());
        }
        self.revision = revision;
        Ok(())
    }

    fn lost(&self) -> Error {
        let message = format!(
            "{} was taken over, rewritten or deleted during the turn, which commits nothing",
            self.key
        );
        Error::new(ErrorKind::Conflict, message)
    }

    async fn commit(&mut self, entries: Vec<Entry>) -> Result<()> {
        let clear = || Edit::Replace(Vec::new());
        let earlier_doubt = self.unsure;
        let mut failure = match self.write_at_revision(Edit::Append(entries.clone()), clear()).await
        {
            Err(error) if error.kind() != ErrorKind::Conflict || earlier_doubt => error,
            certain => return certain,
        };
        for delay in COMMIT_CHECK_DELAYS_MS {
            tokio::time::sleep(Duration::from_millis(delay)).await;
            match self.manager.store().read(&self.key, Some(self.revision)).await {
                Ok(snapshot) if snapshot.log.iter().any(|entry| self.is_our_turn(entry)) => {
                    return Ok(());
                }
                Ok(snapshot) => self.adopt(snapshot)?,
                Err(error) if error.kind() == ErrorKind::SessionNotFound => return Err(self.lost()),
                Err(_) => continue,
            }
            // The first write may still be on its way; the revision lets only one of them happen.
            match self.write_at_revision(Edit::Append(entries.clone()), clear()).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => failure = error,
                Ok(()) => return Ok(()),
            }
        }
        // A release that succeeds moves the revision, so no commit can happen after it.
        let (kind, verdict) = match self.release().await {
            Ok(()) => (ErrorKind::Store, "was not committed"),
            Err(_) => (ErrorKind::CommitUnknown, "may or may not be committed; check the history"),
        };
        let message = format!("the turn on {} {verdict}: {failure}", self.key);
        Err(Error::new(kind, message).with_source(failure))
    }

    fn is_our_turn(&self, entry: &Entry) -> bool {
        matches!(Committed::from_entry(entry, 0), Ok(Some(Committed::Turn(turn))) if turn.attempt == self.owner)
    }
}
