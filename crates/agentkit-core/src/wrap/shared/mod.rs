//! A spending cap that holds for all processes on one store.
//!
//! A process takes blocks of the cap, so a crash forfeits a block and never overspends. Calls that overlap
//! mostly write nothing. The last one in flight gives the block back, since the process may end after it.

mod batched;
mod record;
mod share;

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use time::OffsetDateTime;
use tokio::time::Instant;

use self::share::{AccountSnapshot, OpenShares, Settings, Share};
use self::{batched::SharedGated, record::Unit};
use super::account::{self, Claim, Reservation};
use super::{
    budget::Charged, gate::Gate, gate::Gated, gate::wait_in_task, tariff::Hold, tariff::Tariff,
};
use crate::data::{billing::Attempt, error::Error, error::Result, usage::Usage};
use crate::persist::manager::check_id;
use crate::provider::{Payer, Provider, ProviderInfo, Request};
use crate::storage::{SessionKey, SessionStore};
use crate::util::clock;

/// How many accounts [`SharedBudget::release`] writes at a time.
const CONCURRENT_RELEASES: usize = 16;

/// A [`Budget`](crate::Budget) that is kept in a session store, so that its cap holds for all
/// processes together. Make it once with [`Budget::shared`](crate::Budget::shared), and clone it.
///
/// A process takes a block of the cap from the store before it spends it, and gives back the rest
/// before its last call returns. A crash forfeits a block, and never overspends. A call that needs a block
/// fails with `Store`, unsent, if the store cannot be reached.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, Budget, MemoryStore, Period, Query, QueryOptions, Usage};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> agentkit_core::Result<()> {
/// # let model = ScriptedProvider::from_fn(|_| ScriptedReply::text("Hello").usage(Usage::new(10, 5)));
/// # let store = MemoryStore::new();
/// let budget = Budget::tokens(1_000_000).shared(store, "support").per(Period::Month).per_tag("owner");
/// let agent = Agent::builder().provider(budget.wrap(model)).build()?;
///
/// let options = QueryOptions::new().max_tokens(500);
/// agent.for_owner("acme").stream(Query::new("Hi").options(options)).finish().await?;
/// assert_eq!(budget.account("acme").spent().await?, 15.0);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct SharedBudget {
    tariff: Tariff,
    shares: Arc<OpenShares>,
    period: Option<Period>,
    owner: Owner,
    since_epoch: fn() -> Duration,
}

/// A calendar period, in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Period {
    /// From midnight.
    Day,
    /// From Monday.
    Week,
    /// From the first day of the month.
    Month,
}

impl Period {
    /// Names the period that holds a time. The name is a part of stored keys, so it never changes.
    fn label(self, since_epoch: Duration) -> String {
        let at = OffsetDateTime::from_unix_timestamp(since_epoch.as_secs().cast_signed());
        let date = at.unwrap_or(OffsetDateTime::UNIX_EPOCH).date();
        let (year, month) = (date.year(), u8::from(date.month()));
        match self {
            Self::Day => format!("{year}-{month:02}-{:02}", date.day()),
            Self::Week => format!("{}-W{:02}", date.to_iso_week_date().0, date.iso_week()),
            Self::Month => format!("{year}-{month:02}"),
        }
    }
}

/// Whose account pays for a call.
#[derive(Clone, Debug)]
enum Owner {
    Everyone,
    Named(Arc<str>),
    FromTag(Arc<str>),
}

impl SharedBudget {
    pub(super) fn new(tariff: Tariff, cap: u64, store: Arc<dyn SessionStore>, name: &str) -> Self {
        let unit = if tariff.prices.is_some() { Unit::Money } else { Unit::Tokens };
        let shares = Arc::new(OpenShares::new(Settings {
            store,
            name: name.into(),
            cap,
            look_up: None,
            unit,
        }));
        let since_epoch = clock::since_epoch;
        Self { tariff, shares, period: None, owner: Owner::Everyone, since_epoch }
    }

    /// Starts again with the whole cap in each period. An attempt is charged to the period in which
    /// it asked for its reservation.
    pub fn per(self, period: Period) -> Self {
        Self { period: Some(period), ..self }
    }

