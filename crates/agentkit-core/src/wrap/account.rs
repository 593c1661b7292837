//! A budget's balance, and the line of calls that wait for a share of it.

use std::{sync::Arc, sync::Mutex, time::Duration};

use tokio::sync::Notify;

use super::gate::wait_in_task;
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::provider::{MAX_BATCHED_WAIT, ProviderInfo};
use crate::util::sync::lock;

/// The longest wait for other calls' reservations. It equals the default limit of a model call.
const MAX_WAIT: Duration = Duration::from_secs(3600);

/// All amounts are in the budget's units.
pub(super) struct Account {
    pub(super) balance: Mutex<Balance>,
    /// Held by the call that is next. Tokio's mutex is fair, so calls go in order of arrival, and
    /// a settlement wakes only one of them.
    pub(super) line: tokio::sync::Mutex<()>,
    pub(super) on_settle: Notify,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Balance {
    /// The most that may be spent. In a shared budget, it is what this process has taken so far.
    pub(super) cap: u64,
    pub(super) spent: u64,
    pub(super) reserved: u64,
}

impl Balance {
    /// What is spent or reserved.
    pub(super) fn used(self) -> u64 {
        self.spent.saturating_add(self.reserved)
    }

    pub(super) fn spare(self) -> u64 {
        self.cap.saturating_sub(self.used())
    }
}

/// What an attempt asks for: `most`, or all that is unspent if that is at least `least`.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) least: u64,
    pub(super) most: u64,
}

/// A claim cannot be met, because only this much of the cap is unspent.
pub(super) struct Unspent(pub(super) u64);

/// A share of the cap. Dropping it gives back `amount` and spends `charge`.
pub(super) struct Reservation {
    account: Arc<Account>,
    pub(super) amount: u64,
    pub(super) charge: u64,
}

impl Account {
    pub(super) fn new(cap: u64) -> Self {
        let (line, on_settle) = Default::default();
        Self { balance: Mutex::new(Balance { cap, ..Balance::default() }), line, on_settle }
    }

    pub(super) fn balance(&self) -> Balance {
        *lock(&self.balance)
    }

    /// Waits for earlier claims, and then for the reservations that keep this one from fitting.
    pub(super) async fn reserve(self: &Arc<Self>, claim: Claim) -> Result<Reservation, Unspent> {
        self.amount_for(claim)?;
        wait_in_task(|| self.clone().wait_in_line(claim)).await
    }

    async fn wait_in_line(self: Arc<Self>, claim: Claim) -> Result<Reservation, Unspent> {
        let _next_in_line = self.line.lock().await;
        loop {
            let settled = self.on_settle.notified();
            if let Some(reservation) = self.try_reserve(self.amount_for(claim)?) {
                return Ok(reservation);
            }
            settled.await;
        }
    }

    /// `None` if `amount` does not fit beside what is spent and reserved.
    pub(super) fn try_reserve(self: &Arc<Self>, amount: u64) -> Option<Reservation> {
        let mut balance = lock(&self.balance);
        if amount > balance.spare() {
            return None;
        }
        balance.reserved += amount;
        Some(Reservation { account: self.clone(), amount, charge: 0 })
    }

    /// Only spending lowers a claim. Other calls' reservations mostly come back, so it waits for them.
    fn amount_for(&self, claim: Claim) -> Result<u64, Unspent> {
        let Balance { cap, spent, .. } = self.balance();
        let unspent = cap.saturating_sub(spent);
        if unspent < claim.least { Err(Unspent(unspent)) } else { Ok(claim.most.min(unspent)) }
    }
}

pub(super) async fn within_max_wait<T>(
    to: &ProviderInfo,
    wait: impl Future<Output = T>,
) -> Result<T> {
    let (limit, shown) =
        if to.is_batched { (MAX_BATCHED_WAIT, "30 days") } else { (MAX_WAIT, "an hour") };
    tokio::time::timeout(limit, wait).await.map_err(|_| {
        let message = format!("other calls have kept the rest of the budget reserved for {shown}");
        Error::new(ErrorKind::BudgetExceeded, message).with_retryable(true)
    })
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut balance = lock(&self.account.balance);
        balance.reserved -= self.amount;
        balance.spent = balance.spent.saturating_add(self.charge);
        drop(balance);
        self.account.on_settle.notify_waiters();
    }
}
