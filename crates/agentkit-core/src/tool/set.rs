//! An agent's tools, checked once.

use std::{collections::HashSet, sync::Arc};

use super::Tool;
use crate::data::{
    definition::ToolDefinition, definition::bare_name, definition::is_spelling_of,
    definition::is_valid_name, error::Error, error::Result, options::QueryOptions,
    options::ToolChoice,
};

/// Tools beside their definitions, in the order in which they were added.
#[derive(Clone, Default)]
pub(crate) struct ToolSet {
    tools: Arc<[Arc<dyn Tool>]>,
    definitions: Arc<[ToolDefinition]>,
    /// The names of the tools that were filtered out. A call that could mean one is not corrected.
    withheld: Arc<[String]>,
}

impl ToolSet {
    pub(crate) fn new(tools: Vec<Arc<dyn Tool>>) -> Result<Self> {
        let defined = tools.into_iter().map(|tool| (tool.clone(), tool.definition()));
        Self::default().replaced_by(defined.collect(), Vec::new())
    }

    /// A set of `tools`, checked, that withholds these names beside those that this set does.
    pub(crate) fn replaced_by(
        &self,
        tools: Vec<(Arc<dyn Tool>, ToolDefinition)>,
        mut withheld: Vec<String>,
    ) -> Result<Self> {
        let mut names = HashSet::new();
        for (_, definition) in &tools {
            check(definition)?;
            if !names.insert(&definition.name) {
                let name = &definition.name;
                return Err(Error::config(format!("two tools are named `{name}`; rename one")));
            }
        }
        withheld.extend_from_slice(&self.withheld);
        withheld.retain(|name| !names.contains(name));
        let (tools, definitions): (Vec<_>, Vec<_>) = tools.into_iter().unzip();
        Ok(Self { tools: tools.into(), definitions: definitions.into(), withheld: withheld.into() })
    }

    pub(crate) fn to_vec(&self) -> Vec<(Arc<dyn Tool>, ToolDefinition)> {
        self.tools.iter().cloned().zip(self.definitions.iter().cloned()).collect()
    }

    pub(crate) fn definitions(&self) -> &Arc<[ToolDefinition]> {
        &self.definitions
    }

    pub(crate) fn find(&self, name: &str) -> Option<(&Arc<dyn Tool>, &ToolDefinition)> {
        self.tools.iter().zip(&*self.definitions).find(|(_, definition)| definition.name == name)
    }

    /// The tool that a model means by `name`: the one of that name, else the only one whose name
    /// differs in letter case, underscores, surrounding spaces or the prefix `functions.`.
    pub(crate) fn resolve(&self, name: &str) -> Option<(&Arc<dyn Tool>, &ToolDefinition)> {
        self.find(name).or_else(|| {
            let names = self.definitions.iter().map(|tool| &tool.name).chain(&*self.withheld);
            let fitting: Vec<_> = names.filter(|known| is_spelling_of(name, known)).collect();
            self.find(if let [only] = fitting[..] { only } else { bare_name(name) })
        })
    }

    /// An unknown name has none, since its call only gets an error result.
    pub(crate) fn has_side_effects(&self, name: &str) -> bool {
        self.resolve(name).is_some_and(|(_, definition)| !definition.read_only)
    }

    pub(crate) fn runs_alone(&self, name: &str) -> bool {
        self.resolve(name)
            .is_some_and(|(_, definition)| !definition.read_only && !definition.parallel)
    }

    pub(crate) fn is_idempotent(&self, name: &str) -> bool {
        self.resolve(name).is_some_and(|(_, definition)| definition.idempotent)
    }

    pub(crate) fn names(&self) -> String {
        let names: Vec<&str> = self.definitions.iter().map(|tool| tool.name.as_str()).collect();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }

    /// The tools that `options` allow. Unless hooks may offer more, the names that the options
    /// mention are checked at once.
    pub(crate) fn allowed_by(&self, options: &QueryOptions, may_grow: bool) -> Result<Self> {
        let mut allowed = self.clone();
        if let Some(names) = &options.allowed_tools {
            let mut known = names.iter().filter(|_| !may_grow);
            known.try_for_each(|name| self.require(name, "allowed_tools"))?;
            let (kept, left_out): (Vec<_>, Vec<_>) =
                self.to_vec().into_iter().partition(|(_, tool)| names.contains(&tool.name));
            allowed =
                self.replaced_by(kept, left_out.into_iter().map(|(_, tool)| tool.name).collect())?;
        }
        if !may_grow {
            allowed.check_choice(options)?;
        }
        Ok(allowed)
    }

    pub(crate) fn check_choice(&self, options: &QueryOptions) -> Result<()> {
        match &options.tool_choice {
            Some(ToolChoice::Tool(name)) => self.require(name, "tool_choice"),
            Some(ToolChoice::Required) if self.tools.is_empty() => Err(Error::config(
                "`tool_choice` requires a call, but there is no tool; add or allow one",
            )),
            _ => Ok(()),
        }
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
    let fault = if !is_valid_name(name) {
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
