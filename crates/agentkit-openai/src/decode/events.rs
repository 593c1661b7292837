//! The events of a stream, borrowed from their text.

use agentkit_core::{
    Usage,
    wire::{List, Members, Text},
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
    #[serde(borrow)]
    pub(super) status: Option<Text<'a>>,
    pub(super) output: Option<List<&'a RawValue>>,
    pub(super) incomplete_details: Option<Members<'a>>,
    pub(super) error: Option<&'a RawValue>,
    pub(super) usage: Option<Counts>,
}

/// A part of a message, or of reasoning or its summary.
#[derive(Deserialize)]
pub(super) struct Part<'a> {
    #[serde(borrow)]
    pub(super) text: Option<Text<'a>>,
    pub(super) refusal: Option<Text<'a>>,
    pub(super) annotations: Option<&'a RawValue>,
}

#[derive(Clone, Copy, Deserialize)]
pub(super) struct Counts {
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    total_tokens: Option<u64>,
    input_tokens_details: Option<Details>,
    output_tokens_details: Option<Details>,
}

#[derive(Clone, Copy, Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
    cache_write_tokens: Option<u64>,
    reasoning_tokens: Option<u64>,
}

impl Counts {
    pub(super) fn usage(self) -> Usage {
        let mut usage = Usage::default();
        usage.input_tokens = self.input_tokens;
        usage.output_tokens = self.output_tokens;
        usage.total_tokens = self.total_tokens;
        usage.cache_read_input_tokens = self.input_tokens_details.and_then(|d| d.cached_tokens);
        usage.cache_creation_input_tokens =
            self.input_tokens_details.and_then(|d| d.cache_write_tokens);
        usage.reasoning_tokens = self.output_tokens_details.and_then(|d| d.reasoning_tokens);
        usage.normalize();
        usage
    }
}
