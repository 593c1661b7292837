//! The settings of a toolbox, and whether its project is trusted.

use std::{fmt, path::PathBuf, sync::Arc};

use agentkit_core::{Decision, Error, ErrorKind, Result, Tool};
use futures::{FutureExt, future::BoxFuture};

use super::{Project, Question, Surroundings, TASK, Toolbox};
use crate::{
    Bash, Checkpoints, Mcp, McpServer, McpState, Permissions, Skills, Workspace, input::patch,
    workspace::DEFAULT_MAX_OUTPUT,
};

type Asker = Arc<dyn Fn(Question) -> BoxFuture<'static, Decision> + Send + Sync>;

/// Sets up a [`Toolbox`].
#[must_use]
pub struct ToolboxBuilder {
    workspace: Workspace,
    /// `None` if the toolbox is only for servers.
    bash: Option<Bash>,
    permissions: Permissions,
    servers: Vec<McpServer>,
    /// Those of the root's `.mcp.json`.
    project_servers: Result<Vec<McpServer>>,
    is_trusted: bool,
    adapters: Vec<Box<dyn Fn(McpServer) -> McpServer + Send + Sync>>,
    on_ask: Option<Asker>,
    allowed_tools: Option<Vec<String>>,
    /// `None` for the folders of the user who runs the program.
    home: Option<PathBuf>,
}

impl ToolboxBuilder {
    pub(super) fn new(workspace: &Workspace, permissions: Permissions, has_root: bool) -> Self {
        let file = workspace.root().join(".mcp.json");
        let has_servers = has_root && file.symlink_metadata().is_ok();
        Self {
            workspace: workspace.clone(),
            bash: has_root.then(|| Bash::new(workspace)),
            permissions,
            servers: Vec::new(),
            project_servers: if has_servers { McpServer::load(file) } else { Ok(Vec::new()) },
            is_trusted: false,
            adapters: Vec::new(),
            on_ask: None,
            allowed_tools: None,
            home: None,
        }
    }

    /// What the project's files ask for and get only with trust, a sentence each, such as `allow
    /// Bash(make)`. Any of it can run code as the user. Add your own [`servers`](Self::servers) first.
    pub fn untrusted(&self) -> Vec<String> {
        let servers = self.project_servers.iter().flatten().filter(|_| !self.is_trusted);
        let servers =
            servers.filter(|server| self.servers.iter().all(|s| s.name() != server.name()));
        let starts = servers.map(|server| format!("start the MCP server {server}"));
        let rules = self.permissions.untrusted_rules().into_iter();
        starts.chain(rules.map(|rule| format!("allow {rule}"))).collect()
    }

    /// Grants all that [`untrusted`](Self::untrusted) lists.
    pub fn trust_project(self) -> Self {
        self.permissions.trust_project();
        Self { is_trusted: true, ..self }
    }

    /// The rules, for adding your own.
    pub fn permissions(&self) -> &Permissions {
        &self.permissions
    }

    /// As [`Permissions::allow_unmatched`]: calls that no rule covers run without a question.
    pub fn allow_unmatched(self, on: bool) -> Self {
        Self { permissions: self.permissions.allow_unmatched(on), ..self }
    }

