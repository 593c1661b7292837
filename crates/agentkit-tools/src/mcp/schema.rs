//! Makes a server's input schema one that every vendor takes, without losing any of it.

use agentkit_core::{Value, json};
use serde_json::Map;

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
    if !REFUSED_AT_ROOT.iter().any(|keyword| schema.contains_key(*keyword)) {
        if !schema.get("properties").is_some_and(Value::is_object) {
            schema.insert("properties".into(), json!({}));
        }
        schema.retain(|keyword, value| keyword != "required" || value.is_array());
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
