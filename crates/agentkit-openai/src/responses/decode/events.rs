//! The events of a stream, borrowed from their text.

use agentkit_core::kit::{Lenient, List, Members, Name, Text};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::kit::Counts;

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
