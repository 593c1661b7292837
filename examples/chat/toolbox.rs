//! The tools of a run, and the hooks that come with them. The agent and its sub-agent share them.

use std::sync::Arc;

use agentkit::{
    AgentBuilder, Decision, Error, ErrorKind, QueryOptions, Result, Tool,
    tools::{
        ApplyPatch, Bash, Checkpoints, Mcp, McpServer, McpState, NestedInstructions, Permissions,
        Skills, ToolSearch, Workspace,
    },
};

use crate::{
    approval::Approver,
    keyboard::Keyboard,
    options::Options,
    project,
    terminal::{Style, notice, warn},
};

pub(crate) const TASK: &str = "Task";

pub(crate) struct Toolbox {
    pub(crate) mcp: Mcp,
    pub(crate) checkpoints: Checkpoints,
    workspace: Workspace,
    tools: Vec<Arc<dyn Tool>>,
    permissions: Permissions,
    /// Only a run with `--root` has them.
    skills: Option<Skills>,
}

impl Toolbox {
    /// Reads the project's files and starts the MCP servers. Returns `None` if there are no tools.
    pub(crate) async fn open(options: &Options, model: &str) -> Result<Option<Self>> {
        if options.root.is_none() && options.mcp_config.is_empty() {
            return Ok(None);
        }
        // Without a root no tool uses the workspace, but rules need a folder for their paths.
        let mut workspace = Workspace::open(options.root.as_deref().unwrap_or(".".as_ref()))?;
        let mut servers = Vec::new();
        for file in &options.mcp_config {
            servers.extend(McpServer::load(file)?);
        }
        // As many bytes as the window has tokens fill about a quarter of it.
        let output_limit = options.context_window.filter(|tokens| *tokens < 40_000);
        if let Some(bytes) = output_limit {
            workspace = workspace.max_output_bytes(bytes as usize);
        }
        let permissions = match options.root {
            Some(_) => Permissions::load(&workspace)?,
            None => Permissions::new(&workspace),
        };
        options.deny.iter().try_for_each(|rule| permissions.deny(rule))?;
        options.allow.iter().try_for_each(|rule| permissions.allow(rule))?;
        permissions.warnings().iter().for_each(warn);
        // A task changes nothing by itself, and each of its own calls is judged.
        permissions.allow(TASK)?;
        if let Some(root) = &options.root {
            servers.extend(project::trust(root, &servers, &permissions, options).await?);
        }
        let limit = |server| {
            output_limit
                .iter()
                .fold(server, |server: McpServer, bytes| server.max_output_bytes(*bytes as usize))
        };
        let toolbox = Self {
            mcp: Mcp::new(servers.into_iter().map(limit)),
            checkpoints: Checkpoints::new(&workspace),
            skills: options.root.as_ref().map(|_| Skills::load(&workspace)),
            tools: tools(&workspace, options, model)?,
            workspace,
            permissions,
        };
        toolbox.skills.iter().flat_map(Skills::warnings).for_each(warn);
        let all_started = toolbox.start_servers(options).await;
        toolbox.check_allowed_tools(options, all_started)?;
        Ok(Some(toolbox))
    }

    /// Returns false if one failed. The others still work.
    async fn start_servers(&self, options: &Options) -> bool {
        if options.is_interactive() && !self.mcp.status().is_empty() {
            notice(Style::Dim, "Starting the MCP servers.");
        }
        let mut all_started = true;
        for server in self.mcp.start().await {
            let name = server.name;
            for warning in server.warnings {
                warn(format!("the MCP server `{name}`: {warning}"));
            }
            if let McpState::Failed(reason) = server.state {
                warn(format!("the MCP server `{name}` failed: {reason}"));
                all_started = false;
            }
        }
        all_started
    }

    /// Our hooks add tools, so the agent takes any name in `allowed_tools`, even a misspelt one.
    fn check_allowed_tools(&self, options: &Options, all_started: bool) -> Result<()> {
        let mut known = Vec::new();
        if options.root.is_some() {
            known.extend(self.tools.iter().map(|tool| tool.definition().name));
            known.extend([TASK, "Skill"].map(String::from));
        }
        known.extend(self.mcp.status().into_iter().flat_map(|server| server.tools));
        let may_exist = |name: &&str| {
            known.iter().any(|known| known == name) || !all_started && name.starts_with("mcp__")
        };
        match options.allowed_tools().into_iter().flatten().find(|name| !may_exist(name)) {
            Some(name) => Err(Error::new(
                ErrorKind::Config,
                format!(
                    "--tools names `{name}`, which is no tool. The tools are: {}",
                    known.join(", ")
                ),
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn equip(
        &self,
        agent: AgentBuilder,
        options: &Options,
        keyboard: Arc<Keyboard>,
    ) -> AgentBuilder {
        let approver =
            Arc::new(Approver::new(self.workspace.clone(), self.permissions.clone(), keyboard));
        let permissions = self.permissions.clone().allow_unmatched(options.yes);
        let permissions = permissions.on_ask(move |call| Arc::clone(&approver).decide(call));
        self.add_tools(agent.hook(self.checkpoints.clone()), options, permissions)
    }

    /// A sub-agent needs the rules only to hide the tools that they deny. Its calls go on to its
    /// caller's hooks, which ask the questions.
    pub(crate) fn equip_sub_agent(&self, agent: AgentBuilder, options: &Options) -> AgentBuilder {
        self.add_tools(
            agent,
            options,
            self.permissions.clone().on_ask(|_| async { Decision::Allow }),
        )
    }

    fn add_tools(
        &self,
        mut agent: AgentBuilder,
        options: &Options,
        permissions: Permissions,
    ) -> AgentBuilder {
        if let Some((root, skills)) = options.root.as_ref().zip(self.skills.clone()) {
            agent = agent
                .workspace(root)
                .tools(self.tools.clone())
                .hook(skills)
                .hook(NestedInstructions::new(&self.workspace));
        }
        // Rules hide tools, and search hides what is left, so both follow the hooks that add them.
        agent = agent.hook(self.mcp.clone()).hook(permissions);
        match options.allowed_tools() {
            Some(names) => agent.options(QueryOptions::new().allowed_tools(names)),
            None => agent.hook(ToolSearch::new()),
        }
    }
}

fn tools(workspace: &Workspace, options: &Options, model: &str) -> Result<Vec<Arc<dyn Tool>>> {
    let mut tools = workspace.file_tools();
    tools.push(Arc::new(bash(workspace, options)?));
    // OpenAI's models are trained on patches. For the others, it would be one more way to go wrong.
    if model.contains("gpt-") || model.contains("codex") {
        tools.push(Arc::new(ApplyPatch::new(workspace)));
    }
    Ok(tools)
}

fn bash(workspace: &Workspace, options: &Options) -> Result<Bash> {
    let mut bash = Bash::new(workspace).sandbox(!options.no_sandbox);
    for folder in &options.add_dir {
        bash = bash.allow_write(Workspace::open(folder)?.root());
    }
    let bash = options.allow_host.iter().fold(bash, Bash::allow_host);
    Ok(options.pass_env.iter().fold(bash, Bash::pass_env))
}
