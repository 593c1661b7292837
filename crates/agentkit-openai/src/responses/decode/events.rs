//! The events of a stream, borrowed from their text.

use agentkit_core::{
    Usage,
    kit::{Count, Lenient, List, Members, Name, Text},
};
use serde::Deserialize;
use serde_json::value::RawValue;

/// The fields of all events that are read, so that one pass reads any of them. Those that only
/// repeat an item's text are skipped without being copied.
#[derive(Deserialize)]
pub(super) struct Event<'a> {
    #[serde(borrow, rename = "type")]
    pub(super) kind: Option<Text<'a>>,
    pub(super) output_index: Option<u64>,
    pub(super) item_id: Option<Text<'a>>,
    pub(super) delta: Option<Text<'a>>,
    pub(super) arguments: Option<Text<'a>>,
    pub(super) item: Option<Members<'a>>,
    pub(super) response: Option<Box<Response<'a>>>,
    pub(super) error: Option<&'a RawValue>,
}

/// All that is read of an event that does not fit [`Event`].
#[derive(Deserialize)]
pub(super) struct Outline<'a> {
    #[serde(borrow, rename = "type")]
    pub(super) kind: Option<Text<'a>>,
}

#[derive(Deserialize)]
pub(super) struct Response<'a> {
    #[serde(default)]
    pub(super) id: Name,
    #[serde(default)]
    pub(super) model: Name,
    #[serde(borrow)]
    pub(super) status: Option<Text<'a>>,
    pub(super) output: Option<List<&'a RawValue>>,
    pub(super) incomplete_details: Option<Members<'a>>,
    pub(super) error: Option<&'a RawValue>,
    #[serde(default)]
    pub(super) usage: Lenient<Counts>,
}

/// A part of a message, or of reasoning or its summary.
#[derive(Deserialize)]
pub(super) struct Part<'a> {
    #[serde(borrow)]
    pub(super) text: Option<Text<'a>>,
    pub(super) refusal: Option<Text<'a>>,
    pub(super) annotations: Option<&'a RawValue>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(super) struct Counts {
    input_tokens: Count,
    output_tokens: Count,
    total_tokens: Count,
    input_tokens_details: Lenient<Details>,
    output_tokens_details: Lenient<Details>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Details {
    cached_tokens: Count,
    cache_write_tokens: Count,
    cache_write_tokens_details: Lenient<CacheWrites>,
    reasoning_tokens: Count,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct CacheWrites {
    ttl_12h_tokens: Count,
}

impl Counts {
    pub(super) fn usage(self) -> Usage {
        let prompt = self.input_tokens_details.0.unwrap_or_default();
        let mut usage = Usage::default();
        usage.input_tokens = self.input_tokens.0;
        usage.output_tokens = self.output_tokens.0;
        usage.total_tokens = self.total_tokens.0;
        usage.cache_read_input_tokens = prompt.cached_tokens.0;
        usage.cache_creation_input_tokens = prompt.cache_write_tokens.0;
        usage.cache_creation_12h_input_tokens =
            prompt.cache_write_tokens_details.0.and_then(|writes| writes.ttl_12h_tokens.0);
        usage.reasoning_tokens = self.output_tokens_details.0.and_then(|d| d.reasoning_tokens.0);
        usage.normalize();
        usage
    }
}
