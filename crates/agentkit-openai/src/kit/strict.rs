//! The schemas that OpenAI's strict mode takes.

use agentkit_core::kit::{NotStrict, Subset, is_simple_pattern, log_not_strict};
use agentkit_core::{ToolDefinition, provider::Request};
use serde_json::Value;

const FORMATS: [&str; 9] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"];

const SUBSET: Subset = Subset {
    optional_properties: false,
    recursion: true,
    ref_siblings: false,
    enum_with_type_list: true,
    keeps: |keyword, value| match keyword {
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf"
        | "minItems" | "maxItems" => value.is_number(),
        "format" => FORMATS.iter().any(|format| value == format),
        "pattern" => is_simple_pattern(value),
        _ => false,
    },
};

/// The strict form of the schema called `name`. If it has none, the log says why.
pub fn strict_schema(request: &Request, name: &str, schema: &Value) -> Option<Value> {
    let strict = SUBSET.adapt(schema).and_then(|strict| {
        Size::default().add(&strict.schema, 0)?;
        Ok(strict.schema)
    });
    strict.map_err(|why| log_not_strict(request, name, why)).ok()
}

/// The strict form of a tool's input, if the tool asks for strict mode and has one.
pub fn strict_parameters(request: &Request, tool: &ToolDefinition) -> Option<Value> {
    tool.strict.then(|| strict_schema(request, &tool.name, &tool.input_schema)).flatten()
}

/// The totals of a schema that OpenAI limits.
#[derive(Default)]
struct Size {
    properties: usize,
    enum_values: usize,
    /// Of the names of properties and definitions, and of `enum` and `const` values.
    characters: usize,
}

impl Size {
    /// Adds a strict schema that lies inside `outer` objects, and fails at the first limit passed.
    fn add(&mut self, schema: &Value, outer: usize) -> Result<(), NotStrict> {
        let length = |value: &Value| value.as_str().map_or(0, |text| text.chars().count());
        let named = |key| schema[key].as_object().into_iter().flatten();
        let listed = |key| schema[key].as_array().map_or(&[][..], Vec::as_slice);
        let level = outer + usize::from(schema.get("properties").is_some());
        let enum_characters: usize = listed("enum").iter().map(length).sum();
        let names = named("properties").chain(named("$defs")).map(|(name, _)| name.chars().count());
        self.characters += names.sum::<usize>() + enum_characters + length(&schema["const"]);
        self.properties += named("properties").count();
        self.enum_values += listed("enum").len();
        let limits = [
            (level > 10, "it nests over 10 levels of objects"),
            (self.properties > 5000, "it has over 5,000 properties"),
            (self.enum_values > 1000, "it has over 1,000 enum values"),
            (self.characters > 120_000, "its names and values have over 120,000 characters"),
            (
                listed("enum").len() > 250 && enum_characters > 15_000,
                "an enum of over 250 values has over 15,000 characters",
            ),
        ];
        if let Some((_, why)) = limits.into_iter().find(|(passed, _)| *passed) {
            return Err(why);
        }
        let properties = named("properties").map(|(_, property)| property);
        let mut inner = properties.chain(listed("anyOf")).chain(schema.get("items"));
        inner.try_for_each(|inner| self.add(inner, level))?;
        named("$defs").try_for_each(|(_, definition)| self.add(definition, 0))
    }
}
