//! A spending cap that holds under concurrency.

use std::{collections::BTreeMap, sync::Arc};

use super::account::{self, Account, Unspent};
use super::tariff::{Pass, Tariff, UNITS_PER_MONEY};
use super::{gate::Gate, gate::Gated, price::Price, shared::SharedBudget};
use crate::data::{billing::Attempt, error::Error, error::Result};
use crate::provider::{Provider, ProviderInfo, Request};
use crate::storage::SessionStore;

/// A cap in tokens or money, shared by all providers that it [wraps](Self::wrap) and all clones.
///
/// Before each attempt of a call it reserves the worst case: a token for every byte of the request,
/// and the whole `max_tokens`. Afterwards it charges what was reported. What was not reported, as
/// after a broken or cancelled call, stays charged at its reservation, unless the call was still
/// queued. A call whose worst case fits only once others have settled waits for them, in order of
/// arrival and for up to an hour.
///
/// If `max_tokens` is not set and the provider's default costs more than is left, the budget lowers
/// it to what is left, but not below 1,024. A call that still cannot fit fails with
/// `BudgetExceeded`.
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
        let account = Arc::new(Account::new((cap * UNITS_PER_MONEY) as u64));
        Ok(Self { tariff: Tariff::new(Some(prices)), account })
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

    /// A provider whose calls this budget pays for. Give it to sub-agents too. With a
    /// [`Limiter`](crate::Limiter), put the budget outside, so that no call skips a 429's pause.
    ///
    /// Its calls fail with `Config` if their worst case has no bound: when neither `max_tokens`
    /// nor the provider limits the reply, or a PDF goes to a model whose window is not known.
    pub fn wrap<P: Provider>(&self, provider: P) -> impl Provider + Clone + use<P> {
        Gated { gate: self.clone(), inner: Arc::new(provider) }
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
    type Pass = Pass;

    async fn admit(
        &self,
        request: &mut Request,
        to: &ProviderInfo,
        is_first: bool,
    ) -> Result<Pass> {
        let quote = self.tariff.quote(request, to, is_first)?;
        match account::within_max_wait(to, self.account.reserve(quote.claim)).await? {
            Ok(reservation) => Ok(quote.into_pass(reservation, request)),
            Err(Unspent(unspent)) => {
                Err(self.tariff.refusal(quote.claim, unspent, self.account.balance().cap, ""))
            }
        }
    }

    fn mark_sent(pass: &mut Pass) {
        pass.mark_sent();
    }

    fn settle(&self, pass: Pass, attempt: &Attempt<'_>) -> Option<Pass> {
        pass.settle(attempt)
    }
}

debug_as!(Budget, |budget, f| write!(
    f,
    "Budget({} of {} spent)",
    budget.spent(),
    budget.tariff.shown(budget.account.balance().cap)
));
