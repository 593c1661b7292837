//! Tool definitions, and what fits into Claude's strict mode.

use agentkit_core::{
    ToolDefinition,
    wire::{Subset, Writer, is_simple_pattern, tool_schema},
};
use serde_json::Value;

const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"];

const SUBSET: Subset = Subset {
    optional_properties: true,
    recursion: false,
    ref_siblings: true,
    keeps: |keyword, value| match keyword {
        "default" => true,
        "format" => FORMATS.iter().any(|format| value == format),
        "minItems" => value == 0 || value == 1,
        "pattern" => is_simple_pattern(value),
        _ => false,
    },
};

/// What the strict schemas of one request may still hold, all together.
pub(crate) struct StrictRoom {
    schemas: usize,
    optional: usize,
    unions: usize,
}

impl StrictRoom {
    pub(crate) fn new() -> Self {
        Self { schemas: 20, optional: 24, unions: 16 }
    }

    /// The strict form of `schema`, if it has one and that still fits.
    pub(crate) fn take(&mut self, schema: &Value) -> Option<Value> {
        let strict = SUBSET.adapt(schema)?;
        *self = Self {
            schemas: self.schemas.checked_sub(1)?,
            optional: self.optional.checked_sub(strict.optional)?,
            unions: self.unions.checked_sub(strict.unions)?,
        };
        Some(strict.schema)
    }
}

pub(crate) fn write(json: &mut Writer<'_>, tool: &ToolDefinition, room: &mut StrictRoom) {
    json.object().field("name", &tool.name);
    json.optional("description", Some(&tool.description).filter(|text| !text.is_empty()));
    match tool.strict.then(|| room.take(&tool.input_schema)).flatten() {
        Some(schema) => json.field("input_schema", schema).field("strict", true),
        None => json.field("input_schema", tool_schema(&tool.input_schema)),
    };
    json.end();
}
