//! An agent's tools, checked once.

use std::sync::Arc;

use super::Tool;
use crate::data::{
    definition::ToolDefinition, error::Error, error::Result, options::QueryOptions,
    options::ToolChoice,
};

/// The longest name that all three protocols take.
const MAX_NAME_LEN: usize = 64;

/// Tools beside their definitions, in the order in which they were added.
#[derive(Clone)]
pub(crate) struct ToolSet {
    tools: Arc<[Arc<dyn Tool>]>,
    definitions: Arc<[ToolDefinition]>,
    /// The names of the tools that were filtered out. A call that could mean one is not corrected.
    withheld: Arc<[String]>,
}

impl ToolSet {
    pub(crate) fn new(tools: Vec<Arc<dyn Tool>>) -> Result<Self> {
        let mut definitions: Vec<ToolDefinition> = Vec::new();
        for definition in tools.iter().map(|tool| tool.definition()) {
            check(&definition)?;
            if definitions.iter().any(|earlier| earlier.name == definition.name) {
                let name = definition.name;
                return Err(Error::config(format!("two tools are named `{name}`; rename one")));
            }
            definitions.push(definition);
        }
        Ok(Self { tools: tools.into(), definitions: definitions.into(), withheld: Arc::default() })
    }

    pub(crate) fn definitions(&self) -> &Arc<[ToolDefinition]> {
        &self.definitions
    }

    pub(crate) fn find(&self, name: &str) -> Option<(&Arc<dyn Tool>, &ToolDefinition)> {
        self.tools.iter().zip(&*self.definitions).find(|(_, definition)| definition.name == name)
    }

    /// The tool that a model means by `name`: the one of that name, else the only one whose name
    /// differs in letter case, surrounding spaces or the prefix `functions.`.
    pub(crate) fn resolve(&self, name: &str) -> Option<(&Arc<dyn Tool>, &ToolDefinition)> {
        self.find(name).or_else(|| {
            let bare = name.trim().strip_prefix("functions.").unwrap_or(name.trim());
            let names = self.definitions.iter().map(|tool| &tool.name).chain(&*self.withheld);
            let fitting: Vec<_> = names.filter(|name| name.eq_ignore_ascii_case(bare)).collect();
            self.find(if let [only] = fitting[..] { only } else { bare })
        })
    }

    /// An unknown name has none, since its call only gets an error result.
    pub(crate) fn has_side_effects(&self, name: &str) -> bool {
        self.resolve(name).is_some_and(|(_, definition)| !definition.read_only)
    }

    pub(crate) fn names(&self) -> String {
        let names: Vec<&str> = self.definitions.iter().map(|tool| tool.name.as_str()).collect();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }

    /// The tools that `options` allow, after checking the names that they mention.
    pub(crate) fn allowed_by(&self, options: &QueryOptions) -> Result<Self> {
        let mut allowed = self.clone();
        if let Some(names) = &options.allowed_tools {
            names.iter().try_for_each(|name| self.require(name, "allowed_tools"))?;
            let (tools, definitions): (Vec<_>, Vec<_>) =
                (self.tools.iter().zip(&*self.definitions))
                    .filter(|(_, definition)| names.contains(&definition.name))
                    .map(|(tool, definition)| (tool.clone(), definition.clone()))
                    .unzip();
            let all = self.definitions.iter().map(|definition| definition.name.clone());
            let withheld = all.filter(|name| !names.contains(name)).collect();
            allowed = Self { tools: tools.into(), definitions: definitions.into(), withheld };
        }
        match &options.tool_choice {
            Some(ToolChoice::Tool(name)) => allowed.require(name, "tool_choice")?,
            Some(ToolChoice::Required) if allowed.tools.is_empty() => {
                let message =
                    "`tool_choice` requires a call, but there is no tool; add or allow one";
                return Err(Error::config(message));
            }
            _ => {}
        }
        Ok(allowed)
    }

    fn require(&self, name: &str, option: &str) -> Result<()> {
        self.find(name).map(drop).ok_or_else(|| {
            let names = self.names();
            Error::config(format!(
                "`{option}` names the unknown tool `{name}`; the tools are: {names}"
            ))
        })
    }
}

fn check(ToolDefinition { name, input_schema, .. }: &ToolDefinition) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
    let fault = if !(1..=MAX_NAME_LEN).contains(&name.len()) || !name.bytes().all(is_allowed) {
        format!(
            "the tool name {name:?} is not valid; use 1 to 64 ASCII letters, digits, `_` or `-`"
        )
    } else if input_schema["type"] != "object" {
        format!(
            "the input schema of the tool `{name}` must have \"type\": \"object\"; for a typed \
             tool, use a struct with named fields"
        )
    } else if let Some(word) =
        ["oneOf", "anyOf", "allOf"].iter().find(|word| input_schema.get(word).is_some())
    {
        format!(
            "the input schema of the tool `{name}` has `{word}` at its root, which providers \
             refuse; move the choice into a property"
        )
    } else {
        return Ok(());
    };
    Err(Error::config(fault))
}
