//! The agent loop, sessions, messages and the provider, tool and store traits of agentkit.
#![allow(dead_code, unused_imports)]

mod clock;
mod context;
mod environment;
mod error;
mod history;
#[cfg(feature = "http")]
pub mod http;
mod ids;
mod message;
mod options;
pub mod provider;
pub mod schema;
pub mod store;
mod sync;
#[cfg(feature = "testing")]
pub mod testing;
mod text;
mod tool;
mod usage;

pub use async_trait::async_trait;
pub use serde_json::{Value, json};

pub use self::{
    context::ContextTruncator,
    environment::Environment,
    error::{Error, ErrorKind, Result},
    history::History,
    message::{
        Block, BlockKind, Media, Message, Native, Origin, Role, StopReason, ToolResult, ToolUse,
    },
    options::{Effort, QueryOptions, ToolChoice},
    provider::Provider,
    store::{MemoryStore, SessionStore},
    tool::{FunctionTool, Tool, ToolContext, ToolDefinition, ToolError, ToolOutput},
    usage::{ModelCall, Usage},
};
