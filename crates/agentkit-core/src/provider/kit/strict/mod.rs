//! Adapts a schema to the subset that a vendor can enforce.
//!
//! A constraint outside the subset moves into the description. A shape outside it, such as a map,
//! has no strict form. Beyond that, objects are closed to properties that they do not declare.

pub(crate) mod rewrite;

use std::{borrow::Cow, collections::HashMap};

use serde_json::{Map, Value, json};

use self::rewrite::{MAX_INLINED, split_by_type, with_target, without_lone_all_of};

const MAX_DEPTH: usize = 64;
/// Keywords that tell a model nothing, or that are written anew.
const DROPPED: [&str; 5] = ["$schema", "$id", "$comment", "$defs", "definitions"];
/// Keywords that allow values which the adapted schema would shut out.
const INEXPRESSIBLE: [&str; 4] = ["patternProperties", "prefixItems", "$dynamicRef", "allOf"];

const ANY_VALUE: NotStrict = "it allows a value of any type";
const MALFORMED: NotStrict = "a keyword has a value that JSON Schema does not allow";
const FOREIGN_REFERENCE: NotStrict = "a `$ref` does not name one of the schema's own definitions";
const RECURSIVE: NotStrict = "it is recursive";

type Object = Map<String, Value>;

/// Why a schema is sent without strict mode.
pub type NotStrict = &'static str;

/// What a vendor's strict mode takes.
#[derive(Clone, Copy, Debug)]
pub struct Subset {
    /// Whether a property may be optional. If not, it becomes required and nullable.
    pub optional_properties: bool,
    /// Whether a definition may refer to itself.
    pub recursion: bool,
    /// Whether `$ref` may have a description beside it.
    pub ref_siblings: bool,
    /// Whether `enum` or `const` may stand beside a list of types. If not, each type gets a branch.
    pub enum_with_type_list: bool,
    /// Whether a keyword that is not about structure, such as `minimum`, may stay.
    pub keeps: fn(keyword: &str, value: &Value) -> bool,
}

/// A schema inside a [`Subset`].
#[derive(Clone, Debug)]
pub struct Strict {
    /// The schema, with its properties in their declared order.
    pub schema: Value,
    /// How many optional properties it has, counting a definition at each use.
    pub optional: usize,
    /// How many unions it has, counted likewise.
    pub unions: usize,
}

impl Subset {
    /// The strict form of an object's schema.
    ///
    /// # Errors
    /// The reason why it has none.
    pub fn adapt(&self, root: &Value) -> Result<Strict, NotStrict> {
        let mut walk =
            Walk { subset: self, root, definitions: HashMap::new(), counts: [0; 2], inlined: 0 };
        let mut schema = walk.node(root, 0)?;
        if schema.get("type").is_none_or(|kind| kind != "object") {
            return Err("its root is not a plain object");
        }
        let declared = ["$defs", "definitions"].into_iter().filter_map(|key| root[key].as_object());
        let used: Object = (declared.flat_map(Object::keys))
            .filter_map(|name| Some((name.clone(), walk.definitions.remove(name)??.schema.into())))
            .collect();
        if !used.is_empty() {
            schema.insert("$defs".into(), used.into());
        }
        let [optional, unions] = walk.counts;
        Ok(Strict { schema: schema.into(), optional, unions })
    }
}

struct Walk<'a> {
    subset: &'a Subset,
    root: &'a Value,
    /// `None` while a definition is being adapted.
    definitions: HashMap<String, Option<Definition>>,
    /// Optional properties and unions.
    counts: [usize; 2],
    /// How many references were merged with the properties beside them.
    inlined: usize,
}

struct Definition {
    schema: Object,
    counts: [usize; 2],
}

