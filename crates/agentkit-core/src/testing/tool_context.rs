//! A tool's context, for calling the tool without an agent.

use std::{any::Any, sync::Arc};

use crate::tool::{context::ToolContext, scope::Scope};

/// Builds the [`ToolContext`] that a turn would give a tool.
///
/// ```
/// struct Customer(&'static str);
/// let context = agentkit_core::testing::ToolContextBuilder::new().context(Customer("c-17")).build();
/// assert_eq!(context.get::<Customer>().unwrap().0, "c-17");
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct ToolContextBuilder(Scope);

impl ToolContextBuilder {
    /// A context with no values, session or owner.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a value for [`ToolContext::get`], as [`Query::context`](crate::Query::context) does.
    pub fn context(mut self, value: impl Any + Send + Sync) -> Self {
        self.0.extensions.insert(value);
        self
    }

    /// Adds one of the caller's [tags](ToolContext::tags).
    pub fn tag(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.tags.insert(name.into(), value.into());
        self
    }

    /// Adds an owner, as [`Agent::for_owner`](crate::Agent::for_owner) does. The first is also the
    /// tag `owner`.
    pub fn for_owner(mut self, owner: &str) -> Self {
        self.0.owners.push(owner.into());
        self
    }

    /// Sets [`ToolContext::session_id`].
    pub fn session_id(mut self, id: impl Into<String>) -> Self {
        self.0.session_id = Some(id.into());
        self
    }

    /// The context. It belongs to no turn, so its progress reports go nowhere.
    pub fn build(mut self) -> ToolContext {
        self.0.tags.extend(self.0.owners.first().map(|owner| ("owner".into(), owner.clone())));
        ToolContext::outside_turn(Arc::new(self.0))
    }
}
