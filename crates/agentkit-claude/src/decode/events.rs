//! The events of a stream, borrowed from their text.

use agentkit_core::{
    Usage,
    wire::{List, Members, Text},
};
use serde::Deserialize;
use serde_json::value::RawValue;

/// The fields of all events together, so that one pass reads any of them.
#[derive(Deserialize)]
pub(super) struct Event<'a> {
    #[serde(borrow, rename = "type")]
    pub(super) kind: Option<Text<'a>>,
    pub(super) index: Option<u64>,
    pub(super) delta: Option<Delta<'a>>,
    pub(super) content_block: Option<Members<'a>>,
    pub(super) message: Option<Box<Snapshot<'a>>>,
    pub(super) usage: Option<Box<Counts>>,
    pub(super) error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub(super) struct Delta<'a> {
    #[serde(borrow, rename = "type")]
    pub(super) kind: Option<Text<'a>>,
    #[serde(alias = "thinking", alias = "partial_json")]
    pub(super) text: Option<Text<'a>>,
    pub(super) signature: Option<&'a RawValue>,
    pub(super) citation: Option<&'a RawValue>,
    pub(super) stop_reason: Option<Box<str>>,
    pub(super) stop_details: Option<Box<Members<'a>>>,
}

/// All that is read of an event that does not fit [`Event`].
#[derive(Deserialize)]
pub(super) struct Outline<'a> {
    #[serde(borrow, rename = "type")]
    pub(super) kind: Option<Text<'a>>,
    pub(super) delta: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub(super) struct Snapshot<'a> {
    #[serde(borrow)]
    pub(super) content: Option<List<Members<'a>>>,
    pub(super) stop_reason: Option<Box<str>>,
    pub(super) usage: Option<Counts>,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Counts {
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    output_tokens_details: Option<OutputDetails>,
}

#[derive(Clone, Copy, Deserialize)]
struct OutputDetails {
    thinking_tokens: Option<u64>,
}

impl Counts {
    /// The counts as sent, in which the input leaves out the cache.
    pub(super) fn reported(self) -> Usage {
        let mut usage = Usage::default();
        usage.input_tokens = self.input_tokens;
        usage.output_tokens = self.output_tokens;
        usage.cache_read_input_tokens = self.cache_read_input_tokens;
        usage.cache_creation_input_tokens = self.cache_creation_input_tokens;
        usage.reasoning_tokens = self.output_tokens_details.and_then(|d| d.thinking_tokens);
        usage
    }
}

/// Reported counts in agentkit's terms, where the input is the whole prompt.
pub(super) fn with_cache(mut usage: Usage) -> Usage {
    let cached = [usage.cache_read_input_tokens, usage.cache_creation_input_tokens];
    usage.input_tokens = usage
        .input_tokens
        .map(|input| cached.into_iter().flatten().fold(input, u64::saturating_add));
    usage.normalize();
    usage
}
