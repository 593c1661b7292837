//! The PostgreSQL store: its settings, and the time limit around each call.

mod database;
mod failure;
mod gates;
mod pool;
mod queries;
mod queue;
mod read;
mod schema;
mod thread;
mod tls;
mod url;
mod write;

use std::{fmt, sync::Arc, time::Duration};

use agentkit_core::{
    Result, SessionStore, async_trait,
    store::{Claim, Fork, ListedSession, Revision, Search, SessionKey, Snapshot, Write},
};
use tokio::task::spawn_blocking;

use self::{database::Database, pool::Pool, thread::StoreThread, url::Target};
use crate::{
    config,
    fault::{self, Outcome},
};

const DEFAULT_CONNECTIONS: usize = 10;
const MOST_CONNECTIONS: usize = 10_000;

/// Keeps sessions in PostgreSQL, which any number of replicas may share.
///
/// A read or a write is one round trip, also behind PgBouncer, and a write is durable when it
/// returns. Connections are pooled, and made anew when the server has closed them. Calls run on a
/// thread of the store's own, so they need no polls after the first, and any runtime may make them. A
/// write that has been sent ends even if its future is dropped. Clones share the pool and the thread.
#[derive(Clone)]
pub struct PostgresStore {
    database: Arc<Database>,
    thread: Arc<StoreThread>,
    /// The server and database, with no password.
    place: Arc<str>,
}

/// The settings of a [`PostgresStore`].
#[derive(Clone)]
#[must_use]
pub struct PostgresStoreBuilder {
    url: String,
    timeout: Duration,
    max_connections: usize,
}

impl PostgresStore {
    /// Connects to `postgres://user:password@host:port/database?sslmode=...`, with default
    /// settings.
    ///
    /// # Errors
    /// As [`PostgresStoreBuilder::open`].
    pub async fn open(url: impl Into<String>) -> Result<Self> {
        Self::builder(url).open().await
    }

    /// Settings for the database at `url`.
    ///
    /// `sslmode` is `disable`, `allow`, `prefer` (the default), `require`, `verify-ca` or
    /// `verify-full`, as in libpq. `sslrootcert` is a PEM file or `system`; `sslcert` and `sslkey`
    /// are PEM files.
    pub fn builder(url: impl Into<String>) -> PostgresStoreBuilder {
        PostgresStoreBuilder {
            url: url.into(),
            timeout: fault::DEFAULT_TIMEOUT,
            max_connections: DEFAULT_CONNECTIONS,
        }
    }

    async fn run<T: Send + 'static, F: Future<Output = Outcome<T>> + Send + 'static>(
        &self,
        action: String,
        call: impl FnOnce(Arc<Database>) -> F,
    ) -> Result<T> {
        let (pool, call) = (Arc::clone(&self.database.pool), call(Arc::clone(&self.database)));
        let timed = async move { pool.within(pool.timeout, call).await };
        self.thread.run(timed).await.map_err(|fault| fault::explain(fault, action, &self.place))
    }
}

impl PostgresStoreBuilder {
    /// How long one call may take in all, with waiting for a connection. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How many connections the store may have open. A running turn holds none, and calls that
    /// wait for one share it. The default is 10.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// Connects, and creates the tables or migrates those of an earlier release. Dropping the future
    /// leaves the schema up to date or as it was.
    ///
    /// # Errors
    /// `Config` if the URL, a certificate file or a setting is not valid. `Store` if the server
    /// cannot be reached or refuses, or if its tables are another program's or of a newer schema;
    /// they are then left as they were. No error repeats the password.
    pub async fn open(self) -> Result<PostgresStore> {
        let Self { url, timeout, max_connections } = self;
        fault::check_timeout(timeout)?;
        if !(1..=MOST_CONNECTIONS).contains(&max_connections) {
            return Err(config(format!(
                "max_connections must be from 1 to {MOST_CONNECTIONS}, not {max_connections}"
            )));
        }
        let Target { driver, tls_after_refusal, tls, place } = url::parse(&url)?;
        let connector = spawn_blocking(move || tls.connector())
            .await
            .map_err(|error| fault::explain(error.into(), "set up TLS", &place))??;
        let pool = Pool::new(driver, tls_after_refusal, connector, max_connections, timeout);
        let database = Arc::new(Database::new(pool));
        let thread = StoreThread::start().await;
        let thread = thread.map_err(|fault| fault::explain(fault, "start a thread", &place))?;
        let opening = Arc::clone(&database);
        let prepared = thread.run(async move { opening.prepare_schema().await }).await;
        prepared.map_err(|fault| fault::explain(fault, "open the store", &place))?;
        Ok(PostgresStore { database, thread: thread.into(), place: place.into() })
    }
}

#[async_trait]
impl SessionStore for PostgresStore {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        let (action, key) = (format!("write {key}"), key.clone());
        self.run(action, |db| async move { db.write(key, write).await }).await
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        self.read_tail(key, since, 0).await
    }

    async fn read_tail(
        &self,
        key: &SessionKey,
        since: Option<Revision>,
        skip: usize,
    ) -> Result<Snapshot> {
        let (action, key) = (format!("read {key}"), key.clone());
        self.run(action, |db| async move { db.read(key, since, crate::rows::limit(skip)).await })
            .await
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        let (action, key) = (format!("delete {key}"), key.clone());
        self.run(action, |db| async move { db.delete(key).await }).await
    }

    async fn delete_at(&self, key: &SessionKey, revision: Revision) -> Result<()> {
        let (action, key) = (format!("delete {key}"), key.clone());
        self.run(action, |db| async move { db.delete_once(key, Some(revision)).await }).await
    }

    async fn fork(&self, fork: Fork) -> Result<Revision> {
        self.run(format!("fork {}", fork.from), |db| async move { db.fork(fork).await }).await
    }

    async fn list(
        &self,
        agent_id: &str,
        after: Option<&ListedSession>,
        limit: usize,
    ) -> Result<Vec<ListedSession>> {
        let (agent_id, after) = (agent_id.to_owned(), after.cloned());
        let action = format!("list the sessions of agent {agent_id:?}");
        self.run(action, |db| async move { db.list(agent_id, after, limit).await }).await
    }

    async fn claim_due(&self, claim: Claim) -> Result<Vec<SessionKey>> {
        let action = format!("claim the due work of agent {:?}", claim.agent);
        self.run(action, |db| async move { db.claim_due(claim).await }).await
    }

    async fn find(&self, search: Search) -> Result<Vec<SessionKey>> {
        let action = format!("search the sessions of agent {:?}", search.agent);
        self.run(action, |db| async move { db.find(search).await }).await
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PostgresStore({})", self.place)
    }
}

impl fmt::Debug for PostgresStoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStoreBuilder")
            .field("timeout", &self.timeout)
            .field("max_connections", &self.max_connections)
            .finish_non_exhaustive()
    }
}
