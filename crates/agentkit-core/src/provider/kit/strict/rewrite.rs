//! Rewrites of one schema object into an equivalent that more servers take.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::{DROPPED, FOREIGN_REFERENCE, MAX_DEPTH, NotStrict, Object, has_type, scalar_type};

/// Older generators write `allOf` with one branch to put a description beside a reference.
pub(super) fn without_lone_all_of(schema: &Object) -> Result<Cow<'_, Object>, NotStrict> {
    let Some([Value::Object(only)]) = schema.get("allOf").and_then(Value::as_array).map(|a| &a[..])
    else {
        return Ok(Cow::Borrowed(schema));
    };
    let mut merged = schema.clone();
    merged.shift_remove("allOf");
    for (key, value) in only {
        keep_or_add(&mut merged, key, value)?;
    }
    Ok(Cow::Owned(merged))
}

/// One object for a `$ref` and the keywords beside it. A tagged enum's variant has that form, with
/// the tag beside a reference to the variant's fields.
pub(super) fn with_target(schema: &Object, root: &Value) -> Result<Object, NotStrict> {
    let mut merged = schema.clone();
    let reference = merged.shift_remove("$ref").unwrap_or_default();
    let target = reference.as_str().and_then(|r| root.pointer(r.strip_prefix('#')?)?.as_object());
    let target = target.ok_or(FOREIGN_REFERENCE)?;
    for (key, value) in target.iter().filter(|(key, _)| !DROPPED.contains(&key.as_str())) {
        match (key.as_str(), merged.get_mut(key), value) {
            ("properties", Some(Value::Object(ours)), Value::Object(theirs)) => {
                for (name, property) in theirs {
                    if ours.entry(name).or_insert_with(|| property.clone()) != property {
                        return Err("a property is declared twice, in different ways");
                    }
                }
            }
            ("required", Some(Value::Array(ours)), Value::Array(theirs)) => {
                let missing: Vec<_> = theirs.iter().filter(|name| !ours.contains(name)).collect();
                ours.extend(missing.into_iter().cloned());
            }
            _ => keep_or_add(&mut merged, key, value)?,
        }
    }
    Ok(merged)
}

fn keep_or_add(merged: &mut Object, key: &str, value: &Value) -> Result<(), NotStrict> {
    let kept = merged.entry(key).or_insert_with(|| value.clone());
    if kept == value || matches!(key, "description" | "title") {
        return Ok(());
    }
    Err("a keyword beside `$ref` or `allOf` contradicts the schema that it extends")
}

/// Turns listed values beside a list of types into an `anyOf` with one branch for each type.
pub(super) fn split_by_type(schema: &mut Object) -> Result<(), NotStrict> {
    let Some(kinds) = schema.get("type").filter(|kinds| kinds.is_array()).cloned() else {
        return Ok(());
    };
    let values = match (schema.shift_remove("const"), schema.shift_remove("enum")) {
        (Some(only), _) => vec![only],
        (None, Some(Value::Array(values))) => values,
        _ => return Ok(()),
    };
    let mut groups: Vec<(&str, Vec<Value>)> = Vec::new();
    for value in values {
        let is_whole = value.as_f64().is_some_and(|number| number.fract() == 0.0);
        let fitting = [scalar_type(&value), is_whole.then_some("integer")];
        let Some(kind) = fitting.into_iter().flatten().find(|kind| has_type(&kinds, kind)) else {
            continue;
        };
        match groups.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, values)) => values.push(value),
            None => groups.push((kind, vec![value])),
        }
    }
    if groups.is_empty() {
        return Err("no value of an `enum` has one of its types");
    }
    let branches = groups.into_iter().map(|(kind, values)| match kind {
        "null" => json!({ "type": "null" }),
        _ => json!({ "type": kind, "enum": values }),
    });
    // The listed values say all that a constraint on their type could.
    schema.retain(|key, _| matches!(key.as_str(), "title" | "description" | "default"));
    schema.insert("anyOf".into(), branches.collect());
    Ok(())
}

/// The most references that are written in place in one schema. Definitions that each use the next
/// one twice would otherwise double its size at every level.
pub(super) const MAX_INLINED: usize = 4096;

/// A tool's schema for a server that drops `$ref`, `oneOf` and `const`: definitions stand in place,
/// and the others become `anyOf` and `enum`. Where a definition recurs, only its type is given.
pub fn inline_references(root: &Value) -> Value {
    Inliner { root, path: vec!["#".into()], left: MAX_INLINED }.node(root)
}

struct Inliner<'a> {
    root: &'a Value,
    /// The references that lead to the present node.
    path: Vec<String>,
    left: usize,
}

impl Inliner<'_> {
    fn node(&mut self, schema: &Value) -> Value {
        let Some(object) = schema.as_object() else { return schema.clone() };
        let object = without_lone_all_of(object).unwrap_or(Cow::Borrowed(object));
        if let Some(reference) = object.get("$ref").and_then(Value::as_str)
            && let Ok(mut merged) = with_target(&object, self.root)
        {
            let recurs = self.path.iter().any(|earlier| earlier == reference);
            if recurs || self.left == 0 || self.path.len() > MAX_DEPTH {
                merged.retain(|key, _| matches!(key.as_str(), "type" | "description"));
                return merged.into();
            }
            self.left -= 1;
            self.path.push(reference.to_owned());
            let inlined = self.node(&merged.into());
            self.path.pop();
            return inlined;
        }
        let kept = object.iter().filter(|(key, _)| !DROPPED.contains(&key.as_str()));
        kept.map(|(key, value)| self.keyword(key, value, &object)).collect()
    }

    fn keyword<'k>(&mut self, key: &'k str, value: &Value, schema: &Object) -> (&'k str, Value) {
        match (key, value) {
            ("const", _) if !schema.contains_key("enum") => ("enum", json!([value])),
            ("properties" | "patternProperties", Value::Object(named)) => {
                (key, named.iter().map(|(name, inner)| (name, self.node(inner))).collect())
            }
            ("oneOf" | "anyOf" | "allOf" | "prefixItems" | "items", Value::Array(listed)) => {
                let renamed = key == "oneOf" && !schema.contains_key("anyOf");
                let listed = listed.iter().map(|inner| self.node(inner)).collect();
                (if renamed { "anyOf" } else { key }, listed)
            }
            ("items" | "additionalProperties" | "not", _) => (key, self.node(value)),
            _ => (key, value.clone()),
        }
    }
}
