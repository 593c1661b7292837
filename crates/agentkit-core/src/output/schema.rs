//! The schema of a typed answer, and reading an answer against it.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::{extract::parse, nulls::drop_added_nulls};
use crate::data::{error::Error, error::ErrorKind, error::Result, message::Message};
use crate::provider::OutputFormat;
use crate::schema::Checker;

/// The property that holds a value whose schema's root is not a plain object.
const WRAPPER: &str = "value";

/// A JSON Schema, compiled once for any number of [`output_json`](crate::EventStream::output_json) calls.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, OutputSchema, json};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> agentkit_core::Result<()> {
/// let model = ScriptedProvider::new([ScriptedReply::text(r#"{"total": 12}"#)]);
/// let agent = Agent::builder().provider(model).build()?;
/// let schema = json!({"type": "object", "properties": {"total": {"type": "integer"}}});
///
/// let output = agent.stream("Add 5 and 7.").output_json(&OutputSchema::new(schema)?).await?;
/// assert_eq!(output.value["total"], 12);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct OutputSchema {
    pub(crate) format: Arc<OutputFormat>,
    checker: Arc<Checker>,
    wrapped: bool,
}

impl OutputSchema {
    /// Compiles `schema`, by default as draft 2020-12. Formats such as `date` are checked too.
    ///
    /// # Errors
    /// `Config` if it is not a valid schema, or refers to another document.
    pub fn new(schema: Value) -> Result<Self> {
        let checker = Checker::new(&schema)
            .map_err(|fault| Error::config(format!("the output schema is not valid: {fault}")))?;
        let has_union = ["anyOf", "oneOf", "allOf"].iter().any(|word| schema.get(word).is_some());
        let wrapped = schema["type"] != "object" || has_union;
        let format = OutputFormat::new("output", if wrapped { wrap(schema) } else { schema });
        Ok(Self { format: Arc::new(format), checker: Arc::new(checker), wrapped })
    }

    /// Checks a value, such as one that was stored, as an answer is checked.
    ///
    /// # Errors
    /// `InvalidOutput`, naming the fault.
    pub fn check(&self, value: &Value) -> Result<()> {
        self.checker.check(value).map_err(|fault| Error::new(ErrorKind::InvalidOutput, fault))
    }

    pub(crate) fn read(&self, reply: &Message) -> Result<Value, String> {
        let mut value = parse(reply)?;
        drop_added_nulls(&mut value, &self.format.schema);
        if self.wrapped {
            let inner = value.get_mut(WRAPPER).map(Value::take);
            value = inner.ok_or(format!("it must be an object with the property \"{WRAPPER}\""))?;
        }
        self.checker.check(&value)?;
        Ok(value)
    }

    /// The part of an unfinished answer that the caller's schema describes.
    pub(crate) fn unwrapped<'a>(&self, answer: &'a Value) -> Option<&'a Value> {
        if self.wrapped { answer.get(WRAPPER) } else { Some(answer) }
    }
}

/// Reads a final reply as a `T`.
pub(crate) struct Reader<T> {
    pub(crate) schema: OutputSchema,
    pub(crate) convert: fn(Value) -> Result<T, String>,
}

impl<T> Reader<T> {
    #[cfg(feature = "schemars")]
    pub(crate) fn of() -> Result<Self>
    where
        T: serde::de::DeserializeOwned + schemars::JsonSchema + 'static,
    {
        Ok(Self { schema: schema_of::<T>()?, convert: |value| crate::schema::deserialize(&value) })
    }

    pub(crate) fn read(&self, reply: &Message) -> Result<T, String> {
        self.schema.read(reply).and_then(self.convert)
    }
}

impl<T> Clone for Reader<T> {
    fn clone(&self) -> Self {
        Self { schema: self.schema.clone(), convert: self.convert }
    }
}

debug_as!(OutputSchema, |schema, f| write!(f, "OutputSchema({})", schema.format.schema));

/// Wraps a schema in an object, since every protocol wants one at the root. The definitions stay at the root, where strict
/// subsets look for them.
fn wrap(mut schema: Value) -> Value {
    let refers_to_root = move_root_references(&mut schema);
    let mut outer = Map::new();
    if let Some(inner) = schema.as_object_mut() {
        let root_words = ["$schema", "$id", "$defs", "definitions"];
        outer.extend(root_words.iter().filter_map(|word| inner.shift_remove_entry(*word)));
    }
    if refers_to_root && let Value::Object(definitions) = outer.entry("$defs").or_insert(json!({}))
    {
        let reference = json!({"$ref": "#/$defs/agentkit_root"});
        definitions.insert("agentkit_root".into(), std::mem::replace(&mut schema, reference));
    }
    outer.insert("type".into(), "object".into());
    outer.insert("properties".into(), json!({WRAPPER: schema}));
    outer.insert("required".into(), json!([WRAPPER]));
    outer.insert("additionalProperties".into(), false.into());
    outer.into()
}

/// Points references into the old root at its place among the definitions; true if there were any.
fn move_root_references(schema: &mut Value) -> bool {
    let mut moved = false;
    if let Some(Value::String(target)) = schema.get_mut("$ref")
        && let Some(path) = target.strip_prefix('#').filter(|p| p.is_empty() || p.starts_with('/'))
        && !(path.starts_with("/$defs/") || path.starts_with("/definitions/"))
    {
        *target = format!("#/$defs/agentkit_root{path}");
        moved = true;
    }
    match schema {
        Value::Array(items) => {
            items.iter_mut().for_each(|item| moved |= move_root_references(item))
        }
        Value::Object(map) => map.values_mut().for_each(|item| moved |= move_root_references(item)),
        _ => {}
    }
    moved
}

/// Compiling a schema costs more than a turn does, so each type's compiled schema is kept.
#[cfg(feature = "schemars")]
pub(crate) fn schema_of<T: schemars::JsonSchema + 'static>() -> Result<OutputSchema> {
    use std::{any::TypeId, collections::BTreeMap, sync::Mutex};

    use crate::util::sync::lock;

    static COMPILED: Mutex<BTreeMap<TypeId, OutputSchema>> = Mutex::new(BTreeMap::new());
    if let Some(schema) = lock(&COMPILED).get(&TypeId::of::<T>()) {
        return Ok(schema.clone());
    }
    let schema = OutputSchema::new(crate::schema::of::<T>())?;
    lock(&COMPILED).insert(TypeId::of::<T>(), schema.clone());
    Ok(schema)
}
