//! A spending cap that holds under concurrency.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::account::{Account, Balance, Claim, Reservation, Unspent};
use super::{gate::Gate, gate::Gated};
use crate::data::{billing::Attempt, error::Error, error::ErrorKind, error::Result, usage::Usage};
use crate::provider::{Provider, ProviderInfo, Request};

/// Money is counted in whole billionths, so that sums are exact.
const UNITS_PER_MONEY: f64 = 1e9;
/// What a server adds to any prompt, such as a chat template's default system text.
const HIDDEN_TOKENS: u64 = 128;
/// What a vendor adds to explain tools or an output format.
const HIDDEN_TOOL_TOKENS: u64 = 1024;
const DEFAULT_IMAGE_TOKENS: u64 = 8192;
/// The lowest that a budget sets `max_tokens`, beyond any `budget_tokens` for thinking. A shorter
/// reply would too often be cut off.
const LEAST_REPLY_TOKENS: u32 = 1024;
/// The longest wait for other calls' reservations. It equals the default limit of a model call.
const MAX_WAIT: Duration = Duration::from_secs(3600);

/// What a model's tokens cost, per million, in any currency.
///
/// ```
/// use agentkit_core::{Budget, Price};
///
/// let price = Price::per_million(3.0, 15.0).cache_read(0.3).cache_write(3.75);
/// let budget = Budget::money(50.0, [("my-model", price)])?;
/// assert_eq!(budget.remaining(), 50.0);
/// # Ok::<(), agentkit_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Price {
    input: f64,
    output: f64,
    cache_read: f64,
    cache_write: f64,
}

impl Price {
    /// Prices of input and output. Until set, a cache read costs as much as input and a cache write
    /// 1.25 times that, since Claude requests write to the cache by default.
    pub fn per_million(input: f64, output: f64) -> Self {
        Self { input, output, cache_read: input, cache_write: input * 1.25 }
    }

    /// The price of input that is read from the prompt cache.
    pub fn cache_read(self, per_million: f64) -> Self {
        Self { cache_read: per_million, ..self }
    }

    /// The price of input that is written to the prompt cache.
    pub fn cache_write(self, per_million: f64) -> Self {
        Self { cache_write: per_million, ..self }
    }

    fn all(self) -> [f64; 4] {
        [self.input, self.output, self.cache_read, self.cache_write]
    }

    fn scaled(self, by: f64) -> Self {
        let [input, output, cache_read, cache_write] = self.all().map(|price| price * by);
        Self { input, output, cache_read, cache_write }
    }

    fn worst_input(self, tokens: u64) -> u64 {
        cost(tokens, self.input.max(self.cache_read).max(self.cache_write))
    }

    /// The most output tokens that `units` pay for.
    fn affordable_output(self, units: u64) -> u32 {
        let tokens = (units as f64 / self.output) as u32;
        // The division can round up.
        tokens.saturating_sub((cost(tokens.into(), self.output) > units).into())
    }

    fn reported_input(self, usage: Usage) -> Option<u64> {
        let read = usage.cache_read_input_tokens.unwrap_or(0);
        let written = usage.cache_creation_input_tokens.unwrap_or(0);
        let plain = usage.input_tokens?.saturating_sub(read).saturating_sub(written);
        let parts =
            [cost(plain, self.input), cost(read, self.cache_read), cost(written, self.cache_write)];
        Some(parts.into_iter().fold(0, u64::saturating_add))
    }

    /// The cost of the reported output. Some servers count reasoning only in the total.
    fn reported_output(self, usage: Usage) -> Option<u64> {
        let rest = usage.total_tokens.zip(usage.input_tokens).map(|(all, i)| all.saturating_sub(i));
        Some(cost(usage.output_tokens?.max(rest.unwrap_or(0)), self.output))
    }
}

/// The cost of `tokens` in whole units. It rounds up and saturates.
fn cost(tokens: u64, units_per_token: f64) -> u64 {
    (tokens as f64 * units_per_token).ceil() as u64
}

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
    /// The prices by model, in units per token. `None` for a budget that counts tokens.
    prices: Option<Arc<BTreeMap<String, Price>>>,
    image_tokens: u64,
    account: Arc<Account>,
}

impl Budget {
    /// A cap on input plus output tokens.
    pub fn tokens(cap: u64) -> Self {
        Self {
            prices: None,
            image_tokens: DEFAULT_IMAGE_TOKENS,
            account: Arc::new(Account::new(cap)),
        }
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
        let prices: BTreeMap<String, Price> = prices
            .into_iter()
            .map(|(model, price)| (model.into(), price.scaled(UNITS_PER_MONEY / 1e6)))
            .collect();
        let mut amounts = prices.values().flat_map(|price| price.all()).chain([cap]);
        if !amounts.all(|amount| amount.is_finite() && amount >= 0.0) {
            return Err(Error::config("a budget's cap and prices must be finite and 0 or more"));
        }
        Ok(Self { prices: Some(Arc::new(prices)), ..Self::tokens((cap * UNITS_PER_MONEY) as u64) })
    }

    /// The most tokens that one image is taken to cost. By default 8,192.
    #[must_use]
    pub fn image_tokens(self, tokens: u64) -> Self {
        Self { image_tokens: tokens, ..self }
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
        self.shown(self.account.balance().spent)
    }

