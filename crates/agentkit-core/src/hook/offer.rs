//! The tools of one model call, as hooks choose them.

use std::sync::Arc;

use crate::data::{definition::ToolDefinition, error::Result, options::QueryOptions};
use crate::tool::{Tool, set::ToolSet};

/// The tools that the model is about to be offered; see [`Hook::tools`](super::Hook::tools).
/// It starts as the agent's own, and never holds one that `allowed_tools` leaves out.
pub struct ToolOffer {
    own: ToolSet,
    /// The offer once a hook has changed it, so that an unchanged one costs no copy.
    changed: Option<Vec<(Arc<dyn Tool>, ToolDefinition)>>,
    withheld: Vec<String>,
    options: Arc<QueryOptions>,
}

impl ToolOffer {
    pub(crate) fn new(own: ToolSet, options: Arc<QueryOptions>) -> Self {
        Self { own, changed: None, withheld: Vec::new(), options }
    }

    /// Offers one more tool. A name that is taken or not valid fails the turn with `Config`.
    pub fn add(&mut self, tool: impl Tool) {
        let definition = tool.definition();
        let tools = self.changed.get_or_insert_with(|| self.own.to_vec());
        match &self.options.allowed_tools {
            Some(allowed) if !allowed.contains(&definition.name) => {
                self.withheld.push(definition.name)
            }
            _ => tools.push((Arc::new(tool), definition)),
        }
    }

    /// Hides each tool for which `keep` is false.
    pub fn retain(&mut self, mut keep: impl FnMut(&ToolDefinition) -> bool) {
        let tools = self.changed.get_or_insert_with(|| self.own.to_vec());
        let hidden = tools.extract_if(.., |(_, definition)| !keep(definition));
        self.withheld.extend(hidden.map(|(_, definition)| definition.name));
    }

    /// The tools on offer so far, in the order in which they are sent.
    pub fn definitions(&self) -> impl Iterator<Item = &ToolDefinition> {
        let own = self.own.definitions().iter().filter(|_| self.changed.is_none());
        own.chain(self.changed.iter().flatten().map(|(_, definition)| definition))
    }

    pub(crate) fn finish(self) -> Result<ToolSet> {
        match self.changed {
            Some(tools) => self.own.replaced_by(tools, self.withheld),
            None => Ok(self.own),
        }
    }
}

debug_as!(ToolOffer, |offer, f| f
    .debug_list()
    .entries(offer.definitions().map(|tool| &tool.name))
    .finish());
