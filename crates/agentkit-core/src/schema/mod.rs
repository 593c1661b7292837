//! Checks a model's JSON against a schema, with a bound on the work and on the faults collected.
//!
//! boon validates the schema and judges the keywords that hold no subschema. The walk through the
//! subschemas is done here, because boon's has no bound: it checks each level of a recursive union
//! once for every branch above it, and keeps every fault that it finds on the way.

mod compile;
mod graph;
mod index;
mod pattern;
mod report;
mod run;
#[cfg(test)]
mod tests;

use serde_json::Value;

use self::{graph::Graph, run::Run, run::TooComplex};

/// A compiled schema.
pub(crate) struct Checker(Graph);

impl Checker {
    /// # Errors
    /// What is wrong with a schema that is not valid.
    pub(crate) fn new(schema: &Value) -> Result<Self, String> {
        compile::compile(schema).map(Self)
    }

    /// # Errors
    /// The value's faults, in words that let a model correct them.
    pub(crate) fn check(&self, value: &Value) -> Result<(), String> {
        let mut run = Run::new(&self.0, value);
        match run.check(value) {
            Ok(true) => Ok(()),
            Ok(false) => Err(run.report.text().unwrap_or("it does not fit the schema".into())),
            Err(TooComplex) => Err("checking it against the schema takes too much work; give a \
                                    smaller or less nested value"
                .into()),
        }
    }
}

/// The schema of a type, without the keywords that tell a model nothing.
#[cfg(feature = "schemars")]
pub(crate) fn of<T: schemars::JsonSchema>() -> Value {
    let mut schema = schemars::schema_for!(T).to_value();
    if let Some(root) = schema.as_object_mut() {
        root.shift_remove("$schema");
        root.shift_remove("title");
    }
    schema
}

/// # Errors
/// The field that does not fit the type, and why.
#[cfg(feature = "schemars")]
pub(crate) fn deserialize<T: serde::de::DeserializeOwned>(value: &Value) -> Result<T, String> {
    use crate::util::text;

    serde_path_to_error::deserialize(value)
        .map_err(|fault| text::head(&fault.to_string(), report::MAX_FAULT_BYTES).into_owned())
}
