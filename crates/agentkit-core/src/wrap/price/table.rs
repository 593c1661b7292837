//! Prices by model, the table of them that litellm publishes, and what a ledger cost.

use std::{collections::BTreeMap, collections::BTreeSet, fmt, iter::Sum, ops::AddAssign};

use serde_json::{Map, Value};

use super::{Item, Price, Rates, Tier};
use crate::data::{error::Error, error::Result, usage::ModelCall};

/// Prices by model, for cost reports and for [`Budget::money`](crate::Budget::money).
///
/// ```
/// use agentkit_core::{ModelCall, Price, Prices, Usage};
///
/// let table = r#"{"big": {"input_cost_per_token": 3e-6, "output_cost_per_token": 15e-6}}"#;
/// let prices = Prices::from_litellm(table)?.with("small", Price::per_million(1.0, 5.0));
/// let ledger = ["big", "small"].map(|model| ModelCall::new("", model, Usage::new(1000, 100)));
/// assert_eq!(prices.cost(&ledger).total(), Some(0.006));
/// # Ok::<(), agentkit_core::Error>(())
/// ```
#[derive(Clone, Default, PartialEq)]
#[must_use]
pub struct Prices(BTreeMap<String, Price>);

impl Prices {
    /// Reads the text of litellm's `model_prices_and_context_window.json`. It keeps the text models
    /// that have prices for input and output tokens, under the table's own keys.
    ///
    /// # Errors
    /// `Config` if the text is not such a table, or a price is not a number of 0 or more.
    pub fn from_litellm(json: &str) -> Result<Self> {
        let table: Map<String, Value> = serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|fault| {
            Error::config(format!("the price table is not a JSON object: {fault}"))
        })?;
        let mut prices = BTreeMap::new();
        for (model, fields) in &table {
            let target = fields["alias_of"].as_str().and_then(|target| table.get(target));
            if let Some(price) = (Listing { model, fields: target.unwrap_or(fields) }).price()? {
                prices.insert(model.clone(), price);
            }
        }
        if prices.is_empty() {
            return Err(Error::config(
                "the price table has no model with `input_cost_per_token` and `output_cost_per_token`",
            ));
        }
        Ok(Self(prices))
    }

    /// The prices whose keys start with `host` and a slash, without that start. litellm lists most
    /// hosts in this way, such as `azure`, `vertex_ai`, `gemini` and `openrouter`.
    pub fn of_host(&self, host: &str) -> Self {
        let prefix = format!("{}/", host.trim_end_matches('/'));
        self.0
            .iter()
            .filter_map(|(key, price)| Some((key.strip_prefix(&prefix)?, *price)))
            .collect()
    }

    /// Adds or replaces a model's price.
    pub fn with(mut self, model: impl Into<String>, price: Price) -> Self {
        self.0.insert(model.into(), price);
        self
    }

    /// The price of the model that has exactly this name.
    pub fn get(&self, model: &str) -> Option<Price> {
        self.0.get(model).copied()
    }

    /// What the calls of a ledger cost, each at the price of its own model and tier.
    pub fn cost<'a>(&self, ledger: impl IntoIterator<Item = &'a ModelCall>) -> Cost {
        let mut cost = Cost::default();
        for call in ledger {
            let price = self.0.get(&call.model);
            if price.is_none() {
                cost.unpriced_models.insert(call.model.clone());
            }
            let (known, is_whole) = price.map_or((0.0, false), |p| p.known_cost(call.usage));
            // No prompt is free, so an input count of 0 is a server's placeholder.
            let is_known = is_whole && !call.partial && call.usage.input_tokens != Some(0);
            cost.millionths += known;
            cost.unknown_calls += u64::from(!is_known);
        }
        cost
    }
}

impl<M: Into<String>> FromIterator<(M, Price)> for Prices {
    fn from_iter<I: IntoIterator<Item = (M, Price)>>(prices: I) -> Self {
        Self(prices.into_iter().map(|(model, price)| (model.into(), price)).collect())
    }
}

impl IntoIterator for Prices {
    type Item = (String, Price);
    type IntoIter = std::collections::btree_map::IntoIter<String, Price>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

debug_as!(Prices, |prices, f| write!(f, "Prices({} models)", prices.0.len()));

/// What some calls cost. Costs add up with `+=` and `sum`.
///
/// It is displayed as `0.004500`, or as `at least 0.004500 (1 call of unknown cost)`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cost {
    millionths: f64,
    unknown_calls: u64,
    unpriced_models: BTreeSet<String>,
}

impl Cost {
    /// The cost, or `None` if that of any call is unknown.
    pub fn total(&self) -> Option<f64> {
        (self.unknown_calls == 0).then(|| self.at_least())
    }

    /// The cost of all that was reported and has a price.
    pub fn at_least(&self) -> f64 {
        self.millionths / 1e6
    }

    /// The calls that lack a count or a price, or that broke off before their last count.
    pub fn unknown_calls(&self) -> u64 {
        self.unknown_calls
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.millionths += other.millionths;
        self.unknown_calls += other.unknown_calls;
        self.unpriced_models.extend(other.unpriced_models);
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        let mut sum = Self::default();
        costs.for_each(|cost| sum += cost);
        sum
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (amount, digits) = (self.at_least(), f.precision().unwrap_or(6));
        let calls = match self.unknown_calls {
            0 => return write!(f, "{amount:.digits$}"),
            1 => "call",
            _ => "calls",
        };
        write!(f, "at least {amount:.digits$} ({} {calls} of unknown cost", self.unknown_calls)?;
        for model in &self.unpriced_models {
            write!(f, "; no price for `{model}`")?;
        }
        f.write_str(")")
    }
}

