//! The worker: finds due sessions, and has each of them tended.

use std::{any::Any, collections::HashMap, sync::Arc, time::Duration, time::SystemTime};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use tokio::{sync::watch, task::JoinSet, time::Instant, time::sleep_until};

use super::{Agent, PAGE, session::Session, tend};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, query::Extensions, summary::TurnSummary,
    usage::ModelCall,
};
use crate::event::Event;
use crate::persist::record::TurnStatus;
use crate::storage::{SessionKey, work::Claim};
use crate::telemetry::spans;

/// How often a worker looks for work that another process has made due.
pub(super) const POLL: Duration = Duration::from_millis(250);

type Callback<A, T> = Box<dyn Fn(A) -> BoxFuture<'static, Result<T>> + Send + Sync>;

/// Runs the turns that nobody waits for: those for [messages and timers](Session::send), and those
/// that a crash, a shutdown or a passing failure has interrupted. Start one in any number of processes.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, Mail};
/// use std::time::Duration;
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let agent = Agent::builder().provider(ScriptedProvider::new([ScriptedReply::text("It has shipped.")])).build()?;
/// agent.worker().start().await?;
///
/// let session = agent.default_session();
/// session.send(Mail::new("event-1", "Where is my order?")).await?;
/// assert_eq!(session.answer("event-1", Duration::from_secs(60)).await?.text, "It has shipped.");
/// agent.drain(Duration::from_secs(20)).await;
/// # Ok(()) }
/// ```
#[must_use = "a worker does nothing until it is started"]
pub struct Worker {
    agent: Agent,
    concurrency: usize,
    pub(super) max_attempts: u32,
    pub(super) first_retry_delay: Duration,
    pub(super) approval_timeout: Option<Duration>,
    pub(super) result_timeout: Option<Duration>,
    pub(super) context: Vec<Callback<Session, Extensions>>,
    pub(super) on_end: Option<Callback<(Session, EndedTurn), ()>>,
}

/// A turn that was committed, suspended or left as failed; see [`Worker::on_end`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndedTurn {
    /// Its number.
    pub turn_id: u64,
    /// The keys of the messages that it took from the inbox.
    pub keys: Vec<String>,
    /// As [`Session::answer`] gives it, or the suspension. An error has the turn's ledger too.
    pub result: Result<TurnSummary>,
}

impl EndedTurn {
    /// All of the turn's model calls so far, however it ended. A later report repeats them.
    pub fn ledger(&self) -> &[ModelCall] {
        self.result.as_ref().map_or_else(Error::ledger, |turn| &turn.ledger)
    }
}

impl Worker {
    pub(super) fn new(agent: Agent) -> Self {
        Self {
            agent,
            concurrency: 32,
            max_attempts: 12,
            first_retry_delay: Duration::from_secs(1),
            approval_timeout: None,
            result_timeout: None,
            context: Vec::new(),
            on_end: None,
        }
    }

    /// How many sessions it works on at once. By default 32.
    pub fn concurrency(self, sessions: usize) -> Self {
        Self { concurrency: sessions, ..self }
    }

    /// How often a turn may fail in a row, in a way that may pass, before it is left: by default 12
    /// times. The wait begins at `first_delay`, by default a second, and doubles up to ten minutes.
    pub fn retries(self, max_attempts: u32, first_delay: Duration) -> Self {
        Self { max_attempts, first_retry_delay: first_delay, ..self }
    }

    /// Denies a call that no one has decided on within this time. By default it waits for ever.
    pub fn approval_timeout(self, limit: Duration) -> Self {
        Self { approval_timeout: Some(limit), ..self }
    }

    /// Fails a deferred call that has no result within this time. By default it waits for ever.
    pub fn result_timeout(self, limit: Duration) -> Self {
        Self { result_timeout: Some(limit), ..self }
    }

    /// Supplies a [context value](crate::Query::context) for each run of a turn, since those cannot be
    /// stored. Call it once for each type. After an error the session is tried again later.
    pub fn context<T, F>(mut self, value: impl Fn(Session) -> F + Send + Sync + 'static) -> Self
    where
        T: Any + Send + Sync,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.context.push(Box::new(move |session| value(session).map_ok(Extensions::of).boxed()));
        self
    }

    /// Runs `callback` after each turn's commit, suspension or final failure, at least once, also after
    /// a crash. It hears of the turns that a worker ran or resumed, that took a message from the inbox,
    /// or that were detached in a process with a worker. After an error it is called again, for 3 days.
    pub fn on_end<F>(
        self,
        callback: impl Fn(Session, EndedTurn) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        Self {
            on_end: Some(Box::new(move |(session, turn)| callback(session, turn).boxed())),
            ..self
        }
    }

