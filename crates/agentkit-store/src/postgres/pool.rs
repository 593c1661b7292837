//! The connections. One returns to the pool only after a call that ended in a known state; general
//! pools also take back one whose call was cut short.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::{sleep, timeout},
};
use tokio_postgres::{
    Client, Config,
    config::SslMode,
    error::{DbError, SqlState},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{
    failure::{Failure, is_broken},
    tls,
};
use crate::fault::{self, Outcome};

/// Routers forget idle connections without telling either end, some after four minutes.
const LONGEST_IDLE: Duration = Duration::from_secs(180);
/// How long a dropped connection has to say goodbye before its socket is closed.
pub(super) const FAREWELL: Duration = Duration::from_millis(100);
/// How long the pool stays smaller by a connection for which the server had no room.
const FULL_PAUSE: Duration = Duration::from_secs(1);

struct Connection {
    client: Arc<Client>,
    /// Dropping it ends the task that owns the socket.
    _alive: oneshot::Sender<()>,
}

pub(super) struct Pool {
    driver: Config,
    /// Whether a plain connection that the server refuses is tried again with TLS.
    tls_after_refusal: bool,
    tls: MakeRustlsConnect,
    /// How long a call may take.
    pub(super) timeout: Duration,
    permits: Arc<Semaphore>,
    idle: Mutex<Vec<(Connection, Instant)>>,
    /// When the server last had no room for a connection, and its words.
    last_full: Mutex<Option<(Instant, String)>>,
}

impl Pool {
    pub(super) fn new(
        driver: Config,
        tls_after_refusal: bool,
        tls: MakeRustlsConnect,
        size: usize,
        timeout: Duration,
    ) -> Self {
        let permits = Arc::new(Semaphore::new(size));
        let (idle, last_full) = (Mutex::default(), Mutex::default());
        Self { driver, tls_after_refusal, tls, timeout, permits, idle, last_full }
    }

    /// Waits for the right to use a connection.
    pub(super) async fn reserve(&self) -> Outcome<OwnedSemaphorePermit> {
        Ok(Arc::clone(&self.permits).acquire_owned().await?)
    }

    /// Runs `work` on a connection, which returns to the pool unless it broke or `limit` passed.
    pub(super) async fn call<T, F: Future<Output = Outcome<T>>>(
        &self,
        permit: OwnedSemaphorePermit,
        limit: Duration,
        work: impl FnOnce(Arc<Client>) -> F,
    ) -> Outcome<T> {
        self.within(limit, async {
            let (connection, _permit) = self.check_out(permit).await?;
            let outcome = work(Arc::clone(&connection.client)).await;
            let mut idle = fault::lock(&self.idle);
            if outcome.as_ref().is_err_and(is_broken) {
                // What broke one connection has most often broken the others.
                idle.clear();
            } else {
                idle.push((connection, Instant::now()));
            }
            outcome
        })
        .await
    }

    /// Fails `work` once `limit` has passed, with the cause if it is known.
    pub(super) async fn within<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Outcome<T>>,
    ) -> Outcome<T> {
        timeout(limit, work).await.map_err(|_| match &*fault::lock(&self.last_full) {
            Some((at, words)) if at.elapsed() <= limit + FULL_PAUSE => {
                format!("no connection became free within {limit:?}, and a new one got: {words}")
            }
            _ => format!("the server gave no answer within {limit:?}"),
        })?
    }

    async fn check_out(
        &self,
        mut permit: OwnedSemaphorePermit,
    ) -> Outcome<(Connection, OwnedSemaphorePermit)> {
        loop {
            if let Some(connection) = self.take_idle() {
                return Ok((connection, permit));
            }
            let error = match self.connect().await {
                Ok(connection) => return Ok((connection, permit)),
                Err(error) => error,
            };
            let Some(full) = error.as_db_error().filter(|error| is_full(error)) else {
                return Err(Failure::to_connect(tls::advise(error)).into());
            };
            *fault::lock(&self.last_full) = Some((Instant::now(), full.message().to_owned()));
            tokio::spawn(async move {
                sleep(FULL_PAUSE).await;
                drop(permit);
            });
            permit = self.reserve().await?;
        }
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle = fault::lock(&self.idle);
        idle.retain(|(old, since)| !old.client.is_closed() && since.elapsed() < LONGEST_IDLE);
        idle.pop().map(|(connection, _)| connection)
    }

    async fn connect(&self) -> Result<Connection, tokio_postgres::Error> {
        let mut connected = self.driver.connect(self.tls.clone()).await;
        let is_refused = connected.as_ref().is_err_and(|error| error.as_db_error().is_some());
        if self.tls_after_refusal && is_refused {
            let mut driver = self.driver.clone();
            // `Prefer` repeats the refusal of a server that has no TLS, which is the useful error.
            connected = driver.ssl_mode(SslMode::Prefer).connect(self.tls.clone()).await;
        }
        let (client, mut socket) = connected?;
        let (_alive, dropped) = oneshot::channel();
        // The socket's errors reach the client's calls. Left alone, it would wait for ever for the
        // answer to a call that was given up.
        tokio::spawn(async move {
            tokio::select! {
                _ = &mut socket => {}
                _ = dropped => drop(timeout(FAREWELL, socket).await),
            }
        });
        Ok(Connection { client: Arc::new(client), _alive })
    }
}

/// PgBouncer has no code of its own for this.
fn is_full(error: &DbError) -> bool {
    *error.code() == SqlState::TOO_MANY_CONNECTIONS
        || error.message().starts_with("no more connections allowed")
}
