//! Reads or writes that wait for a connection. Those that wait together share one statement, and so
//! one round trip and one flush to the disk.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use agentkit_core::store::SessionKey;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::timeout,
};
use tokio_postgres::Client;

use super::{failure::Failure, pool::Pool, thread::STOPPED};
use crate::fault::{Outcome, lock};

/// The most calls in one statement.
const MOST_CALLS: usize = 64;
/// The most bytes in a statement that is shared, so that a large call delays no small one.
pub(super) const MOST_BYTES: usize = 1 << 20;
/// While this many statements are under way, calls wait to fill the next one. A few full statements
/// cost the server much less than many small ones.
const EAGER_STATEMENTS: usize = 3;
/// A statement stops counting towards those after this long, so that a slow one holds up no other.
const LONGEST_GATHERING: Duration = Duration::from_millis(25);

/// A call that can share its statement.
pub(super) trait Call: Send + Sized + 'static {
    type Answer: Send;

    fn key(&self) -> &SessionKey;

    /// About how much it sends or fetches.
    fn bytes(&self) -> usize;

    /// Gives an outcome for each of `calls`, which are in the order of their keys.
    fn send(
        db: &Client,
        calls: &mut [Self],
        timeout: Duration,
    ) -> impl Future<Output = Outcome<Vec<Outcome<Self::Answer>>>> + Send;
}

type Job<C> = (C, oneshot::Sender<Outcome<<C as Call>::Answer>>);

pub(super) struct Queue<C: Call> {
    pool: Arc<Pool>,
    eager: Arc<Semaphore>,
    /// One task runs `dispatch` for as long as this is not empty.
    waiting: Mutex<VecDeque<Job<C>>>,
}

impl<C: Call> Queue<C> {
    pub(super) fn new(pool: Arc<Pool>) -> Arc<Self> {
        let eager = Arc::new(Semaphore::new(EAGER_STATEMENTS));
        Arc::new(Self { pool, eager, waiting: Mutex::default() })
    }

    /// Dropping the future withdraws a call that is still waiting. One that has left runs to its end.
    pub(super) async fn run(self: &Arc<Self>, call: C) -> Outcome<C::Answer> {
        let (reply, answer) = oneshot::channel();
        {
            let mut waiting = lock(&self.waiting);
            if waiting.is_empty() {
                tokio::spawn(Arc::clone(self).dispatch());
            }
            waiting.push_back((call, reply));
        }
        answer.await.map_err(|_| STOPPED)?
    }

    async fn dispatch(self: Arc<Self>) {
        loop {
            let is_full = lock(&self.waiting).len() >= MOST_CALLS;
            let place =
                if is_full { None } else { Arc::clone(&self.eager).acquire_owned().await.ok() };
            let Ok(permit) = self.pool.reserve().await else { return };
            let mut waiting = lock(&self.waiting);
            let mut bytes = 0;
            let fitting = waiting.iter().take(MOST_CALLS).take_while(|(call, _)| {
                bytes += call.bytes();
                bytes <= MOST_BYTES
            });
            let count = fitting.count().max(1).min(waiting.len());
            let sending =
                tokio::spawn(Arc::clone(&self).send(permit, waiting.drain(..count).collect()));
            tokio::spawn(async move {
                let _ = timeout(LONGEST_GATHERING, sending).await;
                drop(place);
            });
            if waiting.is_empty() {
                return;
            }
        }
    }

    async fn send(self: Arc<Self>, permit: OwnedSemaphorePermit, mut jobs: Vec<Job<C>>) {
        jobs.retain(|(_, reply)| !reply.is_closed());
        if jobs.is_empty() {
            return;
        }
        // Statements that create their rows in one order cannot deadlock over them.
        jobs.sort_by(|(a, _), (b, _)| a.key().cmp(b.key()));
        let (mut calls, replies): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
        let (sent, timeout) = (&mut calls, self.pool.timeout);
        let work = |db: Arc<Client>| async move { C::send(&db, sent, timeout).await };
        match self.pool.call(permit, timeout, work).await.map_err(Failure::of) {
            Ok(outcomes) => {
                for (reply, outcome) in replies.into_iter().zip(outcomes) {
                    let _ = reply.send(outcome);
                }
            }
            // One call, such as one whose row is locked, must not fail or hold up its neighbours.
            Err(failure) if failure.is_refusal() && calls.len() > 1 => {
                calls.into_iter().zip(replies).for_each(|job| self.send_alone(job));
            }
            Err(failure) => {
                for reply in replies {
                    let _ = reply.send(Err(failure.clone().into()));
                }
            }
        }
    }

    fn send_alone(self: &Arc<Self>, job: Job<C>) {
        let queue = Arc::clone(self);
        tokio::spawn(async move {
            if let Ok(permit) = queue.pool.reserve().await {
                queue.send(permit, vec![job]).await;
            }
        });
    }
}
