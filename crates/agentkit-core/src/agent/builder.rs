//! Builds an agent, and checks all that can be checked before a request.

use std::{fmt, marker::PhantomData, path::PathBuf, sync::Arc, time::Duration};

use futures::FutureExt;

use super::{Agent, workspace};
use crate::context::compaction::Compaction;
use crate::data::{approval::Decision, error::Error, error::Result, options::QueryOptions};
use crate::persist::{manager::SessionManager, manager::check_id};
use crate::provider::Provider;
use crate::provider::environment::Environment;
use crate::telemetry::Telemetry;
use crate::tool::hook::{
    Hook, Methods, chain::DEFAULT_HOOK_TIMEOUT, closures::before_tool, step::ApprovalRequest,
};
use crate::tool::{Tool, set::ToolSet};
use crate::turn::{config::AgentConfig, config::AgentSettings};
use crate::util::clock::LONGEST_WAIT;

/// Part of every stored session's key, so it can never change.
const DEFAULT_AGENT_ID: &str = "default";

type Loader = fn(&Environment) -> Result<Arc<dyn Provider>>;

/// Builds an [`Agent`]. `A` lets the `agentkit` crate return its own agent from the same builder.
#[must_use]
pub struct AgentBuilder<A = Agent> {
    settings: AgentSettings,
    workspace: Option<PathBuf>,
    model: Option<String>,
    provider: Option<Arc<dyn Provider>>,
    tools: Vec<Arc<dyn Tool>>,
    environment: Option<Environment>,
    fallback: Loader,
    builds: PhantomData<fn() -> A>,
}

impl<A: From<Agent>> AgentBuilder<A> {
    /// For the `agentkit` crate: a builder that calls `fallback` if it is given no provider.
    #[doc(hidden)]
    pub fn with_fallback(fallback: fn(&Environment) -> Result<Arc<dyn Provider>>) -> Self {
        let settings = AgentSettings {
            id: DEFAULT_AGENT_ID.into(),
            name: None,
            instructions: None,
            pins_instructions: false,
            options: Arc::default(),
            sessions: SessionManager::default(),
            listeners: Arc::default(),
            hooks: Vec::new(),
            hook_timeout: DEFAULT_HOOK_TIMEOUT,
            compaction: None,
            tool_timeout: Duration::from_secs(3600),
            max_parallel_tools: 8,
        };
        Self {
            settings,
            workspace: None,
            model: None,
            provider: None,
            tools: Vec::new(),
            environment: None,
            fallback,
            builds: PhantomData,
        }
    }

