//! A request's small fields, and the caller's vendor options among them.

use std::borrow::Cow;

use serde_json::Value;

use super::json::Writer;
use crate::data::{error::Error, error::Result, options::ToolChoice};
use crate::provider::{OutputFormat, Request};

/// The vendor options of one provider.
#[derive(Clone, Copy, Debug)]
pub struct Vendor<'a> {
    provider: &'static str,
    fields: &'a Value,
}

impl<'a> Vendor<'a> {
    /// Those that `request` has for `provider`.
    pub fn of(request: &'a Request, provider: &'static str) -> Self {
        static NONE: Value = Value::Null;
        Self { provider, fields: request.options.vendor.get(provider).unwrap_or(&NONE) }
    }

    /// A field, or null.
    pub fn get(self, name: &str) -> &'a Value {
        &self.fields[name]
    }

    /// The elements of a field that must be an array.
    ///
    /// # Errors
    /// `Config` if it is something else.
    pub fn list(self, name: &str) -> Result<&'a [Value]> {
        match self.get(name) {
            Value::Null => Ok(&[]),
            Value::Array(elements) => Ok(elements),
            _ => Err(self.fault(name, "must be an array")),
        }
    }

    /// The caller's own tools, such as server tools, which follow the request's.
    ///
    /// # Errors
    /// `Config` if they are no array, or one has the name of a tool of the request.
    pub fn tools(self, request: &Request) -> Result<&'a [Value]> {
        let tools = self.list("tools")?;
        let mut names = tools.iter().filter_map(|tool| tool["name"].as_str());
        match names.find(|name| request.tools.iter().any(|tool| tool.name == *name)) {
            Some(name) => Err(self.fault("tools", &format!("repeats the tool name `{name}`"))),
            None => Ok(tools),
        }
    }

    /// Opens a request body with `ours` and the vendor options merged: objects member by member,
    /// and arrays joined. `handled` options are the provider's to apply, and `reserved` ones are
    /// never allowed.
    ///
    /// # Errors
    /// `Config` for an option that is reserved, or that contradicts one of `ours`.
    pub fn open_body(
        self,
        mut ours: Value,
        handled: &[&str],
        reserved: &[&str],
    ) -> Result<Vec<u8>> {
        const CLASH: &str = "clashes with a field that agentkit sets; remove it, and use the \
                             matching option of the agent or of `QueryOptions`";
        for (name, theirs) in self.fields.as_object().into_iter().flatten() {
            if reserved.contains(&name.as_str()) {
                return Err(self.fault(name, CLASH));
            }
            if !handled.contains(&name.as_str()) {
                merge(&mut ours, name, theirs).map_err(|path| self.fault(&path, CLASH))?;
            }
        }
        let mut body = Vec::with_capacity(512);
        let mut json = Writer(&mut body);
        json.object();
        for (name, value) in ours.as_object().into_iter().flatten() {
            json.field(name, value);
        }
        Ok(body)
    }

    /// The error for an option that is wrong.
    pub fn fault(self, name: &str, fault: &str) -> Error {
        Error::config(format!("the vendor option `{name}` for `{}` {fault}", self.provider))
    }
}

/// Fails with the path of the first value that differs from ours.
fn merge(parent: &mut Value, name: &str, theirs: &Value) -> Result<(), String> {
    let Some(parent) = parent.as_object_mut() else { return Err(name.to_owned()) };
    match (parent.entry(name).or_insert_with(|| theirs.clone()), theirs) {
        (ours, theirs) if ours == theirs => {}
        (ours @ Value::Object(_), Value::Object(members)) => {
            for (member, value) in members {
                merge(ours, member, value).map_err(|path| format!("{name}.{path}"))?;
            }
        }
        (Value::Array(ours), Value::Array(theirs)) => {
            for element in theirs {
                if !ours.contains(element) {
                    ours.push(element.clone());
                }
            }
        }
        _ => return Err(name.to_owned()),
    }
    Ok(())
}

/// The tool choice to send. Servers refuse any without tools.
///
/// # Errors
/// `InvalidRequest` if a call is forced and there is no tool.
pub fn tool_choice<'a>(request: &'a Request, vendor: Vendor<'_>) -> Result<Option<&'a ToolChoice>> {
    match &request.options.tool_choice {
        choice if !request.tools.is_empty() || !vendor.list("tools")?.is_empty() => {
            Ok(choice.as_ref())
        }
        Some(ToolChoice::Required | ToolChoice::Tool(_)) => Err(Error::invalid_request(
            "`tool_choice` forces a call, but the request has no tools; add one or unset it",
        )),
        _ => Ok(None),
    }
}

/// The instructions, if they are not blank, followed by an output format that the model would
/// not see otherwise.
pub fn instructions<'a>(request: &'a Request, show: Option<&OutputFormat>) -> Option<Cow<'a, str>> {
    let own = request.instructions.as_deref().filter(|text| !text.trim_start().is_empty());
    let Some(OutputFormat { schema, .. }) = show else { return own.map(Cow::Borrowed) };
    let (own, gap) = own.map_or(("", ""), |own| (own, "\n\n"));
    Some(Cow::Owned(format!(
        "{own}{gap}Give your final answer as one JSON object that matches this JSON Schema, with \
         no other text and no code fence:\n{schema}"
    )))
}