    /// Gives each value of this [tag](crate::QueryOptions::tag), such as each tenant, an account
    /// with the whole cap. [`Agent::for_owner`](crate::Agent::for_owner) sets the tag `owner`. A call
    /// without the tag fails with `Config`.
    pub fn per_tag(self, tag: &str) -> Self {
        Self { owner: Owner::FromTag(tag.into()), ..self }
    }

    /// Gives each named account a cap of its own, in tokens or money, as from a table of plans. `None`
    /// stands for the budget's cap. Call this before the budget is cloned or used.
    ///
    /// It is asked whenever a process takes a block, and by [`remaining`](Self::remaining). So a new cap
    /// holds from the account's next call, or within about a minute while its calls overlap. If it fails,
    /// panics or takes over 30 seconds, the model call fails unsent.
    pub fn caps<F>(self, cap_of: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Option<f64>>> + Send + 'static,
    {
        let (cap_of, tariff) = (Arc::new(cap_of), self.tariff.clone());
        let look_up = move |account: String| {
            let (cap_of, tariff) = (cap_of.clone(), tariff.clone());
            let cap = async move {
                match cap_of(account).await? {
                    Some(cap) if !(cap.is_finite() && cap >= 0.0) => {
                        Err(Error::config(format!("a cap is finite and 0 or more, not {cap}")))
                    }
                    cap => Ok(cap.map(|cap| tariff.units(cap))),
                }
            };
            cap.boxed()
        };
        let settings =
            Settings { look_up: Some(Arc::new(look_up)), ..Settings::clone(&self.shares.settings) };
        Self { shares: Arc::new(OpenShares::new(settings)), ..self }
    }

    /// The account of this name, which is the one that [`per_tag`](Self::per_tag) uses for that
    /// value. This does no I/O, and the result shares this budget's blocks, so call it freely.
    pub fn account(&self, name: &str) -> Self {
        Self { owner: Owner::Named(name.into()), ..self.clone() }
    }

    /// A provider whose calls this budget pays for, as [`Budget::wrap`](crate::Budget::wrap) gives.
    pub fn wrap<P: Provider>(&self, provider: P) -> impl Provider + Clone + use<P> {
        let inner: Arc<dyn Provider> = Arc::new(provider);
        let gated = Arc::new(SharedGated(Gated { gate: self.clone(), inner: inner.clone() }));
        Charged { payer: Arc::new(self.clone()), inner, gated }
    }

    /// What all processes have spent or forfeited in this period, in tokens or money. The spend of
    /// another process that is busy shows up to 70 seconds late.
    ///
    /// # Errors
    /// `Store` if the store fails. `Config` after [`per_tag`](Self::per_tag), unless
    /// [`account`](Self::account) has chosen an account.
    pub async fn spent(&self) -> Result<f64> {
        Ok(self.tariff.shown(self.snapshot().await?.spent))
    }

    /// The cap, less what is spent, what calls have reserved and what other processes hold.
    ///
    /// # Errors
    /// As [`spent`](Self::spent).
    pub async fn remaining(&self) -> Result<f64> {
        Ok(self.tariff.shown(self.snapshot().await?.available))
    }

    /// Takes `amount` off this period's spend, as for a stopped call that was charged its worst case.
    /// More than is spent adds to what remains.
    ///
    /// # Errors
    /// As [`spent`](Self::spent), and `Config` for an amount that is negative or not finite. After
    /// `Store` the credit may have been made all the same, so read `spent` before you try again.
    pub async fn credit(&self, amount: f64) -> Result<()> {
        if !(amount.is_finite() && amount >= 0.0) {
            return Err(Error::config(format!("a credit is finite and 0 or more, not {amount}")));
        }
        let (share, units) = (self.shares.peek(self.key(None)?), self.tariff.units(amount));
        share.amend(|record| record.credited = record.credited.saturating_add(units)).await
    }

    /// Gives back what this process holds and no call has reserved, in every account. A call that
    /// ends does so itself, so this is for a process that drops its calls and then exits at once.
    ///
    /// # Errors
    /// `Store` if the store fails. It is safe to call again.
    pub async fn release(&self) -> Result<()> {
        let releases: Vec<_> = self
            .shares
            .all()
            .into_iter()
            .map(|share| async move { share.give_back().await })
            .collect();
        let outcomes = stream::iter(releases).buffer_unordered(CONCURRENT_RELEASES);
        outcomes.collect::<Vec<_>>().await.into_iter().collect()
    }

    async fn snapshot(&self) -> Result<AccountSnapshot> {
        self.shares.peek(self.key(None)?).snapshot().await
    }

    /// The key of the account that pays now.
    fn key(&self, request: Option<&Request>) -> Result<SessionKey> {
        let name = &self.shares.settings.name;
        let owner = match &self.owner {
            Owner::Everyone => None,
            Owner::Named(owner) => Some(&**owner),
            Owner::FromTag(tag) => {
                let value = request.and_then(|request| request.options.tags.get(&**tag));
                let advice = request.map_or("choose one with `account`", |_| "set that tag");
                Some(value.map(String::as_str).ok_or_else(|| {
                    Error::config(format!(
                        "the shared budget `{name}` has an account for each `{tag}`; {advice}"
                    ))
                })?)
            }
        };
        let mut account = self.period.map_or("all".into(), |p| p.label((self.since_epoch)()));
        if let Some(owner) = owner {
            check_id("budget owner's", owner)?;
            account = format!("{account}:{owner}");
        }
        let key = SessionKey::new(format!("agentkit:budget:{name}"), account);
        check_id("shared budget's", &key.agent_id)?;
        check_id("budget period and owner's", &key.session_id)?;
        Ok(key)
    }

    async fn reserve(&self, request: &Request, claim: Claim) -> Result<(Arc<Share>, Reservation)> {
        loop {
            let (key, arrived) = (self.key(Some(request))?, Instant::now());
            let share = self.shares.open(&key);
            match wait_in_task(|| share.clone().reserve(claim, arrived)).await? {
                Ok(reservation) => return Ok((share, reservation)),
                // A new period began during the wait.
                Err(_) if self.key(Some(request))? != key => {}
                Err(snapshot) => return Err(self.refusal(claim, &key, snapshot)),
            }
        }
    }

    fn refusal(&self, claim: Claim, key: &SessionKey, snapshot: AccountSnapshot) -> Error {
        let name = &self.shares.settings.name;
        let mut detail = format!(" in `{name}` ({})", key.session_id);
        if snapshot.held_elsewhere > 0 {
            let held = self.tariff.shown(snapshot.held_elsewhere);
            detail += &format!(", besides up to {held} that other processes hold");
        }
        // What other processes hold mostly comes back, so a worker tries again.
        let may_fit = snapshot.available.saturating_add(snapshot.held_elsewhere) >= claim.least;
        self.tariff
            .refusal(claim, snapshot.available, snapshot.cap, &detail)
            .with_retryable(may_fit)
    }
}

pub(super) struct SharedHold {
    hold: Hold,
    share: Arc<Share>,
    /// The key of a batched call's receipt.
    receipt: Option<SessionKey>,
}

impl Gate for SharedBudget {
    type Permit = SharedHold;

