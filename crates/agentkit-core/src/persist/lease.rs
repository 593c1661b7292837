//! A turn's claim on its session, and the only way that a turn writes.
//!
//! A task of its own makes every write, one at a time. So dropping the turn cuts none short, the
//! lease is renewed while the reader is slow, and it is given back after a drop or an outage.

use std::{collections::HashMap, sync::Arc, sync::LazyLock, sync::Mutex, time::Duration};

use futures::{FutureExt, StreamExt, TryFutureExt, channel::mpsc};
use tokio::{sync::oneshot, time::Instant, time::sleep_until, time::timeout};

use super::{
    journal::Journal, lease_writer::LeaseWriter, lease_writer::Opening, lease_writer::Position,
    lease_writer::Steps, manager::SessionManager,
};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::storage::{Entry, Revision, SessionKey, forward::STORE_TIMEOUT};
use crate::util::{ids, sync::lock};

/// The wait before a failed release is tried again. It doubles up to the longest.
const FIRST_RELEASE_DELAY: Duration = Duration::from_millis(100);
const LONGEST_RELEASE_DELAY: Duration = Duration::from_secs(1);

/// Leases whose turn has ended while their task still commits or releases. The table spans the
/// process, because the next turn can come through another manager.
static WINDING_DOWN: LazyLock<Mutex<HashMap<Arc<SessionKey>, Vec<EndedLease>>>> =
    LazyLock::new(Mutex::default);

#[derive(Clone)]
struct EndedLease {
    owner: String,
    store_id: usize,
    /// The revision at which the lease was taken, so that a read need not load the log.
    taken_at: Revision,
    commands: Commands,
}

/// Waits until this process has finished with its earlier turns on the session. A release that
/// has failed is tried once more.
pub(crate) async fn settled(manager: &SessionManager, key: &SessionKey) {
    let Some(ended) = lock(&WINDING_DOWN).get(key).cloned() else { return };
    let wait = async {
        for lease in ended {
            if lease.store_id == manager.store_id() || lease.is_in(manager, key).await {
                let _ = lease.commands.send(Command::Release).await;
            }
        }
    };
    let _ = Box::pin(timeout(STORE_TIMEOUT, wait)).await;
}

impl EndedLease {
    /// Another store may be the same database opened twice. Only its journal can tell.
    async fn is_in(&self, manager: &SessionManager, key: &SessionKey) -> bool {
        let snapshot = manager.store().read(key, Some(self.taken_at)).await;
        let claim = snapshot.and_then(|snapshot| Journal::new(key, snapshot.journal).claim());
        matches!(claim, Ok(Some(claim)) if claim.owner == self.owner)
    }
}

enum Command {
    Open(Opening),
    Append(Steps),
    /// Appends, and then releases. It tells the position if the first attempt at that succeeds.
    Suspend(Steps, oneshot::Sender<Position>),
    Commit(Vec<Entry>),
    /// Is answered after one attempt, whatever its outcome.
    Release,
}

/// It gets the revision of the lease's latest write.
type Reply = oneshot::Sender<Result<Revision>>;
type Envelope = Box<(Command, Reply)>;

/// The way to a lease's task. It holds only a few commands, and one for each caller that waits.
#[derive(Clone)]
struct Commands(mpsc::UnboundedSender<Envelope>);

impl Commands {
    /// The command is under way when this returns.
    fn send(&self, command: Command) -> impl Future<Output = Result<Revision>> + use<> {
        let kind = match command {
            Command::Commit(_) => ErrorKind::CommitUnknown,
            _ => ErrorKind::Store,
        };
        let (reply, result) = oneshot::channel();
        let _ = self.0.unbounded_send(Box::new((command, reply)));
        async move {
            let stopped = |_| Err(Error::new(kind, "the task that writes the session has stopped"));
            result.await.unwrap_or_else(stopped)
        }
    }
}

pub(crate) struct Lease {
    pub(crate) owner: String,
    key: Arc<SessionKey>,
    store_id: usize,
    taken_at: Revision,
    commands: Commands,
    /// Whether the task has been told to commit or to release.
    ending: bool,
}

impl Lease {
    /// Fails with `Conflict` if the session has moved on from `revision`.
    pub(super) async fn take(
        manager: &SessionManager,
        key: &Arc<SessionKey>,
        revision: Revision,
        opening: Opening,
        due_delay: Option<Duration>,
    ) -> Result<Self> {
        let (commands, inbox) = mpsc::unbounded();
        let lease = Self {
            owner: ids::ulid(),
            key: key.clone(),
            store_id: manager.store_id(),
            taken_at: revision,
            commands: Commands(commands),
            ending: false,
        };
        let writer = LeaseWriter::new(manager, key, &lease.owner, revision, due_delay);
        tokio::spawn(Box::new(LeaseTask { writer, inbox }).serve());
        lease.commands.send(Command::Open(opening)).await?;
        Ok(lease)
    }

