//! What a budget reserves for an attempt, and what it charges afterwards.

use std::{collections::BTreeMap, sync::Arc, sync::LazyLock};

use super::{account::Claim, account::Reservation, price::Line, price::Price};
use crate::data::{billing::Attempt, error::Error, error::ErrorKind, error::Result};
use crate::data::{block::Block, block::BlockKind, block::Media, usage::Usage};
use crate::provider::{ProviderInfo, Request};

/// Money is counted in whole billionths, so that sums are exact.
const UNITS_PER_MONEY: f64 = 1e9;
/// What a server adds to any prompt, such as a chat template's default system text.
const HIDDEN_TOKENS: u64 = 128;
/// What a vendor adds to explain tools or an output format.
const HIDDEN_TOOL_TOKENS: u64 = 1024;
const DEFAULT_IMAGE_TOKENS: u64 = 8192;
/// The text of a PDF's page, which is billed beside a picture of it. A dense page has about 3,000.
const PAGE_TEXT_TOKENS: u64 = 8192;
/// What a budget sets `max_tokens` to for a model whose limit is not known, beyond any `budget_tokens`.
const DEFAULT_REPLY_TOKENS: u32 = 8192;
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

/// An attempt's price, and what its input and its output cost at worst.
pub(super) struct Quote {
    price: Arc<Price>,
    /// The tariff's prices, for the other models that a server may use.
    prices: Option<Arc<BTreeMap<String, Arc<Price>>>>,
    /// Turns the price's rates into units for each token.
    scale: f64,
    input: u64,
    units_per_output_token: f64,
    /// The lowest that `reply_tokens` may be set to.
    least_tokens: u32,
    reply_tokens: u32,
}

/// One attempt's quote, and the reservation that covers it.
pub(super) struct Hold {
    pub(super) quote: Quote,
    reservation: Reservation,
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
        units as f64 / self.units_in_one()
    }

    /// An amount of tokens or money in whole units.
    pub(super) fn units(&self, amount: f64) -> u64 {
        (amount * self.units_in_one()) as u64
    }

    fn units_in_one(&self) -> f64 {
        if self.prices.is_some() { UNITS_PER_MONEY } else { 1.0 }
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
        let thinking = options.budget_tokens.unwrap_or(0);
        let reply_tokens = match options.max_tokens.or(to.max_output_tokens) {
            Some(limit) => limit,
            // Servers refuse a limit that does not fit into the window beside the prompt.
            None if is_first => {
                let room = to.context_window.and_then(|window| u32::try_from(window / 4).ok());
                DEFAULT_REPLY_TOKENS.min(room.unwrap_or(u32::MAX)).saturating_add(thinking)
            }
            None => {
                return Err(Error::config(format!(
                    "a budget cannot bound the reply of the fallback `{model}`; set `max_tokens`, \
                     or wrap each provider by itself"
                )));
            }
        };
        // The next run finds a batched request only if it is the same, whatever is left by then.
        let least_tokens = if is_first && options.max_tokens.is_none() && !to.is_batched {
            reply_tokens.min(LEAST_REPLY_TOKENS.saturating_add(thinking))
        } else {
            reply_tokens
        };
        let input_tokens = self.worst_input_tokens(request, to)?;
        let (input_rate, output_rate) = price.worst_rates(input_tokens);
        let input = cost(input_tokens, input_rate * scale);
        let units_per_output_token = output_rate * scale;
        let prices = self.prices.clone();
        Ok(Quote {
            price,
            prices,
            scale,
            input,
            units_per_output_token,
            least_tokens,
            reply_tokens,
        })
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
        let cure = "add one with `Prices::with`, as published tables lag behind new models";
        let missing = || Error::config(format!("the budget has no price for `{model}`; {cure}"));
        Ok((prices.get(model).ok_or_else(missing)?.clone(), UNITS_PER_MONEY / 1e6))
    }

    fn worst_input_tokens(&self, request: &Request, to: &ProviderInfo) -> Result<u64> {
        let size = request.size();
        let blocks = request.messages.iter().flat_map(|message| &message.content);
        let Some(pages) = blocks.flat_map(Block::parts).map(most_pages).sum::<Option<u64>>() else {
            let message =
                "a budget bounds a PDF at a URL by the model's window; set `context_window`";
            return to.context_window.ok_or_else(|| Error::config(message));
        };
        let explained = !request.tools.is_empty() || request.output.is_some();
        let hidden = HIDDEN_TOKENS + if explained { HIDDEN_TOOL_TOKENS } else { 0 };
        let text = size.text_bytes + hidden + pages * PAGE_TEXT_TOKENS;
        let tokens = (size.images + pages).saturating_mul(self.image_tokens).saturating_add(text);
        Ok(tokens.min(to.context_window.unwrap_or(u64::MAX)))
    }
}