/// litellm's table is an object with an entry for each model. A price's field is one of these names,
/// then `_above_200k_tokens` or the like for a tier, and then `_batches` for a batch.
const FIELDS: [(Item, &str); 8] = [
    (Item::Input, "input_cost_per_token"),
    (Item::CacheRead, "cache_read_input_token_cost"),
    (Item::CacheWrite, "cache_creation_input_token_cost"),
    (Item::CacheWrite1h, "cache_creation_input_token_cost_above_1hr"),
    (Item::CacheWrite12h, "cache_creation_input_token_cost_above_12hr"),
    (Item::CacheWrite24h, "cache_creation_input_token_cost_above_24hr"),
    (Item::Output, "output_cost_per_token"),
    (Item::Reasoning, "output_cost_per_reasoning_token"),
];

/// A model's entry, or a part of it.
#[derive(Clone, Copy)]
struct Listing<'a> {
    model: &'a str,
    fields: &'a Value,
}

impl Listing<'_> {
    /// `None` for a model that is not billed by its text tokens alone.
    fn price(self) -> Result<Option<Price>> {
        let mode = self.fields["mode"].as_str().unwrap_or("chat");
        if !["chat", "responses", "completion"].contains(&mode)
            || self.number("input_cost_per_request")?.is_some_and(|fee| fee > 0.0)
        {
            return Ok(None);
        }
        let price = match self.fields["tiered_pricing"].as_array() {
            Some(ranges) => self.price_by_ranges(ranges)?,
            None => self.price_by_suffixes()?,
        };
        let searches = Self { fields: &self.fields["search_context_cost_per_query"], ..self };
        let per_search = searches.number("search_context_size_medium")?;
        Ok(price.map(|price| Price { per_search, ..price }).filter(Price::is_valid))
    }

    fn price_by_suffixes(self) -> Result<Option<Price>> {
        let Some(base) = self.tier("", None)? else { return Ok(None) };
        let threshold = |field: &String| {
            let rest = field.strip_prefix("input_cost_per_token_above_")?;
            rest.strip_suffix("k_tokens")?.parse::<u32>().ok()
        };
        let fields = self.fields.as_object().into_iter().flat_map(Map::keys);
        let mut price = Price::of(base);
        for thousands in fields.filter_map(threshold).collect::<BTreeSet<_>>() {
            let suffix = format!("_above_{thousands}k_tokens");
            let Some(tier) = self.tier(&suffix, Some(base.rates))? else { return Ok(None) };
            price = price.with_tier(u64::from(thousands) * 1000, tier);
        }
        Ok(Some(price))
    }

    /// Reads a list of tiers in rising order, each with the `range` of input tokens that it covers.
    fn price_by_ranges(self, ranges: &[Value]) -> Result<Option<Price>> {
        let mut price: Option<Price> = None;
        for fields in ranges {
            let tier = Listing { model: self.model, fields }.tier("", None)?;
            price = match (price, tier.zip(fields["range"][0].as_f64())) {
                (None, Some((tier, 0.0))) => Some(Price::of(tier)),
                (Some(price), Some((tier, above))) => Some(price.with_tier(above as u64, tier)),
                _ => return Ok(None),
            };
        }
        Ok(price)
    }

    fn tier(self, suffix: &str, base: Option<Rates>) -> Result<Option<Tier>> {
        let Some(rates) = self.rates(suffix, base)? else { return Ok(None) };
        Ok(Some(Tier { rates, batch: self.rates(&format!("{suffix}_batches"), Some(rates))? }))
    }

    /// `None` unless both input and output have a rate. The table often leaves out the cache rates
    /// of a tier or a batch. Vendors set those as multiples of the input's rate, so a missing one
    /// is the same multiple as in `usual`.
    fn rates(self, suffix: &str, usual: Option<Rates>) -> Result<Option<Rates>> {
        let mut rates = Rates::default();
        for (item, field) in FIELDS {
            let Some(per_token) = self.number(&format!("{field}{suffix}"))? else { continue };
            // Moving the decimal point in the text avoids the rounding of a multiplication.
            let rate = format!("{per_token}e6").parse().unwrap_or(f64::INFINITY);
            if item != Item::Reasoning || rates.get(Item::Output) != Some(rate) {
                rates = rates.with(item, rate);
            }
        }
        let Some((input, _)) = rates.get(Item::Input).zip(rates.get(Item::Output)) else {
            return Ok(None);
        };
        let usual = usual.filter(|usual| usual.nearest(Item::Input) > 0.0).unwrap_or_default();
        Ok(Some(rates.or(usual.scaled(input / usual.nearest(Item::Input)))))
    }

    fn number(self, field: &str) -> Result<Option<f64>> {
        match &self.fields[field] {
            Value::Null => Ok(None),
            value => value.as_f64().filter(|number| *number >= 0.0).map(Some).ok_or_else(|| {
                Error::config(format!(
                    "in the price table, `{field}` of `{}` is {value}; write a number of 0 or more",
                    self.model
                ))
            }),
        }
    }
}
