//! Undoes what a strict schema adds: a `null` for each optional property that was left out.
//!
//! Each part of the value is visited once, and meets each subschema at most once.

use std::{collections::HashSet, ptr};

use serde_json::{Map, Value};

/// Removes each `null` that `schema` would reject but whose property it does not require.
pub(crate) fn drop_added_nulls(value: &mut Value, schema: &Value) {
    walk(value, &branches([schema], schema), schema);
}

/// `schemas` are all the subschemas that may describe `value`.
fn walk(value: &mut Value, schemas: &[&Value], root: &Value) {
    match value {
        _ if schemas.is_empty() => {}
        Value::Array(items) => {
            let item_schemas = branches(schemas.iter().filter_map(|s| s.get("items")), root);
            items.iter_mut().for_each(|item| walk(item, &item_schemas, root));
        }
        Value::Object(fields) => {
            let owners = meant_by(fields, schemas);
            fields.retain(|name, field| {
                if !(field.is_null() || field.is_array() || field.is_object()) {
                    return true;
                }
                let declared = owners.iter().filter_map(|owner| owner["properties"].get(name));
                let declared = branches(declared, root);
                walk(field, &declared, root);
                !field.is_null()
                    || declared.is_empty()
                    || owners.iter().all(|owner| lists(&owner["required"], name))
                    || declared.into_iter().any(takes_null)
            });
        }
        _ => {}
    }
}

/// The branches of a union that an object can mean: those that declare all its fields, and of
/// those the ones whose tags it has. A test that no branch passes is skipped.
fn meant_by<'a>(fields: &Map<String, Value>, schemas: &[&'a Value]) -> Vec<&'a Value> {
    let declares_all = |s: &Value| fields.keys().all(|name| s["properties"].get(name).is_some());
    let has_tags =
        |s: &Value| fields.iter().all(|(name, field)| !is_other_tag(&s["properties"][name], field));
    let narrow = |schemas: &[&'a Value], test: &dyn Fn(&Value) -> bool| {
        let passed: Vec<_> = schemas.iter().copied().filter(|schema| test(schema)).collect();
        if passed.is_empty() { schemas.to_vec() } else { passed }
    };
    narrow(&narrow(schemas, &declares_all), &has_tags)
}

/// Whether `field` is a string other than those that `property` lists.
fn is_other_tag(property: &Value, field: &Value) -> bool {
    field.is_string()
        && (property.get("const").is_some_and(|tag| tag != field)
            || property["enum"].as_array().is_some_and(|tags| !tags.contains(field)))
}

/// These schemas and all that they lead to through `$ref`s and unions, each once.
fn branches<'a>(schemas: impl IntoIterator<Item = &'a Value>, root: &'a Value) -> Vec<&'a Value> {
    let (mut found, mut known) = (Vec::new(), HashSet::new());
    let mut pending: Vec<&Value> = schemas.into_iter().collect();
    while let Some(schema) = pending.pop() {
        if !known.insert(ptr::from_ref(schema)) {
            continue;
        }
        found.push(schema);
        let target = schema["$ref"].as_str().and_then(|to| root.pointer(to.strip_prefix('#')?));
        let unions = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|w| schema[w].as_array());
        pending.extend(target.into_iter().chain(unions.flatten()));
    }
    found
}

fn takes_null(schema: &Value) -> bool {
    let restricts = ["type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"];
    schema["type"] == "null"
        || lists(&schema["type"], "null")
        || schema["enum"].as_array().is_some_and(|values| values.contains(&Value::Null))
        || schema.get("const") == Some(&Value::Null)
        || restricts.iter().all(|word| schema.get(word).is_none())
}

fn lists(array: &Value, text: &str) -> bool {
    array.as_array().is_some_and(|items| items.iter().any(|item| item == text))
}
