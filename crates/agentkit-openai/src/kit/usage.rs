//! The usage of a reply, in the words of either protocol.

use agentkit_core::{Usage, kit::Count, kit::Lenient};
use serde::Deserialize;

/// A reply's `usage`. Compatible servers add names of their own, and some send several for one count.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Counts {
    input_tokens: Count,
    output_tokens: Count,
    input_tokens_details: Lenient<Details>,
    output_tokens_details: Lenient<Details>,
    prompt_tokens: Count,
    completion_tokens: Count,
    total_tokens: Count,
    prompt_tokens_details: Lenient<Details>,
    completion_tokens_details: Lenient<Details>,
    prompt_cache_hit_tokens: Count,
    cache_read_input_tokens: Count,
    cache_creation_input_tokens: Count,
    reasoning_tokens: Count,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
struct Details {
    cached_tokens: Count,
    cache_write_tokens: Count,
    cache_write_tokens_details: Lenient<CacheWrites>,
    reasoning_tokens: Count,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
struct CacheWrites {
    ttl_12h_tokens: Count,
}

impl Counts {
    /// The counts in agentkit's terms.
    pub fn usage(&self) -> Usage {
        let prompt =
            self.prompt_tokens_details.0.or(self.input_tokens_details.0).unwrap_or_default();
        let completion =
            self.completion_tokens_details.0.or(self.output_tokens_details.0).unwrap_or_default();
        let mut usage = Usage::default();
        usage.input_tokens = self.prompt_tokens.0.or(self.input_tokens.0);
        usage.output_tokens = self.completion_tokens.0.or(self.output_tokens.0);
        usage.total_tokens = self.total_tokens.0;
        usage.cache_read_input_tokens = prompt
            .cached_tokens
            .0
            .or(self.prompt_cache_hit_tokens.0)
            .or(self.cache_read_input_tokens.0);
        usage.cache_creation_input_tokens =
            prompt.cache_write_tokens.0.or(self.cache_creation_input_tokens.0);
        usage.cache_creation_12h_input_tokens =
            prompt.cache_write_tokens_details.0.and_then(|writes| writes.ttl_12h_tokens.0);
        usage.reasoning_tokens = completion.reasoning_tokens.0.or(self.reasoning_tokens.0);
        usage.normalize();
        usage
    }
}
