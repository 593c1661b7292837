//! Makes a schema valid in JSON Schema 2020-12. A vendor refuses the whole request for one tool
//! whose schema is not, as those made from OpenAPI files or for older drafts often are.
//!
//! A keyword in an older form is rewritten, and any other malformed one is dropped. The server
//! still checks the arguments against its own schema.

use agentkit_core::{Value, json};
use serde_json::Map;

type Schema = Map<String, Value>;

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

/// Changes nothing in a schema that every vendor takes.
pub(super) fn repair(schema: &mut Schema) {
    rewrite_older_forms(schema);
    schema.retain(|keyword, value| repair_keyword(keyword, value));
    let is_array = |kind: &Value| kind == "array";
    let kind = schema.get("type").unwrap_or(&Value::Null);
    // OpenAI wants `items` for every array.
    if is_array(kind) || kind.as_array().is_some_and(|kinds| kinds.iter().any(is_array)) {
        schema.entry("items").or_insert(json!({}));
    }
}

fn rewrite_older_forms(schema: &mut Schema) {
    for (exclusive, bound) in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")] {
        if schema.get(exclusive) == Some(&Value::Bool(true))
            && let Some(bound) = schema.shift_remove(bound)
        {
            schema.insert(exclusive.into(), bound);
        }
    }
    if let Some(tuple) = schema.get_mut("items").filter(|items| items.is_array()) {
        let tuple = tuple.take();
        schema.insert("prefixItems".into(), tuple);
        let others = schema.shift_remove("additionalItems");
        schema.insert("items".into(), others.unwrap_or_default());
    }
    let properties = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    let marked = properties.filter(|(_, property)| property["required"] == true);
    let marked: Vec<Value> = marked.map(|(name, _)| name.as_str().into()).collect();
    if !marked.is_empty() {
        let listed = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
        schema.insert("required".into(), [listed, marked].concat().into());
    }
}

/// Returns false for a value that `keyword` cannot have, and that cannot be repaired.
fn repair_keyword(keyword: &str, value: &mut Value) -> bool {
    match keyword {
        "items"
        | "contains"
        | "additionalProperties"
        | "propertyNames"
        | "not"
        | "if"
        | "then"
        | "else"
        | "unevaluatedItems"
        | "unevaluatedProperties"
        | "contentSchema" => {
            repair_subschema(value);
            true
        }
        "properties" | "patternProperties" | "dependentSchemas" | "$defs" | "definitions" => value
            .as_object_mut()
            .map(|named| named.values_mut().for_each(repair_subschema))
            .is_some(),
        "allOf" | "anyOf" | "oneOf" | "prefixItems" => {
            let listed = value.as_array_mut().filter(|listed| !listed.is_empty());
            listed.map(|listed| listed.iter_mut().for_each(repair_subschema)).is_some()
        }
        "type" => repair_type(value),
        "required" => keep_distinct_strings(value),
        "dependentRequired" => {
            value.as_object_mut().is_some_and(|named| named.values_mut().all(keep_distinct_strings))
        }
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => value.is_number(),
        "multipleOf" => value.as_f64().is_some_and(|number| number > 0.0),
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minContains" | "maxContains"
        | "minProperties" | "maxProperties" => {
            value.as_f64().is_some_and(|number| number >= 0.0 && number.fract() == 0.0)
        }
        "title" | "description" | "pattern" | "format" | "contentEncoding" | "contentMediaType"
        | "$ref" | "$schema" | "$comment" | "$anchor" => value.is_string(),
        "$id" => value.as_str().is_some_and(|id| !id.trim_end_matches('#').contains('#')),
        "uniqueItems" | "deprecated" | "readOnly" | "writeOnly" => value.is_boolean(),
        "enum" | "examples" => value.is_array(),
        _ => true,
    }
}

/// What is no schema becomes one for any value, or for the type that it names.
fn repair_subschema(value: &mut Value) {
    if !value.is_object() && !value.is_boolean() {
        *value = json!({"type": value.take()});
    }
    if let Value::Object(schema) = value {
        repair(schema);
    }
}

fn repair_type(value: &mut Value) -> bool {
    let is_type = |kind: &mut Value| {
        let name = kind.as_str().unwrap_or_default();
        let known = TYPES.iter().find(|known| known.eq_ignore_ascii_case(name));
        known.map(|known| *kind = (*known).into()).is_some()
    };
    match value {
        Value::Array(kinds) => {
            !kinds.is_empty() && kinds.iter_mut().all(is_type) && keep_distinct_strings(value)
        }
        _ => is_type(value),
    }
}

fn keep_distinct_strings(list: &mut Value) -> bool {
    let Value::Array(items) = list else { return false };
    let mut seen = std::collections::HashSet::new();
    items.retain(|item| item.as_str().is_some_and(|text| seen.insert(text.to_owned())));
    true
}
