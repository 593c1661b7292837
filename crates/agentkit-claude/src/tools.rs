//! Tool definitions, and what fits into Claude's strict mode.

use agentkit_core::{
    ToolDefinition,
    kit::{self, NotStrict, Subset, Writer, is_simple_pattern, tool_schema},
    provider::Request,
};
use serde_json::Value;

const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"];

const SUBSET: Subset = Subset {
    optional_properties: true,
    recursion: false,
    ref_siblings: true,
    enum_with_type_list: false,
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
    enabled: bool,
    schemas: usize,
    optional: usize,
    unions: usize,
}

impl StrictRoom {
    pub(crate) fn new(enabled: bool, is_large: bool) -> Self {
        if is_large {
            Self { enabled, schemas: 256, optional: usize::MAX, unions: usize::MAX }
        } else {
            Self { enabled, schemas: 20, optional: 24, unions: 16 }
        }
    }

    /// The strict form of the schema called `name`, if it has one and that still fits.
    pub(crate) fn take(&mut self, request: &Request, name: &str, schema: &Value) -> Option<Value> {
        self.try_take(schema).map_err(|why| kit::log_not_strict(request, name, why)).ok()
    }

    fn try_take(&mut self, schema: &Value) -> Result<Value, NotStrict> {
        const FULL: NotStrict =
            "the request is at the model's limit on strict schemas, optional properties or unions";
        if !self.enabled {
            return Err("the provider's `strict_schemas` is off");
        }
        let strict = SUBSET.adapt(schema)?;
        *self = Self {
            enabled: true,
            schemas: self.schemas.checked_sub(1).ok_or(FULL)?,
            optional: self.optional.checked_sub(strict.optional).ok_or(FULL)?,
            unions: self.unions.checked_sub(strict.unions).ok_or(FULL)?,
        };
        Ok(strict.schema)
    }
}

/// Writes a definition into an object that is open.
pub(crate) fn write_members(
    json: &mut Writer<'_>,
    request: &Request,
    tool: &ToolDefinition,
    room: &mut StrictRoom,
) {
    json.field("name", &tool.name);
    json.optional("description", Some(&tool.description).filter(|text| !text.is_empty()));
    match tool.strict.then(|| room.take(request, &tool.name, &tool.input_schema)).flatten() {
        Some(schema) => json.field("input_schema", schema).field("strict", true),
        None => json.field("input_schema", tool_schema(&tool.input_schema)),
    };
}
