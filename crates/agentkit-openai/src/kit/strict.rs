//! The schemas that OpenAI's strict mode takes.

use std::borrow::Cow;

use agentkit_core::kit::{NotStrict, Subset, is_simple_pattern, log_not_strict, tool_schema};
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

/// A tool's schema as OpenAI takes it without strict mode. It wants `items` in every array's
/// schema, which a tuple's lacks.
pub fn plain_parameters(schema: &Value) -> Cow<'_, Value> {
    let mut schema = tool_schema(schema);
    if lacks_items(&schema) {
        add_items(schema.to_mut());
    }
    schema
}

/// The keywords whose values are data, and hold no schema.
const DATA: [&str; 4] = ["const", "default", "enum", "examples"];

fn is_bare_array(schema: &Value) -> bool {
    let kinds =
        schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    kinds.iter().any(|kind| kind == "array") && schema.get("items").is_none()
}

/// It looks into data too, and so can be true where [`add_items`] changes nothing.
fn lacks_items(value: &Value) -> bool {
    match value {
        Value::Object(members) => is_bare_array(value) || members.values().any(lacks_items),
        Value::Array(elements) => elements.iter().any(lacks_items),
        _ => false,
    }
}

fn add_items(schema: &mut Value) {
    if is_bare_array(schema) {
        schema["items"] = Value::Object(Default::default());
    }
    for (keyword, held) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), held) {
            (keyword, _) if DATA.contains(&keyword) => {}
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(named),
            ) => {
                named.values_mut().for_each(add_items);
            }
            (_, Value::Array(listed)) => listed.iter_mut().for_each(add_items),
            (_, held) => add_items(held),
        }
    }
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
