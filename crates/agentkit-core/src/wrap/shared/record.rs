//! The stored records of a shared budget. Their layout is a promise, like a session's.

use std::{collections::BTreeMap, time::Duration, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::persist::format::{Lane, kinds};
use crate::storage::{Edit, Snapshot};

/// A holder that has not written for this long is taken to have died, and its block counts as spent.
const PRESUMED_DEAD: Duration = Duration::from_secs(150);
/// A holder that has not written for this long is merged into `closed`, so the record stays small.
const FORGOTTEN: Duration = Duration::from_secs(24 * 3600);

/// The one entry of a record's log.
#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum BudgetEntry {
    Account(Record),
    Receipt(Receipt),
}

kinds!(BudgetEntry, "budget", {
    Account: "budget", 1, REQUIRED;
    Receipt: "budget_receipt", 1, REQUIRED;
});

impl BudgetEntry {
    pub(super) fn of(stored: Option<&Snapshot>) -> Result<Option<Self>> {
        let entry = stored.and_then(|stored| stored.log.first());
        entry.map_or(Ok(None), |entry| Self::from_entry(entry, 0))
    }

    pub(super) fn to_edit(&self) -> Result<Edit> {
        Ok(Edit::Replace(vec![self.to_entry()?]))
    }
}

/// What an account counts for a batched call whose result has not been collected.
#[derive(Serialize, Deserialize)]
pub(super) struct Receipt {
    /// The session id of the account's record.
    pub(super) account: String,
    pub(super) holder: String,
    pub(super) amount: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Unit {
    Tokens,
    /// Billionths of the prices' currency.
    Money,
}

/// One account.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    unit: Unit,
    /// What was spent or forfeited by holders that are no longer listed.
    pub(super) closed: u64,
    pub(super) holders: BTreeMap<String, Holder>,
    /// What was given back after it had been counted.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) credited: u64,
}

fn is_zero(amount: &u64) -> bool {
    *amount == 0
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
    pub(super) fn parse(stored: Option<&Snapshot>, unit: Unit) -> Result<Self> {
        match (stored, BudgetEntry::of(stored)?) {
            (None, _) => Ok(Self { unit, closed: 0, holders: BTreeMap::new(), credited: 0 }),
            (_, Some(BudgetEntry::Account(record))) if record.unit == unit => Ok(record),
            (_, Some(BudgetEntry::Account(_))) => Err(Error::config(
                "one of its users counts tokens and another money; give them different names",
            )),
            _ => Err(Error::new(ErrorKind::Store, "its record is damaged: it has no account")),
        }
    }

    /// The edits to log and journal that store it.
    pub(super) fn into_edits(mut self) -> Result<(Edit, Edit)> {
        let forgotten = self.holders.extract_if(.., |_, holder| holder.is_silent_for(FORGOTTEN));
        self.closed =
            forgotten.map(|(_, holder)| holder.taken).fold(self.closed, u64::saturating_add);
        Ok((BudgetEntry::Account(self).to_edit()?, Edit::Keep))
    }

    /// Counts `cost` in place of what the receipt's holder left counted.
    pub(super) fn redeem(&mut self, receipt: &Receipt, cost: u64) {
        if let Some(holder) = self.holders.get_mut(&receipt.holder) {
            holder.spent = holder.spent.saturating_add(receipt.amount).min(holder.taken);
        }
        self.closed = self.closed.saturating_add(cost);
        self.credited = self.credited.saturating_add(receipt.amount);
    }

    /// All that counts against the cap, before credits.
    pub(super) fn taken(&self) -> u64 {
        self.holders.values().map(|holder| holder.taken).fold(self.closed, u64::saturating_add)
    }

    /// What living processes have taken and may yet give back.
    pub(super) fn held(&self) -> u64 {
        let living = self.holders.values().filter(|holder| !holder.is_silent_for(PRESUMED_DEAD));
        living.map(|holder| holder.taken.saturating_sub(holder.spent)).fold(0, u64::saturating_add)
    }
}
