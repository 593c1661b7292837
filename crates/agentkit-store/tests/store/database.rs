//! An empty database of either kind, and small aids that the tests share.

use std::{collections::BTreeSet, fmt::Debug, path::PathBuf, sync::Arc};

use agentkit_core::{
    Error, ErrorKind, Result, SessionStore,
    store::{Edit, Entry, Expect, SessionKey, Write},
};
use tempfile::TempDir;

use crate::postgres_server::{self, PASSWORD, Schema};

/// Makes a test on each database from each `async fn(Database)`.
macro_rules! on_both {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use crate::database::Database;

            #[tokio::test]
            async fn sqlite() {
                super::$name(Database::sqlite()).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn postgres() {
                super::$name(Database::postgres().await).await;
            }
        }
    )+};
}

pub struct Database {
    pub url: String,
    /// Holds the SQLite file, and whatever else a test writes.
    pub folder: TempDir,
}

impl Database {
    pub fn sqlite() -> Self {
        let mut database = Self::at(String::new());
        database.url = format!("sqlite:{}", database.file().display());
        database
    }

    pub async fn postgres() -> Self {
        Self::at(Schema::create().await.url)
    }

    pub fn at(url: String) -> Self {
        Self { url, folder: TempDir::new().unwrap() }
    }

    pub fn is_sqlite(&self) -> bool {
        self.url.starts_with("sqlite:")
    }

    pub fn file(&self) -> PathBuf {
        self.folder.path().join("sessions.db")
    }

    pub async fn open(&self) -> Arc<dyn SessionStore> {
        agentkit_store::open(&self.url).await.unwrap()
    }

    pub async fn execute(&self, sql: &str) {
        self.try_execute(sql).await.unwrap();
    }

    pub async fn try_execute(&self, sql: &str) -> Result<(), String> {
        if self.is_sqlite() {
            let db = rusqlite::Connection::open(self.file()).unwrap();
            db.execute_batch(sql).map_err(|error| format!("{error:?}"))
        } else {
            let db = postgres_server::connect(&self.url).await;
            db.batch_execute(sql).await.map_err(|error| format!("{error:?}"))
        }
    }

    /// The keys of the sessions whose rows meet `condition`.
    pub async fn keys(&self, condition: &str) -> BTreeSet<SessionKey> {
        let sql = format!("SELECT agent_id, session_id FROM agentkit_sessions WHERE {condition}");
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let key = |(agent, session)| SessionKey::new(text(agent), text(session));
        if self.is_sqlite() {
            let db = rusqlite::Connection::open(self.file()).unwrap();
            let mut statement = db.prepare(&sql).unwrap();
            statement
                .query_map([], |row| row.try_into())
                .unwrap()
                .map(Result::unwrap)
                .map(key)
                .collect()
        } else {
            let rows = postgres_server::connect(&self.url).await.query(&sql, &[]).await.unwrap();
            rows.iter().map(|row| key((row.get(0), row.get(1)))).collect()
        }
    }

    pub async fn number(&self, sql: &str) -> i64 {
        if self.is_sqlite() {
            let db = rusqlite::Connection::open(self.file()).unwrap();
            db.query_row(sql, [], |row| row.get(0)).unwrap()
        } else {
            postgres_server::connect(&self.url).await.query_one(sql, &[]).await.unwrap().get(0)
        }
    }
}

pub fn key(id: &str) -> SessionKey {
    SessionKey::new("agent", id)
}

pub fn notes(texts: &[&str]) -> Vec<Entry> {
    texts.iter().map(|text| Entry::new("note", 1, true, text.as_bytes().to_vec())).collect()
}

pub fn append(texts: &[&str]) -> Write {
    Write::new(Expect::Any).log(Edit::Append(notes(texts)))
}

pub async fn try_open(url: &str) -> Result<()> {
    agentkit_store::open(url).await.map(drop)
}

/// Asserts an error's kind, words of its message, and that it shows no password.
#[track_caller]
pub fn fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = outcome.expect_err(words);
    assert!(error.kind() == kind && error.message().contains(words), "{words}: {error:?}");
    assert!(!PASSWORD.split('-').any(|half| format!("{error:?}").contains(half)), "{error:?}");
    error
}
