//! The command line, and the agent that it describes.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    sync::Arc,
};

use agentkit::{
    Agent, AgentBuilder, Compaction, Decision, Error, ErrorKind, Provider, QueryOptions, Result,
    SessionManager, SubAgent,
    provider::{ProviderInfo, ProviderStream, Request},
    tools::{Bash, Workspace},
};

use crate::{approval::Approver, keyboard::Keyboard};

const INSTRUCTIONS: &str = "You are a coding agent. Use the tools to work on files. Be brief.";
pub(crate) const TASK: &str = "Task";
const TASK_DESCRIPTION: &str = "Hands a task to a sub-agent that has your other tools and a fresh \
    context, and returns its final report. Use it for a long search or a job that stands alone.";
const TASK_INSTRUCTIONS: &str = "You are a coding agent that does one task for another. Use the \
    tools to work on files. The other agent sees only your last reply, so put all findings there.";
const VARIABLES: &str =
    "The model comes from AGENTKIT_BACKEND, AGENTKIT_API_KEY, AGENTKIT_BASE_URL and
AGENTKIT_MODEL, in the environment or in ./.env.";

/// A coding agent for the terminal.
#[derive(clap::Parser)]
#[command(name = "chat", after_help = VARIABLES)]
pub(crate) struct Options {
    /// A turn each. With none, type them or pipe in one a line
    #[arg(value_name = "PROMPT")]
    pub(crate) prompts: Vec<String>,
    /// Print one JSON event a line
    #[arg(long)]
    pub(crate) json: bool,
    /// Work in this directory, with the built-in tools
    #[arg(long, value_name = "DIR")]
    pub(crate) root: Option<PathBuf>,
    /// Allow only some of Read,Grep,Glob,Write,Edit,Bash,Task
    #[arg(long, value_name = "A,B", value_delimiter = ',', requires = "root")]
    tools: Option<Vec<String>>,
    /// Approve every call
    #[arg(long)]
    yes: bool,
    /// Give Bash no network or writes outside the root
    #[arg(long, requires = "root")]
    sandbox: bool,
    /// Keep sessions in sqlite:PATH or postgres://...
    #[arg(long, value_name = "URL")]
    pub(crate) store: Option<String>,
    /// Resume this session, or create it
    #[arg(long, value_name = "ID")]
    pub(crate) session: Option<String>,
    /// First continue the session's unfinished turn
    #[arg(long, requires_all = ["store", "session"])]
    pub(crate) resume: bool,
    /// The model, also for a session begun with another
    #[arg(long, value_name = "NAME")]
    pub(crate) model: Option<String>,
    /// The model's window, if the backend lacks it
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u64).range(1024..))]
    context_window: Option<u64>,
}

impl Options {
    pub(crate) fn is_interactive(&self) -> bool {
        self.prompts.is_empty()
            && !self.json
            && io::stdin().is_terminal()
            && io::stdout().is_terminal()
    }

    /// Applies `--tools`, less the tools that this agent does not have.
    fn limit_tools(&self, agent: AgentBuilder, except: &[&str]) -> AgentBuilder {
        let Some(names) = &self.tools else { return agent };
        let names = names.iter().map(|name| name.trim());
        let names = names.filter(|name| !name.is_empty() && !except.contains(name));
        agent.options(QueryOptions::new().allowed_tools(names))
    }
}

pub(crate) async fn agent(options: &Options, keyboard: Arc<Keyboard>) -> Result<Agent> {
    let environment = agentkit_examples::environment()
        .map_err(|error| Error::new(ErrorKind::Config, format!("{error:#}")))?;
    let provider = agentkit::load_provider(&environment)?;
    let plain_agent = || {
        let agent = Agent::builder()
            .provider(WithWindow(provider.clone(), options.context_window))
            .compaction(Compaction::new());
        options.model.iter().fold(agent, AgentBuilder::model)
    };
    let mut agent = plain_agent();
    if let Some(root) = &options.root {
        let mut workspace = Workspace::open(root)?;
        if let Some(tokens @ ..40_000) = options.context_window {
            // As many bytes as the window has tokens fill about a quarter of it.
            workspace = workspace.max_output_bytes(tokens as usize);
        }
        let with_tools = |agent: AgentBuilder| {
            let bash = Bash::new(&workspace).sandbox(options.sandbox);
            agent.workspace(root).tools(workspace.file_tools()).tool(bash)
        };
        let task = with_tools(plain_agent()).name(TASK).instructions(TASK_INSTRUCTIONS);
        let task = SubAgent::new(options.limit_tools(task, &[TASK]).build()?, TASK_DESCRIPTION);
        agent = options.limit_tools(with_tools(agent), &[]).instructions(INSTRUCTIONS).tool(task);
        if options.yes {
            // With no approver at all, a resumed turn that began with one would be suspended.
            agent = agent.approver(|_| async { Decision::Allow });
        } else {
            let approver = Arc::new(Approver::new(workspace, keyboard));
            agent = agent.approver(move |request| Arc::clone(&approver).decide(request));
        }
    }
    let sessions = match &options.store {
        Some(url) => SessionManager::new(agentkit::store::open(url).await?),
        None => SessionManager::default(),
    };
    // Resumable in memory too, so that the model hears what a stopped turn's tools have done.
    agent.session_manager(sessions.resumable(true)).build()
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
