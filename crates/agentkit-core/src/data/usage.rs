//! Token counts, as providers report them.

use std::{collections::BTreeMap, time::Duration, time::SystemTime};

use serde::{Deserialize, Serialize};

/// Token counts that a provider reported. One that it did not report is `None`, never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The whole prompt, cache reads and writes included, for every provider.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_tokens: Option<u64>,
    /// The output as the provider counts it, which nearly always includes reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_tokens: Option<u64>,
    /// The reported total, else input plus output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_tokens: Option<u64>,
    /// The part of the input that was read from the prompt cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_read_input_tokens: Option<u64>,
    /// The part of the input that was written to the prompt cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_creation_input_tokens: Option<u64>,
    /// The part of the cache writes that lasts an hour, on Claude. Writes that are in none of these
    /// parts have the vendor's shortest lifetime: 5 minutes on Claude, and 30 at OpenAI.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_creation_1h_input_tokens: Option<u64>,
    /// The part of the cache writes that lasts 12 hours, at OpenAI.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_creation_12h_input_tokens: Option<u64>,
    /// The part of the cache writes that lasts 24 hours, on Claude.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_creation_24h_input_tokens: Option<u64>,
    /// The output that was spent on reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_tokens: Option<u64>,
    /// The web searches that the server ran, which are billed beside the tokens. Claude reports it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub web_search_requests: Option<u64>,
    /// The calls that a batch served, and that are billed at its discount: 1 for such a call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch_requests: Option<u64>,
}

impl Usage {
    /// Usage with these input and output counts, and nothing else reported.
    pub fn new(input_tokens: u64, output_tokens: u64) -> Self {
        Self {
            input_tokens: Some(input_tokens),
            output_tokens: Some(output_tokens),
            ..Self::default()
        }
    }

    /// Adds a separate call's counts. The sum saturates, and is `None` only if both are.
    pub fn accumulate(&mut self, other: Usage) {
        self.combine(other, |ours, theirs| match (ours, theirs) {
            (Some(ours), Some(theirs)) => Some(ours.saturating_add(theirs)),
            _ => ours.or(theirs),
        });
    }

    /// Takes in a later snapshot of the same call: each count that it reports wins.
    pub fn merge(&mut self, later: Usage) {
        self.combine(later, |earlier, later| later.or(earlier));
    }

    /// Fills a missing total from input plus output, if both were reported.
    pub fn normalize(&mut self) {
        let sum = self.input_tokens.zip(self.output_tokens).map(|(i, o)| i.saturating_add(o));
        self.total_tokens = self.total_tokens.or(sum);
    }

    /// Whether any input was read from the prompt cache.
    pub fn has_cache_read(&self) -> bool {
        self.cache_read_input_tokens.is_some_and(|count| count > 0)
    }

    /// Whether any input was written to the prompt cache.
    pub fn has_cache_creation(&self) -> bool {
        self.cache_creation_input_tokens.is_some_and(|count| count > 0)
    }

    /// Whether every count is zero or unreported.
    pub fn is_zero(&self) -> bool {
        let mut copy = *self;
        copy.counts().iter().all(|count| count.unwrap_or(0) == 0)
    }

    pub(crate) fn sum(ledger: &[ModelCall]) -> Self {
        let mut sum = Self::default();
        ledger.iter().for_each(|call| sum.accumulate(call.usage));
        sum
    }

    fn combine(&mut self, mut other: Usage, rule: fn(Option<u64>, Option<u64>) -> Option<u64>) {
        for (ours, theirs) in self.counts().into_iter().zip(other.counts()) {
            *ours = rule(*ours, *theirs);
        }
    }

    fn counts(&mut self) -> [&mut Option<u64>; 11] {
        [
            &mut self.input_tokens,
            &mut self.output_tokens,
            &mut self.total_tokens,
            &mut self.cache_read_input_tokens,
            &mut self.cache_creation_input_tokens,
            &mut self.cache_creation_1h_input_tokens,
            &mut self.cache_creation_12h_input_tokens,
            &mut self.cache_creation_24h_input_tokens,
            &mut self.reasoning_tokens,
            &mut self.web_search_requests,
            &mut self.batch_requests,
        ]
    }
}

/// One row of a turn's ledger: one call to a model, and what was reported for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelCall {
    /// Names the row, so that one which is reported twice can be counted once. It is a ULID, which
    /// holds the time at which the call ended. Rows of earlier releases have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The server's id for the reply, or for the request if it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// Agent names, from the turn's own agent down to the sub-agent that made the call.
    pub agent_path: Vec<String>,
    /// The provider that answered.
    pub provider: String,
    /// The model that was asked.
    pub model: String,
    /// What the provider reported.
    pub usage: Usage,
    /// Whether the call wrote a summary for compaction.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub compaction: bool,
    /// Whether the stream broke or was cancelled, so that more may be billed than was reported.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
    /// The caller's tags.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, String>,
}

impl ModelCall {
    /// A row for a call that a tool made itself; see
    /// [`ToolContext::report_usage`](crate::ToolContext::report_usage).
    pub fn new(provider: impl Into<String>, model: impl Into<String>, mut usage: Usage) -> Self {
        usage.normalize();
        Self {
            id: None,
            request_id: None,
            agent_path: Vec::new(),
            provider: provider.into(),
            model: model.into(),
            usage,
            compaction: false,
            partial: false,
            tags: BTreeMap::new(),
        }
    }

    /// When the row joined the ledger.
    pub(crate) fn ended_at(&self) -> Option<SystemTime> {
        let id = ulid::Ulid::from_string(self.id.as_deref()?).ok()?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(id.timestamp_ms()))
    }
}