    async fn admit(
        &self,
        request: &mut Request,
        to: &ProviderInfo,
        is_first: bool,
    ) -> Result<SharedHold> {
        let quote = self.tariff.quote(request, to, is_first)?;
        let (share, reservation) =
            account::within_max_wait(to, self.reserve(request, quote.claim())).await??;
        let hold = quote.hold(reservation, request, to);
        let mut held = SharedHold { hold, share, receipt: None };
        if to.is_batched {
            batched::leave_receipt(self, &mut held, request).await;
        }
        Ok(held)
    }

    fn mark_sent(held: &mut SharedHold) {
        held.hold.mark_sent();
    }

    async fn settle(
        &self,
        held: SharedHold,
        attempt: &Attempt<'_>,
        by_model: &[(String, Usage)],
    ) -> Option<SharedHold> {
        let may_settle = batched::update_receipt(self, &held, attempt).await;
        let SharedHold { hold, share, .. } = held;
        if let Some(hold) =
            may_settle.then_some(hold).and_then(|hold| hold.settle(attempt, by_model))
        {
            return Some(SharedHold { hold, share, receipt: None });
        }
        share.settle_if_idle().await;
        None
    }
}

impl Payer for SharedBudget {
    fn cover(&self, provider: Arc<dyn Provider>) -> Arc<dyn Provider> {
        Arc::new(self.wrap(provider))
    }

