//! Undoes what a strict schema adds: a `null` for each optional property that was left out.

use serde_json::Value;

/// Bounds the walk over `$ref`s and unions, which can form cycles.
const MAX_BRANCHES: usize = 1024;

/// Removes each `null` that `schema` would reject but whose property it does not require.
pub(crate) fn drop_added_nulls(value: &mut Value, schema: &Value) {
    walk(value, &[schema], schema);
}

fn walk(value: &mut Value, schemas: &[&Value], root: &Value) {
    let schemas = branches(schemas, root);
    match value {
        Value::Array(items) => {
            let item_schemas: Vec<&Value> = schemas.iter().filter_map(|s| s.get("items")).collect();
            items.iter_mut().for_each(|item| walk(item, &item_schemas, root));
        }
        Value::Object(fields) => {
            // Of a union's branches, only those that declare all the fields can be meant.
            let declares_all = |s: &&Value| fields.keys().all(|k| s["properties"].get(k).is_some());
            let exact: Vec<&Value> = schemas.iter().copied().filter(declares_all).collect();
            let owners = if exact.is_empty() { schemas } else { exact };
            fields.retain(|name, field| {
                let declared = owners.iter().filter_map(|owner| owner["properties"].get(name));
                let declared: Vec<&Value> = declared.collect();
                walk(field, &declared, root);
                let requires = |owner: &&Value| lists(&owner["required"], name);
                !field.is_null()
                    || declared.is_empty()
                    || owners.iter().all(requires)
                    || branches(&declared, root).into_iter().any(takes_null)
            });
        }
        _ => {}
    }
}

fn branches<'a>(schemas: &[&'a Value], root: &'a Value) -> Vec<&'a Value> {
    let mut found = schemas.to_vec();
    let mut next = 0;
    while let Some(schema) = found.get(next).copied().filter(|_| next < MAX_BRANCHES) {
        let target = schema["$ref"].as_str().and_then(|to| root.pointer(to.strip_prefix('#')?));
        let unions = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|w| schema[w].as_array());
        found.extend(target.into_iter().chain(unions.flatten()));
        next += 1;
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
