//! What a budget reserves for an attempt, and what it charges afterwards.

use std::{collections::BTreeMap, sync::Arc, sync::LazyLock};

use super::{account::Claim, account::Reservation, price::Line, price::Price};
use crate::data::{billing::Attempt, error::Error, error::ErrorKind, error::Result};
use crate::provider::{ProviderInfo, Request};

/// Money is counted in whole billionths, so that sums are exact.
pub(super) const UNITS_PER_MONEY: f64 = 1e9;
/// What a server adds to any prompt, such as a chat template's default system text.
const HIDDEN_TOKENS: u64 = 128;
/// What a vendor adds to explain tools or an output format.
const HIDDEN_TOOL_TOKENS: u64 = 1024;
const DEFAULT_IMAGE_TOKENS: u64 = 8192;
/// The lowest that a budget sets `max_tokens`, beyond any `budget_tokens` for thinking. A shorter
/// reply would too often be cut off.
const LEAST_REPLY_TOKENS: u32 = 1024;

/// The price for a budget that counts tokens.
static ONE_FOR_EACH_TOKEN: LazyLock<Arc<Price>> =
    LazyLock::new(|| Arc::new(Price::per_million(1.0, 1.0).cache_write(1.0).batch_factor(1.0)));

/// Turns calls into a budget's units, which are tokens or billionths of money.
#[derive(Clone)]
pub(super) struct Tariff {
    /// The prices by model. `None` for a budget that counts tokens.
    pub(super) prices: Option<Arc<BTreeMap<String, Arc<Price>>>>,
    pub(super) image_tokens: u64,
}

/// The worst case of an attempt that has no reservation yet.
pub(super) struct Quote {
    pub(super) claim: Claim,
    price: Arc<Price>,
    /// Turns the price's rates into units for each token.
    scale: f64,
    input: u64,
    units_per_output_token: f64,
    least_tokens: u32,
    reply_tokens: u32,
}

/// One attempt's reservation, and what its input and its output cost at worst.
pub(super) struct Pass {
    reservation: Reservation,
    price: Arc<Price>,
    scale: f64,
    input: u64,
    output: u64,
    /// Whether the budget lowered `max_tokens`, so that the call holds all that was left.
    is_lowered: bool,
}

/// The cost of `tokens` in whole units. It rounds up and saturates.
fn cost(tokens: u64, units_per_token: f64) -> u64 {
    (tokens as f64 * units_per_token).ceil() as u64
}

impl Tariff {
    pub(super) fn new(prices: Option<BTreeMap<String, Arc<Price>>>) -> Self {
        Self { prices: prices.map(Arc::new), image_tokens: DEFAULT_IMAGE_TOKENS }
    }

    /// `units` as tokens or money.
    pub(super) fn shown(&self, units: u64) -> f64 {
        units as f64 / if self.prices.is_some() { UNITS_PER_MONEY } else { 1.0 }
    }

    pub(super) fn quote(
        &self,
        request: &Request,
        to: &ProviderInfo,
        is_first: bool,
    ) -> Result<Quote> {
        let model = to.model.as_deref().unwrap_or(&request.model);
        let (price, scale) = self.price(model)?;
        let options = &request.options;
        let reply_tokens = options.max_tokens.or(to.max_output_tokens).ok_or_else(|| {
            Error::config(format!(
                "a budget needs a bound on the reply of `{model}`; set `max_tokens`"
            ))
        })?;
        let least_tokens = if is_first && options.max_tokens.is_none() {
            reply_tokens.min(LEAST_REPLY_TOKENS.saturating_add(options.budget_tokens.unwrap_or(0)))
        } else {
            reply_tokens
        };
        let input_tokens = self.worst_input_tokens(request, to)?;
        let (input_rate, output_rate) = price.worst_rates(input_tokens);
        let input = cost(input_tokens, input_rate * scale);
        let units_per_output_token = output_rate * scale;
        let worst = |tokens: u32| input.saturating_add(cost(tokens.into(), units_per_output_token));
        let claim = Claim { least: worst(least_tokens), most: worst(reply_tokens) };
        Ok(Quote { claim, price, scale, input, units_per_output_token, least_tokens, reply_tokens })
    }

    /// The error for a claim that does not fit into the `unspent` part of `cap`.
    pub(super) fn refusal(&self, claim: Claim, unspent: u64, cap: u64, detail: &str) -> Error {
        let [worst, unspent, cap] = [claim.least, unspent, cap].map(|units| self.shown(units));
        let message = format!(
            "the call could cost {worst}, and {unspent} of the budget's {cap} is left{detail}; \
             raise the cap or lower `max_tokens`"
        );
        Error::new(ErrorKind::BudgetExceeded, message)
    }

    fn price(&self, model: &str) -> Result<(Arc<Price>, f64)> {
        let Some(prices) = &self.prices else { return Ok((ONE_FOR_EACH_TOKEN.clone(), 1.0)) };
        let missing = || Error::config(format!("the budget has no price for `{model}`; add one"));
        Ok((prices.get(model).ok_or_else(missing)?.clone(), UNITS_PER_MONEY / 1e6))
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
}

impl Quote {
    /// Lowers the request's `max_tokens` if the reservation is less than was asked for.
    pub(super) fn into_pass(self, reservation: Reservation, request: &mut Request) -> Pass {
        let mut reply_tokens = self.reply_tokens;
        let is_lowered = reservation.amount < self.claim.most;
        if is_lowered {
            let affordable = self.affordable_output(reservation.amount - self.input);
            reply_tokens = affordable.max(self.least_tokens);
            Arc::make_mut(&mut request.options).max_tokens = Some(reply_tokens);
        }
        let output = cost(reply_tokens.into(), self.units_per_output_token);
        let Self { price, scale, input, .. } = self;
        Pass { reservation, price, scale, input, output, is_lowered }
    }

    /// The most output tokens that `units` pay for.
    fn affordable_output(&self, units: u64) -> u32 {
        let tokens = (units as f64 / self.units_per_output_token) as u32;
        // The division can round up.
        tokens.saturating_sub((cost(tokens.into(), self.units_per_output_token) > units).into())
    }
}

impl Pass {
    pub(super) fn mark_sent(&mut self) {
        self.reservation.charge = self.input.saturating_add(self.output);
    }

    /// Charges the attempt, and returns the pass if a retry should keep it.
    pub(super) fn settle(mut self, attempt: &Attempt<'_>) -> Option<Self> {
        if !attempt.may_be_billed() {
            self.reservation.charge = 0;
            // A retry cannot be lowered again, so it would not fit if another call spent first.
            return self.is_lowered.then_some(self);
        }
        // No prompt is free, so an input count of 0 is a server's placeholder for an unknown usage.
        if attempt.usage.input_tokens == Some(0) {
            return None;
        }
        let bill = self.price.bill(attempt.usage);
        let input = bill.input.map_or(self.input, |lines| self.units(&lines));
        let output = bill.output.map_or(self.output, |lines| self.units(&lines));
        // The model may have written more than a broken stream got to report. Without an input
        // count, the tier and so the rate of the output is not known.
        let is_tier_unknown = bill.input.is_none() && self.price.has_tiers();
        let floor = if attempt.error.is_some() || is_tier_unknown { self.output } else { 0 };
        let fees = self.units(&[bill.searches]);
        self.reservation.charge = input.saturating_add(output.max(floor)).saturating_add(fees);
        None
    }

    fn units(&self, lines: &[Line]) -> u64 {
        let costs = lines.iter().map(|line| cost(line.count, line.rate * self.scale));
        costs.fold(0, u64::saturating_add)
    }
}