    /// Lets `decide` answer the questions, one at a time. Without it, a question suspends the turn for
    /// your own code, which needs a session. For an editor or a page to ask, return [`Decision::AskUser`].
    pub fn on_ask<F>(self, decide: impl Fn(Question) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Decision> + Send + 'static,
    {
        Self { on_ask: Some(Arc::new(move |question| decide(question).boxed())), ..self }
    }

    /// Changes how commands run, as in `.bash(|bash| bash.allow_host("example.com"))`.
    pub fn bash(self, change: impl FnOnce(Bash) -> Bash) -> Self {
        Self { bash: self.bash.map(change), ..self }
    }

    /// Adds MCP servers that the user trusts. Each replaces a project's server of the same name.
    pub fn servers(mut self, servers: impl IntoIterator<Item = McpServer>) -> Self {
        self.servers.extend(servers);
        self
    }

    /// Changes the settings of every MCP server, the project's included.
    pub fn each_server(
        mut self,
        change: impl Fn(McpServer) -> McpServer + Send + Sync + 'static,
    ) -> Self {
        self.adapters.push(Box::new(change));
        self
    }

    /// Offers only these tools, to the sub-agent too. MCP tools go by their full names.
    pub fn allowed_tools(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { allowed_tools: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Takes the user's settings, instructions and skills from this folder in place of their home
    /// folder, and keeps the checkpoints below it, as for one tenant or in a test.
    pub fn home(self, folder: impl Into<PathBuf>) -> Self {
        Self { home: Some(folder.into()), ..self }
    }

    /// Reads the user's files and the skills, and starts the MCP servers. A skill or server that
    /// fails is among the [`warnings`](Toolbox::warnings).
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if the user's settings or instructions are malformed, if the project
    /// is trusted and its `.mcp.json` is, or if an allowed tool does not exist.
    pub async fn start(mut self) -> Result<Toolbox> {
        let home = self.home.clone().or_else(std::env::home_dir);
        let settings = home.iter().map(|home| home.join(".claude/settings.json"));
        for file in settings.filter(|file| file.symlink_metadata().is_ok()) {
            self.permissions.add_restrictions(&file)?;
        }
        // A task changes nothing by itself, and each of its own calls is judged.
        self.permissions.allow(TASK)?;
        let mut warnings = self.permissions.warnings();
        if self.permissions.wants_sandbox() && self.bash.iter().any(|bash| !bash.is_confined()) {
            warnings.push("the settings turn `sandbox` on, but commands run without it".into());
        }
        let mcp = Mcp::new(self.take_servers(&mut warnings)?);
        let project = self.bash.take().map(|bash| self.project(bash, home)).transpose()?;
        warnings.extend(project.iter().flat_map(|project| project.skills.warnings().to_vec()));

        for server in mcp.start().await {
            let name = server.name;
            warnings
                .extend(server.warnings.iter().map(|w| format!("the MCP server `{name}`: {w}")));
            if let McpState::Failed(reason) = server.state {
                warnings.push(format!("the MCP server `{name}` failed: {reason}"));
            }
        }
        self.check_allowed_tools(project.as_ref(), &mcp)?;
        let permissions = match self.on_ask {
            Some(decide) => Question::route(self.workspace, self.permissions, move |q| decide(q)),
            None => self.permissions,
        };
        Ok(Toolbox { project, permissions, mcp, allowed_tools: self.allowed_tools, warnings })
    }

    fn take_servers(&mut self, warnings: &mut Vec<String>) -> Result<Vec<McpServer>> {
        let mut servers = match std::mem::replace(&mut self.project_servers, Ok(Vec::new())) {
            servers if self.is_trusted => servers?,
            // The user has not asked for this file, so its fault must not keep them from working.
            servers => {
                warnings.extend(servers.err().map(|error| error.to_string()));
                Vec::new()
            }
        };
        servers.append(&mut self.servers);
        let limit = Some(self.workspace.max_output()).filter(|limit| *limit < DEFAULT_MAX_OUTPUT);
        let adapt = |server| {
            let server = limit.into_iter().fold(server, McpServer::max_output_bytes);
            self.adapters.iter().fold(server, |server, change| change(server))
        };
        Ok(servers.into_iter().map(adapt).collect())
    }

    fn project(&self, bash: Bash, home: Option<PathBuf>) -> Result<Project> {
        let workspace = &self.workspace;
        Ok(Project {
            workspace: workspace.clone(),
            tools: [workspace.file_tools(), vec![Arc::new(bash)]].concat(),
            surroundings: Surroundings::new(workspace, home.as_deref(), &self.permissions)?,
            skills: Skills::load_with_home(workspace, home),
            checkpoints: match &self.home {
                Some(home) => Checkpoints::in_folder(workspace, home.join(".local/state/agentkit")),
                None => Checkpoints::new(workspace),
            },
        })
    }

    /// A misspelt name would otherwise only leave the agent without that tool.
    fn check_allowed_tools(&self, project: Option<&Project>, mcp: &Mcp) -> Result<()> {
        let mut known = Vec::new();
        if let Some(project) = project {
            known.extend(project.tools.iter().map(|tool| tool.definition().name));
            known.extend([patch::TOOL_NAME, TASK, "Skill"].map(String::from));
        }
        let servers = mcp.status();
        let has_unlisted = servers
            .iter()
            .any(|server| matches!(server.state, McpState::Failed(_) | McpState::NeedsSignIn));
        known.extend(servers.into_iter().flat_map(|server| server.tools));
        let may_exist =
            |name: &&String| known.contains(name) || has_unlisted && name.starts_with("mcp__");
        let Some(name) = self.allowed_tools.iter().flatten().find(|name| !may_exist(name)) else {
            return Ok(());
        };
        let message =
            format!("`{name}` is allowed, but is no tool. The tools are: {}", known.join(", "));
        Err(Error::new(ErrorKind::Config, message))
    }
}

impl fmt::Debug for ToolboxBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ToolboxBuilder")
            .field("root", &self.workspace.root())
            .finish_non_exhaustive()
    }
}
