//! Connections, their transactions, and the thread that they run on.
//!
//! A connection returns to the pool only after a call that ended in a known state; general pools
//! also take back one whose call was cut short. No setting, lock or statement outlives its
//! transaction.

use std::{
    pin::Pin,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use agentkit_core::store::SessionKey;
use tokio::{
    runtime::{Builder, Handle},
    sync::{Semaphore, oneshot},
    time::{sleep, timeout},
};
use tokio_postgres::{Client, Config, config::SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls;
use crate::fault::{self, Outcome};

/// Routers forget idle connections without telling either end, some after four minutes.
const LONGEST_IDLE: Duration = Duration::from_secs(180);
/// How long a dropped connection has to say goodbye before its socket is closed.
const FAREWELL: Duration = Duration::from_millis(100);
const STOPPED: &str = "the store's thread has stopped";

/// An advisory lock. Unlike a row's lock, it also covers a session that does not exist yet.
#[derive(Clone, Copy)]
pub(super) struct Lock(i64);

impl Lock {
    pub(super) const SCHEMA: Self = Self(i64::from_be_bytes(*b"agentkit"));

    /// Sessions whose hashes collide only wait for each other's writes.
    pub(super) fn session(key: &SessionKey) -> Self {
        let mut hash = crc32fast::Hasher::new();
        hash.update(key.agent_id.as_bytes());
        hash.update(key.session_id.as_bytes());
        Self(i64::from_be_bytes(*b"agkt\0\0\0\0") | i64::from(hash.finalize()))
    }
}

pub(super) enum Access {
    /// Holds the lock.
    Write(Lock),
    /// Waits until no other holds the lock, without keeping it. A read after a write that lost its
    /// connection thus sees that write's final outcome.
    Read(Lock),
}

/// What a transaction does. It is boxed, since the future of an async closure cannot be named `Send`.
pub(super) type Work<'a, T> = Pin<Box<dyn Future<Output = Outcome<T>> + Send + 'a>>;

struct Connection {
    client: Client,
    /// Dropping it ends the task that owns the socket.
    _alive: oneshot::Sender<()>,
}

pub(super) struct Pool {
    driver: Config,
    /// Whether a plain connection that the server refuses is tried again with TLS.
    tls_after_refusal: bool,
    tls: MakeRustlsConnect,
    permits: Semaphore,
    idle: Mutex<Vec<(Connection, Instant)>>,
    /// The statements that begin a transaction.
    begin: String,
}

impl Pool {
    pub(super) fn new(
        driver: Config,
        tls_after_refusal: bool,
        tls: MakeRustlsConnect,
        size: usize,
        timeout: Duration,
    ) -> Self {
        let limit = timeout.as_millis();
        // The limits free the locks of a frozen client. Where one session fills most of the table,
        // the planner would scan all of it to read another.
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED;
             SET LOCAL statement_timeout = {limit};
             SET LOCAL idle_in_transaction_session_timeout = {limit};
             SET LOCAL enable_seqscan = off;
             SET LOCAL jit = off"
        );
        let permits = Semaphore::new(size);
        Self { driver, tls_after_refusal, tls, permits, idle: Mutex::default(), begin }
    }

    /// Runs `work` in a transaction. Commits a success, rolls a failure back, and returns a sound
    /// connection to the pool. Dropping the future closes the connection, which rolls back too.
    pub(super) async fn transact<T>(
        &self,
        access: Access,
        work: impl FnOnce(&Client) -> Work<'_, T>,
    ) -> Outcome<T> {
        let begin = &self.begin;
        let opening = &match access {
            Access::Write(Lock(lock)) => format!(
                "{begin}; SELECT pg_advisory_xact_lock({lock});
                 SELECT set_config('synchronous_commit', 'on', true)
                     WHERE current_setting('synchronous_commit') = 'off'"
            ),
            Access::Read(Lock(lock)) => {
                format!("{begin}; SELECT pg_advisory_xact_lock_shared({lock}); COMMIT; {begin}")
            }
        };
        let _permit = self.permits.acquire().await?;
        // The opening changes no data, so it can be sent again when a pooled connection proves dead.
        let connection = match self.take_idle() {
            Some(old) if old.client.batch_execute(opening).await.is_ok() => old,
            _ => {
                let new = self.connect().await?;
                new.client.batch_execute(opening).await?;
                new
            }
        };
        let outcome = work(&connection.client).await;
        match &outcome {
            Err(fault) if fault.is::<tokio_postgres::Error>() => return outcome,
            Ok(_) => connection.client.batch_execute("COMMIT").await?,
            Err(_) if connection.client.batch_execute("ROLLBACK").await.is_ok() => {}
            Err(_) => return outcome,
        }
        fault::lock(&self.idle).push((connection, Instant::now()));
        outcome
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle = fault::lock(&self.idle);
        idle.retain(|(old, since)| !old.client.is_closed() && since.elapsed() < LONGEST_IDLE);
        idle.pop().map(|(connection, _)| connection)
    }

    async fn connect(&self) -> Outcome<Connection> {
        let mut connected = self.driver.connect(self.tls.clone()).await;
        let is_refused = connected.as_ref().is_err_and(|error| error.as_db_error().is_some());
        if self.tls_after_refusal && is_refused {
            let mut driver = self.driver.clone();
            // `Prefer` repeats the refusal of a server that has no TLS, which is the useful error.
            connected = driver.ssl_mode(SslMode::Prefer).connect(self.tls.clone()).await;
        }
        let (client, mut socket) = connected.map_err(tls::advise)?;
        let (_alive, dropped) = oneshot::channel();
        // The socket's errors reach the client's calls. Left alone, it would wait for ever for the
        // answer to a call that was given up.
        tokio::spawn(async move {
            tokio::select! {
                _ = &mut socket => {}
                _ = dropped => drop(timeout(FAREWELL, socket).await),
            }
        });
        Ok(Connection { client, _alive })
    }
}

/// On a caller's own task or runtime, a call would stop whenever that is not polled, and keep its
/// connection and its lock in the database from everyone else.
pub(super) struct StoreThread {
    runtime: Handle,
    /// Dropping it ends the thread.
    _alive: oneshot::Sender<()>,
}

impl StoreThread {
    pub(super) async fn start() -> Outcome<Self> {
        let (_alive, dropped) = oneshot::channel();
        let (report, started) = oneshot::channel();
        thread::Builder::new().name("agentkit-postgres".into()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Err(error) => drop(report.send(Err(error))),
                Ok(runtime) => runtime.block_on(async {
                    let _ = report.send(Ok(Handle::current()));
                    let _ = dropped.await;
                    sleep(FAREWELL).await;
                }),
            }
        })?;
        Ok(Self { runtime: started.await.map_err(|_| STOPPED)??, _alive })
    }

    /// Runs `work` to its end without needing further polls. Dropping the future stops it.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Outcome<T>> + Send + 'static,
    ) -> Outcome<T> {
        let (mut reply, answer) = oneshot::channel();
        self.runtime.spawn(async move {
            let outcome = tokio::select! {
                biased;
                () = reply.closed() => return,
                outcome = work => outcome,
            };
            let _ = reply.send(outcome);
        });
        answer.await.map_err(|_| STOPPED)?
    }
}
