//! Corrects the arguments whose type a tool's schema refuses, if they can have only one meaning.

use agentkit_core::Value;

/// The most schemas that are visited for one value. Beyond that, the value stays as it is.
const MAX_VISITS: usize = 500;

/// One step from a value to a value inside it.
#[derive(Clone)]
enum Step {
    Key(String),
    Index(usize),
}

pub(super) fn correct(input: &mut Value, schema: &Value) {
    correct_at(&mut Vec::new(), input, schema);
}

fn correct_at(path: &mut Vec<Step>, value: &mut Value, root: &Value) {
    if accepts(root, path, value) == Some(false)
        && let Some(meant) = other_form(value)
        && accepts(root, path, &meant) == Some(true)
    {
        *value = meant;
    }
    match value {
        Value::Object(members) => members.retain(|key, member| {
            path.push(Step::Key(key.clone()));
            // Models write `null` for a parameter that they mean to leave out.
            let is_left_out = member.is_null() && accepts(root, path, member) == Some(false);
            correct_at(path, member, root);
            path.pop();
            !is_left_out
        }),
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                path.push(Step::Index(index));
                correct_at(path, item, root);
                path.pop();
            }
        }
        _ => {}
    }
}

/// The JSON that a string holds, or the text of an integer or a boolean.
fn other_form(value: &Value) -> Option<Value> {
    match value {
        Value::String(text) => {
            let parsed: Value = serde_json::from_str(text).ok()?;
            let has_lost_digits = parsed.is_f64() && !text.contains(['.', 'e', 'E']);
            (!has_lost_digits).then_some(parsed)
        }
        Value::Number(number) if number.is_f64() => None,
        Value::Number(_) | Value::Bool(_) => Some(value.to_string().into()),
        _ => None,
    }
}

/// Whether `root` may accept `value` at `path`, or `None` if that is too much work to tell.
/// Only types and lists of values are judged, so `false` is certain and `true` is not.
fn accepts(root: &Value, path: &[Step], value: &Value) -> Option<bool> {
    Check { root, value, visits_left: MAX_VISITS }.visit(root, path)
}

struct Check<'a> {
    root: &'a Value,
    value: &'a Value,
    visits_left: usize,
}

impl Check<'_> {
    fn visit(&mut self, schema: &Value, path: &[Step]) -> Option<bool> {
        self.visits_left = self.visits_left.checked_sub(1)?;
        if path.is_empty() && self.value.is_null() && schema["nullable"] == true {
            return Some(true);
        }
        let mut fits = self.own_keywords(schema, path)?;
        let pointer = schema["$ref"].as_str().and_then(|reference| reference.strip_prefix('#'));
        let target = pointer.and_then(|pointer| self.root.pointer(pointer));
        for part in schema["allOf"].as_array().into_iter().flatten().chain(target) {
            fits = fits && self.visit(part, path)?;
        }
        for branches in [&schema["anyOf"], &schema["oneOf"]].into_iter().filter_map(Value::as_array)
        {
            let mut fits_one = false;
            for branch in branches {
                fits_one = fits_one || self.visit(branch, path)?;
            }
            fits &= fits_one;
        }
        Some(fits)
    }

    fn own_keywords(&mut self, schema: &Value, path: &[Step]) -> Option<bool> {
        let (kind, inner, rest) = match path.split_first() {
            None => return Some(fits_here(schema, self.value)),
            Some((Step::Key(key), rest)) => {
                let others = schema.get("additionalProperties");
                let others = others.filter(|_| schema.get("patternProperties").is_none());
                ("object", schema["properties"].get(key).or(others), rest)
            }
            Some((Step::Index(index), rest)) => {
                ("array", schema["prefixItems"].get(index).or(schema.get("items")), rest)
            }
        };
        Some(allows_type(schema, kind) && inner.map_or(Some(true), |s| self.visit(s, rest))?)
    }
}

fn fits_here(schema: &Value, value: &Value) -> bool {
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let is_whole = value.as_f64().is_some_and(|number| number.fract() == 0.0);
    // To a schema, 1 and 1.0 are equal.
    let is_equal = |other: &Value| other == value || is_whole && other.as_f64() == value.as_f64();
    *schema != false
        && (allows_type(schema, kind) || is_whole && allows_type(schema, "integer"))
        && schema["enum"].as_array().is_none_or(|values| values.iter().any(is_equal))
        && schema.get("const").is_none_or(is_equal)
}

fn allows_type(schema: &Value, kind: &str) -> bool {
    match &schema["type"] {
        Value::String(only) => only == kind,
        Value::Array(kinds) => kinds.iter().any(|each| each == kind),
        _ => true,
    }
}
