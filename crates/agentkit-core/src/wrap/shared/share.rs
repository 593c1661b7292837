//! This process's share of one account: it takes blocks from the store and gives back their rest.
//!
//! The cap holds because the local account may spend only what the record lists for it. The local
//! limit is lowered before a write that gives back, and raised only after a write that takes has
//! succeeded. So a write whose outcome is unknown is safe either way, and the next one mends it.

use std::time::{Duration, SystemTime};
use std::{collections::HashMap, mem, panic::AssertUnwindSafe, sync::Arc, sync::Mutex};

use futures::{FutureExt, future::BoxFuture};
use tokio::{task::JoinHandle, time::Instant, time::sleep, time::timeout};

use super::record::{Holder, Receipt, Record, Unit};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::persist::side;
use crate::storage::{SessionKey, SessionStore, Snapshot};
use crate::util::{ids, sync::lock, text::panic_message};
use crate::wrap::account::{Account, Balance, Claim, Reservation};

/// A block is at most this fraction of what no process has taken, so blocks shrink near the cap.
const BLOCKS_IN_THE_REST: u64 = 32;
/// The longest that a call waits for other processes to give back.
const PATIENCE: Duration = Duration::from_secs(15);
/// The longest that a reply waits for its account's settlement, which then goes on without it.
const SETTLEMENT_WAIT: Duration = Duration::from_secs(5);
/// The delay between a settlement and its upkeep, in which the next call can reuse what came back.
const UPKEEP_DELAY: Duration = Duration::from_millis(100);
/// The longest time between two upkeeps.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(10);
/// How long an idle share keeps trying to reach the store before its rest is forfeited.
const GIVE_UP: Duration = Duration::from_secs(3600);
/// How often a share in use reports its spend, which also shows that its process is alive.
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
/// The limit on one sync with the store, lost races included.
const STORE_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Gives the cap of the account with this name, if it has one of its own.
type LookUp = dyn Fn(String) -> BoxFuture<'static, Result<Option<u64>>> + Send + Sync;

/// What all accounts of a shared budget have in common.
#[derive(Clone)]
pub(super) struct Settings {
    pub(super) store: Arc<dyn SessionStore>,
    pub(super) name: String,
    pub(super) cap: u64,
    pub(super) look_up: Option<Arc<LookUp>>,
    pub(super) unit: Unit,
}

pub(super) struct Share {
    settings: Arc<Settings>,
    pub(super) key: SessionKey,
    /// This share's name among the record's holders.
    pub(super) id: String,
    account: Arc<Account>,
    /// The receipts that wait to be redeemed in one write, each with its call's cost.
    collected: Mutex<Vec<(Receipt, u64)>>,
    /// Locked for a whole sync with the store.
    state: tokio::sync::Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The account's own cap, as it was last looked up.
    cap: Option<u64>,
    /// The part of the local account's totals that the record has in `closed`.
    closed: u64,
    /// Whether the record may list this share.
    may_be_listed: bool,
    /// The local spend as of the last write, and the time of that write.
    reported: u64,
    reported_at: Option<Instant>,
    /// What was spent between the last two writes.
    pace: u64,
    /// What no process had taken at the last sync.
    free: u64,
    failure: Option<(Instant, Error)>,
}

/// An account as all processes have left it.
#[derive(Clone, Copy, Default)]
pub(super) struct AccountSnapshot {
    pub(super) cap: u64,
    /// What this process can reserve at once.
    pub(super) available: u64,
    /// What this process's calls in flight have reserved.
    reserved: u64,
    /// What other living processes have taken and not yet reported as spent, within the cap.
    pub(super) held_elsewhere: u64,
    /// What has been reported as spent, or was forfeited.
    pub(super) spent: u64,
}

impl AccountSnapshot {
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

/// What a sync leaves this process, beyond what it has spent and reserved.
#[derive(Clone, Copy)]
enum BalanceTarget {
    /// Enough for a claim and a block if the claim fits, and otherwise nothing.
    Cover { claim: Claim, waits_for_others: bool },
    /// Nothing.
    GiveBack,
}

impl Share {
    fn new(settings: Arc<Settings>, key: SessionKey) -> Self {
        let account = Arc::new(Account::new(0));
        let (collected, state) = Default::default();
        Self { settings, key, id: ids::ulid(), account, collected, state }
    }

