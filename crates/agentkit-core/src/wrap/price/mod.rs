//! What one model's calls cost.

pub(crate) mod table;

use crate::data::usage::Usage;

/// The most tiers for long prompts that a price can have.
const MAX_LONG_TIERS: usize = 3;

/// What a model's tokens cost, per million, in any currency.
///
/// ```
/// use agentkit_core::{Price, Usage};
///
/// let long = Price::per_million(6.0, 22.5).cache_read(0.6);
/// let price = Price::per_million(3.0, 15.0).cache_read(0.3).above(200_000, long);
/// assert_eq!(price.cost(Usage::new(1000, 100)), Some(0.0045));
/// assert_eq!(price.cost(Usage::new(250_000, 0)), Some(1.5));
/// assert_eq!(price.cost(Usage::default()), None);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Price {
    base: Tier,
    /// Each tier for long prompts, and the number of input tokens above which it applies.
    long: [Option<(u64, Tier)>; MAX_LONG_TIERS],
    has_too_many_tiers: bool,
    /// What a batch pays of the rates of a tier that lists none for batches.
    batch_factor: Option<f64>,
    per_search: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Tier {
    rates: Rates,
    batch: Option<Rates>,
}

/// A number of tokens or searches, and what a million of them cost.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub(super) count: u64,
    pub(super) rate: f64,
    /// False if the price lacks this rate, and `rate` is the nearest one that it has.
    is_listed: bool,
}

/// One call's usage at its rates. A side whose count was not reported is `None`.
pub(super) struct Bill {
    pub(super) input: Option<[Line; 6]>,
    pub(super) output: Option<[Line; 2]>,
    pub(super) searches: Line,
}

impl Price {
    /// Prices of input and output. Until set, a cache read costs as much as input and a cache write
    /// 1.25 times that, since Claude requests write to the cache by default. A batch pays half.
    pub fn per_million(input: f64, output: f64) -> Self {
        let rates = Rates::default().with(Item::Input, input).with(Item::Output, output);
        let price = Self::of(Tier { rates, batch: None });
        price.cache_read(input).cache_write(input * 1.25).batch_factor(0.5)
    }

    fn of(base: Tier) -> Self {
        let long = [None; MAX_LONG_TIERS];
        Self { base, long, has_too_many_tiers: false, batch_factor: None, per_search: None }
    }

    /// The price of input that is read from the prompt cache.
    pub fn cache_read(self, per_million: f64) -> Self {
        self.with(Item::CacheRead, per_million)
    }

    /// The price of input that is written to the prompt cache, for the vendor's shortest lifetime.
    pub fn cache_write(self, per_million: f64) -> Self {
        self.with(Item::CacheWrite, per_million)
    }

    /// The price of input that is written to the prompt cache for an hour.
    pub fn cache_write_1h(self, per_million: f64) -> Self {
        self.with(Item::CacheWrite1h, per_million)
    }

    /// The price of input that is written to the prompt cache for 12 hours.
    pub fn cache_write_12h(self, per_million: f64) -> Self {
        self.with(Item::CacheWrite12h, per_million)
    }

    /// The price of input that is written to the prompt cache for 24 hours.
    pub fn cache_write_24h(self, per_million: f64) -> Self {
        self.with(Item::CacheWrite24h, per_million)
    }

    /// The fee for one web search that the server runs.
    pub fn web_search(self, each: f64) -> Self {
        Self { per_search: Some(each), ..self }
    }

    /// What a call in a batch pays of each token's price, in every tier. By default 0.5.
    pub fn batch_factor(mut self, factor: f64) -> Self {
        self.base.batch = None;
        self.long.iter_mut().flatten().for_each(|(_, tier)| tier.batch = None);
        Self { batch_factor: Some(factor), ..self }
    }

    /// Prices all tokens of a call as `long` does, once its input, cached tokens included, is over
    /// `input_tokens`. A price can have three such tiers; with more it is invalid.
    pub fn above(self, input_tokens: u64, long: Price) -> Self {
        self.with_tier(input_tokens, long.base)
    }

