//! The calls that run a turn for a value.

use std::{fmt, sync::Arc};

use serde_json::{Map, Value, json};

use super::{Expectation, drop_added_nulls, parse};
use crate::{
    Error, ErrorKind, EventStream, Message, Outcome, Result, TurnSummary, provider::OutputFormat,
    schema::Checker,
};

/// The property that holds a value whose schema's root is not a plain object.
const WRAPPER: &str = "value";

/// A checked value, and the turn that produced it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output<T> {
    /// The value.
    pub value: T,
    /// The turn, with its usage and the raw text.
    pub turn: TurnSummary,
}

/// A JSON Schema, compiled once for any number of [`EventStream::output_json`] calls.
#[derive(Clone)]
pub struct OutputSchema {
    format: Arc<OutputFormat>,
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

    pub(super) fn read(&self, reply: &Message) -> Result<Value, String> {
        let mut value = parse(reply)?;
        drop_added_nulls(&mut value, &self.format.schema);
        if self.wrapped {
            let inner = value.get_mut(WRAPPER).map(Value::take);
            value = inner.ok_or(format!("it must be an object with the property \"{WRAPPER}\""))?;
        }
        self.checker.check(&value)?;
        Ok(value)
    }
}

impl fmt::Debug for OutputSchema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OutputSchema({})", self.format.schema)
    }
}

/// Every protocol wants an object at the root. The definitions stay at the root, where strict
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

impl EventStream {
    /// Runs the turn, tools and all, for a value of type `T`.
    ///
    /// The schema comes from the type, and the provider's structured output enforces as much of it
    /// as it can. The answer is checked against all of it, and one that fails is asked for again
    /// with the fault, up to `output_retries` times. A session commits only a valid answer.
    ///
    /// # Errors
    /// `InvalidOutput` if no answer was valid or the output limit cut it, and `Refused`; both keep
    /// [`raw_output`](Error::raw_output) and the usage. `TurnPending` if the turn was suspended.
    /// `Config` if the stream has already been polled. Else the turn's error.
    #[cfg(feature = "schemars")]
    pub async fn output<T>(self) -> Result<Output<T>>
    where
        T: serde::de::DeserializeOwned + schemars::JsonSchema + 'static,
    {
        let schema = schema_of::<T>()?;
        self.run_for(&schema, |value| crate::schema::deserialize(&value)).await
    }

    /// Runs the turn for a JSON value that fits a schema given at run time. A `Value` holds numbers
    /// of 64 bits; for longer ones ask for strings, or read the turn's text.
    ///
    /// # Errors
    /// `InvalidOutput` if no answer was valid or the output limit cut it, and `Refused`; both keep
    /// [`raw_output`](Error::raw_output) and the usage. `TurnPending` if the turn was suspended.
    /// `Config` if the stream has already been polled. Else the turn's error.
    pub async fn output_json(self, schema: &OutputSchema) -> Result<Output<Value>> {
        self.run_for(schema, Ok).await
    }

    async fn run_for<T: 'static>(
        mut self,
        schema: &OutputSchema,
        convert: fn(Value) -> Result<T, String>,
    ) -> Result<Output<T>> {
        let launch = self.unstarted.as_mut().ok_or_else(|| {
            Error::config("typed output must be asked for before the stream's first event is read")
        })?;
        let judge = schema.clone();
        launch.expectation = Some(Expectation {
            format: schema.format.clone(),
            check: Arc::new(move |reply| judge.read(reply).and_then(convert).map(drop)),
        });
        let turn = self.finish().await?;
        let failure = match turn.messages.last().map(|reply| schema.read(reply).and_then(convert)) {
            _ if turn.outcome == Outcome::Suspended => Error::new(
                ErrorKind::TurnPending,
                "the turn is suspended for approval; decide, and ask `resume_turn` for the output",
            ),
            Some(Ok(value)) => return Ok(Output { value, turn }),
            _ => Error::new(ErrorKind::InvalidOutput, "the answer no longer reads as it did"),
        };
        Err(failure.with_ledger(turn.ledger).with_raw_output(turn.text))
    }
}

/// Compiling a schema costs more than a turn does, so each type's is kept.
#[cfg(feature = "schemars")]
fn schema_of<T: schemars::JsonSchema + 'static>() -> Result<OutputSchema> {
    use std::{any::TypeId, collections::BTreeMap, sync::Mutex};

    use crate::sync::lock;

    static COMPILED: Mutex<BTreeMap<TypeId, OutputSchema>> = Mutex::new(BTreeMap::new());
    if let Some(schema) = lock(&COMPILED).get(&TypeId::of::<T>()) {
        return Ok(schema.clone());
    }
    let schema = OutputSchema::new(crate::schema::of::<T>())?;
    lock(&COMPILED).insert(TypeId::of::<T>(), schema.clone());
    Ok(schema)
}
