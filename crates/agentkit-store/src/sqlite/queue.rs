//! The calls that wait for one connection, and the blocking task that runs them.
//!
//! A queued call runs whether or not its caller polls, so a future that is left alone holds up
//! nobody. Writes that wait together share one transaction, and so one flush to the disk.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rusqlite::{Connection, TransactionBehavior};
use tokio::{sync::oneshot, task::spawn_blocking};

use crate::fault::{Outcome, lock};

/// The most writes in one transaction.
const MOST_WRITES: usize = 256;
/// How long a deletion waits for readers that keep the write-ahead log from being emptied.
const ERASE_WAIT: Duration = Duration::from_secs(1);
const LOST: &str = "the call was lost before it had an outcome";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
    /// A write that removes text for good, which must then leave the write-ahead log too.
    Erase,
}

pub(super) struct Queue {
    state: Mutex<State>,
    timeout: Duration,
}

struct State {
    jobs: VecDeque<Job>,
    /// Absent while a blocking task is running the jobs.
    idle: Option<Runner>,
}

impl Queue {
    pub(super) fn new(connection: Connection, timeout: Duration) -> Arc<Self> {
        let idle = Some(Runner { connection, timeout, log_has_erased_text: false });
        Arc::new(Self { state: Mutex::new(State { jobs: VecDeque::new(), idle }), timeout })
    }

    /// Runs `work` in a transaction, and returns once that has been committed.
    ///
    /// `work` may run again after a rollback. It must change nothing before it fails with one of
    /// core's errors, such as `Conflict`, since the transaction then goes on for other calls.
    pub(super) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        access: Access,
        work: impl Fn(&Connection) -> Outcome<T> + Send + 'static,
    ) -> Outcome<T> {
        let (reply, answer) = oneshot::channel();
        let value = Arc::new(Mutex::new(None));
        let slot = Arc::clone(&value);
        let work: Work = Box::new(move |db| work(db).map(|done| *lock(&slot) = Some(done)));
        let deadline = Instant::now() + self.timeout;
        let runner = {
            let mut state = lock(&self.state);
            state.jobs.push_back(Job { access, deadline, work, outcome: Ok(()), reply });
            state.idle.take()
        };
        if let Some(runner) = runner {
            let mut shift = Shift(Some((Arc::clone(self), runner)));
            spawn_blocking(move || shift.run());
        }
        answer.await.map_err(|_| LOST)??;
        lock(&value).take().ok_or(LOST.into())
    }
}

/// The duty to run a queue's jobs until none is left.
struct Shift(Option<(Arc<Queue>, Runner)>);

impl Shift {
    fn run(&mut self) {
        let Some((queue, mut runner)) = self.0.take() else { return };
        let mut batch = Vec::new();
        loop {
            let mut state = lock(&queue.state);
            let Some(first) = state.jobs.front() else {
                state.idle = Some(runner);
                break;
            };
            let most = if first.access == Access::Read { 1 } else { MOST_WRITES };
            let count = state.jobs.len().min(most);
            let finished = std::mem::replace(&mut batch, state.jobs.drain(..count).collect());
            drop(state);
            finished.into_iter().for_each(Job::answer);
            runner.run(&mut batch);
        }
        // The last answers go out after this, so that a caller's drop of the store closes the file.
        drop(queue);
        batch.into_iter().for_each(Job::answer);
    }
}

/// A runtime that shuts down drops its waiting tasks, while calls from another may be in the queue.
impl Drop for Shift {
    fn drop(&mut self) {
        self.run();
    }
}

struct Runner {
    connection: Connection,
    timeout: Duration,
    log_has_erased_text: bool,
}

impl Runner {
    /// Gives each job of `batch` its outcome, and removes those that need not run.
    fn run(&mut self, batch: &mut Vec<Job>) {
        self.commit(batch);
        let erases = batch.iter().any(|job| job.access == Access::Erase);
        if erases || self.log_has_erased_text {
            // Waiting again for a reader that has outlasted one wait would delay every write.
            let wait = if self.log_has_erased_text { Duration::ZERO } else { ERASE_WAIT };
            self.log_has_erased_text = !self.empty_log(wait.min(self.timeout)).unwrap_or(false);
        }
    }

    fn commit(&mut self, batch: &mut Vec<Job>) {
        let now = Instant::now();
        for mut job in batch.extract_if(.., |job| job.deadline < now || job.reply.is_closed()) {
            job.outcome =
                Err(format!("the database was still busy after {:?}", self.timeout).into());
            job.answer();
        }
        let behavior = match batch.first() {
            None => return,
            Some(Job { access: Access::Read, .. }) => TransactionBehavior::Deferred,
            Some(_) => TransactionBehavior::Immediate,
        };
        let transaction = match self.connection.transaction_with_behavior(behavior) {
            Ok(transaction) => transaction,
            Err(error) => {
                let error = Arc::new(error);
                return batch.iter_mut().for_each(|job| job.outcome = Err(error.clone().into()));
            }
        };
        let attempted = batch.iter_mut().try_for_each(|job| job.attempt(&transaction));
        let Err(fault) = attempted.and_then(|()| Ok(transaction.commit()?)) else { return };
        if let [only] = &mut batch[..] {
            return only.outcome = Err(fault);
        }
        // One write, such as one that is too large for the disk, must not fail its neighbours.
        for job in std::mem::take(batch) {
            let mut alone = vec![job];
            self.commit(&mut alone);
            batch.append(&mut alone);
        }
    }

    /// Moves the write-ahead log into the file and truncates it. False if a reader is in the way.
    fn empty_log(&self, wait: Duration) -> rusqlite::Result<bool> {
        let db = &self.connection;
        db.busy_timeout(wait)?;
        let busy = db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0));
        db.busy_timeout(self.timeout)?;
        Ok(!busy?)
    }
}

struct Job {
    access: Access,
    /// A job that has not started by then fails.
    deadline: Instant,
    work: Work,
    /// That of the latest attempt.
    outcome: Outcome<()>,
    reply: oneshot::Sender<Outcome<()>>,
}

/// A call's work, which hands its value to the caller by itself.
type Work = Box<dyn Fn(&Connection) -> Outcome<()> + Send>;

impl Job {
    /// Does the work and keeps its outcome. An error means that the transaction must be undone.
    fn attempt(&mut self, db: &Connection) -> Outcome<()> {
        match (self.work)(db) {
            Err(fault) if !fault.is::<agentkit_core::Error>() => return Err(fault),
            outcome => self.outcome = outcome,
        }
        Ok(())
    }

    fn answer(self) {
        let _ = self.reply.send(self.outcome);
    }
}