    fn account_for(&self, request: &Request) -> Option<String> {
        Some(self.key(Some(request)).ok()?.to_string())
    }
}

debug_as!(SharedBudget, |budget, f| {
    f.debug_struct("SharedBudget")
        .field("name", &budget.shares.settings.name)
        .field("cap", &budget.tariff.shown(budget.shares.settings.cap))
        .field("period", &budget.period)
        .field("owner", &budget.owner)
        .finish_non_exhaustive()
});

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    use tokio::time::sleep;

    use super::*;
    use crate::data::{
        error::ErrorKind, message::Message, message::StopReason, options::QueryOptions,
    };
    use crate::provider::{ProviderEvent, ProviderStream};
    use crate::storage::memory::MemoryStore;
    use crate::wrap::budget::Budget;

    /// 2027-01-01T00:00:00Z, a Friday.
    const NEW_YEAR: u64 = 1_798_761_600;

    static NOW: AtomicU64 = AtomicU64::new(NEW_YEAR - 1);

    /// Answers after five seconds, at 600 tokens.
    struct SlowModel;

    impl Provider for SlowModel {
        fn describe(&self, model: Option<&str>) -> ProviderInfo {
            ProviderInfo::new("slow", model)
        }

        fn generate(&self, _: Request) -> ProviderStream {
            let reply = ProviderEvent::done(
                Message::assistant("ok"),
                Usage::new(10, 590),
                StopReason::END_TURN,
            );
            sleep(Duration::from_secs(5)).map(|()| Ok(reply)).into_stream().boxed()
        }
    }

    #[test]
    fn periods_follow_the_calendar() {
        let labels = |at| {
            [Period::Day, Period::Week, Period::Month].map(|p| p.label(Duration::from_secs(at)))
        };
        assert_eq!(labels(NEW_YEAR - 1), ["2026-12-31", "2026-W53", "2026-12"]);
        assert_eq!(labels(NEW_YEAR), ["2027-01-01", "2026-W53", "2027-01"]);
        assert_eq!(labels(NEW_YEAR + 3 * 86_400), ["2027-01-04", "2027-W01", "2027-01"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_in_flight_stays_in_its_period_and_a_waiting_one_moves_on() {
        let budget = Budget::tokens(1000).shared(MemoryStore::new(), "cap").per(Period::Month);
        let budget =
            SharedBudget { since_epoch: || Duration::from_secs(NOW.load(SeqCst)), ..budget };
        let provider = budget.wrap(SlowModel);
        let call = async || {
            let mut request = Request::new("model", vec![Message::user("hi")]);
            request.options = QueryOptions::new().max_tokens(600).into();
            let last = provider.generate(request).collect::<Vec<_>>().await.pop();
            last.and_then(Result::err).map(|error| error.kind())
        };
        let midnight = async {
            sleep(Duration::from_secs(1)).await;
            NOW.store(NEW_YEAR, SeqCst);
        };
        assert_eq!(tokio::join!(call(), call(), midnight), (None, None, ()));
        assert_eq!(call().await, Some(ErrorKind::BudgetExceeded));

        sleep(Duration::from_secs(21)).await;
        assert_eq!(budget.shares.all().len(), 0);
        for now in [NEW_YEAR - 1, NEW_YEAR] {
            NOW.store(now, SeqCst);
            assert_eq!(budget.spent().await.ok(), Some(600.0));
            assert_eq!(budget.remaining().await.ok(), Some(400.0));
        }
    }
}
