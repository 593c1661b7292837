//! Typed output: a final answer that is JSON of a given shape.

pub(crate) mod extract;
#[cfg(feature = "json-schema")]
mod growing;
pub(crate) mod nulls;
#[cfg(feature = "json-schema")]
pub(crate) mod partial;
#[cfg(feature = "json-schema")]
pub(crate) mod schema;

use std::sync::Arc;

use crate::data::message::Message;
use crate::provider::OutputFormat;

/// Says what is wrong with a final reply, in words for the model.
type Check = dyn Fn(&Message) -> Result<(), String> + Send + Sync;

/// What the loop needs to ask for typed output and to judge it.
#[derive(Clone)]
pub(crate) struct OutputCheck {
    pub(crate) format: Arc<OutputFormat>,
    pub(crate) check: Arc<Check>,
}

impl OutputCheck {
    /// For a typed turn that is resumed as a plain stream, where only its schema is known.
    pub(crate) fn stored(format: Arc<OutputFormat>) -> Self {
        #[cfg(feature = "json-schema")]
        if let Ok(schema) = schema::OutputSchema::new(format.schema.clone()) {
            return Self { format, check: Arc::new(move |reply| schema.read(reply).map(drop)) };
        }
        Self { format, check: Arc::new(|reply| extract::parse(reply).map(drop)) }
    }
}