    /// What one call cost. A sum of calls would fall into the wrong tier, so give a ledger to
    /// [`Prices::cost`](crate::Prices::cost).
    ///
    /// It is `None` if the input or output count was not reported, if something was reported that
    /// this price has no rate for, or if the price is negative or not finite.
    pub fn cost(self, usage: Usage) -> Option<f64> {
        let (millionths, is_whole) = self.known_cost(usage);
        is_whole.then_some(millionths / 1e6)
    }

    /// The part of a call's cost that is known, in millionths, and whether that is all of it.
    fn known_cost(&self, usage: Usage) -> (f64, bool) {
        if !self.is_valid() {
            return (0.0, false);
        }
        let Bill { input, output, searches } = self.bill(usage);
        let (mut sum, mut is_whole) = (0.0, input.is_some() && output.is_some());
        for line in input.iter().flatten().chain(output.iter().flatten()).chain([&searches]) {
            if line.is_listed {
                sum += line.count as f64 * line.rate;
            } else {
                is_whole &= line.count == 0;
            }
        }
        (sum, is_whole)
    }

    fn with(mut self, item: Item, per_million: f64) -> Self {
        self.base.rates = self.base.rates.with(item, per_million);
        self
    }

    fn with_tier(mut self, above: u64, tier: Tier) -> Self {
        match self.long.iter_mut().find(|slot| slot.is_none_or(|(taken, _)| taken == above)) {
            Some(slot) => *slot = Some((above, tier)),
            None => self.has_too_many_tiers = true,
        }
        self
    }

    /// The tiers that a prompt of at most `input_tokens` can fall into, with their thresholds.
    fn tiers_up_to(&self, input_tokens: u64) -> impl Iterator<Item = (u64, &Tier)> {
        let long = self.long.iter().flatten().filter(move |(above, _)| input_tokens > *above);
        [(0, &self.base)].into_iter().chain(long.map(|(above, tier)| (*above, tier)))
    }

    fn batch_rates(&self, tier: &Tier) -> Option<Rates> {
        tier.batch.or_else(|| Some(tier.rates.scaled(self.batch_factor?)))
    }

    fn rates_up_to(&self, input_tokens: u64) -> impl Iterator<Item = Rates> {
        let both = |(_, tier): (u64, &Tier)| [Some(tier.rates), self.batch_rates(tier)];
        self.tiers_up_to(input_tokens).flat_map(both).flatten()
    }

    pub(super) fn has_tiers(&self) -> bool {
        self.long.iter().any(Option::is_some)
    }

    pub(super) fn is_valid(&self) -> bool {
        let mut amounts = self.rates_up_to(u64::MAX).flat_map(Rates::listed).chain(self.per_search);
        !self.has_too_many_tiers && amounts.all(|amount| amount.is_finite() && amount >= 0.0)
    }

    /// The highest rates of input and of output for a prompt of at most `input_tokens`.
    pub(super) fn worst_rates(&self, input_tokens: u64) -> (f64, f64) {
        self.rates_up_to(input_tokens).fold((0.0, 0.0), |(input, output), rates| {
            (rates.highest(&Item::INPUTS).max(input), rates.highest(&Item::OUTPUTS).max(output))
        })
    }

    pub(super) fn bill(&self, usage: Usage) -> Bill {
        let reached = self.tiers_up_to(usage.input_tokens.unwrap_or(0));
        let tier = reached.max_by_key(|(above, _)| *above).map_or(&self.base, |(_, tier)| tier);
        let is_batched = usage.batch_requests.is_some_and(|calls| calls > 0);
        let rates = if is_batched { self.batch_rates(tier) } else { Some(tier.rates) };
        let line = |(item, count)| Line {
            count,
            rate: rates.unwrap_or(tier.rates).nearest(item),
            is_listed: rates.is_some_and(|rates| rates.has_rate_for(item)),
        };
        Bill {
            input: input_counts(usage).map(|counts| counts.map(line)),
            output: output_counts(usage).map(|counts| counts.map(line)),
            searches: Line {
                count: usage.web_search_requests.unwrap_or(0),
                rate: self.per_search.unwrap_or(0.0) * 1e6,
                is_listed: self.per_search.is_some(),
            },
        }
    }
}

