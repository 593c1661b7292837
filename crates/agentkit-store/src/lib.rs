//! Durable session stores for agentkit: SQLite (feature `sqlite`) for one machine, and PostgreSQL
//! (feature `postgres`) for several.
//!
//! ```
//! use agentkit_core::store::{Edit, Entry, Expect, SessionKey, SessionStore, Write};
//!
//! # #[cfg(feature = "sqlite")]
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let url = format!("sqlite:{}", folder.path().join("sessions.db").display());
//! // `sqlite:sessions.db` or `postgres://user:password@host/database`
//! let store = agentkit_store::open(&url).await?;
//!
//! // An agent's `SessionManager` takes the store, and makes calls like these.
//! let key = SessionKey::new("support", "ticket-7");
//! let note = Entry::new("note", 1, false, b"hello".to_vec());
//! store.write(&key, Write::new(Expect::Absent).log(Edit::Append(vec![note.clone()]))).await?;
//! assert_eq!(store.read(&key, None).await?.log, [note]);
//! # Ok(())
//! # }
//! # #[cfg(not(feature = "sqlite"))]
//! # fn main() {}
//! ```
//!
//! Both stores keep a checksum with each entry and count the entries of each session, so damage is
//! an error that names the entry. Both need a Tokio runtime.

#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod fault;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod rows;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::sync::Arc;

pub use agentkit_core::MemoryStore;
use agentkit_core::{Error, ErrorKind, Result, SessionStore};

#[cfg(feature = "postgres")]
pub use self::postgres::{PostgresStore, PostgresStoreBuilder};
#[cfg(feature = "sqlite")]
pub use self::sqlite::{SqliteStore, SqliteStoreBuilder};

/// Opens the store that `url` names, with default settings: `sqlite:PATH`, `postgres://...` or
/// `postgresql://...`. Dropping the future leaves the schema whole or absent.
///
/// # Errors
/// `Config` if the URL is not valid or its store's feature is off. `Store` if the database cannot
/// be reached, is not a session store, or has a newer schema. No error repeats a password.
pub async fn open(url: &str) -> Result<Arc<dyn SessionStore>> {
    match url.split_once(':') {
        #[cfg(feature = "sqlite")]
        Some(("sqlite", rest)) => Ok(Arc::new(SqliteStore::open(sqlite::path_of(rest)?).await?)),
        #[cfg(not(feature = "sqlite"))]
        Some(("sqlite", _)) => Err(config("a sqlite: URL needs the cargo feature `sqlite`")),
        #[cfg(feature = "postgres")]
        Some(("postgres" | "postgresql", _)) => Ok(Arc::new(PostgresStore::open(url).await?)),
        #[cfg(not(feature = "postgres"))]
        Some(("postgres" | "postgresql", _)) => {
            Err(config("a postgres:// URL needs the cargo feature `postgres`"))
        }
        _ => Err(config("a store URL begins with sqlite:, postgres:// or postgresql://")),
    }
}

fn config(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}
