//! Checks a model's JSON, in words that let it correct itself.

use serde_json::Value;

use crate::util::text;

const SCHEMA_URL: &str = "agentkit:///schema";
const MAX_FAULT_BYTES: usize = 2000;

/// A compiled schema.
pub(crate) struct Checker {
    schemas: boon::Schemas,
    root: boon::SchemaIndex,
}

impl Checker {
    pub(crate) fn new(schema: &Value) -> Result<Self, String> {
        let mut compiler = boon::Compiler::new();
        // With no loader, a `$ref` can read neither a file nor the network.
        compiler.use_loader(Box::new(boon::SchemeUrlLoader::new()));
        compiler.enable_format_assertions();
        let mut schemas = boon::Schemas::new();
        let describe = |fault: boon::CompileError| format!("{fault:#}");
        compiler.add_resource(SCHEMA_URL, schema.clone()).map_err(describe)?;
        let root = compiler.compile(SCHEMA_URL, &mut schemas).map_err(describe)?;
        Ok(Self { schemas, root })
    }

    pub(crate) fn check(&self, value: &Value) -> Result<(), String> {
        self.schemas.validate(value, self.root).map_err(|fault| {
            let all = fault.to_string();
            // The first line only names the schema.
            let causes = all.split_once('\n').map_or(all.as_str(), |(_, causes)| causes);
            text::head(causes.trim().trim_start_matches("- "), MAX_FAULT_BYTES).into_owned()
        })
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

#[cfg(feature = "schemars")]
pub(crate) fn deserialize<T: serde::de::DeserializeOwned>(value: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value)
        .map_err(|fault| text::head(&fault.to_string(), MAX_FAULT_BYTES).into_owned())
}
