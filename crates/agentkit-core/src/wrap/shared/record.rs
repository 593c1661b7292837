//! The stored record of one account of a shared budget. Its layout is a promise, like a session's.

use std::{collections::BTreeMap, time::Duration, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::persist::side;
use crate::storage::{Edit, Entry, Expect, SessionKey, SessionStore, Write};

const KIND: &str = "budget";
const VERSION: u32 = 1;
/// A holder that has not written for this long is taken to have died, and its block counts as spent.
const PRESUMED_DEAD: Duration = Duration::from_secs(150);
/// A holder that has not written for this long is merged into `closed`, so the record stays small.
const FORGOTTEN: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Unit {
    Tokens,
    /// Billionths of the prices' currency.
    Money,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    unit: Unit,
    /// What was spent or forfeited by holders that are no longer listed.
    pub(super) closed: u64,
    pub(super) holders: BTreeMap<String, Holder>,
}

/// One process's part. It holds totals, so that writing it twice does no harm.
#[derive(Serialize, Deserialize)]
pub(super) struct Holder {
    /// All that the process may spend, what it has spent included.
    pub(super) taken: u64,
    pub(super) spent: u64,
    #[serde(with = "crate::util::clock")]
    pub(super) written_at: SystemTime,
}

impl Holder {
    fn is_silent_for(&self, time: Duration) -> bool {
        self.written_at.elapsed().is_ok_and(|silence| silence > time)
    }
}

impl Record {
    /// The record, and the condition for a write that is based on it.
    pub(super) async fn read(
        store: &dyn SessionStore,
        key: &SessionKey,
        unit: Unit,
    ) -> Result<(Self, Expect)> {
        let Some(snapshot) = side::read(store, key, None).await? else {
            return Ok((Self { unit, closed: 0, holders: BTreeMap::new() }, Expect::Absent));
        };
        let is_known = |entry: &&Entry| (entry.kind(), entry.version()) == (KIND, VERSION);
        let entry = snapshot.log.first().filter(is_known).ok_or_else(|| {
            let message =
                "its record has a layout that this release does not know; upgrade agentkit";
            Error::new(ErrorKind::Unsupported, message)
        })?;
        let record: Self = serde_json::from_slice(entry.data()).map_err(|fault| {
            Error::new(ErrorKind::Store, format!("its record is damaged: {fault}"))
        })?;
        if record.unit != unit {
            return Err(Error::config(
                "one of its users counts tokens and another money; give them different names",
            ));
        }
        Ok((record, Expect::At(snapshot.revision)))
    }

    pub(super) async fn write(
        mut self,
        store: &dyn SessionStore,
        key: &SessionKey,
        expect: Expect,
    ) -> Result<()> {
        let forgotten = self.holders.extract_if(.., |_, holder| holder.is_silent_for(FORGOTTEN));
        self.closed =
            forgotten.map(|(_, holder)| holder.taken).fold(self.closed, u64::saturating_add);
        let data = serde_json::to_vec(&self).map_err(|fault| {
            Error::new(ErrorKind::Store, format!("its record cannot be written: {fault}"))
        })?;
        let log = Edit::Replace(vec![Entry::new(KIND, VERSION, true, data)]);
        store.write(key, Write::new(expect).log(log)).await.map(drop)
    }

    /// All that counts against the cap.
    pub(super) fn taken(&self) -> u64 {
        self.holders.values().map(|holder| holder.taken).fold(self.closed, u64::saturating_add)
    }

    /// What living processes have taken and may yet give back.
    pub(super) fn held(&self) -> u64 {
        let living = self.holders.values().filter(|holder| !holder.is_silent_for(PRESUMED_DEAD));
        living.map(|holder| holder.taken.saturating_sub(holder.spent)).fold(0, u64::saturating_add)
    }
}