impl Walk<'_> {
    fn node(&mut self, schema: &Value, depth: usize) -> Result<Object, NotStrict> {
        let schema = without_lone_all_of(schema.as_object().ok_or(ANY_VALUE)?)?;
        if depth > MAX_DEPTH || self.inlined > MAX_INLINED {
            return Err("it is nested too deeply, or a definition extends itself");
        }
        if INEXPRESSIBLE.iter().any(|key| schema.contains_key(*key)) {
            return Err("it has a tuple, `patternProperties`, `allOf` or `$dynamicRef`");
        }
        if schema.contains_key("$ref") && schema.contains_key("properties") {
            self.inlined += 1;
            return self.node(&with_target(&schema, self.root)?.into(), depth + 1);
        }
        let mut out = self.shape(&schema, depth + 1)?;
        let mut notes = Vec::new();
        for (key, value) in schema.iter() {
            let structural = ["type", "oneOf", "required", "additionalProperties", "description"];
            if out.contains_key(key) || structural.contains(&&**key) || DROPPED.contains(&&**key) {
                continue;
            }
            if key == "title" || (out.contains_key("type") && (self.subset.keeps)(key, value)) {
                out.insert(key.clone(), value.clone());
            } else {
                notes.push(format!("{key}: {value}"));
            }
        }
        describe(&mut out, schema.get("description"), &notes);
        if !self.subset.enum_with_type_list {
            split_by_type(&mut out)?;
        }
        if !self.subset.ref_siblings
            && out.len() > 1
            && let Some(target) = out.shift_remove("$ref")
        {
            out.insert("anyOf".into(), json!([{ "$ref": target }]));
        }
        Ok(out)
    }

    /// The keywords that say what kind of value this is.
    fn shape(&mut self, schema: &Object, depth: usize) -> Result<Object, NotStrict> {
        let mut choices = ["$ref", "anyOf", "oneOf"].into_iter().filter_map(|key| schema.get(key));
        let Some(choice) = choices.next() else { return self.typed(schema, depth) };
        if choices.next().is_some() || schema.contains_key("properties") {
            return Err("it has alternatives beside properties or beside other alternatives");
        }
        if let Some(target) = choice.as_str() {
            return Ok(Object::from_iter([("$ref".into(), self.refer(target, depth)?.into())]));
        }
        self.count([0, 1]);
        let branches =
            choice.as_array().filter(|branches| !branches.is_empty()).ok_or(MALFORMED)?.iter();
        let branches =
            branches.map(|branch| self.node(branch, depth)).collect::<Result<Vec<_>, _>>();
        Ok(Object::from_iter([("anyOf".into(), branches?.into())]))
    }

    fn typed(&mut self, schema: &Object, depth: usize) -> Result<Object, NotStrict> {
        let listed = match (schema.get("enum"), schema.get("const")) {
            (Some(values), _) => values.as_array().ok_or(MALFORMED)?.as_slice(),
            (None, value) => value.map(std::slice::from_ref).unwrap_or_default(),
        };
        let listed_types = scalar_types(listed)?;
        let kind = schema.get("type").cloned().or(listed_types).ok_or(ANY_VALUE)?;
        let (is_object, is_array) = (has_type(&kind, "object"), has_type(&kind, "array"));
        self.count([0, usize::from(kind.is_array())]);
        let mut out = Object::from_iter([("type".into(), kind)]);
        for key in ["enum", "const"] {
            out.extend(schema.get(key).map(|value| (key.into(), value.clone())));
        }
        if is_array {
            out.insert(
                "items".into(),
                self.node(schema.get("items").ok_or(ANY_VALUE)?, depth)?.into(),
            );
        }
        if is_object {
            self.properties(schema, &mut out, depth)?;
        }
        Ok(out)
    }

    fn properties(
        &mut self,
        schema: &Object,
        out: &mut Object,
        depth: usize,
    ) -> Result<(), NotStrict> {
        let none = Object::new();
        let others = schema.get("additionalProperties").or(schema.get("unevaluatedProperties"));
        let declared = match (schema.get("properties"), others) {
            (Some(declared), None | Some(Value::Bool(false))) => {
                declared.as_object().ok_or(MALFORMED)?
            }
            (None, Some(Value::Bool(false))) => &none,
            _ => return Err("it has a map, or an object that is open to any property"),
        };
        let required = schema.get("required").and_then(Value::as_array);
        let required: Vec<_> = required.into_iter().flatten().filter_map(Value::as_str).collect();
        if required.iter().any(|name| !declared.contains_key(*name)) {
            return Err("it requires a property that it does not declare");
        }
        let (mut properties, mut now_required) = (Object::new(), Vec::new());
        for (name, property) in declared {
            let mut property = self.node(property, depth)?;
            let optional = !required.contains(&name.as_str());
            if optional && self.subset.optional_properties {
                self.count([1, 0]);
            } else {
                now_required.push(name.as_str());
                if optional {
                    property = nullable(property);
                }
            }
            properties.insert(name.clone(), property.into());
        }
        out.insert("properties".into(), properties.into());
        out.insert("required".into(), now_required.into());
        out.insert("additionalProperties".into(), false.into());
        Ok(())
    }

    /// Adapts the target of a reference, once, and gives the reference to write.
    fn refer(&mut self, target: &str, depth: usize) -> Result<String, NotStrict> {
        if target == "#" {
            return self.subset.recursion.then(|| target.into()).ok_or(RECURSIVE);
        }
        let (section, name) = target
            .strip_prefix("#/")
            .and_then(|path| path.split_once('/'))
            .ok_or(FOREIGN_REFERENCE)?;
        let other = match section {
            "$defs" => "definitions",
            "definitions" => "$defs",
            _ => return Err(FOREIGN_REFERENCE),
        };
        if self.root[other].get(name).is_some() {
            return Err("a name is in both `$defs` and `definitions`");
        }
        let counts = match self.definitions.get(name) {
            Some(Some(definition)) => definition.counts,
            Some(None) => self.subset.recursion.then_some([0; 2]).ok_or(RECURSIVE)?,
            None => {
                self.definitions.insert(name.into(), None);
                let outer = std::mem::take(&mut self.counts);
                let schema =
                    self.node(self.root[section].get(name).ok_or(FOREIGN_REFERENCE)?, depth)?;
                let counts = std::mem::replace(&mut self.counts, outer);
                self.definitions.insert(name.into(), Some(Definition { schema, counts }));
                counts
            }
        };
        self.count(counts);
        Ok(format!("#/$defs/{name}"))
    }

    fn count(&mut self, more: [usize; 2]) {
        for (count, more) in self.counts.iter_mut().zip(more) {
            *count = count.saturating_add(more);
        }
    }
}

