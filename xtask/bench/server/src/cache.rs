//! A model of the vendors' prompt caches, for their default models.
//!
//! Both write only the prefixes that end at a mark, and keep each for a time after its last use.
//! Claude looks for a prefix only near a mark. OpenAI finds one only under the same key.

use std::collections::HashMap;
use std::time::Duration;

use common::Backend;
use serde_json::Value;

use crate::prompt::{Lifetime, Prefix, Prompt};

const MIN_CACHED_TOKENS: usize = 1024;
/// How many blocks Claude checks for each mark, the marked one included.
const LOOK_BACK: usize = 20;
const READ_PRICE: f64 = 0.05;

/// How a prompt's tokens are billed.
#[derive(Clone, Copy, Default)]
pub struct Tokens {
    pub read: usize,
    pub written: usize,
    pub plain: usize,
    /// Of all three, in tokens at the plain price.
    pub price: f64,
}

/// For each key and prefix, its lifetime and its last use.
#[derive(Default)]
pub struct Cache(HashMap<String, HashMap<u64, (Duration, Duration)>>);

impl Cache {
    pub fn send(&mut self, prompt: &Prompt, now: Duration) -> Tokens {
        let look_back = if prompt.backend == Backend::Claude { LOOK_BACK } else { usize::MAX };
        self.bill(&prompt.key, &prompt.prefixes, look_back, now)
    }

    /// Bills the prompt as if each block had a mark and all requests had one key. With `is_one_off`
    /// the last block has none, since nothing will read it.
    pub fn send_perfectly(&mut self, prompt: &Prompt, is_one_off: bool, now: Duration) -> Tokens {
        let mark = Some(Lifetime::named(prompt.backend, &Value::Null));
        let mut all: Vec<_> = prompt.prefixes.iter().map(|p| Prefix { mark, ..*p }).collect();
        if let Some(last) = all.last_mut().filter(|_| is_one_off) {
            last.mark = None;
        }
        self.bill("", &all, 1, now)
    }

    fn bill(&mut self, key: &str, prefixes: &[Prefix], look_back: usize, now: Duration) -> Tokens {
        let entries = self.0.entry(key.to_owned()).or_default();
        entries.retain(|_, (lifetime, used)| now <= *used + *lifetime);
        let marks = (prefixes.iter().enumerate())
            .filter(|(_, prefix)| prefix.tokens >= MIN_CACHED_TOKENS)
            .filter_map(|(at, prefix)| Some((at, prefix, prefix.mark?)));
        let searched =
            marks.clone().flat_map(|(at, ..)| prefixes[..=at].iter().rev().take(look_back));
        let found = searched.filter(|prefix| entries.contains_key(&prefix.hash));
        let mut read = 0;
        if let Some(longest) = found.max_by_key(|prefix| prefix.tokens) {
            entries.entry(longest.hash).and_modify(|(_, used)| *used = now);
            read = longest.tokens;
        }
        let (mut cached, mut price) = (read, READ_PRICE * read as f64);
        for (_, prefix, lifetime) in marks {
            entries.insert(prefix.hash, (lifetime.time, now));
            price += lifetime.price * prefix.tokens.saturating_sub(cached) as f64;
            cached = cached.max(prefix.tokens);
        }
        let plain = prefixes.last().map_or(0, |prefix| prefix.tokens) - cached;
        Tokens { read, written: cached - read, plain, price: price + plain as f64 }
    }
}