    /// The id under which the agent's sessions are stored. By default `default`.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.settings.id = id.into();
        self
    }

    /// The name in spans and ledgers, and as a tool. By default the id.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = Some(name.into());
        self
    }

    /// The system prompt. Stored sessions follow it when you change it.
    pub fn instructions(mut self, text: impl Into<String>) -> Self {
        let text = text.into();
        self.settings.instructions = (!text.trim().is_empty()).then(|| text.into());
        self
    }

    /// Has each session keep the instructions that it was created with, until its
    /// [`refresh_instructions`](crate::Session::refresh_instructions). Off by default.
    pub fn pin_instructions(mut self, pin: bool) -> Self {
        self.settings.pins_instructions = pin;
        self
    }

    /// The model, wherever a session or a turn names none. By default the provider's.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.model = Some(model.into());
        self
    }

    /// The provider. It wins over the environment.
    pub fn provider(mut self, provider: impl Provider) -> Self {
        self.provider = Some(Arc::new(provider));
        self
    }

    /// The variables from which a provider is loaded if none is given. By default the process's.
    pub fn environment(mut self, environment: Environment) -> Self {
        self.environment = Some(environment);
        self
    }

    /// Adds a tool.
    pub fn tool(mut self, tool: impl Tool) -> Self {
        self.tools.push(Arc::new(tool));
        self
    }

    /// Adds tools.
    pub fn tools(self, tools: impl IntoIterator<Item: Tool>) -> Self {
        tools.into_iter().fold(self, Self::tool)
    }

    /// Adds `CLAUDE.md`, `CLAUDE.local.md` and `AGENTS.md` from this directory, each up to 1 MiB, to
    /// the instructions.
    /// A stateless turn reads them each time; a session reads them when it is created.
    pub fn workspace(mut self, root: impl Into<PathBuf>) -> Self {
        self.workspace = Some(root.into());
        self
    }

    /// The options that apply where a session and a turn set none.
    pub fn options(mut self, options: QueryOptions) -> Self {
        self.settings.options = Arc::new(options);
        self
    }

    /// Where sessions are kept. By default in memory, for as long as the agent lives.
    pub fn session_manager(mut self, sessions: SessionManager) -> Self {
        self.settings.sessions = sessions;
        self
    }

    /// Adds a listener for model calls, tool calls and turns.
    pub fn telemetry(mut self, telemetry: impl Telemetry) -> Self {
        Arc::make_mut(&mut self.settings.listeners).telemetry.push(Arc::new(telemetry));
        self
    }

    /// Adds a hook. Hooks run in the order in which they were added.
    pub fn hook(mut self, hook: impl Hook) -> Self {
        self.settings.hooks.push(Arc::new(hook));
        self
    }

    /// The longest that one call of a hook may take. By default 24 hours, since an approver may wait
    /// for a person. An undecided call is then denied, and any other hook fails the turn.
    pub fn hook_timeout(mut self, limit: Duration) -> Self {
        self.settings.hook_timeout = limit.min(LONGEST_WAIT);
        self
    }

    /// Adds a hook that asks `review` before each call runs, read-only ones too. With none, every
    /// call is allowed; with several, all are asked, as [`Hook::before_tool`] describes.
    pub fn approver<F>(self, review: impl Fn(ApprovalRequest) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Decision> + Send + 'static,
    {
        self.hook(before_tool(move |call| review(call).map(Ok)))
    }

    /// Says how old tool calls are cleared and old messages summarised, so that what the model sees
    /// stays small. Without a truncator that is done by default, and [`Compaction::off`] stops it.
    pub fn compaction(mut self, compaction: Compaction) -> Self {
        self.settings.compaction = Some(compaction);
        self
    }

    /// The longest that a call may take, unless its tool has its own limit. By default 1 hour.
    /// The wait for a sub-agent's approver does not count.
    pub fn tool_timeout(mut self, limit: Duration) -> Self {
        self.settings.tool_timeout = limit;
        self
    }

    /// How many neighbouring read-only calls run at once. By default 8.
    pub fn max_parallel_tools(mut self, calls: usize) -> Self {
        self.settings.max_parallel_tools = calls;
        self
    }

    /// Puts prompts, replies, tool inputs and results, and error messages into `tracing` spans.
    /// Off by default.
    pub fn trace_content(mut self, record: bool) -> Self {
        Arc::make_mut(&mut self.settings.listeners).trace_content = record;
        self
    }

    /// Checks the settings and builds the agent. It sends no request.
    ///
    /// # Errors
    /// `Config`, naming the cause: no usable provider, a bad id or option, a tool whose name or
    /// schema is not valid or whose name is taken, or a missing workspace.
    pub fn build(self) -> Result<A> {
        let mut settings = self.settings;
        if self.model.is_some() {
            Arc::make_mut(&mut settings.options).model = self.model;
        }
        check_id("agent", &settings.id)?;
        settings.options.check()?;
        settings.sessions.check()?;
        if !settings.options.history.is_empty() {
            let message = "an agent has no `history`; give it to a query or to a new session";
            return Err(Error::config(message));
        }
        if settings.max_parallel_tools == 0 {
            return Err(Error::config("`max_parallel_tools` is 0; use 1 to run calls in order"));
        }
        let workspace =
            self.workspace.map(|root| workspace::reader(&root, &settings.hooks)).transpose()?;
        let tools = ToolSet::new(self.tools)?;
        let methods: Vec<_> = settings.hooks.iter().map(|hook| Methods::of(&**hook)).collect();
        let tools_may_grow = methods.iter().any(|has| has.tools);
        let judges_replies = methods.iter().any(|has| has.after_model);
        tools.allowed_by(&settings.options, tools_may_grow)?;
        let provider = match self.provider {
            Some(provider) => provider,
            None => (self.fallback)(&self.environment.unwrap_or_else(Environment::from_process))?,
        };
        let config = Arc::new(AgentConfig {
            workspace,
            provider,
            tools,
            tools_may_grow,
            judges_replies,
            settings,
        });
        Ok(Agent { config, owner: None }.into())
    }
}

impl<A> fmt::Debug for AgentBuilder<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AgentBuilder").field("id", &self.settings.id).finish_non_exhaustive()
    }
}
