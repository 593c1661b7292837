//! The agent that the command line describes.

use std::{path::Path, sync::Arc};

use agentkit::{
    Agent, AgentBuilder, Budget, Compaction, Prices, Provider, Result, SessionManager,
    provider::{ProviderInfo, ProviderStream, Request},
    tools::{Bash, McpServer, Toolbox, ToolboxBuilder, Workspace},
};

use crate::{
    cost,
    memory::Memory,
    options::Options,
    project, sign_in,
    terminal::{Style, notice, warn},
};

const INSTRUCTIONS: &str = "You are a coding agent. Use the tools to work on files. Be brief.";

/// What all the agents of a run share.
pub(crate) struct Setup {
    pub(crate) options: Options,
    pub(crate) prices: Option<Prices>,
    pub(crate) budget: Option<Budget>,
    provider: Arc<dyn Provider>,
    sessions: SessionManager,
}

impl Setup {
    pub(crate) async fn load(options: &Options) -> Result<Self> {
        let environment = project::environment(options).await?;
        // Both forms of output say when a reply starts again.
        let http = environment.http().clone().retry_partial_replies(true);
        let provider = agentkit::load_provider(&environment.with_http(http))?;
        let mut provider: Arc<dyn Provider> =
            Arc::new(WithWindow(provider, options.context_window));
        let prices = cost::prices(options)?;
        let cap = options.max_cost.zip(prices.clone());
        let budget = cap.map(|(cap, prices)| Budget::money(cap, prices)).transpose()?;
        if let Some(budget) = &budget {
            provider = Arc::new(budget.wrap(provider));
        }
        let sessions = match &options.store {
            Some(url) => SessionManager::new(agentkit::store::open(url).await?),
            None => SessionManager::default(),
        };
        // Resumable in memory too, so that the model hears what a stopped turn's tools have done.
        let sessions = sessions.resumable(true);
        Ok(Self { options: options.clone(), prices, budget, provider, sessions })
    }

    /// The tools for `root`, with `servers` beside those of `--mcp-config`, or `None` if there are
    /// none. It may ask whether the project is trusted, and starts nothing.
    pub(crate) async fn toolbox(
        &self,
        root: Option<&Path>,
        mut servers: Vec<McpServer>,
    ) -> Result<Option<ToolboxBuilder>> {
        let options = &self.options;
        if root.is_none() && servers.is_empty() && options.mcp_config.is_empty() {
            return Ok(None);
        }
        for file in &options.mcp_config {
            servers.extend(McpServer::load(file)?);
        }
        let mut workspace = Workspace::open(root.unwrap_or(".".as_ref()))?;
        // As many bytes as the window has tokens fill about a quarter of it.
        if let Some(bytes) = options.context_window.filter(|tokens| *tokens < 40_000) {
            workspace = workspace.max_output_bytes(bytes as usize);
        }
        let mut further = Vec::new();
        for folder in &options.add_dir {
            let folder = Workspace::open(folder)?.root().to_owned();
            workspace = workspace.allow_read(&folder)?;
            further.push(folder);
        }
        let toolbox = match root {
            Some(_) => Toolbox::builder(&workspace)?,
            None => Toolbox::for_servers(&workspace),
        };
        let toolbox = toolbox.servers(servers).each_server(sign_in::enable);
        let mut toolbox = toolbox.allow_unmatched(options.yes).bash(|bash| {
            let bash = further.iter().fold(bash.sandbox(!options.no_sandbox), Bash::allow_write);
            let bash = options.allow_host.iter().fold(bash, Bash::allow_host);
            options.pass_env.iter().fold(bash, Bash::pass_env)
        });
        if let Some(names) = options.allowed_tools() {
            toolbox = toolbox.allowed_tools(names);
        }
        let rules = toolbox.permissions();
        options.deny.iter().try_for_each(|rule| rules.deny(rule))?;
        options.allow.iter().try_for_each(|rule| rules.allow(rule))?;
        let remembered = Memory::of(workspace.root()).allowed;
        remembered.iter().filter_map(|rule| rules.allow(rule).err()).for_each(warn);
        project::settle_trust(toolbox, workspace.root(), options).await.map(Some)
    }

    /// Starts the MCP servers, and prints what is broken or not applied.
    pub(crate) async fn start(&self, toolbox: Option<ToolboxBuilder>) -> Result<Option<Toolbox>> {
        let Some(toolbox) = toolbox else { return Ok(None) };
        let mut start = std::pin::pin!(toolbox.start());
        let patience = std::time::Duration::from_millis(300);
        let toolbox = match tokio::time::timeout(patience, &mut start).await {
            Ok(toolbox) => toolbox?,
            Err(_) if self.options.is_interactive() => {
                notice(Style::Dim, "Starting the MCP servers.");
                start.await?
            }
            Err(_) => start.await?,
        };
        toolbox.warnings().iter().for_each(warn);
        Ok(Some(toolbox))
    }

    pub(crate) fn agent(&self, toolbox: Option<&Toolbox>) -> Result<Agent> {
        let plain = || {
            let agent = Agent::builder().provider(self.provider.clone());
            self.options.model.iter().fold(agent.compaction(Compaction::new()), AgentBuilder::model)
        };
        let agent = match toolbox {
            Some(toolbox) if toolbox.checkpoints().is_some() => {
                toolbox.equip(plain)?.instructions(INSTRUCTIONS)
            }
            Some(only_servers) => only_servers.equip(plain)?,
            None => plain(),
        };
        agent.session_manager(self.sessions.clone()).build()
    }
}

/// Any backend, with the context window that the user gave.
struct WithWindow(Arc<dyn Provider>, Option<u64>);

impl Provider for WithWindow {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let mut info = self.0.describe(model);
        info.context_window = self.1.or(info.context_window);
        info
    }

    fn generate(&self, request: Request) -> ProviderStream {
        self.0.generate(request)
    }
}
