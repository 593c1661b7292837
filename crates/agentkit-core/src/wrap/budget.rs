//! A spending cap that holds under concurrency.

use std::{collections::BTreeMap, sync::Arc};

use super::account::{self, Account, Unspent};
use super::tariff::{Hold, Tariff};
use super::{gate::Gate, gate::Gated, price::Price, shared::SharedBudget};
use crate::data::{billing::Attempt, error::Error, error::Result, usage::Usage};
use crate::provider::{Payer, Provider, ProviderInfo, ProviderStream, Request};
use crate::storage::SessionStore;

/// A cap in tokens or money, shared by all providers that it [wraps](Self::wrap) and all clones.
///
/// Before each attempt of a call it reserves the worst case: a token for every byte of the request,
/// and the whole `max_tokens`. Afterwards it charges what was reported. What was not reported, as
/// after a broken or cancelled call, stays charged at its reservation, unless the call was still
/// queued. A call whose worst case fits only once others have settled waits for them, in order of
/// arrival and for up to an hour.
///
/// If `max_tokens` is not set, the worst case is the provider's default, and where that is not known
/// the budget sets it to 8,192. If that costs more than is left, the budget lowers it to what is
/// left, but not below 1,024. A call that still cannot fit fails with `BudgetExceeded`.
///
/// The cap holds as long as the server obeys `max_tokens`, bills no HTTP error, and adds no input
/// of its own beyond a short preamble. Server tools such as web search do add input, and fees.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, Budget, ErrorKind, QueryOptions, Usage};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> agentkit_core::Result<()> {
/// let model = ScriptedProvider::from_fn(|_| ScriptedReply::text("Hello").usage(Usage::new(10, 490)));
/// let budget = Budget::tokens(1000);
/// let options = QueryOptions::new().max_tokens(500);
/// let agent = Agent::builder().provider(budget.wrap(model)).options(options).build()?;
///
/// agent.stream("Hi").finish().await?;
/// assert_eq!(budget.spent(), 500.0);
/// let refused = agent.stream("Hi").finish().await.unwrap_err();
/// assert_eq!(refused.kind(), ErrorKind::BudgetExceeded);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Budget {
    tariff: Tariff,
    account: Arc<Account>,
}

impl Budget {
    /// A cap on input plus output tokens.
    pub fn tokens(cap: u64) -> Self {
        Self { tariff: Tariff::new(None), account: Arc::new(Account::new(cap)) }
    }

    /// A cap in the currency of `prices`, which are keyed by model. A call to a model that has no
    /// price fails with `Config`.
    ///
    /// # Errors
    /// `Config` if the cap or a price is negative or not a finite number.
    pub fn money(
        cap: f64,
        prices: impl IntoIterator<Item = (impl Into<String>, Price)>,
    ) -> Result<Self> {
        let prices: BTreeMap<String, Arc<Price>> =
            prices.into_iter().map(|(model, price)| (model.into(), Arc::new(price))).collect();
        let rule = "a budget's cap and prices must be finite and 0 or more";
        if !(cap.is_finite() && cap >= 0.0) {
            return Err(Error::config(rule));
        }
        if let Some((model, _)) = prices.iter().find(|(_, price)| !price.is_valid()) {
            let message = format!("{rule}, with at most 3 tiers; check the price of `{model}`");
            return Err(Error::config(message));
        }
        let tariff = Tariff::new(Some(prices));
        Ok(Self { account: Arc::new(Account::new(tariff.units(cap))), tariff })
    }

    /// The most tokens that one image is taken to cost. By default 8,192.
    #[must_use]
    pub fn image_tokens(self, tokens: u64) -> Self {
        Self { tariff: Tariff { image_tokens: tokens, ..self.tariff }, ..self }
    }

    /// A budget with this one's cap and prices that is kept in `store`, so that the cap holds for
    /// all processes that use the same `name` there. What this budget has spent is not carried over.
    pub fn shared(self, store: impl SessionStore, name: &str) -> SharedBudget {
        SharedBudget::new(self.tariff, self.account.balance().cap, Arc::new(store), name)
    }

    /// A provider whose calls this budget pays for, as it does for those of its agent's sub-agents.
    /// With a [`Limiter`](crate::Limiter), put the budget outside, so that no call skips a 429's
    /// pause.
    ///
    /// A call fails with `Config` if it has the URL of a PDF, and the model's window is not known.
    pub fn wrap<P: Provider>(&self, provider: P) -> impl Provider + Clone + use<P> {
        let inner: Arc<dyn Provider> = Arc::new(provider);
        let gated = Arc::new(Gated { gate: self.clone(), inner: inner.clone() });
        Charged { payer: Arc::new(self.clone()), inner, gated }
    }

    /// What has been charged, in tokens or money.
    pub fn spent(&self) -> f64 {
        self.tariff.shown(self.account.balance().spent)
    }

    /// The cap, less what has been charged and what calls in flight have reserved.
    pub fn remaining(&self) -> f64 {
        self.tariff.shown(self.account.balance().spare())
    }
}

impl Gate for Budget {
    type Permit = Hold;

    async fn admit(
        &self,
        request: &mut Request,
        to: &ProviderInfo,
        is_first: bool,
    ) -> Result<Hold> {
        let quote = self.tariff.quote(request, to, is_first)?;
        match account::within_max_wait(to, self.account.reserve(quote.claim())).await? {
            Ok(reservation) => Ok(quote.hold(reservation, request, to)),
            Err(Unspent(unspent)) => {
                Err(self.tariff.refusal(quote.claim(), unspent, self.account.balance().cap, ""))
            }
        }
    }

    fn mark_sent(hold: &mut Hold) {
        hold.mark_sent();
    }

    async fn settle(
        &self,
        hold: Hold,
        attempt: &Attempt<'_>,
        by_model: &[(String, Usage)],
    ) -> Option<Hold> {
        hold.settle(attempt, by_model)
    }
}

impl Payer for Budget {
    fn cover(&self, provider: Arc<dyn Provider>) -> Arc<dyn Provider> {
        Arc::new(self.wrap(provider))
    }

    fn account_for(&self, _: &Request) -> Option<String> {
        Some(format!("{:p}", self.account))
    }
}

/// A provider under a budget. However often an account is wrapped around a call, it pays once.
#[derive(Clone)]
pub(super) struct Charged {
    pub(super) payer: Arc<dyn Payer>,
    pub(super) inner: Arc<dyn Provider>,
    /// `inner` behind the budget's gate.
    pub(super) gated: Arc<dyn Provider>,
}

impl Provider for Charged {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let mut info = self.inner.describe(model);
        info.payers.0.push(self.payer.clone());
        info
    }

    fn generate(&self, mut request: Request) -> ProviderStream {
        let Some(account) = self.payer.account_for(&request) else {
            return self.gated.generate(request);
        };
        let further_in = self.inner.describe(Some(&request.model)).payers.0;
        let is_ours =
            |payer: &Arc<dyn Payer>| payer.account_for(&request).as_ref() == Some(&account);
        if request.charged_to.contains(&account) || further_in.iter().any(is_ours) {
            return self.inner.generate(request);
        }
        request.charged_to.push(account);
        self.gated.generate(request)
    }
}

debug_as!(Budget, |budget, f| write!(
    f,
    "Budget({} of {} spent)",
    budget.spent(),
    budget.tariff.shown(budget.account.balance().cap)
));
