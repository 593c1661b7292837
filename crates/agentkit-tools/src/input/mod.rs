//! A tool's parameters: one list gives the schema and checks the call.
//!
//! Small models fill in every optional parameter and quote numbers, so `null`, `""` and `0` mean
//! "not given", and `"12"` is 12. An unknown parameter is refused: ignoring it would answer
//! another question than the one asked.

#[cfg(any(unix, feature = "permissions"))]
pub(crate) mod bash;
pub(crate) mod correct;
pub(crate) mod patch;

use agentkit_core::{ToolDefinition, ToolError, Value, json};
use serde_json::Map;

use crate::util::{Result, text::head};

pub(crate) struct Parameter {
    pub(crate) name: &'static str,
    kind: &'static str,
    description: &'static str,
    required: bool,
    is_offered: bool,
}

impl Parameter {
    /// Leaves it out of the schema, which every request pays for. Models that know it can use it.
    pub(crate) const fn unlisted(self) -> Self {
        Self { is_offered: false, ..self }
    }
}

pub(crate) const fn required(name: &'static str, description: &'static str) -> Parameter {
    Parameter { name, kind: "string", description, required: true, is_offered: true }
}

pub(crate) const fn optional(
    name: &'static str,
    kind: &'static str,
    description: &'static str,
) -> Parameter {
    Parameter { name, kind, description, required: false, is_offered: true }
}

pub(crate) const FILE_PATH: Parameter =
    required("path", "File path relative to the workspace, such as README.md");

pub(crate) fn definition(
    name: &str,
    description: impl Into<String>,
    parameters: &[Parameter],
) -> ToolDefinition {
    let properties: Map<_, _> = parameters
        .iter()
        .filter(|p| p.is_offered)
        .map(|p| (p.name.to_owned(), json!({"type": p.kind, "description": p.description})))
        .collect();
    let required: Vec<_> = parameters.iter().filter(|p| p.required).map(|p| p.name).collect();
    let schema = json!({"type": "object", "properties": properties, "required": required});
    ToolDefinition::new(name, description, schema)
}

pub(crate) struct Input {
    values: Map<String, Value>,
    parameters: &'static [Parameter],
}

impl Input {
    pub(crate) fn new(input: Value, parameters: &'static [Parameter]) -> Result<Self> {
        let fault = |what: &str| {
            let names: Vec<_> = parameters.iter().map(|p| p.name).collect();
            ToolError::new(format!("{what}. The parameters are: {}.", names.join(", ")))
        };
        let Value::Object(mut values) = input else {
            return Err(fault("The input must be a JSON object"));
        };
        // Other agents' tools take a `description` for the user to read, which changes no effect.
        values
            .retain(|name, value| !(value.is_null() || name == "description" && value.is_string()));
        match values.keys().find(|name| parameters.iter().all(|p| p.name != *name)) {
            Some(name) => Err(fault(&format!("There is no parameter `{}`", head(name, 64)))),
            None => Ok(Self { values, parameters }),
        }
    }

    /// A string that must be given, and may be empty.
    pub(crate) fn text(&self, name: &str) -> Result<&str> {
        let value = self.values.get(name).ok_or_else(|| self.fault(name, "is missing"))?;
        value.as_str().ok_or_else(|| self.fault(name, "must be a string"))
    }

    pub(crate) fn non_empty_text(&self, name: &str) -> Result<&str> {
        let text = self.text(name)?;
        if text.is_empty() { Err(self.fault(name, "is empty")) } else { Ok(text) }
    }

    pub(crate) fn optional_text(&self, name: &str) -> Result<Option<&str>> {
        self.given(name).map(|_| self.text(name)).transpose()
    }

    pub(crate) fn number(&self, name: &str) -> Result<Option<usize>> {
        let Some(value) = self.given(name) else { return Ok(None) };
        match value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()) {
            Some(n) if n >= 0.0 && n.fract() == 0.0 => Ok(Some(n as usize).filter(|&n| n > 0)),
            _ => Err(self.fault(name, "must be a whole number, 0 or more")),
        }
    }

    /// The size of a whole number below 0, if that is what was given.
    pub(crate) fn negative(&self, name: &str) -> Option<usize> {
        let value = self.given(name)?;
        let number = value.as_i64().or_else(|| value.as_str()?.trim().parse().ok())?;
        usize::try_from(number.checked_neg()?).ok().filter(|&size| size > 0)
    }

    pub(crate) fn flag(&self, name: &str) -> Result<bool> {
        let Some(value) = self.given(name) else { return Ok(false) };
        match value.to_string().trim_matches('"').to_ascii_lowercase().as_str() {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(self.fault(name, "must be true or false")),
        }
    }

    fn given(&self, name: &str) -> Option<&Value> {
        self.values.get(name).filter(|value| value.as_str().is_none_or(|s| !s.trim().is_empty()))
    }

    fn fault(&self, name: &str, what: &str) -> ToolError {
        let meaning = self.parameters.iter().find(|p| p.name == name).map_or("", |p| p.description);
        ToolError::new(format!("`{name}` {what}. Call again with `{name}`: {meaning}."))
    }
}
