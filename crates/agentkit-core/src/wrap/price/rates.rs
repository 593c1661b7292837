//! The kinds of token that have a rate of their own, and how many of each a call used.

use crate::data::usage::Usage;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Item {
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
    pub(super) const INPUTS: [Self; 6] = [
        Self::Input,
        Self::CacheRead,
        Self::CacheWrite,
        Self::CacheWrite1h,
        Self::CacheWrite12h,
        Self::CacheWrite24h,
    ];
    pub(super) const OUTPUTS: [Self; 2] = [Self::Output, Self::Reasoning];
}

/// What a million of each [`Item`] cost, where that is known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Rates([Option<f64>; 8]);

impl Rates {
    pub(super) fn get(&self, item: Item) -> Option<f64> {
        self.0[item as usize]
    }

    pub(super) fn with(mut self, item: Item, rate: f64) -> Self {
        self.0[item as usize] = Some(rate);
        self
    }

    pub(super) fn listed(self) -> impl Iterator<Item = f64> {
        self.0.into_iter().flatten()
    }

    pub(super) fn scaled(self, factor: f64) -> Self {
        Self(self.0.map(|rate| rate.map(|rate| rate * factor)))
    }

    /// These rates, with `other`'s in the gaps.
    pub(super) fn or(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].or(other.0[index])))
    }

    /// Reasoning needs no rate of its own, since it is output.
    pub(super) fn has_rate_for(&self, item: Item) -> bool {
        self.get(item).is_some() || item == Item::Reasoning
    }

    /// The rate of `item`, or what a budget charges in its place.
    pub(super) fn nearest(&self, item: Item) -> f64 {
        self.get(item).unwrap_or_else(|| match item {
            Item::Input | Item::Output => 0.0,
            Item::CacheRead => self.nearest(Item::Input),
            Item::CacheWrite => self.nearest(Item::Input) * 1.25,
            Item::CacheWrite1h => self.nearest(Item::CacheWrite),
            Item::CacheWrite12h => self.nearest(Item::CacheWrite1h),
            Item::CacheWrite24h => self.nearest(Item::CacheWrite12h),
            Item::Reasoning => self.nearest(Item::Output),
        })
    }

    pub(super) fn highest(&self, items: &[Item]) -> f64 {
        items.iter().map(|item| self.nearest(*item)).fold(0.0, f64::max)
    }
}

/// A part of the input that the server does not report is taken to be empty.
pub(super) fn input_counts(usage: Usage) -> Option<[(Item, u64); 6]> {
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
pub(super) fn output_counts(usage: Usage) -> Option<[(Item, u64); 2]> {
    let rest = usage.total_tokens.zip(usage.input_tokens).map(|(all, i)| all.saturating_sub(i));
    let output = usage.output_tokens?.max(rest.unwrap_or(0));
    let reasoning = usage.reasoning_tokens.unwrap_or(0).min(output);
    Some([(Item::Output, output - reasoning), (Item::Reasoning, reasoning)])
}