    /// Makes steps durable. With none, it still proves that the lease is ours.
    /// The write is under way when this returns.
    pub(crate) fn append(&self, steps: Steps) -> impl Future<Output = Result<()>> + use<> {
        self.commands.send(Command::Append(steps)).map_ok(drop)
    }

    /// Makes the last steps durable and gives the lease back. The position is `None` if the lease
    /// could not be given back at once.
    pub(super) async fn suspend(self, entries: Vec<Entry>) -> Result<Option<Position>> {
        let (position, released) = oneshot::channel();
        self.end(Command::Suspend(Steps { entries, provisional: false }, position)).await?;
        Ok(released.await.ok())
    }

    /// Appends to the log and clears the journal. It is under way when this returns.
    pub(super) fn commit(
        self,
        entries: Vec<Entry>,
    ) -> impl Future<Output = Result<Revision>> + use<> {
        self.end(Command::Commit(entries))
    }

    /// Gives the lease back, as dropping it does, and waits for the first attempt.
    pub(crate) async fn release(self) {
        let _ = self.end(Command::Release).await;
    }

    fn end(mut self, command: Command) -> impl Future<Output = Result<Revision>> + use<> {
        self.ending = true;
        self.commands.send(command)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.ending {
            drop(self.commands.send(Command::Release));
        }
        let mut table = lock(&WINDING_DOWN);
        if !self.commands.0.is_closed() {
            table.entry(self.key.clone()).or_default().push(EndedLease {
                owner: std::mem::take(&mut self.owner),
                store_id: self.store_id,
                taken_at: self.taken_at,
                commands: self.commands.clone(),
            });
        }
    }
}

struct LeaseTask {
    writer: LeaseWriter,
    inbox: mpsc::UnboundedReceiver<Envelope>,
}

impl Drop for LeaseTask {
    fn drop(&mut self) {
        let mut table = lock(&WINDING_DOWN);
        self.inbox.close();
        if let Some(leases) = table.get_mut(&self.writer.key) {
            leases.retain(|lease| !lease.commands.0.is_closed());
            if leases.is_empty() {
                table.remove(&self.writer.key);
            }
        }
    }
}

impl LeaseTask {
    // The writes are boxed because this future lives as long as the turn, and they rarely run.
    async fn serve(mut self: Box<Self>) {
        let period = self.writer.manager.lease_time() / 3;
        let mut renew_at = Instant::now() + period;
        loop {
            tokio::select! {
                biased;
                envelope = self.inbox.next() => match envelope {
                    Some(envelope) => if !Box::pin(self.handle_command(envelope)).await { return },
                    None => return,
                },
                () = sleep_until(renew_at) => {}
            }
            if renew_at <= Instant::now() {
                renew_at = Instant::now() + period;
                // A failure shows at the turn's next write, if it matters.
                let _ = Box::pin(self.writer.renew()).await;
            }
        }
    }

    /// Returns false once there is no lease left to renew.
    async fn handle_command(&mut self, envelope: Envelope) -> bool {
        let (command, reply) = *envelope;
        let (result, goes_on) = match command {
            Command::Open(opening) => {
                let result = self.writer.open(opening).await;
                let opened = result.is_ok();
                (result, opened)
            }
            Command::Append(steps) => (self.writer.append(steps).await, true),
            Command::Suspend(steps, position) => {
                // A worker may have a deadline for the suspension.
                self.writer.due_delay.get_or_insert_default();
                let result = self.writer.append(steps).await;
                if self.writer.release().await.is_ok() {
                    let _ = position.send(self.writer.position());
                }
                (result, false)
            }
            Command::Commit(entries) => (self.writer.commit(entries).await, false),
            Command::Release => {
                self.release(vec![reply]).await;
                return false;
            }
        };
        let _ = reply.send(result.map(|()| self.writer.position().0));
        if !goes_on {
            self.release(Vec::new()).await;
        }
        goes_on
    }

    /// Tries until the lease is given back or has run out. Each of those `waiting` is woken, by
    /// dropping its reply, after the first attempt that began once it had asked.
    async fn release(&mut self, mut waiting: Vec<Reply>) {
        let mut delay = FIRST_RELEASE_DELAY;
        while self.writer.may_hold_lease() {
            let _ = self.writer.release().await;
            if !self.writer.may_hold_lease() || self.writer.has_run_out() {
                return;
            }
            waiting.clear();
            if let Ok(Some(first)) = timeout(delay, self.inbox.next()).await {
                waiting.push(first.1);
                while let Some(Some(next)) = self.inbox.next().now_or_never() {
                    waiting.push(next.1);
                }
            }
            delay = (delay * 2).min(LONGEST_RELEASE_DELAY);
        }
    }
}
