//! The SQLite store: its settings, and which connection each call uses.

mod file;
mod queries;
mod queue;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use agentkit_core::{
    Result, SessionStore, async_trait,
    store::{Claim, Edit, Fork, ListedSession, Revision, Search, SessionKey, Snapshot, Write},
};
use rusqlite::Connection;
use tokio::task::spawn_blocking;

use self::queue::{Access, Queue};
use crate::{
    config,
    fault::{self, Fault, Outcome},
};

/// Keeps sessions in one SQLite file, which any number of processes on one machine may share.
///
/// A write is on disk when it returns. Work runs on Tokio's blocking threads and needs no polls
/// after the first. A write that has begun ends even if its future is dropped. Clones share their
/// two connections.
#[derive(Clone)]
pub struct SqliteStore {
    writer: Arc<Queue>,
    /// Apart from the writer, so that loading a long session delays no commit or lease renewal.
    reader: Arc<Queue>,
    place: Arc<str>,
}

/// The settings of a [`SqliteStore`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SqliteStoreBuilder {
    path: PathBuf,
    timeout: Duration,
}

impl SqliteStore {
    /// Opens or creates the file at `path`, with default settings.
    ///
    /// # Errors
    /// As [`SqliteStoreBuilder::open`].
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::builder(path).open().await
    }

    /// Settings for the file at `path`.
    pub fn builder(path: impl AsRef<Path>) -> SqliteStoreBuilder {
        SqliteStoreBuilder { path: path.as_ref().to_owned(), timeout: fault::DEFAULT_TIMEOUT }
    }

    async fn run<T: Send + 'static>(
        &self,
        access: Access,
        action: String,
        work: impl Fn(&Connection) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        let queue = if access == Access::Read { &self.reader } else { &self.writer };
        queue.run(access, work).await.map_err(|fault| fault::explain(fault, action, &self.place))
    }
}

impl SqliteStoreBuilder {
    /// How long a call waits for this store's other calls, and then for other processes. The
    /// default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Opens the file, and creates it if it is absent or empty. Its folder must exist, and only its
    /// owner can read a new one. An earlier release's file is migrated. Dropping the future leaves the
    /// schema up to date or as it was.
    ///
    /// # Errors
    /// `Config` if a setting is not valid. `Store` if the file cannot be opened, is not a session
    /// store, or has a newer schema; it is then left as it was.
    pub async fn open(self) -> Result<SqliteStore> {
        let Self { path, timeout } = self;
        fault::check_timeout(timeout)?;
        if path.as_os_str().is_empty() || path == Path::new(":memory:") {
            return Err(config(
                "a SQLite store needs the path of a file, as in sqlite:sessions.db; \
                 MemoryStore keeps sessions in memory",
            ));
        }
        let place: Arc<str> = format!("SQLite file {}", path.display()).into();
        let opened = spawn_blocking(move || file::open(&path, timeout)).await;
        let [writer, reader] = opened
            .map_err(Fault::from)
            .flatten()
            .map_err(|fault| fault::explain(fault, "open the store", &place))?
            .map(|connection| Queue::new(connection, timeout));
        Ok(SqliteStore { writer, reader, place })
    }
}

/// The path in what follows `sqlite:`. Other libraries' `sqlite://PATH` is taken too.
pub(crate) fn path_of(rest: &str) -> Result<&str> {
    if rest.contains('?') {
        return Err(config(
            "a sqlite: URL takes no parameters; SqliteStore::open takes a path that holds a ?",
        ));
    }
    Ok(rest.strip_prefix("//").unwrap_or(rest))
}

#[async_trait]
impl SessionStore for SqliteStore {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        let key = key.clone();
        // Replacing the log is how a session is redacted.
        let access =
            if matches!(write.log, Edit::Replace(_)) { Access::Erase } else { Access::Write };
        self.run(access, format!("write {key}"), move |db| queries::write(db, &key, &write)).await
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
        let (key, skip) = (key.clone(), crate::rows::limit(skip));
        self.run(Access::Read, format!("read {key}"), move |db| {
            queries::read(db, &key, since, skip)
        })
        .await
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        let key = key.clone();
        self.run(Access::Erase, format!("delete {key}"), move |db| queries::delete(db, &key)).await
    }

    async fn delete_at(&self, key: &SessionKey, revision: Revision) -> Result<()> {
        let (action, key) = (format!("delete {key}"), key.clone());
        self.run(Access::Erase, action, move |db| queries::delete_at(db, &key, revision)).await
    }

    async fn fork(&self, fork: Fork) -> Result<Revision> {
        let action = format!("fork {}", fork.from);
        self.run(Access::Write, action, move |db| queries::fork(db, &fork)).await
    }

    async fn list(
        &self,
        agent_id: &str,
        after: Option<&ListedSession>,
        limit: usize,
    ) -> Result<Vec<ListedSession>> {
        let (agent_id, after) = (agent_id.to_owned(), after.cloned());
        let action = format!("list the sessions of agent {agent_id:?}");
        self.run(Access::Read, action, move |db| {
            queries::list(db, &agent_id, after.as_ref(), limit)
        })
        .await
    }

    async fn claim_due(&self, claim: Claim) -> Result<Vec<SessionKey>> {
        let action = format!("claim the due work of agent {:?}", claim.agent);
        self.run(Access::Write, action, move |db| queries::claim_due(db, &claim)).await
    }

    async fn find(&self, search: Search) -> Result<Vec<SessionKey>> {
        let action = format!("search the sessions of agent {:?}", search.agent);
        self.run(Access::Read, action, move |db| queries::find(db, &search)).await
    }
}

impl fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SqliteStore({})", self.place)
    }
}
