//! An agent's fixed settings, as its turns see them.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;

use crate::context::compaction::Compaction;
use crate::data::{error::Result, options::QueryOptions};
use crate::persist::{format::Settings, manager::SessionManager};
use crate::provider::Provider;
use crate::telemetry::watch::Listeners;
use crate::tool::hook::Hook;
use crate::tool::set::ToolSet;

/// Reads the instructions that a workspace's files hold now.
pub(crate) type ReadWorkspace = dyn Fn() -> BoxFuture<'static, Result<Vec<String>>> + Send + Sync;

pub(crate) struct AgentConfig {
    pub(crate) workspace: Option<Box<ReadWorkspace>>,
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) tools: ToolSet,
    /// Whether a hook could offer tools of its own.
    pub(crate) tools_may_grow: bool,
    /// Whether a hook has an `after_model`.
    pub(crate) judges_replies: bool,
    pub(crate) settings: AgentSettings,
}

/// What a builder collects as it is given.
pub(crate) struct AgentSettings {
    pub(crate) id: String,
    pub(crate) name: Option<String>,
    pub(crate) instructions: Option<Arc<str>>,
    pub(crate) pins_instructions: bool,
    pub(crate) options: Arc<QueryOptions>,
    pub(crate) sessions: SessionManager,
    pub(crate) listeners: Arc<Listeners>,
    pub(crate) hooks: Vec<Arc<dyn Hook>>,
    pub(crate) hook_timeout: Duration,
    pub(crate) compaction: Option<Compaction>,
    pub(crate) tool_timeout: Duration,
    pub(crate) max_parallel_tools: usize,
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
            .allowed_by(&options.clone().over(&self.settings.options), self.tools_may_grow)
            .map(drop)
    }

    /// The instructions, followed by those of the workspace as they are now.
    pub(crate) async fn read_instructions(&self) -> Result<Option<Arc<str>>> {
        let own = &self.settings.instructions;
        let Some(read_workspace) = &self.workspace else { return Ok(own.clone()) };
        Ok(self.instructions_with(read_workspace().await?))
    }

    /// The agent's present instructions, followed by the session's snapshot of the workspace's.
    pub(crate) async fn session_instructions(&self, stored: &Settings) -> Result<Option<Arc<str>>> {
        let text = stored.instructions.as_deref().unwrap_or_default();
        let present = self.settings.instructions.as_deref().unwrap_or_default();
        match stored.agent_bytes.and_then(|bytes| text.split_at_checked(bytes)) {
            _ if stored.pinned || self.settings.pins_instructions => {
                Ok(stored.instructions.clone())
            }
            Some((own, _)) if own == present => Ok(stored.instructions.clone()),
            Some((_, "")) => Ok(self.settings.instructions.clone()),
            Some((_, files)) => Ok(self.instructions_with(vec![files.trim_start().to_owned()])),
            // An earlier release stored the two as one text.
            None => self.read_instructions().await,
        }
    }

    /// The length of the agent's own part of what `read_instructions` returns.
    pub(crate) fn own_bytes(&self) -> usize {
        self.settings.instructions.as_deref().map_or(0, str::len)
    }

    fn instructions_with(&self, files: Vec<String>) -> Option<Arc<str>> {
        let own = self.settings.instructions.as_deref().map(str::to_owned);
        let parts: Vec<String> = own.into_iter().chain(files).collect();
        (!parts.is_empty()).then(|| parts.join("\n\n").into())
    }
}
