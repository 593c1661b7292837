//! A store that can be told to fail some of its next calls.

use std::sync::{Arc, Mutex};

use agentkit::store::{Revision, SessionKey, SessionStore, Snapshot, Write};
use agentkit::{Error, ErrorKind, MemoryStore, Result, async_trait};

#[derive(Clone, Copy, Debug, Default)]
pub struct Outage {
    /// How many calls succeed before it begins.
    pub after: usize,
    /// How many calls fail.
    pub calls: usize,
    /// Whether a failing write happens all the same, and only its answer is lost.
    pub writes_happen: bool,
}

#[derive(Clone, Default)]
pub struct FlakyStore {
    inner: MemoryStore,
    pub outage: Arc<Mutex<Outage>>,
}

impl FlakyStore {
    /// The outage that the next call falls into, if any.
    fn next_call(&self) -> Option<Outage> {
        let mut outage = self.outage.lock().unwrap();
        if outage.after > 0 {
            outage.after -= 1;
            return None;
        }
        outage.calls = outage.calls.checked_sub(1)?;
        Some(*outage)
    }
}

fn down() -> Error {
    Error::new(ErrorKind::Store, "the connection was lost")
}

#[async_trait]
impl SessionStore for FlakyStore {
    async fn write(&self, key: &SessionKey, write: Write) -> Result<Revision> {
        match self.next_call() {
            None => self.inner.write(key, write).await,
            Some(outage) if outage.writes_happen => {
                self.inner.write(key, write).await.and(Err(down()))
            }
            Some(_) => Err(down()),
        }
    }

    async fn read(&self, key: &SessionKey, since: Option<Revision>) -> Result<Snapshot> {
        match self.next_call() {
            None => self.inner.read(key, since).await,
            Some(_) => Err(down()),
        }
    }

    async fn delete(&self, key: &SessionKey) -> Result<()> {
        self.inner.delete(key).await
    }
}