    /// Waits in line for a reservation. The inner error is the snapshot that refused the claim.
    pub(super) async fn reserve(
        self: Arc<Self>,
        claim: Claim,
        arrived: Instant,
    ) -> Result<Result<Reservation, AccountSnapshot>> {
        let _next_in_line = self.account.line.lock().await;
        let mut pause = FIRST_PAUSE;
        loop {
            let settled = self.account.on_settle.notified();
            if let Some(reservation) = self.account.try_reserve(claim.most) {
                return Ok(Ok(reservation));
            }
            let mut state = self.state.lock().await;
            // The calls that waited behind a failed sync share its error, and not its delay.
            if let Some((_, error)) = state.failure.as_ref().filter(|(at, _)| *at > arrived) {
                return Err(error.clone());
            }
            self.look_up_cap(&mut state).await?;
            let waits_for_others = arrived.elapsed() < PATIENCE;
            let snapshot = self
                .sync_with_store(&mut state, BalanceTarget::Cover { claim, waits_for_others })
                .await?;
            let Some(amount) = snapshot.amount_for(claim, waits_for_others) else {
                return Ok(Err(snapshot));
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
            self.sync_with_store(&mut state, BalanceTarget::GiveBack).await?;
        }
        Ok(())
    }

    /// Gives back all if no call is left, since the process may end as soon as this returns.
    pub(super) async fn settle_if_idle(self: Arc<Self>) {
        if self.account.balance().reserved == 0 && self.account.line.try_lock().is_ok() {
            finish_in_task(async move { self.give_back().await }).await;
        }
    }

    /// Gives back early if others may be short, after an overrun, and when a report is due.
    async fn keep_up(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        let balance = self.account.balance();
        let is_report_due = state.reported_at.is_none_or(|at| at.elapsed() >= REPORT_INTERVAL);
        if balance.spare() > state.free
            || balance.used() > balance.cap
            || (state.may_be_listed && is_report_due)
        {
            self.sync_with_store(&mut state, BalanceTarget::GiveBack).await?;
        }
        Ok(())
    }

    /// Reads the account, and writes nothing.
    pub(super) async fn snapshot(&self) -> Result<AccountSnapshot> {
        let mut state = self.state.lock().await;
        self.look_up_cap(&mut state).await?;
        let read = async {
            let stored = side::read(&*self.settings.store, &self.key, None).await?;
            self.others_in(stored.as_ref(), &mut state)
        };
        let others = self.limited(read).await?;
        Ok(self.snapshot_of(&others, &state, self.account.balance()))
    }

    /// Changes the account's record, and leaves this share's part as it is.
    pub(super) async fn amend(&self, change: impl Fn(&mut Record)) -> Result<()> {
        let update = side::update(&*self.settings.store, &self.key, None, |stored| {
            let mut record = Record::parse(stored.as_ref(), self.settings.unit)?;
            change(&mut record);
            record.into_edits().map(Some)
        });
        self.limited(update).await.map(drop)
    }

    /// A batch's results come all at once, so those that wait together share a write.
    pub(super) async fn redeem(&self, receipt: Receipt, cost: u64) -> Result<()> {
        lock(&self.collected).push((receipt, cost));
        let _one_at_a_time = self.state.lock().await;
        let all = mem::take(&mut *lock(&self.collected));
        if all.is_empty() {
            return Ok(());
        }
        self.amend(|record| all.iter().for_each(|(receipt, cost)| record.redeem(receipt, *cost)))
            .await
    }

    async fn sync_with_store(
        &self,
        state: &mut State,
        target: BalanceTarget,
    ) -> Result<AccountSnapshot> {
        let (mut snapshot, mut after, mut stays_listed) = Default::default();
        let update = side::update(&*self.settings.store, &self.key, None, |stored| {
            let mut record = self.others_in(stored.as_ref(), state)?;
            let mut balance = lock(&self.account.balance);
            let before = *balance;
            snapshot = self.snapshot_of(&record, state, before);
            let spare = state.spare_for(target, snapshot, before);
            after =
                Balance { cap: before.used().saturating_add(spare).max(state.closed), ..before };
            balance.cap = before.cap.min(after.cap).max(state.closed);
            drop(balance);
            state.free = snapshot.available.saturating_sub(spare);
            // A call that only looks whether it fits yet has nothing to write.
            let is_unchanged = after.cap == before.cap && before.spent == state.reported;
            if is_unchanged && matches!(target, BalanceTarget::Cover { .. }) {
                return Ok(None);
            }
            let (taken, spent) =
                (after.cap - state.closed, after.spent.saturating_sub(state.closed));
            stays_listed = taken > spent;
            if stays_listed {
                let holder = Holder { taken, spent, written_at: SystemTime::now() };
                record.holders.insert(self.id.clone(), holder);
            } else {
                record.closed = record.closed.saturating_add(spent);
            }
            state.may_be_listed = true;
            record.into_edits().map(Some)
        });
        let written = self.limited(update).await;
        state.failure = written.as_ref().err().map(|error| (Instant::now(), error.clone()));
        if written?.is_some() {
            lock(&self.account.balance).cap = after.cap;
            state.may_be_listed = stays_listed;
            state.pace = after.spent.saturating_sub(state.reported);
            (state.reported, state.reported_at) = (after.spent, Some(Instant::now()));
        }
        Ok(snapshot)
    }

    async fn look_up_cap(&self, state: &mut State) -> Result<()> {
        // An account's id is its period, and then any name.
        let named = self.settings.look_up.as_ref().zip(self.key.session_id.split_once(':'));
        let Some((look_up, (_, account))) = named else { return Ok(()) };
        let asked = AssertUnwindSafe(look_up(account.to_owned())).catch_unwind();
        let cause = match timeout(STORE_TIMEOUT, asked).await {
            Ok(Ok(Ok(cap))) => {
                state.cap = cap;
                return Ok(());
            }
            Ok(Ok(Err(error))) => error,
            Ok(Err(panic)) => Error::hook(format!("it panicked: {}", panic_message(&*panic))),
            Err(_) => Error::new(ErrorKind::Timeout, "it took over 30 seconds"),
        };
        let name = &self.settings.name;
        let message = format!("the look-up of the cap of {account:?} in `{name}` failed: {cause}");
        let error =
            Error::new(ErrorKind::Hook, message).with_retryable(cause.kind() != ErrorKind::Config);
        Err(state.failure.insert((Instant::now(), error.with_source(cause))).1.clone())
    }

    /// The stored record, with this share taken out of it.
    fn others_in(&self, stored: Option<&Snapshot>, state: &mut State) -> Result<Record> {
        let mut record = Record::parse(stored, self.settings.unit)?;
        // A share leaves the list only by being added to `closed`, by its own write or another's.
        if record.holders.remove(&self.id).is_none() {
            let mut balance = lock(&self.account.balance);
            balance.cap = balance.cap.min(balance.used());
            state.closed = balance.cap;
        }
        Ok(record)
    }

    fn snapshot_of(&self, others: &Record, state: &State, balance: Balance) -> AccountSnapshot {
        let cap = state.cap.unwrap_or(self.settings.cap);
        let credited = cap.saturating_add(others.credited);
        let ours = credited.saturating_sub(others.taken()).saturating_add(state.closed);
        let unspent = ours.saturating_sub(balance.spent);
        let held_elsewhere = others.held();
        let spent_here = balance.spent.saturating_sub(state.closed);
        let spent = others.taken().saturating_sub(held_elsewhere).saturating_add(spent_here);
        // What others give back first makes up for an overrun, so no call waits for that part.
        let overrun = others.taken().saturating_add(spent_here).saturating_sub(credited);
        AccountSnapshot {
            cap,
            available: unspent.saturating_sub(balance.reserved),
            reserved: balance.reserved.min(unspent),
            held_elsewhere: held_elsewhere.saturating_sub(overrun),
            spent: spent.saturating_sub(others.credited),
        }
    }

    /// Limits the time that the store may take, and names the budget in its errors.
    async fn limited<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| Err(Error::new(ErrorKind::Store, "its store did not answer in 30 seconds"));
        timeout(STORE_TIMEOUT, work).await.unwrap_or_else(late).map_err(|error| {
            let (name, cause) = (&self.settings.name, error.message());
            let message = format!("the shared budget `{name}` cannot be used: {cause}");
            // To a turn's caller, `Conflict` would mean that the session had changed.
            let kind = Some(error.kind()).filter(|kind| *kind != ErrorKind::Conflict);
            Error::new(kind.unwrap_or(ErrorKind::Store), message).with_source(error)
        })
    }
}

impl State {
    fn spare_for(&self, target: BalanceTarget, snapshot: AccountSnapshot, balance: Balance) -> u64 {
        let BalanceTarget::Cover { claim, waits_for_others } = target else { return 0 };
        let amount = snapshot.amount_for(claim, waits_for_others);
        let Some(amount) = amount.filter(|amount| *amount <= snapshot.available) else { return 0 };
        // Blocks grow with use, so a quiet process holds little and a busy one seldom writes.
        let recent = balance.spent.saturating_sub(self.reported).max(self.pace);
        let wanted = balance.reserved.max(recent.saturating_mul(2));
        amount + wanted.min((snapshot.available - amount) / BLOCKS_IN_THE_REST)
    }
}

/// A growing pause of random length, so that processes which met do not meet again.
fn next_pause(pause: &mut Duration) -> Duration {
    *pause = (*pause * 2).min(LONGEST_PAUSE);
    pause.mul_f64(0.5 + (ids::random() % 500) as f64 / 1000.0)
}

/// Lets `work` end without further polls, and waits for it only a while, since a reply is held up.
pub(super) async fn finish_in_task(work: impl Future<Output = Result<()>> + Send + 'static) {
    let task = tokio::spawn(async { warn_if_failed(work.await) });
    let _ = timeout(SETTLEMENT_WAIT, task).await;
}

/// Returns whether it succeeded.
pub(super) fn warn_if_failed<T>(outcome: Result<T>) -> bool {
    let warn =
        |error: &Error| tracing::warn!(%error, "a shared budget could not write to its store");
    outcome.inspect_err(warn).is_ok()
}

/// The shares that a process has open, each with a task that looks after it until it is idle.
pub(super) struct OpenShares {
    pub(super) settings: Arc<Settings>,
    shares: Mutex<HashMap<SessionKey, OpenShare>>,
}

struct OpenShare {
    share: Arc<Share>,
    keeper: JoinHandle<()>,
}

impl OpenShares {
    pub(super) fn new(settings: Settings) -> Self {
        Self { settings: Arc::new(settings), shares: Mutex::default() }
    }

