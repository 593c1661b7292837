//! Durable session stores for agentkit, an SDK for LLM agents: SQLite for one machine, and
//! PostgreSQL for several.
//!
//! ```
//! use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
//! use agentkit_core::{Agent, QueryOptions, SessionManager};
//!
//! # #[cfg(feature = "sqlite")]
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let url = format!("sqlite:{}", folder.path().join("sessions.db").display());
//! // `url` is `sqlite:sessions.db` or `postgres://user:password@host/database`.
//! let sessions = SessionManager::new(agentkit_store::open(&url).await?);
//! // Any provider will do. This one needs the feature `testing` of `agentkit-core`.
//! let provider = ScriptedProvider::new([ScriptedReply::text("Hello!")]);
//! let agent = Agent::builder().provider(provider).session_manager(sessions).build()?;
//!
//! let session = agent.open_session("ticket-7", QueryOptions::new()).await?;
//! session.stream("Hi").finish().await?;
//! assert_eq!(agent.resume_session("ticket-7").await?.history().await?.len(), 2);
//! # Ok(())
//! # }
//! # #[cfg(not(feature = "sqlite"))]
//! # fn main() {}
//! ```
//!
//! Both stores need a Tokio runtime. They keep a checksum with each entry and count each session's
//! entries, so damaged data gives an error that names the entry. The `agentkit` crate re-exports
//! them in `agentkit::store`.
//!
//! # Features
//!
//! Both features are off by default, and [`open`] refuses a URL whose feature is off.
//!
//! | Feature | Adds |
//! |---|---|
//! | `sqlite` | `SqliteStore`, with SQLite compiled in |
//! | `postgres` | `PostgresStore`, with TLS |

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
/// `postgresql://...`. It migrates an earlier release's schema; dropping the future leaves that up
/// to date or as it was.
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
