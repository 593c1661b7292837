//! The agent: a provider, instructions and tools, fixed and shareable.

mod builder;
mod sessions;
mod workspace;

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use futures::future::BoxFuture;

pub use self::builder::AgentBuilder;
use crate::{
    ApprovalRequest, Compaction, Decision, Error, EventStream, Provider, Query, QueryOptions,
    Result, SessionManager, Telemetry,
    tool::ToolSet,
    turn::{Input, Launch},
};

type Approver = dyn Fn(ApprovalRequest) -> BoxFuture<'static, Decision> + Send + Sync;

/// A provider, instructions and tools. It never changes, and clones are cheap and share it.
///
/// [`stream`](Self::stream) runs a turn that leaves nothing behind. A [`Session`](crate::Session)
/// keeps the conversation.
#[derive(Clone)]
pub struct Agent(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) tools: ToolSet,
    pub(crate) settings: Settings,
}

pub(crate) struct Settings {
    pub(crate) id: String,
    name: Option<String>,
    instructions: Option<Arc<str>>,
    workspace: Option<PathBuf>,
    pub(crate) options: QueryOptions,
    pub(crate) sessions: SessionManager,
    pub(crate) telemetry: Vec<Arc<dyn Telemetry>>,
    pub(crate) approver: Option<Box<Approver>>,
    pub(crate) compaction: Option<Compaction>,
    pub(crate) tool_timeout: Duration,
    pub(crate) max_parallel_tools: usize,
    pub(crate) trace_content: bool,
}

impl Agent {
    /// Starts building an agent. It needs a [`provider`](AgentBuilder::provider).
    pub fn builder() -> AgentBuilder {
        AgentBuilder::with_fallback(|_| {
            Err(Error::config(
                "the agent has no provider; call `.provider(...)`, or use the `agentkit` crate's \
                 `Agent`, which loads one from the environment",
            ))
        })
    }

    /// The id, which is part of each session's key in the store.
    pub fn id(&self) -> &str {
        &self.0.settings.id
    }

    /// The name in spans and ledgers, and as a tool. By default the id.
    pub fn name(&self) -> &str {
        self.0.settings.name.as_deref().unwrap_or(self.id())
    }

    /// Runs one stateless turn: asks the model, runs its calls and sends their results back, until
    /// it gives a final reply. Errors, those of the query too, arrive through the stream.
    pub fn stream(&self, query: impl Into<Query>) -> EventStream {
        EventStream::new(Launch::new(self.clone(), None, Input::New(query.into())))
    }

    /// The instructions, followed by those of the workspace as they are now.
    pub(crate) async fn read_instructions(&self) -> Result<Option<Arc<str>>> {
        let Settings { instructions, workspace, .. } = &self.0.settings;
        let Some(root) = workspace.clone() else { return Ok(instructions.clone()) };
        let files = tokio::task::spawn_blocking(move || workspace::read(&root)).await;
        let files = files.map_err(|_| Error::cancelled())??;
        let own = instructions.as_deref().map(str::to_owned);
        let parts: Vec<String> = own.into_iter().chain(files).collect();
        Ok((!parts.is_empty()).then(|| parts.join("\n\n").into()))
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent")
            .field("id", &self.id())
            .field("provider", &self.0.provider.describe(None).name)
            .field("tools", &self.0.tools.names())
            .finish_non_exhaustive()
    }
}
