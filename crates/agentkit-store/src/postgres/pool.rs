//! Connections, how they fail, and the thread that they run on.
//!
//! A connection returns to the pool only after a call that ended in a known state; general pools
//! also take back one whose call was cut short.

use std::{
    error::Error,
    fmt,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use tokio::{
    runtime::{Builder, Handle},
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::{sleep, timeout},
};
use tokio_postgres::{
    Client, Config,
    config::SslMode,
    error::{DbError, Severity, SqlState},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls;
use crate::fault::{self, Fault, Outcome};

/// Routers forget idle connections without telling either end, some after four minutes.
const LONGEST_IDLE: Duration = Duration::from_secs(180);
/// How long a dropped connection has to say goodbye before its socket is closed.
const FAREWELL: Duration = Duration::from_millis(100);
/// How long the pool stays smaller by a connection for which the server had no room.
const FULL_PAUSE: Duration = Duration::from_secs(1);
pub(super) const STOPPED: &str = "the store's thread has stopped";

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
                return Err(Failure { kind: Kind::Other, cause: tls::advise(error).into() }.into());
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

/// Whether the connection failed during a statement, which may or may not have taken effect.
pub(super) fn is_broken(fault: &Fault) -> bool {
    Kind::of(fault) == Kind::Broken
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// The server rolled the statement back, and the connection is sound.
    Refusal,
    Broken,
    Other,
}

impl Kind {
    fn of(fault: &Fault) -> Self {
        let Some(error) = fault.downcast_ref::<tokio_postgres::Error>() else {
            return fault.downcast_ref::<Failure>().map_or(Self::Other, |failure| failure.kind);
        };
        // A pooler's lost server, a cancellation and a lack of memory can follow a procedure's commit.
        let is_refusal = error.as_db_error().is_some_and(|error| {
            error.parsed_severity() == Some(Severity::Error)
                && !["08", "57", "53200"].iter().any(|code| error.code().code().starts_with(code))
        });
        if is_refusal { Self::Refusal } else { Self::Broken }
    }
}

/// A fault that several calls can share.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    kind: Kind,
    cause: Arc<dyn Error + Send + Sync>,
}

impl Failure {
    pub(super) fn of(fault: Fault) -> Self {
        Self { kind: Kind::of(&fault), cause: fault.into() }
    }

    /// Whether the statement is certain to have had no effect.
    pub(super) fn is_refusal(&self) -> bool {
        self.kind == Kind::Refusal
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(f)
    }
}

impl Error for Failure {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.cause.source()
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
