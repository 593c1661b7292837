//! This process's share of one account: it takes blocks from the store and gives back their rest.
//!
//! The cap holds because the local account may spend only what the record lists for it. The local
//! limit is lowered before a write that gives back, and raised only after a write that takes has
//! succeeded. So a write whose outcome is unknown is safe either way, and the next one mends it.

use std::{sync::Arc, time::Duration, time::SystemTime};

use tokio::time::{Instant, sleep, timeout};

use super::record::{Holder, Record, Unit};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::storage::{Expect, SessionKey, SessionStore};
use crate::util::{ids, sync::lock};
use crate::wrap::account::{Account, Balance, Claim, Reservation};

/// A block is at most this fraction of what no process has taken, so blocks shrink near the cap.
const BLOCKS_IN_THE_REST: u64 = 32;
/// The longest that a call waits for other processes to give back. It is above [`IDLE`].
const PATIENCE: Duration = Duration::from_secs(15);
/// How long a share is unused before all of its rest goes back.
pub(super) const IDLE: Duration = Duration::from_secs(10);
/// How often a share in use reports its spend, which also shows that its process is alive.
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
/// The limit on one exchange with the store, lost races included.
const STORE_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// What all accounts of a shared budget have in common.
pub(super) struct Terms {
    pub(super) store: Arc<dyn SessionStore>,
    pub(super) name: String,
    pub(super) cap: u64,
    pub(super) unit: Unit,
}

pub(super) struct Share {
    terms: Arc<Terms>,
    pub(super) key: SessionKey,
    /// This share's name among the record's holders.
    id: String,
    pub(super) account: Arc<Account>,
    /// Locked for a whole exchange with the store.
    state: tokio::sync::Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The part of the local account's totals that the record has in `closed`.
    closed: u64,
    /// Whether the record may list this share.
    may_be_listed: bool,
    /// The local spend as of the last write, and the time of that write.
    reported: u64,
    reported_at: Option<Instant>,
    /// What no process had taken at the last exchange.
    free: u64,
    failure: Option<(Instant, Error)>,
}

/// An account as all processes have left it.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    /// What this process can reserve at once.
    pub(super) available: u64,
    /// What this process's calls in flight have reserved.
    reserved: u64,
    /// What other living processes have taken and not yet reported as spent.
    pub(super) held_elsewhere: u64,
    /// What has been reported as spent, or was forfeited.
    pub(super) spent: u64,
}

impl Standing {
    /// What `claim` should get, now or after a wait. As in one process, only spending lowers it.
    fn amount_for(self, claim: Claim, waits_for_others: bool) -> Option<u64> {
        let here = self.available.saturating_add(self.reserved);
        let anywhere = here.saturating_add(if waits_for_others { self.held_elsewhere } else { 0 });
        let wanted = claim.most.min(anywhere);
        // Waiting for other processes is not worth a reply that could be a little longer.
        let amount = if here >= claim.least.max(wanted / 2) { wanted.min(here) } else { wanted };
        (amount >= claim.least).then_some(amount)
    }
}

/// What an exchange leaves this process, beyond what it has spent and reserved.
#[derive(Clone, Copy)]
enum Goal {
    /// Enough for a claim and a block if the claim fits, and otherwise nothing.
    Cover { claim: Claim, waits_for_others: bool },
    /// What it has.
    Keep,
    /// Nothing.
    GiveBack,
}

impl Share {
    pub(super) fn new(terms: Arc<Terms>, key: SessionKey) -> Self {
        let account = Arc::new(Account::new(0));
        Self { terms, key, id: ids::ulid(), account, state: Default::default() }
    }

    /// Waits in line for a reservation. The inner error is the standing that refused the claim.
    pub(super) async fn reserve(
        self: Arc<Self>,
        claim: Claim,
        arrived: Instant,
    ) -> Result<Result<Reservation, Standing>> {
        let _next_in_line = self.account.line.lock().await;
        let mut pause = FIRST_PAUSE;
        loop {
            let settled = self.account.on_settle.notified();
            if let Some(reservation) = self.account.try_reserve(claim.most) {
                return Ok(Ok(reservation));
            }
            let mut state = self.state.lock().await;
            // The calls that waited behind a failed exchange share its error, and not its delay.
            if let Some((_, error)) = state.failure.as_ref().filter(|(at, _)| *at > arrived) {
                return Err(error.clone());
            }
            let waits_for_others = arrived.elapsed() < PATIENCE;
            let standing =
                self.exchange(&mut state, Goal::Cover { claim, waits_for_others }).await?;
            let Some(amount) = standing.amount_for(claim, waits_for_others) else {
                return Ok(Err(standing));
            };
            if let Some(reservation) = self.account.try_reserve(amount) {
                return Ok(Ok(reservation));
            }
            drop(state);
            let _ = timeout(next_pause(&mut pause), settled).await;
        }
    }

    /// Gives back all that is neither spent nor reserved.
    pub(super) async fn give_back(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        let balance = self.account.balance();
        if state.may_be_listed || balance.spare() > 0 || balance.spent > state.reported {
            self.exchange(&mut state, Goal::GiveBack).await?;
        }
        Ok(())
    }

    /// Gives back early if others may be short, reports an overrun, or else reports when it is due.
    pub(super) async fn keep_up(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        let balance = self.account.balance();
        if balance.spare() > state.free || balance.used() > balance.cap {
            self.exchange(&mut state, Goal::GiveBack).await?;
        } else if state.may_be_listed && state.is_report_due() {
            self.exchange(&mut state, Goal::Keep).await?;
        }
        Ok(())
    }

