//! The heart of agentkit: messages, the tool loop, sessions, and the traits for providers, tools
//! and stores. With one provider crate it is a whole agent; the `agentkit` crate bundles them all.
//!
//! ```
//! use agentkit_core::{Agent, Event, Provider, QueryOptions, Result};
//!
//! async fn chat(provider: impl Provider) -> Result<()> {
//!     let agent = Agent::builder().provider(provider).instructions("Be brief.").build()?;
//!     let session = agent.create_session(QueryOptions::new()).await?;
//!     let mut events = session.stream("Why is the sky blue?");
//!     while let Some(event) = events.next().await {
//!         if let Event::TextDelta { text, .. } = event? {
//!             print!("{text}");
//!         }
//!     }
//!     Ok(())
//! }
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `http` | HTTP, server-sent events, retries and time limits, for provider crates |
//! | `json-schema` | Output checked against a schema given at run time |
//! | `schemars` | That, and tools and output whose schemas come from Rust types |
//! | `testing` | A scripted provider, record and replay, and the conformance suite for stores |

mod agent;
mod approval;
mod clock;
mod context;
mod environment;
mod error;
mod event;
mod history;
#[cfg(feature = "http")]
pub mod http;
mod ids;
mod message;
mod options;
mod output;
pub mod provider;
mod query;
mod schema;
mod session;
pub mod store;
mod sync;
pub mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod text;
mod tool;
mod turn;
mod usage;
mod wrap;

pub use async_trait::async_trait;
pub use serde_json::{Value, json};

#[cfg(feature = "json-schema")]
pub use self::output::{Output, OutputSchema};
pub use self::{
    agent::{Agent, AgentBuilder},
    approval::{ApprovalRequest, Decision, PendingApproval},
    context::{
        Compaction, ContextLimits, ContextTruncator, SlidingWindowTruncator, TokenTruncator,
    },
    environment::Environment,
    error::{Error, ErrorKind, Result},
    event::{CancelHandle, Event, EventStream, Outcome, TurnSummary},
    history::History,
    message::{
        Block, BlockKind, Media, Message, Native, Origin, Role, StopReason, ToolResult, ToolUse,
    },
    options::{Effort, QueryOptions, ToolChoice},
    provider::Provider,
    query::Query,
    session::{
        PendingTurn, Resume, SESSION_STATE_VERSION, Session, SessionInfo, SessionManager,
        SessionRecord, SessionState, SessionUsageSummary, TurnRecord,
    },
    store::{MemoryStore, SessionStore},
    telemetry::Telemetry,
    tool::{FunctionTool, Tool, ToolContext, ToolDefinition, ToolError, ToolOutput, agent_tool},
    usage::{ModelCall, Usage},
    wrap::{Budget, Fallback, Limiter, Price},
};