/// The most pages that a block has, or `None` for a PDF at a URL.
///
/// Each page is an object of the type `/Page`. An object stream hides those, but not the pages'
/// contents, which are streams and so each have a `/Length`.
fn most_pages(block: &Block) -> Option<u64> {
    let pdf = match &block.kind {
        BlockKind::Document { source: Media::Data { data, .. } } => data,
        BlockKind::Document { .. } => return None,
        _ => return Some(0),
    };
    let (mut pages, mut streams, mut has_object_streams) = (0, 0, false);
    for after_slash in pdf.split(|byte| *byte == b'/') {
        match after_slash.split(|byte| !byte.is_ascii_alphanumeric()).next() {
            Some(b"Page") => pages += 1,
            Some(b"Length") => streams += 1,
            Some(b"ObjStm") => has_object_streams = true,
            _ => {}
        }
    }
    Some(pages.max(if has_object_streams { streams } else { 0 }).max(1))
}

impl Quote {
    pub(super) fn claim(&self) -> Claim {
        Claim { least: self.worst(self.least_tokens), most: self.worst(self.reply_tokens) }
    }

    fn worst(&self, reply_tokens: u32) -> u64 {
        self.input.saturating_add(cost(reply_tokens.into(), self.units_per_output_token))
    }

    /// Lowers the request's `max_tokens` if the reservation is less than was asked for.
    pub(super) fn hold(
        mut self,
        reservation: Reservation,
        request: &mut Request,
        to: &ProviderInfo,
    ) -> Hold {
        let is_lowered = reservation.amount < self.claim().most;
        if is_lowered {
            let affordable = self.affordable_output(reservation.amount - self.input);
            self.reply_tokens = affordable.max(self.least_tokens);
        }
        self.bound(request, to);
        Hold { quote: self, reservation, is_lowered }
    }

    /// Sets `max_tokens`, unless the reply has this quote's limit already.
    pub(super) fn bound(&self, request: &mut Request, to: &ProviderInfo) {
        if request.options.max_tokens.or(to.max_output_tokens) != Some(self.reply_tokens) {
            Arc::make_mut(&mut request.options).max_tokens = Some(self.reply_tokens);
        }
    }

    /// The most output tokens that `units` pay for.
    fn affordable_output(&self, units: u64) -> u32 {
        let tokens = (units as f64 / self.units_per_output_token) as u32;
        // The division can round up.
        tokens.saturating_sub((cost(tokens.into(), self.units_per_output_token) > units).into())
    }

    /// What an attempt that may be billed is charged.
    pub(super) fn charge(&self, attempt: &Attempt<'_>, by_model: &[(String, Usage)]) -> u64 {
        let Some(prices) = self.prices.as_ref().filter(|_| !by_model.is_empty()) else {
            return self.charge_at(&self.price, attempt);
        };
        let parts = by_model.iter().map(|(model, usage)| {
            let price = prices.get(model).unwrap_or(&self.price);
            self.charge_at(price, &Attempt { usage: *usage, ..*attempt })
        });
        // The call has been made, so a missing price can no longer stop it.
        let is_priced = by_model.iter().all(|(model, _)| prices.contains_key(model));
        parts.fold(0, u64::saturating_add).max(if is_priced { 0 } else { self.claim().most })
    }

    fn charge_at(&self, price: &Price, attempt: &Attempt<'_>) -> u64 {
        // No prompt is free, so an input count of 0 is a server's placeholder for an unknown usage.
        if attempt.usage.input_tokens == Some(0) {
            return self.claim().most;
        }
        let bill = price.bill(attempt.usage);
        let worst_output = cost(self.reply_tokens.into(), self.units_per_output_token);
        let input = bill.input.map_or(self.input, |lines| self.units(&lines));
        let output = bill.output.map_or(worst_output, |lines| self.units(&lines));
        // The model may have written more than a broken stream got to report. Without an input
        // count, the tier and so the rate of the output is not known.
        let is_tier_unknown = bill.input.is_none() && price.has_tiers();
        let floor = if attempt.error.is_some() || is_tier_unknown { worst_output } else { 0 };
        input.saturating_add(output.max(floor)).saturating_add(self.units(&[bill.searches]))
    }

    fn units(&self, lines: &[Line]) -> u64 {
        let costs = lines.iter().map(|line| cost(line.count, line.rate * self.scale));
        costs.fold(0, u64::saturating_add)
    }
}

impl Hold {
    pub(super) fn mark_sent(&mut self) {
        self.reservation.charge = self.quote.claim().most;
    }

    /// Charges the attempt, and returns the hold if a retry should keep it.
    pub(super) fn settle(
        mut self,
        attempt: &Attempt<'_>,
        by_model: &[(String, Usage)],
    ) -> Option<Self> {
        let is_billed = attempt.may_be_billed();
        self.reservation.charge = if is_billed { self.quote.charge(attempt, by_model) } else { 0 };
        // A retry cannot be lowered again, so it would not fit if another call spent first.
        (self.is_lowered && !is_billed).then_some(self)
    }
}
