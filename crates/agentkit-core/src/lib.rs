//! The core of agentkit, an SDK for LLM agents: messages, the tool loop, sessions, hooks, and the
//! traits for providers, tools and stores.
//!
//! ```
//! use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
//! use agentkit_core::{Agent, QueryOptions, Result};
//!
//! #[tokio::main]
//! async fn main() -> Result<()> {
//!     // This stand-in for a model needs the feature `testing`.
//!     let provider = ScriptedProvider::new([ScriptedReply::text("Air scatters blue light.")]);
//!     let agent = Agent::builder().provider(provider).instructions("Be brief.").build()?;
//!
//!     let session = agent.create_session(QueryOptions::new()).await?;
//!     let turn = session.stream("Why is the sky blue?").finish().await?;
//!     assert_eq!(turn.text, "Air scatters blue light.");
//!     assert_eq!(session.history().await?.len(), 2);
//!     Ok(())
//! }
//! ```
//!
//! For a real model, take the [`Provider`] from `agentkit-claude`, `agentkit-openai` or
//! `agentkit-openai-chat`. Most programs depend on the `agentkit` crate instead, which re-exports
//! this crate and those providers.
//!
//! An [`Agent`] holds a provider, instructions, [`Tool`]s and [`Hook`]s. A *turn* is everything
//! that it does for one prompt, and you read a turn from an [`EventStream`]. A [`Session`] keeps
//! its turns in a [`SessionStore`], which is in memory by default.
//!
//! # Features
//!
//! `budgets` and `detached` are on by default, and all others are off.
//!
//! | Feature | Adds |
//! |---|---|
//! | `anyhow` | `?` turns a [`ToolError`] into an `anyhow::Error` |
//! | `aws`, `gcp` | The cloud's own credentials in place of a key, for providers on Bedrock and Vertex |
//! | `batch` | `Batch`, a provider that sends calls through a batch API at half price |
//! | `budgets` | `Budget`, `Prices`, `Limiter` and `Fallback` |
//! | `detached` | Turns that outlive their reader, and that any process can follow, steer or stop; the inbox and the worker |
//! | `http` | The modules `http` and `kit`, for provider crates: requests, server-sent events, retries and timeouts |
//! | `json-schema` | `OutputSchema`, for output that is checked against a schema given at run time |
//! | `schemars` | `FunctionTool::typed` and `EventStream::output`, whose schemas come from Rust types. Implies `json-schema` |
//! | `testing` | The module `testing`: a scripted provider, record and replay, and the conformance suite for stores |

// The modules form layers; ARCHITECTURE.md shows them, and `cargo xtask test` checks the imports.
#[macro_use]
mod util;

mod agent;
#[cfg(feature = "batch")]
mod batch;
mod context;
mod data;
mod event;
mod output;
mod persist;
pub mod provider;
#[cfg(feature = "json-schema")]
mod schema;
mod state;
mod storage;
pub mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod tool;
mod turn;
#[cfg(feature = "budgets")]
mod wrap;

/// HTTP, server-sent events, retries and time limits, written once for all providers.
///
/// Users need [`HttpOptions`](http::HttpOptions), [`ApiKey`](http::ApiKey) and
/// [`Signer`](http::Signer). A provider crate implements [`Protocol`](http::Protocol) and
/// [`Decoder`](http::Decoder), neither of which does I/O, and hands them to an
/// [`Endpoint`](http::Endpoint).
#[cfg(feature = "http")]
pub mod http {
    pub use crate::provider::http::credentials::{ApiKey, Signer, Unsigned};
    pub use crate::provider::http::failure::{error_from_body, malformed_event};
    pub use crate::provider::http::options::{BaseUrl, HttpOptions};
    pub use crate::provider::http::{Attempt, Decoder, Protocol, endpoint::Endpoint};
}

/// What agentkit's own provider crates share: a builder's settings, JSON in borrowed pieces, the
/// rules for calls and attachments, strict schemas, and batch APIs.
///
/// This module is outside the promise of compatibility, and any release may change it.
pub mod kit {
    pub use crate::agent::workspace::{InstructionFiles, read_text};
    #[cfg(feature = "http")]
    pub use crate::provider::kit::*;
}

/// The contract of a session store.
///
/// A store keeps opaque entries in two lanes under one revision. The **log** holds what is
/// committed; the **journal** holds the turn in flight. Only core reads the entries, so new
/// features never change the trait.
pub mod store {
    pub use crate::{
        persist::ext::SessionStoreExt, storage::memory::MemoryStore, storage::work::*, storage::*,
    };
}

pub use async_trait::async_trait;
pub use serde_json::{Value, json};

pub use self::agent::{
    Agent, builder::AgentBuilder, session::Session, sub_agent::SubAgent, sub_agent::agent_tool,
};
#[cfg(feature = "batch")]
pub use self::batch::{Batch, BatchProgress};
pub use self::context::compaction::Compaction;
pub use self::context::truncate::{SlidingWindowTruncator, TokenTruncator};
pub use self::data::approval::{Decision, DecisionRecord, DeferredCall, PendingApproval};
pub use self::data::block::{Block, BlockKind, Media, Native};
pub use self::data::citation::{Citation, Source};
pub use self::data::error::{Error, ErrorKind, Result};
pub use self::data::message::{Message, Origin, Role, StopReason, ToolResult, ToolUse};
pub use self::data::options::{Effort, QueryOptions, ToolChoice};
pub use self::data::preview::{CallKind, Change, Preview};
pub use self::data::summary::{Outcome, TurnSummary};
pub use self::data::truncator::{ContextLimits, ContextTruncator};
pub use self::data::usage::{ModelCall, Usage};
pub use self::data::{definition::ToolDefinition, history::History, query::Query};
pub use self::event::{Event, InputSource};
#[cfg(feature = "detached")]
pub use self::persist::live::follower::{Cursor, Follower};
pub use self::persist::record::{
    SESSION_STATE_VERSION, SessionInfo, SessionRecord, SessionState, SessionUsageSummary,
    TurnRecord,
};
pub use self::persist::{manager::SessionManager, record::PendingTurn, record::TurnStatus};
pub use self::storage::{SessionStore, memory::MemoryStore};
pub use self::tool::{
    Json, Tool, ToolError, ToolOutput, context::ToolContext, function::FunctionTool, hook,
    hook::Hook, hook::step::ApprovalRequest,
};
pub use self::turn::{control::TurnHandle, resume::Resume, stream::EventStream};
#[cfg(feature = "budgets")]
pub use self::wrap::price::{Price, table::Cost, table::Prices};
#[cfg(feature = "budgets")]
pub use self::wrap::shared::{Period, SharedBudget};
#[cfg(feature = "budgets")]
pub use self::wrap::{budget::Budget, fallback::Fallback, limiter::Limiter};
#[cfg(feature = "detached")]
pub use self::{
    agent::worker::EndedTurn, agent::worker::Worker, agent::worker::log_failure,
    persist::inbox::Mail,
};
#[cfg(feature = "json-schema")]
pub use self::{output::schema::OutputSchema, turn::typed::Output, turn::typed::OutputStream};
pub use self::{provider::Provider, provider::environment::Environment, telemetry::Telemetry};
