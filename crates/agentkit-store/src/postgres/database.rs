//! The way of each call, on the store's thread: through its session's gate, to a connection, and
//! once more if that connection broke and a repeat is safe.

use std::{sync::Arc, time::Duration};

use agentkit_core::store::{
    Claim, Expect, Fork, ListedSession, Revision, Search, SessionKey, Snapshot, Write,
};
use tokio_postgres::Client;

use super::{
    failure::is_broken,
    gates::{self, Gates, Pass},
    pool::Pool,
    queries,
    queue::Queue,
    read::ReadCall,
    schema,
    thread::STOPPED,
    write::{KeyedWrite, WriteCall},
};
use crate::{
    fault::Outcome,
    rows::{MIGRATION_LIMIT, SCHEMA_VERSION},
};

pub(super) struct Database {
    pub(super) pool: Arc<Pool>,
    gates: Gates,
    reads: Arc<Queue<ReadCall>>,
    writes: Arc<Queue<WriteCall>>,
}

impl Database {
    pub(super) fn new(pool: Pool) -> Self {
        let pool = Arc::new(pool);
        let (reads, writes) = (Queue::new(Arc::clone(&pool)), Queue::new(Arc::clone(&pool)));
        Self { pool, gates: Gates::default(), reads, writes }
    }

    pub(super) async fn prepare_schema(&self) -> Outcome<()> {
        let (pool, timeout) = (&self.pool, self.pool.timeout);
        let limit = match self.call(|db, _| async move { schema::version(&db).await }).await? {
            SCHEMA_VERSION => return Ok(()),
            0 => timeout,
            _ => timeout.max(MIGRATION_LIMIT),
        };
        let upgrade = |db: Arc<Client>| async move { schema::upgrade(&db, timeout).await };
        pool.call(pool.reserve().await?, limit, upgrade).await
    }

    pub(super) async fn write(&self, key: SessionKey, write: Write) -> Outcome<Revision> {
        let is_conditional = write.expect != Expect::Any;
        let write = Arc::new((key, write));
        match self.write_once(&write).await {
            // If the first write happened, the second conflicts with it, and the doubt remains.
            Err(fault) if is_broken(&fault) && is_conditional => {
                self.write_once(&write).await.map_err(|_| fault)
            }
            outcome => outcome,
        }
    }

    async fn write_once(&self, write: &Arc<KeyedWrite>) -> Outcome<Revision> {
        loop {
            let call = WriteCall { pass: self.enter(&write.0).await?, write: Arc::clone(write) };
            if let Some(revision) = self.writes.run(call).await? {
                return Ok(revision);
            }
        }
    }

    pub(super) async fn read(
        &self,
        key: SessionKey,
        since: Option<Revision>,
        skip: i64,
    ) -> Outcome<Snapshot> {
        drop(self.enter(&key).await?);
        again_if_broken(|| self.reads.run(ReadCall { key: key.clone(), since, skip })).await
    }

    pub(super) async fn delete(&self, key: SessionKey) -> Outcome<()> {
        again_if_broken(|| self.delete_once(key.clone(), None)).await
    }

    /// A conditional deletion is not repeated, since it would conflict with its own first try.
    pub(super) async fn delete_once(&self, key: SessionKey, at: Option<Revision>) -> Outcome<()> {
        let mut pass = self.enter(&key).await?;
        self.call(move |db, timeout| async move {
            gates::attempt(vec![&mut pass], |token| queries::delete(&db, token, timeout, &key, at))
                .await
        })
        .await
    }

    pub(super) async fn fork(&self, fork: Fork) -> Outcome<Revision> {
        drop(self.enter(&fork.from).await?);
        let mut pass = self.enter(&fork.to).await?;
        self.call(|db, timeout| async move {
            gates::attempt(vec![&mut pass], |token| queries::fork(&db, token, timeout, &fork)).await
        })
        .await
    }

    pub(super) async fn list(
        &self,
        agent_id: String,
        after: Option<ListedSession>,
        limit: usize,
    ) -> Outcome<Vec<ListedSession>> {
        self.repeatable(move |db, _| async move {
            queries::list(&db, &agent_id, after.as_ref(), limit).await
        })
        .await
    }

    /// The records of a claim whose answer was lost fall due again, as those of a dead worker do.
    pub(super) async fn claim_due(&self, claim: Claim) -> Outcome<Vec<SessionKey>> {
        self.repeatable(|db, timeout| async move { queries::claim_due(&db, timeout, &claim).await })
            .await
    }

    pub(super) async fn find(&self, search: Search) -> Outcome<Vec<SessionKey>> {
        self.repeatable(|db, _| async move { queries::find(&db, &search).await }).await
    }

    /// Returns once this store's earlier writes to the session have happened or never will.
    async fn enter(&self, key: &SessionKey) -> Outcome<Pass> {
        let mut pass = self.gates.enter(key).await;
        if let Some(doubt) = *pass {
            self.repeatable(move |db, timeout| async move {
                queries::settle(&db, doubt.token, timeout).await
            })
            .await?;
            *pass = None;
        }
        Ok(pass)
    }

    async fn repeatable<T: Send + 'static, F: Future<Output = Outcome<T>> + Send + 'static>(
        &self,
        work: impl FnOnce(Arc<Client>, Duration) -> F + Clone + Send + Sync + 'static,
    ) -> Outcome<T> {
        again_if_broken(|| self.call(work.clone())).await
    }

    /// Once `work` has its place in the pool, it runs to its end, so that its connection goes back.
    async fn call<T: Send + 'static, F: Future<Output = Outcome<T>> + Send + 'static>(
        &self,
        work: impl FnOnce(Arc<Client>, Duration) -> F + Send + 'static,
    ) -> Outcome<T> {
        let (pool, timeout) = (Arc::clone(&self.pool), self.pool.timeout);
        let permit = pool.reserve().await?;
        let task = async move { pool.call(permit, timeout, |db| work(db, timeout)).await };
        tokio::spawn(task).await.map_err(|_| STOPPED)?
    }
}

/// A pooled connection may have died unnoticed. The second try gets a new one.
async fn again_if_broken<T, F: Future<Output = Outcome<T>>>(call: impl Fn() -> F) -> Outcome<T> {
    match call().await {
        Err(fault) if is_broken(&fault) => {}
        outcome => return outcome,
    }
    call().await
}
