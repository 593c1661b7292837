//! Connections and transactions.
//!
//! A connection returns to the pool only after a call that ended in a known state; general pools
//! also take back one whose call was cut short. No setting, lock or statement outlives its
//! transaction.

use std::{
    pin::Pin,
    sync::Mutex,
    time::{Duration, Instant},
};

use agentkit_core::store::SessionKey;
use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};
use tokio_postgres::{Client, Config, config::SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls;
use crate::fault::{self, Outcome};

/// Routers forget idle connections without telling either end, some after four minutes.
const LONGEST_IDLE: Duration = Duration::from_secs(180);
/// How long a dropped connection has to say goodbye before its socket is closed.
pub(super) const FAREWELL: Duration = Duration::from_millis(100);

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
        if self.tls_after_refusal && connected.as_ref().is_err_and(is_refusal) {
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

fn is_refusal(error: &tokio_postgres::Error) -> bool {
    error.as_db_error().is_some()
}
