//! A spending cap that holds for all processes on one store.

mod open;
pub(crate) mod period;
mod record;
mod share;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::time::Instant;

use self::{open::OpenShares, period::Period, record::Unit, share::Standing, share::Terms};
use super::account::{self, Claim, Reservation};
use super::{gate::Gate, gate::Gated, tariff::Pass, tariff::Tariff};
use crate::data::{billing::Attempt, error::Error, error::Result};
use crate::persist::manager::check_id;
use crate::provider::{Provider, ProviderInfo, Request};
use crate::storage::{SessionKey, SessionStore};
use crate::util::clock;

/// How many accounts [`SharedBudget::release`] writes at a time.
const CONCURRENT_RELEASES: usize = 16;

/// A [`Budget`](crate::Budget) that is kept in a session store, so that its cap holds for all
/// processes together. Make it once with [`Budget::shared`](crate::Budget::shared), and clone it.
///
/// A process takes a block of the cap from the store before it spends it, and gives back the rest
/// when it is idle. A crash forfeits a block, and never overspends. A call that needs a block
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
/// budget.release().await?;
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
        let shares = Arc::new(OpenShares::new(Terms { store, name: name.into(), cap, unit }));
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

    /// The account of this name, which is the one that [`per_tag`](Self::per_tag) uses for that
    /// value. This does no I/O, and the result shares this budget's blocks, so call it freely.
    pub fn account(&self, name: &str) -> Self {
        Self { owner: Owner::Named(name.into()), ..self.clone() }
    }

    /// A provider whose calls this budget pays for, as [`Budget::wrap`](crate::Budget::wrap) gives.
    pub fn wrap<P: Provider>(&self, provider: P) -> impl Provider + Clone + use<P> {
        Gated { gate: self.clone(), inner: Arc::new(provider) }
    }

    /// What all processes have spent or forfeited in this period, in tokens or money. The spend of
    /// another process that is busy shows up to 70 seconds late.
    ///
    /// # Errors
    /// `Store` if the store fails. `Config` after [`per_tag`](Self::per_tag), unless
    /// [`account`](Self::account) has chosen an account.
    pub async fn spent(&self) -> Result<f64> {
        Ok(self.tariff.shown(self.standing().await?.spent))
    }

    /// The cap, less what is spent, what calls have reserved and what other processes hold.
    ///
    /// # Errors
    /// As [`spent`](Self::spent).
    pub async fn remaining(&self) -> Result<f64> {
        Ok(self.tariff.shown(self.standing().await?.available))
    }

    /// Gives back what this process holds and no call has reserved, in every account. Call it before
    /// the process exits, or that is forfeited. The budget stays usable.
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

    async fn standing(&self) -> Result<Standing> {
        self.shares.peek(self.key(None)?).standing().await
    }

    /// The key of the account that pays now.
    fn key(&self, request: Option<&Request>) -> Result<SessionKey> {
        let name = &self.shares.terms.name;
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

    async fn reserve(&self, request: &Request, claim: Claim) -> Result<Reservation> {
        loop {
            let (key, arrived) = (self.key(Some(request))?, Instant::now());
            let share = self.shares.open(&key);
            match account::wait_in_task(|| share.clone().reserve(claim, arrived)).await? {
                Ok(reservation) => return Ok(reservation),
                // A new period began during the wait.
                Err(_) if self.key(Some(request))? != key => {}
                Err(standing) => return Err(self.refusal(claim, &key, standing)),
            }
        }
    }

    fn refusal(&self, claim: Claim, key: &SessionKey, standing: Standing) -> Error {
        let Terms { name, cap, .. } = &*self.shares.terms;
        let mut detail = format!(" in `{name}` ({})", key.session_id);
        if standing.held_elsewhere > 0 {
            let held = self.tariff.shown(standing.held_elsewhere);
            detail += &format!(", besides up to {held} that other processes hold");
        }
        self.tariff.refusal(claim, standing.available, *cap, &detail)
    }
}

impl Gate for SharedBudget {
    type Pass = Pass;

    async fn admit(
        &self,
        request: &mut Request,
        to: &ProviderInfo,
        is_first: bool,
    ) -> Result<Pass> {
        let quote = self.tariff.quote(request, to, is_first)?;
        let reservation =
            account::within_max_wait(to, self.reserve(request, quote.claim)).await??;
        Ok(quote.into_pass(reservation, request))
    }

    fn mark_sent(pass: &mut Pass) {
        pass.mark_sent();
    }

    fn settle(&self, pass: Pass, attempt: &Attempt<'_>) -> Option<Pass> {
        pass.settle(attempt)
    }
}

debug_as!(SharedBudget, |budget, f| {
    f.debug_struct("SharedBudget")
        .field("name", &budget.shares.terms.name)
        .field("cap", &budget.tariff.shown(budget.shares.terms.cap))
        .field("period", &budget.period)
        .field("owner", &budget.owner)
        .finish_non_exhaustive()
});