    pub(super) fn open(self: &Arc<Self>, key: &SessionKey) -> Arc<Share> {
        let mut shares = lock(&self.shares);
        let share = match shares.get(key) {
            Some(open) if !open.keeper.is_finished() => return open.share.clone(),
            // The runtime that ran its task has ended.
            Some(open) => open.share.clone(),
            None => Arc::new(Share::new(self.settings.clone(), key.clone())),
        };
        let keeper = tokio::spawn(self.clone().keep(share.clone()));
        shares.insert(key.clone(), OpenShare { share: share.clone(), keeper });
        share
    }

    /// The open share, or an empty one that serves for reading.
    pub(super) fn peek(&self, key: SessionKey) -> Arc<Share> {
        let open = lock(&self.shares).get(&key).map(|open| open.share.clone());
        open.unwrap_or_else(|| Arc::new(Share::new(self.settings.clone(), key)))
    }

    pub(super) fn all(&self) -> Vec<Arc<Share>> {
        lock(&self.shares).values().map(|open| open.share.clone()).collect()
    }

    async fn keep(self: Arc<Self>, share: Arc<Share>) {
        let mut last_used = Instant::now();
        loop {
            sleep(UPKEEP_DELAY).await;
            let settled = share.account.on_settle.notified();
            let (is_idle, spent) = (!is_in_use(&share), share.account.balance().spent);
            if !is_idle {
                last_used = Instant::now();
            }
            let outcome = if is_idle { share.give_back().await } else { share.keep_up().await };
            let is_written = warn_if_failed(outcome);
            // A call may have come and gone during the write.
            let is_settled = || {
                let balance = share.account.balance();
                is_written && balance.spent == spent && balance.spare() == 0
            };
            if is_idle && self.close_if(&share, || is_settled() || last_used.elapsed() > GIVE_UP) {
                return;
            }
            let _ = timeout(UPKEEP_INTERVAL, settled).await;
        }
    }

    /// Forgets a share that is not in use. No call can open it while `is_done` is asked.
    fn close_if(&self, share: &Arc<Share>, is_done: impl Fn() -> bool) -> bool {
        let mut shares = lock(&self.shares);
        !is_in_use(share) && is_done() && shares.remove(&share.key).is_some()
    }
}

/// Whether a call waits for the share, or holds a reservation. The list and the task own the share
/// too, and the share owns the account.
fn is_in_use(share: &Arc<Share>) -> bool {
    Arc::strong_count(share) > 2 || Arc::strong_count(&share.account) > 1
}
