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
//! | `anyhow` | `?` turns a [`ToolError`] into an `anyhow::Error` |
//! | `http` | HTTP, server-sent events, retries and time limits, for provider crates |
//! | `json-schema` | Output checked against a schema given at run time |
//! | `schemars` | That, and tools and output whose schemas come from Rust types |
//! | `testing` | A scripted provider, record and replay, and the conformance suite for stores |

// The modules form layers; ARCHITECTURE.md shows them, and `cargo xtask test` checks the imports.
#[macro_use]
mod util;

mod agent;
mod context;
mod data;
mod environment;
mod event;
pub mod hook;
#[cfg(feature = "http")]
pub mod http;
mod output;
mod persist;
pub mod provider;
mod schema;
mod state;
mod storage;
pub mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod tool;
mod turn;
#[cfg(feature = "http")]
#[doc(hidden)]
pub mod wire;
mod wrap;

/// The contract of a session store.
///
/// A store keeps opaque entries in two lanes under one revision. The **log** holds what is
/// committed; the **journal** holds the turn in flight. Only core reads the entries, so new
/// features never change the trait.
pub mod store {
    pub use crate::{persist::ext::SessionStoreExt, storage::memory::MemoryStore, storage::*};
}

pub use async_trait::async_trait;
pub use serde_json::{Value, json};

pub use self::agent::{
    Agent, builder::AgentBuilder, session::Session, sub_agent::SubAgent, sub_agent::agent_tool,
};
pub use self::context::compaction::Compaction;
pub use self::context::truncate::{SlidingWindowTruncator, TokenTruncator};
pub use self::data::approval::{Decision, DeferredCall, PendingApproval};
pub use self::data::error::{Error, ErrorKind, Result};
pub use self::data::message::{
    Block, BlockKind, Media, Message, Native, Origin, Role, StopReason, ToolResult, ToolUse,
};
pub use self::data::options::{Effort, QueryOptions, ToolChoice};
pub use self::data::truncator::{ContextLimits, ContextTruncator};
pub use self::data::usage::{ModelCall, Usage};
pub use self::data::{definition::ToolDefinition, history::History, query::Query};
pub use self::event::{Event, InputSource, Outcome, TurnSummary};
pub use self::persist::live::follower::{Cursor, Follower};
pub use self::persist::record::{
    SESSION_STATE_VERSION, SessionInfo, SessionRecord, SessionState, SessionUsageSummary,
    TurnRecord,
};
pub use self::persist::{manager::SessionManager, pending::PendingTurn};
pub use self::storage::{SessionStore, memory::MemoryStore};
pub use self::tool::{
    Json, Tool, ToolError, ToolOutput, context::ToolContext, function::FunctionTool,
};
pub use self::turn::{
    handle::CancelHandle, handle::TurnHandle, resume::Resume, stream::EventStream,
};
pub use self::wrap::price::{Price, table::Cost, table::Prices};
pub use self::wrap::shared::{SharedBudget, period::Period};
pub use self::wrap::{budget::Budget, fallback::Fallback, limiter::Limiter};
pub use self::{
    environment::Environment, hook::ApprovalRequest, hook::Hook, provider::Provider,
    telemetry::Telemetry,
};
#[cfg(feature = "json-schema")]
pub use self::{output::schema::OutputSchema, turn::typed::Output, turn::typed::OutputStream};
