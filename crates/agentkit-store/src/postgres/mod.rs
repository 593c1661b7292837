//! The PostgreSQL store: its settings, and the time limit around each call.

mod pool;
mod queries;
mod tls;
mod url;

use std::{fmt, sync::Arc, time::Duration};

use agentkit_core::{
    Result, SessionStore, async_trait,
    store::{Fork, ListedSession, Revision, SessionKey, Snapshot, Write},
};
use tokio::{task::spawn_blocking, time::timeout};
use tokio_postgres::Client;

use self::{
    pool::{Access, Lock, Pool, StoreThread, Work},
    url::Target,
};
use crate::{config, fault};

const DEFAULT_CONNECTIONS: usize = 10;
const MOST_CONNECTIONS: usize = 10_000;

/// Keeps sessions in PostgreSQL, which any number of replicas may share.
///
/// A write is durable when it returns. Connections are pooled, and made anew when the server has
/// closed them. Calls run on a thread of the store's own, so they need no polls after the first,
/// and any runtime may make them. Dropping a call's future closes its connection, so that the
/// write happens whole or not at all. Clones share the pool and the thread.
#[derive(Clone)]
pub struct PostgresStore {
    pool: Arc<Pool>,
    thread: Arc<StoreThread>,
    /// The server and database, with no password.
    place: Arc<str>,
    timeout: Duration,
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

    async fn run<T: Send + 'static>(
        &self,
        access: Access,
        action: String,
        work: impl FnOnce(&Client) -> Work<'_, T> + Send + 'static,
    ) -> Result<T> {
        let (limit, pool) = (self.timeout, Arc::clone(&self.pool));
        let timed = async move {
            let silent = |_| format!("the server gave no answer within {limit:?}");
            timeout(limit, pool.transact(access, work)).await.map_err(silent)?
        };
        self.thread.run(timed).await.map_err(|fault| fault::explain(fault, action, &self.place))
    }
}

impl PostgresStoreBuilder {
    /// How long one call may take in all, with waiting for a connection. The server also ends a
    /// transaction whose client has been silent this long. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How many connections the store may have open. A call holds one; a running turn does not.
    /// The default is 10.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// Connects, and creates the tables if they are absent. Dropping the future leaves the schema
    /// whole or absent.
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
        let pool =
            Arc::new(Pool::new(driver, tls_after_refusal, connector, max_connections, timeout));
        let thread = StoreThread::start().await;
        let thread = thread.map_err(|fault| fault::explain(fault, "start a thread", &place))?;
        let store = PostgresStore { pool, thread: thread.into(), place: place.into(), timeout };
        let (access, action) = (Access::Write(Lock::SCHEMA), "open the store".to_owned());
        store.run(access, action, |db| Box::pin(queries::prepare_schema(db))).await?;
        Ok(store)
    }
}

#[async_trait]
impl SessionStore for PostgresStore {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        let key = key.clone();
        let (access, action) = (Access::Write(Lock::session(&key)), format!("write {key}"));
        self.run(access, action, move |db| {
            Box::pin(async move { queries::write(db, &key, &write).await })
        })
        .await
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        let key = key.clone();
        let (access, action) = (Access::Read(Lock::session(&key)), format!("read {key}"));
        self.run(access, action, move |db| {
            Box::pin(async move { queries::read(db, &key, since).await })
        })
        .await
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        let key = key.clone();
        let (access, action) = (Access::Write(Lock::session(&key)), format!("delete {key}"));
        self.run(access, action, move |db| Box::pin(async move { queries::delete(db, &key).await }))
            .await
    }

    async fn fork(&self, fork: Fork) -> Result<Revision> {
        let (access, action) =
            (Access::Write(Lock::session(&fork.to)), format!("fork {}", fork.from));
        self.run(access, action, move |db| Box::pin(async move { queries::fork(db, &fork).await }))
            .await
    }

    async fn list(
        &self,
        agent_id: &str,
        after: Option<&ListedSession>,
        limit: usize,
    ) -> Result<Vec<ListedSession>> {
        let (agent_id, after) = (agent_id.to_owned(), after.cloned());
        let (access, action) =
            (Access::Read(Lock::SCHEMA), format!("list the sessions of agent {agent_id:?}"));
        self.run(access, action, move |db| {
            Box::pin(async move { queries::list(db, &agent_id, after.as_ref(), limit).await })
        })
        .await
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
