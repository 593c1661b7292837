//! The tools that a client declares in its request, and runs itself.

use serde::Deserialize;

use crate::ui::failure::invalid;
use crate::{FunctionTool, Hook, Result, Tool, Value, hook, json};

const MAX_TOOLS: usize = 128;
const MAX_NAME_BYTES: usize = 64;

/// A hook that offers the model the tools of each [`Request`](super::Request). Without it they are
/// ignored. Their names and descriptions are the client's text, and reach the model.
///
/// A client's tool never replaces one that is already offered, so add this after your other hooks.
/// It counts as read-only, since nothing runs on the server.
pub fn client_tools() -> impl Hook {
    hook::tools(|offer, turn| {
        for tool in turn.get::<ClientTools>().into_iter().flat_map(|tools| &tools.0) {
            let name = tool.definition().name;
            if offer.definitions().all(|offered| offered.name != name) {
                offer.add(tool.clone());
            }
        }
    })
}

#[derive(Deserialize)]
pub(super) struct Declared {
    name: String,
    #[serde(default)]
    description: String,
    #[serde(default)]
    parameters: Value,
}

pub(super) struct ClientTools(Vec<FunctionTool>);

impl ClientTools {
    pub(super) fn new(declared: Vec<Declared>) -> Result<Self> {
        if declared.len() > MAX_TOOLS {
            return Err(invalid(format!("a request may declare at most {MAX_TOOLS} tools")));
        }
        declared.into_iter().map(Declared::into_tool).collect::<Result<_>>().map(Self)
    }
}

impl Declared {
    fn into_tool(self) -> Result<FunctionTool> {
        let Self { name, description, parameters } = self;
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
        if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.chars().all(is_allowed) {
            return Err(invalid(format!(
                "the tool name {name:?} must be 1 to {MAX_NAME_BYTES} letters, digits, `_` or `-`"
            )));
        }
        let mut schema = if parameters.is_null() { json!({}) } else { parameters };
        match schema.as_object_mut() {
            Some(fields) if fields.get("type").is_none_or(|kind| kind == "object") => {
                fields.insert("type".into(), "object".into());
                fields.entry("properties").or_insert(json!({}));
            }
            _ => return Err(invalid(format!("the parameters of `{name}` must be an object"))),
        }
        Ok(FunctionTool::client(name, description, schema).read_only())
    }
}
