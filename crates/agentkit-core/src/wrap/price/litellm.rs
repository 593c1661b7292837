//! Reads the price table that litellm publishes.
//!
//! The table is an object with an entry for each model. A price's field is a name from [`FIELDS`],
//! then `_above_200k_tokens` or the like for a tier, and then `_batches` for a batch.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::{Price, Tier, rates::Item, rates::Rates};
use crate::data::{error::Error, error::Result};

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

pub(super) fn read(json: &str) -> Result<BTreeMap<String, Price>> {
    let table: Map<String, Value> = serde_json::from_str(json.trim_start_matches('\u{feff}'))
        .map_err(|fault| Error::config(format!("the price table is not a JSON object: {fault}")))?;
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
    Ok(prices)
}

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
