//! Typed output: a final answer that is JSON of a given shape.

mod nulls;
#[cfg(feature = "json-schema")]
mod typed;

use std::sync::Arc;

pub(crate) use self::nulls::drop_added_nulls;
#[cfg(feature = "json-schema")]
pub use self::typed::{Output, OutputSchema};
use crate::{Message, provider::OutputFormat};

/// Says what is wrong with a final reply, in words for the model.
type Check = dyn Fn(&Message) -> Result<(), String> + Send + Sync;

/// What the loop needs to ask for typed output and to judge it.
#[derive(Clone)]
pub(crate) struct Expectation {
    pub(crate) format: Arc<OutputFormat>,
    pub(crate) check: Arc<Check>,
}

impl Expectation {
    /// For a typed turn that is resumed as a plain stream, where only its schema is known.
    pub(crate) fn stored(format: Arc<OutputFormat>) -> Self {
        #[cfg(feature = "json-schema")]
        if let Ok(schema) = OutputSchema::new(format.schema.clone()) {
            return Self { format, check: Arc::new(move |reply| schema.read(reply).map(drop)) };
        }
        Self { format, check: Arc::new(|reply| parse(reply).map(drop)) }
    }
}

/// The JSON of a reply. It can follow commentary in an earlier block, and a model that nothing
/// constrains often fences it.
fn parse(reply: &Message) -> Result<serde_json::Value, String> {
    let parse = |text: &str| {
        let fenced = text.trim().strip_prefix("```").and_then(|text| text.strip_suffix("```"));
        serde_json::from_str(fenced.map_or(text, |inner| inner.trim_start_matches("json")))
    };
    parse(&reply.text()).or_else(|fault| {
        let last = reply.content.iter().rev().find_map(|block| block.as_text());
        last.and_then(|last| parse(last).ok()).ok_or(format!("it is not JSON: {fault}"))
    })
}