/// A kind of token that has a rate of its own.
#[derive(Clone, Copy, PartialEq)]
enum Item {
    Input,
    CacheRead,
    CacheWrite,
    CacheWrite1h,
    CacheWrite12h,
    CacheWrite24h,
    Output,
    Reasoning,
}

impl Item {
    const INPUTS: [Self; 6] = [
        Self::Input,
        Self::CacheRead,
        Self::CacheWrite,
        Self::CacheWrite1h,
        Self::CacheWrite12h,
        Self::CacheWrite24h,
    ];
    const OUTPUTS: [Self; 2] = [Self::Output, Self::Reasoning];
}

/// What a million of each [`Item`] cost, where that is known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Rates([Option<f64>; 8]);

impl Rates {
    fn get(&self, item: Item) -> Option<f64> {
        self.0[item as usize]
    }

    fn with(mut self, item: Item, rate: f64) -> Self {
        self.0[item as usize] = Some(rate);
        self
    }

    fn listed(self) -> impl Iterator<Item = f64> {
        self.0.into_iter().flatten()
    }

    fn scaled(self, factor: f64) -> Self {
        Self(self.0.map(|rate| rate.map(|rate| rate * factor)))
    }

    /// These rates, with `other`'s in the gaps.
    fn or(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].or(other.0[index])))
    }

    /// Reasoning needs no rate of its own, since it is output.
    fn has_rate_for(&self, item: Item) -> bool {
        self.get(item).is_some() || item == Item::Reasoning
    }

    /// The rate of `item`, or what a budget charges in its place.
    fn nearest(&self, item: Item) -> f64 {
        self.get(item).unwrap_or_else(|| match item {
            Item::Input | Item::Output => 0.0,
            Item::CacheRead => self.nearest(Item::Input),
            Item::CacheWrite => self.nearest(Item::Input) * 1.25,
            Item::CacheWrite1h => {
                self.nearest(Item::CacheWrite).max(self.nearest(Item::Input) * 2.0)
            }
            Item::CacheWrite12h => {
                self.nearest(Item::CacheWrite1h).max(self.nearest(Item::Input) * 2.5)
            }
            Item::CacheWrite24h => self.nearest(Item::CacheWrite12h),
            Item::Reasoning => self.nearest(Item::Output),
        })
    }

    /// A long-lived write counts only if it has a rate, or every reservation would double.
    fn highest(&self, items: &[Item]) -> f64 {
        let likely = |item: &&Item| self.get(**item).is_some() || matches!(item, Item::CacheWrite);
        items.iter().filter(likely).map(|item| self.nearest(*item)).fold(0.0, f64::max)
    }
}

/// A part of the input that the server does not report is taken to be empty.
fn input_counts(usage: Usage) -> Option<[(Item, u64); 6]> {
    let [read, written, hour, half_day, day] = [
        usage.cache_read_input_tokens,
        usage.cache_creation_input_tokens,
        usage.cache_creation_1h_input_tokens,
        usage.cache_creation_12h_input_tokens,
        usage.cache_creation_24h_input_tokens,
    ]
    .map(|count| count.unwrap_or(0));
    let long_lived = hour.saturating_add(half_day).saturating_add(day);
    let plain = usage.input_tokens?.saturating_sub(read).saturating_sub(written.max(long_lived));
    Some([
        (Item::Input, plain),
        (Item::CacheRead, read),
        (Item::CacheWrite, written.saturating_sub(long_lived)),
        (Item::CacheWrite1h, hour),
        (Item::CacheWrite12h, half_day),
        (Item::CacheWrite24h, day),
    ])
}

/// Some servers count reasoning only in the total, so the output is at least what that leaves.
fn output_counts(usage: Usage) -> Option<[(Item, u64); 2]> {
    let rest = usage.total_tokens.zip(usage.input_tokens).map(|(all, i)| all.saturating_sub(i));
    let output = usage.output_tokens?.max(rest.unwrap_or(0));
    let reasoning = usage.reasoning_tokens.unwrap_or(0).min(output);
    Some([(Item::Output, output - reasoning), (Item::Reasoning, reasoning)])
}
