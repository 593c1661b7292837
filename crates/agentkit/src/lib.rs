//! A light SDK for LLM agents. It runs the tool loop on Claude, OpenAI and OpenAI-compatible
//! servers, and keeps conversations in SQLite or PostgreSQL.
//!
//! ```no_run
//! use agentkit::{Agent, Event, Result};
//!
//! #[tokio::main]
//! async fn main() -> Result<()> {
//!     let agent = Agent::builder().instructions("Be brief.").build()?;
//!     let mut events = agent.stream("Why is the sky blue?");
//!     while let Some(event) = events.next().await {
//!         if let Event::TextDelta { text, .. } = event? {
//!             print!("{text}");
//!         }
//!     }
//!     Ok(())
//! }
//! ```
//!
//! Run it with `ANTHROPIC_API_KEY` set, or with `AGENTKIT_BACKEND=openai` and `OPENAI_API_KEY`.
//! [`load_provider`] reads these variables for an agent that is given no provider.
//!
//! # Where to start
//!
//! An [`Agent`] holds a [`Provider`], instructions and [`Tool`]s. A *turn* is everything that it
//! does for one prompt, and you read a turn from an [`EventStream`].
//!
//! | To | Use |
//! |---|---|
//! | Give the model a tool | [`FunctionTool`], or [`SubAgent`] for another agent |
//! | Keep a conversation | [`Session`], with a [`SessionManager`] and a [`store`] |
//! | Approve calls, add retrieved text or check replies | [`Hook`], and the closures in [`hook`] |
//! | Stay within the context window | [`Compaction`] or [`TokenTruncator`] |
//! | Let a turn outlive its HTTP request | [`EventStream::detach`] |
//! | Price, cap or throttle calls, or switch provider on failure | [`Prices`], [`Budget`], [`Limiter`], [`Fallback`] |
//!
//! # Features
//!
//! Everything in the table above works without a feature. These items need one:
//!
//! | Feature | Adds |
//! |---|---|
//! | `claude`, `openai`, `openai-chat` (default) | The providers `Claude`, `OpenAi` and `OpenAiChat` |
//! | `schemars` (default) | `FunctionTool::typed` and `EventStream::output`, whose schemas come from Rust types. Implies `json-schema` |
//! | `json-schema` | `OutputSchema`, for output that is checked against a schema given at run time |
//! | `tools` | The module `tools`: Read, Grep, Glob, Write, Edit, ApplyPatch and Bash; tool search, nested instructions and checkpoints |
//! | `mcp` | `tools::Mcp`, a client for Model Context Protocol servers. Implies `tools` |
//! | `mcp-oauth` | Signing in to MCP servers with OAuth. Implies `mcp` |
//! | `permissions` | `tools::Permissions`, rules that allow, deny or ask about calls. Implies `tools` |
//! | `skills` | `tools::Skills`, which loads `SKILL.md` folders. Implies `tools` |
//! | `sqlite`, `postgres` | `store::open`, with `store::SqliteStore` or `store::PostgresStore` |
//! | `batch` | `Batch`, a provider that sends calls through a batch API at half price |
//! | `aws`, `gcp` | The cloud's own credentials in place of a key, on Bedrock and Vertex |
//! | `ai-sdk`, `ag-ui` | The module `ui`, which serves the AI SDK's `useChat` or AG-UI clients |
//! | `axum` | `ui::serve`, `ui::Refusal` and `ui::ai_sdk::routes`, for a backend on axum. Implies `ai-sdk` |
//! | `acp` | `ui::acp`, which serves an editor over the Agent Client Protocol. Implies `mcp` |
//! | `anyhow` | `?` turns a [`ToolError`] into an `anyhow::Error` |
//! | `testing` | The module `testing`: a scripted provider, record and replay, and the conformance suite for stores |

mod registry;
#[cfg(any(feature = "acp", feature = "ag-ui", feature = "ai-sdk"))]
pub mod ui;

use std::ops::Deref;

#[cfg(feature = "claude")]
pub use agentkit_claude::{self as claude, Claude};
#[cfg(feature = "testing")]
pub use agentkit_core::testing;
pub use agentkit_core::{
    ApprovalRequest, Block, BlockKind, Budget, CallKind, Change, Citation, Compaction,
    ContextLimits, ContextTruncator, Cost, Cursor, Decision, DecisionRecord, DeferredCall, Effort,
    EndedTurn, Environment, Error, ErrorKind, Event, EventStream, Fallback, Follower, FunctionTool,
    History, Hook, InputSource, Json, Limiter, Mail, Media, MemoryStore, Message, ModelCall,
    Native, Origin, Outcome, PendingApproval, PendingTurn, Period, Preview, Price, Prices,
    Provider, Query, QueryOptions, Result, Resume, Role, SESSION_STATE_VERSION, Session,
    SessionInfo, SessionManager, SessionRecord, SessionState, SessionStore, SessionUsageSummary,
    SharedBudget, SlidingWindowTruncator, Source, StopReason, SubAgent, Telemetry, TokenTruncator,
    Tool, ToolChoice, ToolContext, ToolDefinition, ToolError, ToolOutput, ToolResult, ToolUse,
    TurnHandle, TurnRecord, TurnStatus, TurnSummary, Usage, Value, Worker, agent_tool, async_trait,
    hook, http, json, provider, telemetry,
};
#[cfg(feature = "batch")]
pub use agentkit_core::{Batch, BatchProgress};
#[cfg(feature = "json-schema")]
pub use agentkit_core::{Output, OutputSchema, OutputStream};
#[cfg(feature = "openai")]
pub use agentkit_openai::OpenAi;
#[cfg(feature = "openai-chat")]
pub use agentkit_openai_chat::{self as openai_chat, OpenAiChat};
#[cfg(feature = "tools")]
pub use agentkit_tools as tools;

pub use self::registry::{load_provider, register_provider};

/// The provider for OpenAI's Responses API.
#[cfg(feature = "openai")]
pub mod openai {
    pub use agentkit_openai::{Host, OpenAi, OpenAiBuilder};
}

/// The contract of a session store, and the stores that the enabled features bring.
pub mod store {
    pub use agentkit_core::store::*;
    #[cfg(any(feature = "sqlite", feature = "postgres"))]
    pub use agentkit_store::*;
}

/// Builds an [`Agent`].
pub type AgentBuilder = agentkit_core::AgentBuilder<Agent>;

/// A provider, instructions and tools. It never changes, and clones are cheap and share it.
///
/// It is core's agent, which has all the methods, with a builder that can load a provider by name.
#[derive(Clone, Debug)]
pub struct Agent(agentkit_core::Agent);

impl Agent {
    /// Starts building an agent. Unless it is given a provider, it gets [`load_provider`]'s.
    pub fn builder() -> AgentBuilder {
        AgentBuilder::with_fallback(load_provider)
    }

    /// This agent, with sessions that are kept apart for one owner; see
    /// [core's](agentkit_core::Agent::for_owner).
    #[must_use]
    pub fn for_owner(&self, owner: &str) -> Self {
        Self(self.0.for_owner(owner))
    }
}

impl Deref for Agent {
    type Target = agentkit_core::Agent;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl From<agentkit_core::Agent> for Agent {
    fn from(agent: agentkit_core::Agent) -> Self {
        Self(agent)
    }
}

impl From<Agent> for agentkit_core::Agent {
    fn from(agent: Agent) -> Self {
        agent.0
    }
}
