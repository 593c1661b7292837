//! An agent's fixed settings, as its turns see them.

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::instructions;
use crate::context::compaction::Compaction;
use crate::data::{error::Error, error::Result, options::QueryOptions};
use crate::hook::Hook;
use crate::persist::manager::SessionManager;
use crate::provider::Provider;
use crate::telemetry::Telemetry;
use crate::tool::set::ToolSet;

pub(crate) struct AgentConfig {
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) tools: ToolSet,
    pub(crate) settings: AgentSettings,
}

/// What a builder collects as it is given.
pub(crate) struct AgentSettings {
    pub(crate) id: String,
    pub(crate) name: Option<String>,
    pub(crate) instructions: Option<Arc<str>>,
    pub(crate) workspace: Option<PathBuf>,
    pub(crate) options: Arc<QueryOptions>,
    pub(crate) sessions: SessionManager,
    pub(crate) telemetry: Vec<Arc<dyn Telemetry>>,
    pub(crate) hooks: Vec<Arc<dyn Hook>>,
    /// Whether any hook is more than an approver, and so could offer tools of its own.
    pub(crate) tools_may_grow: bool,
    pub(crate) hook_timeout: Duration,
    pub(crate) compaction: Option<Compaction>,
    pub(crate) tool_timeout: Duration,
    pub(crate) max_parallel_tools: usize,
    pub(crate) trace_content: bool,
}

impl AgentConfig {
    pub(crate) fn name(&self) -> &str {
        self.settings.name.as_deref().unwrap_or(&self.settings.id)
    }

    /// The model that `options` name, else the agent's, else the provider's.
    pub(crate) fn model_for(&self, options: &QueryOptions) -> Option<String> {
        let named = options.model.clone().or_else(|| self.settings.options.model.clone());
        named.or_else(|| self.provider.describe(None).model)
    }

    /// Checks a session's options, and the tools that they name.
    pub(crate) fn check_options(&self, options: &QueryOptions) -> Result<()> {
        options.check()?;
        self.tools
            .allowed_by(&options.clone().over(&self.settings.options), self.settings.tools_may_grow)
            .map(drop)
    }

    /// The instructions, followed by those of the workspace as they are now.
    pub(crate) async fn read_instructions(&self) -> Result<Option<Arc<str>>> {
        let own = &self.settings.instructions;
        let Some(root) = self.settings.workspace.clone() else { return Ok(own.clone()) };
        let files = tokio::task::spawn_blocking(move || instructions::read(&root)).await;
        let files = files.map_err(|_| Error::cancelled())??;
        let parts: Vec<String> =
            own.as_deref().map(str::to_owned).into_iter().chain(files).collect();
        Ok((!parts.is_empty()).then(|| parts.join("\n\n").into()))
    }
}