    /// The cap, less what has been charged and what calls in flight have reserved.
    pub fn remaining(&self) -> f64 {
        let Balance { spent, reserved } = self.account.balance();
        self.shown(self.account.cap.saturating_sub(spent).saturating_sub(reserved))
    }

    fn shown(&self, units: u64) -> f64 {
        units as f64 / if self.prices.is_some() { UNITS_PER_MONEY } else { 1.0 }
    }

    fn price(&self, model: &str) -> Result<Price> {
        let Some(prices) = &self.prices else {
            return Ok(Price::per_million(1.0, 1.0).cache_write(1.0));
        };
        let missing = || Error::config(format!("the budget has no price for `{model}`; add one"));
        prices.get(model).copied().ok_or_else(missing)
    }

    fn worst_input_tokens(&self, request: &Request, to: &ProviderInfo) -> Result<u64> {
        let size = request.size();
        if size.documents > 0 {
            return to.context_window.ok_or_else(|| {
                Error::config("a budget bounds a PDF by the model's window; set `context_window`")
            });
        }
        let explained = !request.tools.is_empty() || request.output.is_some();
        let hidden = HIDDEN_TOKENS + if explained { HIDDEN_TOOL_TOKENS } else { 0 };
        let tokens =
            size.images.saturating_mul(self.image_tokens).saturating_add(size.text_bytes + hidden);
        Ok(tokens.min(to.context_window.unwrap_or(u64::MAX)))
    }

    async fn reserve(&self, claim: Claim) -> Result<Reservation> {
        let message = match tokio::time::timeout(MAX_WAIT, self.account.reserve(claim)).await {
            Ok(Ok(reservation)) => return Ok(reservation),
            Ok(Err(Unspent(unspent))) => {
                let [worst, unspent, cap] =
                    [claim.least, unspent, self.account.cap].map(|units| self.shown(units));
                format!(
                    "the call could cost {worst}, and {unspent} of the budget's {cap} is left; \
                     raise the cap or lower `max_tokens`"
                )
            }
            Err(_) => "other calls have kept the rest of the budget reserved for an hour".into(),
        };
        Err(Error::new(ErrorKind::BudgetExceeded, message))
    }
}

/// One attempt's reservation, and what its input and its output cost at worst.
pub(super) struct Pass {
    reservation: Reservation,
    price: Price,
    input: u64,
    output: u64,
    /// Whether the budget lowered `max_tokens`, so that the call holds all that was left.
    is_lowered: bool,
}

impl Gate for Budget {
    type Pass = Pass;

    async fn admit(
        &self,
        request: &mut Request,
        to: &ProviderInfo,
        is_first: bool,
    ) -> Result<Pass> {
        let model = to.model.as_deref().unwrap_or(&request.model);
        let price = self.price(model)?;
        let options = &request.options;
        let mut reply_tokens = options.max_tokens.or(to.max_output_tokens).ok_or_else(|| {
            Error::config(format!(
                "a budget needs a bound on the reply of `{model}`; set `max_tokens`"
            ))
        })?;
        let least_tokens = if is_first && options.max_tokens.is_none() {
            reply_tokens.min(LEAST_REPLY_TOKENS.saturating_add(options.budget_tokens.unwrap_or(0)))
        } else {
            reply_tokens
        };
        let input = price.worst_input(self.worst_input_tokens(request, to)?);
        let worst = |tokens: u32| input.saturating_add(cost(tokens.into(), price.output));
        let claim = Claim { least: worst(least_tokens), most: worst(reply_tokens) };
        let reservation = self.reserve(claim).await?;
        let is_lowered = reservation.amount < claim.most;
        if is_lowered {
            reply_tokens = price.affordable_output(reservation.amount - input).max(least_tokens);
            Arc::make_mut(&mut request.options).max_tokens = Some(reply_tokens);
        }
        let output = cost(reply_tokens.into(), price.output);
        Ok(Pass { reservation, price, input, output, is_lowered })
    }

    fn mark_sent(pass: &mut Pass) {
        pass.reservation.charge = pass.input.saturating_add(pass.output);
    }

    fn settle(&self, mut pass: Pass, attempt: &Attempt<'_>) -> Option<Pass> {
        if !attempt.may_be_billed() {
            pass.reservation.charge = 0;
            // A retry cannot be lowered again, so it would not fit if another call spent first.
            return pass.is_lowered.then_some(pass);
        }
        // No prompt is free, so an input count of 0 is a server's placeholder for an unknown usage.
        if attempt.usage.input_tokens != Some(0) {
            let input = pass.price.reported_input(attempt.usage).unwrap_or(pass.input);
            let output = pass.price.reported_output(attempt.usage).unwrap_or(pass.output);
            // The model may have written more than a broken stream got to report.
            let floor = if attempt.error.is_some() { pass.output } else { 0 };
            pass.reservation.charge = input.saturating_add(output.max(floor));
        }
        None
    }
}

debug_as!(Budget, |budget, f| write!(
    f,
    "Budget({} of {} spent)",
    budget.spent(),
    budget.shown(budget.account.cap)
));
