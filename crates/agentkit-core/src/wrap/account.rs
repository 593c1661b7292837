//! A budget's balance, and the line of calls that wait for a share of it.

use std::{sync::Arc, sync::Mutex, time::Duration};

use futures::FutureExt;
use tokio::{sync::Notify, sync::oneshot, task::JoinSet, task::coop::unconstrained};

use crate::util::sync::lock;

/// How long a waiting call has to take its reservation. After that its stream is evidently not
/// being polled, so the reservation goes back and the call joins the end of the line when it is.
const PICKUP_TIME: Duration = Duration::from_secs(1);

/// All amounts are in the budget's units.
pub(super) struct Account {
    pub(super) cap: u64,
    balance: Mutex<Balance>,
    /// Held by the call that is next. Tokio's mutex is fair, so calls go in order of arrival, and
    /// a settlement wakes only one of them.
    line: tokio::sync::Mutex<()>,
    on_settle: Notify,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Balance {
    pub(super) spent: u64,
    pub(super) reserved: u64,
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
        let (balance, line, on_settle) = Default::default();
        Self { cap, balance, line, on_settle }
    }

    pub(super) fn balance(&self) -> Balance {
        *lock(&self.balance)
    }

    /// Waits for earlier claims, and then for the reservations that keep this one from fitting.
    pub(super) async fn reserve(self: &Arc<Self>, claim: Claim) -> Result<Reservation, Unspent> {
        loop {
            self.amount_for(claim, self.balance())?;
            // The first poll takes the place in the line, before any task could overtake it.
            let mut wait = Box::pin(unconstrained(self.clone().wait_in_line(claim)));
            if let Some(outcome) = wait.as_mut().now_or_never() {
                return outcome;
            }
            // A task does the waiting, since a stream that is not polled would block the line.
            let (slot, mut task) = (Arc::new(Mutex::new(None)), JoinSet::new());
            let (announce, offered) = oneshot::channel();
            let weak_slot = Arc::downgrade(&slot);
            task.spawn(async move {
                let offer = |outcome| weak_slot.upgrade().map(|place| *lock(&place) = outcome);
                offer(Some(wait.await));
                let _ = announce.send(());
                tokio::time::sleep(PICKUP_TIME).await;
                offer(None);
            });
            let _ = offered.await;
            if let Some(outcome) = lock(&slot).take() {
                return outcome;
            }
        }
    }

    async fn wait_in_line(self: Arc<Self>, claim: Claim) -> Result<Reservation, Unspent> {
        let _next_in_line = self.line.lock().await;
        loop {
            let settled = self.on_settle.notified();
            if let Some(amount) = self.try_reserve(claim)? {
                return Ok(Reservation { account: self.clone(), amount, charge: 0 });
            }
            settled.await;
        }
    }

    /// `None` if the claim would fit but for other calls' reservations.
    fn try_reserve(&self, claim: Claim) -> Result<Option<u64>, Unspent> {
        let mut balance = lock(&self.balance);
        let amount = self.amount_for(claim, *balance)?;
        if amount > self.cap.saturating_sub(balance.spent).saturating_sub(balance.reserved) {
            return Ok(None);
        }
        balance.reserved += amount;
        Ok(Some(amount))
    }

    /// Only spending lowers a claim. Other calls' reservations mostly come back, so it waits for them.
    fn amount_for(&self, claim: Claim, balance: Balance) -> Result<u64, Unspent> {
        let unspent = self.cap.saturating_sub(balance.spent);
        if unspent < claim.least { Err(Unspent(unspent)) } else { Ok(claim.most.min(unspent)) }
    }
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