fn scalar_type(value: &Value) -> Option<&'static str> {
    match value {
        Value::Null => Some("null"),
        Value::Bool(_) => Some("boolean"),
        Value::Number(_) => Some("number"),
        Value::String(_) => Some("string"),
        Value::Array(_) | Value::Object(_) => None,
    }
}

/// The `type` that covers these values, if there are any. It fails unless all are scalars.
fn scalar_types(values: &[Value]) -> Result<Option<Value>, NotStrict> {
    let mut types = Vec::new();
    for value in values {
        let kind = scalar_type(value).ok_or("an `enum` or `const` holds an array or an object")?;
        if !types.contains(&kind) {
            types.push(kind);
        }
    }
    Ok(match types[..] {
        [] => None,
        [only] => Some(only.into()),
        _ => Some(types.into()),
    })
}

fn has_type(kind: &Value, name: &str) -> bool {
    kind == name || kind.as_array().is_some_and(|kinds| kinds.iter().any(|kind| kind == name))
}

fn nullable(mut schema: Object) -> Object {
    let or_null = json!({ "type": "null" });
    let lists_null = match (schema.get("enum"), schema.get("const")) {
        (None, None) => None,
        (values, value) => Some(
            values.and_then(Value::as_array).is_none_or(|values| values.contains(&Value::Null))
                && value.is_none_or(Value::is_null),
        ),
    };
    if let Some(Value::Array(branches)) = schema.get_mut("anyOf") {
        if !branches.iter().any(|branch| has_type(&branch["type"], "null")) {
            branches.push(or_null);
        }
        return schema;
    }
    match (schema.get_mut("type"), lists_null) {
        (Some(kind), None | Some(true)) if has_type(kind, "null") => {}
        (Some(Value::Array(kinds)), None) => kinds.push("null".into()),
        (Some(kind), None) => *kind = json!([kind, "null"]),
        _ => {
            let description = schema.shift_remove_entry("description");
            schema = Object::from_iter([("anyOf".into(), json!([schema, or_null]))]);
            schema.extend(description);
        }
    }
    schema
}

fn describe(schema: &mut Object, description: Option<&Value>, notes: &[String]) {
    let text = match (description.and_then(Value::as_str), notes.join(", ")) {
        (None, notes) if notes.is_empty() => return,
        (None, notes) => format!("({notes})"),
        (Some(text), notes) if notes.is_empty() => text.to_owned(),
        (Some(text), notes) => format!("{text} ({notes})"),
    };
    schema.insert("description".into(), text.into());
}

/// A tool's schema as every vendor takes it without strict mode: an object, with no alternatives
/// at its root. Those move into the description.
pub fn tool_schema(schema: &Value) -> Cow<'_, Value> {
    const REFUSED: [&str; 5] = ["oneOf", "anyOf", "allOf", "enum", "not"];
    if schema["type"] == "object" && REFUSED.iter().all(|key| schema.get(key).is_none()) {
        return Cow::Borrowed(schema);
    }
    let mut root = schema.as_object().cloned().unwrap_or_default();
    let moved = REFUSED.into_iter().filter_map(|key| root.shift_remove_entry(key));
    let notes: Vec<_> = moved.map(|(key, value)| format!("{key}: {value}")).collect();
    root.insert("type".into(), "object".into());
    // These would now forbid the properties that the alternatives declared.
    root.shift_remove("unevaluatedProperties");
    root.entry("properties").or_insert_with(|| json!({}));
    describe(&mut root, schema.get("description"), &notes);
    Cow::Owned(root.into())
}

/// Whether a `pattern` does without lookaround, back-references and word boundaries.
pub fn is_simple_pattern(pattern: &Value) -> bool {
    pattern.as_str().is_some_and(|pattern| {
        let special = |pair: &[u8]| matches!(pair, [b'\\', b'1'..=b'9' | b'b' | b'B' | b'k']);
        !["(?=", "(?!", "(?<"].iter().any(|group| pattern.contains(group))
            && !pattern.as_bytes().windows(2).any(special)
    })
}
