//! Prices by model, and what a ledger cost.

use std::{collections::BTreeMap, collections::BTreeSet, fmt, iter::Sum, ops::AddAssign};

use super::{Price, litellm};
use crate::data::{error::Result, usage::ModelCall};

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
        litellm::read(json).map(Self)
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