    /// Reads the account, and writes nothing.
    pub(super) async fn standing(&self) -> Result<Standing> {
        let mut state = self.state.lock().await;
        let (others, _) = self.limited(self.read_others(&mut state)).await?;
        Ok(self.standing_in(&others, &state, self.account.balance()))
    }

    async fn exchange(&self, state: &mut State, goal: Goal) -> Result<Standing> {
        let attempts = async {
            let mut pause = FIRST_PAUSE;
            loop {
                match self.try_exchange(state, goal).await {
                    Err(error) if error.kind() == ErrorKind::Conflict => {}
                    outcome => return outcome,
                }
                sleep(next_pause(&mut pause)).await;
            }
        };
        let outcome = self.limited(attempts).await;
        state.failure = outcome.as_ref().err().map(|error| (Instant::now(), error.clone()));
        outcome
    }

    async fn try_exchange(&self, state: &mut State, goal: Goal) -> Result<Standing> {
        let (mut record, expect) = self.read_others(state).await?;
        let (standing, before, spare) = {
            let mut balance = lock(&self.account.balance);
            let before = *balance;
            let standing = self.standing_in(&record, state, before);
            let spare = state.spare_for(goal, standing, before);
            balance.cap = before.cap.min(before.used().saturating_add(spare)).max(state.closed);
            (standing, before, spare)
        };
        let cap = before.used().saturating_add(spare).max(state.closed);
        state.free = standing.available.saturating_sub(spare);
        // A call that only looks whether it fits yet has nothing to write.
        let is_unchanged = cap == before.cap && before.spent == state.reported;
        if is_unchanged && matches!(goal, Goal::Cover { .. }) {
            return Ok(standing);
        }
        let (taken, spent) = (cap - state.closed, before.spent.saturating_sub(state.closed));
        let stays_listed = taken > spent;
        if stays_listed {
            let holder = Holder { taken, spent, written_at: SystemTime::now() };
            record.holders.insert(self.id.clone(), holder);
        } else {
            record.closed = record.closed.saturating_add(spent);
        }
        state.may_be_listed = true;
        record.write(&*self.terms.store, &self.key, expect).await?;
        lock(&self.account.balance).cap = cap;
        state.may_be_listed = stays_listed;
        (state.reported, state.reported_at) = (before.spent, Some(Instant::now()));
        Ok(standing)
    }

    /// Reads the record, and takes this share out of it.
    async fn read_others(&self, state: &mut State) -> Result<(Record, Expect)> {
        let Terms { store, unit, .. } = &*self.terms;
        let (mut record, expect) = Record::read(&**store, &self.key, *unit).await?;
        // A share leaves the list only by being added to `closed`, by its own write or another's.
        if record.holders.remove(&self.id).is_none() {
            let mut balance = lock(&self.account.balance);
            balance.cap = balance.cap.min(balance.used());
            state.closed = balance.cap;
        }
        Ok((record, expect))
    }

    fn standing_in(&self, others: &Record, state: &State, balance: Balance) -> Standing {
        let ours = self.terms.cap.saturating_sub(others.taken()).saturating_add(state.closed);
        let unspent = ours.saturating_sub(balance.spent);
        let held_elsewhere = others.held();
        let spent_here = balance.spent.saturating_sub(state.closed);
        Standing {
            available: unspent.saturating_sub(balance.reserved),
            reserved: balance.reserved.min(unspent),
            held_elsewhere,
            spent: others.taken().saturating_sub(held_elsewhere).saturating_add(spent_here),
        }
    }

    /// Limits the time that the store may take, and names the budget in its errors.
    async fn limited<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| Err(Error::new(ErrorKind::Store, "its store did not answer in 30 seconds"));
        timeout(STORE_TIMEOUT, work).await.unwrap_or_else(late).map_err(|error| {
            let (name, cause) = (&self.terms.name, error.message());
            let message = format!("the shared budget `{name}` cannot be used: {cause}");
            Error::new(error.kind(), message).with_source(error)
        })
    }
}

impl State {
    fn spare_for(&self, goal: Goal, standing: Standing, balance: Balance) -> u64 {
        let (claim, waits_for_others) = match goal {
            Goal::Cover { claim, waits_for_others } => (claim, waits_for_others),
            Goal::Keep => return balance.spare().min(standing.available),
            Goal::GiveBack => return 0,
        };
        let amount = standing.amount_for(claim, waits_for_others);
        let Some(amount) = amount.filter(|amount| *amount <= standing.available) else { return 0 };
        // Blocks grow with use, so a quiet process holds little and a busy one seldom writes.
        let recent = balance.spent.saturating_sub(self.reported);
        let wanted = amount.max(balance.reserved).max(recent.saturating_mul(2));
        amount + wanted.min((standing.available - amount) / BLOCKS_IN_THE_REST)
    }

    fn is_report_due(&self) -> bool {
        self.reported_at.is_none_or(|at| at.elapsed() >= REPORT_INTERVAL)
    }
}

/// A growing pause of random length, so that processes which met do not meet again.
fn next_pause(pause: &mut Duration) -> Duration {
    *pause = (*pause * 2).min(LONGEST_PAUSE);
    pause.mul_f64(0.5 + (ids::random() % 500) as f64 / 1000.0)
}
