//! Stores that pass each call on to another.

use std::{convert::identity, sync::Arc, time::Duration};

use async_trait::async_trait;

use super::work::{Claim, Search};
use super::{Fork, ListedSession, Revision, SessionKey, SessionStore, Snapshot, Write};
use crate::data::{error::Error, error::ErrorKind, error::Result};

/// The longest that any one call of a store may take.
pub(crate) const STORE_TIMEOUT: Duration = Duration::from_secs(120);

/// A store whose calls are limited to [`STORE_TIMEOUT`].
#[derive(Clone)]
pub(crate) struct Timed(pub(crate) Arc<dyn SessionStore>);

async fn timed<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(STORE_TIMEOUT, call).await.unwrap_or_else(|_| {
        Err(Error::new(ErrorKind::Store, "the session store did not answer within 2 minutes"))
    })
}

/// Implements every method, since one that was left to its default would hide the inner store's.
/// Each call of `$inner` is awaited through `$around`.
macro_rules! forward_store {
    (|$this:ident| $inner:expr, $around:ident, $($header:tt)*) => {
        #[async_trait]
        $($header)* {
            async fn write(&$this, key: &SessionKey, write: Write) -> Result<Revision> {
                $around($inner.write(key, write)).await
            }

            async fn read(&$this, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
                $around($inner.read(key, since)).await
            }

            async fn read_tail(
                &$this,
                key: &SessionKey,
                since: Option<Revision>,
                skip: usize,
            ) -> Result<Snapshot> {
                $around($inner.read_tail(key, since, skip)).await
            }

            async fn delete(&$this, key: &SessionKey) -> Result<()> {
                $around($inner.delete(key)).await
            }

            async fn delete_at(&$this, key: &SessionKey, revision: Revision) -> Result<()> {
                $around($inner.delete_at(key, revision)).await
            }

            async fn fork(&$this, fork: Fork) -> Result<Revision> {
                $around($inner.fork(fork)).await
            }

            async fn list(
                &$this,
                agent_id: &str,
                after: Option<&ListedSession>,
                limit: usize,
            ) -> Result<Vec<ListedSession>> {
                $around($inner.list(agent_id, after, limit)).await
            }

            async fn claim_due(&$this, claim: Claim) -> Result<Vec<SessionKey>> {
                $around($inner.claim_due(claim)).await
            }

            async fn find(&$this, search: Search) -> Result<Vec<SessionKey>> {
                $around($inner.find(search)).await
            }
        }
    };
}

forward_store!(|self| (**self), identity, impl<S: SessionStore + ?Sized> SessionStore for Arc<S>);
forward_store!(|self| self.0, timed, impl SessionStore for Timed);
