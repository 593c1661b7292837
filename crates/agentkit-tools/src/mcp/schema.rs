//! Makes a server's input schema one that every vendor takes.

use agentkit_core::{Value, json};
use serde_json::Map;

use super::draft;

/// The one property of a schema that had to be nested.
pub(super) const NESTED: &str = "input";
/// Vendors refuse a tool, and with it the whole request, for one of these at the schema's root.
const REFUSED_AT_ROOT: [&str; 6] = ["oneOf", "anyOf", "allOf", "not", "enum", "$ref"];
/// These belong at the root, and stay there when the rest is nested.
const ROOT_KEYWORDS: [&str; 4] = ["$schema", "$id", "$defs", "definitions"];

/// The schema to offer, and whether the tool's arguments are under [`NESTED`] in it.
pub(super) fn adapt(schema: Value) -> (Value, bool) {
    let mut schema = match schema {
        Value::Object(schema) => schema,
        _ => Map::new(),
    };
    schema.insert("type".into(), "object".into());
    draft::repair(&mut schema);
    let mut names = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    if names.all(|(name, _)| is_taken_at_root(name))
        && !REFUSED_AT_ROOT.iter().any(|keyword| schema.contains_key(*keyword))
    {
        schema.entry("properties").or_insert(json!({}));
        return (schema.into(), false);
    }
    schema.values_mut().for_each(move_references);
    move_reference(&mut schema);
    let (mut root, nested): (Map<_, _>, Map<_, _>) =
        schema.into_iter().partition(|(keyword, _)| ROOT_KEYWORDS.contains(&keyword.as_str()));
    root.insert("type".into(), "object".into());
    root.insert("properties".into(), json!({NESTED: nested}));
    root.insert("required".into(), json!([NESTED]));
    (root.into(), true)
}

/// Claude refuses other names of properties, such as `$top`, but only at the root.
fn is_taken_at_root(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn move_references(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(move_references),
        Value::Object(object) => {
            object.values_mut().for_each(move_references);
            move_reference(object);
        }
        _ => {}
    }
}

/// Points a reference into the nested part at its new place.
fn move_reference(schema: &mut Map<String, Value>) {
    if let Some(Value::String(reference)) = schema.get_mut("$ref")
        && let Some(pointer) = reference.strip_prefix('#')
        && (pointer.is_empty() || pointer.starts_with('/'))
        && !pointer.split('/').nth(1).is_some_and(|first| ROOT_KEYWORDS.contains(&first))
    {
        *reference = format!("#/properties/{NESTED}{pointer}");
    }
}