    /// Starts the worker on a task, where it runs until [`Agent::drain`]. From then on, each detached
    /// turn of this process is resumable.
    ///
    /// # Errors
    /// `Unsupported` if the store cannot find due work; `Store`; `Config` for a concurrency of 0.
    pub async fn start(self) -> Result<()> {
        if self.concurrency == 0 {
            return Err(Error::config(
                "a worker's `concurrency` is 0; use 1 to run turns in order",
            ));
        }
        self.claim(0, Vec::new()).await?;
        let wake = self.agent.config.settings.sessions.detached.add_worker();
        if self.approval_timeout.or(self.result_timeout).is_some() {
            tokio::spawn(review_suspended_turns(self.agent.clone()).inspect_err(|error| {
                tracing::warn!(target: "agentkit", %error, "a worker could not review the suspended turns")
            }));
        }
        tokio::spawn(
            Dispatcher { worker: Arc::new(self), tasks: JoinSet::new(), active: HashMap::new() }
                .run(wake),
        );
        Ok(())
    }

    async fn claim(&self, limit: usize, except_owners: Vec<String>) -> Result<Vec<SessionKey>> {
        let (sessions, now) = (&self.agent.config.settings.sessions, SystemTime::now());
        let claim = Claim::new(self.agent.id(), now, now + sessions.lease_time(), limit);
        sessions.store().claim_due(Claim { except_owners, ..claim }).await
    }
}

debug_as!(Worker, |worker, f| f
    .debug_struct("Worker")
    .field("concurrency", &worker.concurrency)
    .finish_non_exhaustive());

/// A turn that was suspended under a longer time limit, or none, would not be due when the new one ends.
async fn review_suspended_turns(agent: Agent) -> Result<()> {
    let mut page = agent.unfinished_turns(None, PAGE).await?;
    while let Some((last, _)) = page.last() {
        for (session, _) in page.iter().filter(|(_, turn)| turn.status == TurnStatus::Suspended) {
            match session.stored.make_due().await {
                Err(error) if error.kind() == ErrorKind::SessionNotFound => {}
                marked => marked?,
            }
        }
        page = agent.unfinished_turns(Some(last), PAGE).await?;
    }
    Ok(())
}

struct Dispatcher {
    worker: Arc<Worker>,
    tasks: JoinSet<SessionKey>,
    /// The sessions that are being tended, each with whether it has been claimed again meanwhile.
    active: HashMap<SessionKey, bool>,
}

impl Dispatcher {
    async fn run(mut self, mut wake: watch::Receiver<()>) {
        let turns = self.worker.agent.config.settings.sessions.detached.clone();
        let mut next_poll = Instant::now();
        while !turns.is_draining() {
            if next_poll <= Instant::now() {
                next_poll = Instant::now() + POLL;
                // Owners with nothing running go first, so that no backlog of another starves them.
                let busy: Vec<_> = self.active.keys().map(|key| key.owner().to_owned()).collect();
                if !busy.is_empty() {
                    self.fill(busy).await;
                }
            }
            self.fill(Vec::new()).await;
            let has_room = self.active.len() < self.worker.concurrency;
            tokio::select! {
                Some(Ok(key)) = self.tasks.join_next() => self.finished(key),
                _ = wake.changed() => {}
                () = sleep_until(next_poll), if has_room => {}
            }
            while let Some(Ok(key)) = self.tasks.try_join_next() {
                self.finished(key);
            }
        }
        self.tasks.detach_all();
    }

    async fn fill(&mut self, except_owners: Vec<String>) {
        let room = self.worker.concurrency.saturating_sub(self.active.len());
        if room == 0 {
            return;
        }
        match self.worker.claim(room, except_owners).await {
            Ok(records) => records.iter().for_each(|record| self.tend(record)),
            Err(error) => {
                tracing::warn!(target: "agentkit", %error, "a worker could not look for work")
            }
        }
    }

    fn tend(&mut self, record: &SessionKey) {
        let session = self.worker.agent.session_of(record);
        let key = SessionKey::clone(&session.stored.key);
        if let Some(again) = self.active.get_mut(&key) {
            *again = true;
        } else {
            self.active.insert(key.clone(), false);
            self.tasks.spawn(tend::tend(self.worker.clone(), session).map(|()| key));
        }
    }

    fn finished(&mut self, key: SessionKey) {
        if self.active.remove(&key) == Some(true) {
            self.tend(&key);
        }
    }
}

/// Logs the cause, if this item of a turn's stream is a failure: the turn's error, a retry, or a
/// tool's error. A [detached](crate::EventStream::detach) turn does so itself.
pub fn log_failure(session: &Session, item: Result<&Event, &Error>) {
    spans::log_failure(session.id(), item);
}
