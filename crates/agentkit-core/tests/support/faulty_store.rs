//! A memory store behind a connection that fails as planned, and counts its calls.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use agentkit_core::store::{
    Claim, MemoryStore, Revision, SessionKey, SessionStore, Snapshot, Write,
};
use agentkit_core::{Error, ErrorKind, Result, async_trait};
use tokio::time::Instant;

/// What becomes of one write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// It fails and does not happen.
    Before,
    /// It happens, and its answer is lost.
    After,
    /// It happens, and the store answers nothing from then on.
    AfterAndDown,
    /// It fails, and still reaches the store just before the next write does.
    Late,
    Slow,
    Hangs,
}

/// A run of reads and writes that fail.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outage {
    /// How many calls succeed before it begins.
    pub after: usize,
    pub calls: usize,
    /// Whether a failing write happens all the same, and only its answer is lost.
    pub writes_happen: bool,
}

pub struct Connection {
    plan: Box<dyn FnMut(&Write) -> Fault + Send>,
    late: Option<Write>,
    down_until: Instant,
    pub outage: Outage,
    pub calls: usize,
    pub writes: usize,
    pub entries_read: usize,
}

#[derive(Clone)]
pub struct FaultyStore {
    pub inner: MemoryStore,
    connection: Arc<Mutex<Connection>>,
}

impl FaultyStore {
    pub fn new(plan: impl FnMut(&Write) -> Fault + Send + 'static) -> Self {
        let connection = Connection {
            plan: Box::new(plan),
            late: None,
            down_until: Instant::now(),
            outage: Outage::default(),
            calls: 0,
            writes: 0,
            entries_read: 0,
        };
        Self { inner: MemoryStore::new(), connection: Arc::new(Mutex::new(connection)) }
    }

    pub fn connection(&self) -> MutexGuard<'_, Connection> {
        self.connection.lock().unwrap()
    }

    pub fn go_down_for(&self, outage: Duration) {
        self.connection().down_until = Instant::now() + outage;
    }

    /// Counts a call, and returns its fault if it falls into an outage.
    fn begin_call(&self) -> Option<Fault> {
        let Connection { calls, down_until, outage, .. } = &mut *self.connection();
        *calls += 1;
        if Instant::now() < *down_until {
            return Some(Fault::Before);
        }
        if let Some(left) = outage.after.checked_sub(1) {
            outage.after = left;
            return None;
        }
        outage.calls = outage.calls.checked_sub(1)?;
        Some(if outage.writes_happen { Fault::After } else { Fault::Before })
    }
}

pub fn connection_lost() -> Error {
    Error::new(ErrorKind::Store, "connection lost")
}

#[async_trait]
impl SessionStore for FaultyStore {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        self.connection().writes += 1;
        let (fault, late) = self.begin_call().map(|fault| (fault, None)).unwrap_or_else(|| {
            let mut connection = self.connection();
            ((connection.plan)(&write), connection.late.take())
        });
        if let Some(late) = late {
            let _ = self.inner.write(key, late).await;
        }
        match fault {
            Fault::None => return self.inner.write(key, write).await,
            Fault::Slow => {
                tokio::time::sleep(Duration::from_secs(1)).await;
                return self.inner.write(key, write).await;
            }
            Fault::Before => {}
            Fault::After => drop(self.inner.write(key, write).await),
            Fault::AfterAndDown => {
                self.inner.write(key, write).await?;
                self.go_down_for(Duration::from_secs(1 << 30));
            }
            Fault::Late => self.connection().late = Some(write),
            Fault::Hangs => std::future::pending().await,
        }
        Err(connection_lost())
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        if self.begin_call().is_some() {
            return Err(connection_lost());
        }
        let snapshot = self.inner.read(key, since).await;
        self.connection().entries_read += snapshot.as_ref().map_or(0, |read| read.log.len());
        // A real read takes time, in which the session can change.
        tokio::task::yield_now().await;
        snapshot
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.inner.delete(key).await
    }

    async fn claim_due(&self, claim: Claim) -> Result<Vec<SessionKey>> {
        self.inner.claim_due(claim).await
    }
}
