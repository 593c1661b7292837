//! A light SDK for LLM agents: Claude, OpenAI Responses and Chat Completions behind one API.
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
//! An [`Agent`] is a [`Provider`], instructions and [`Tool`]s. Its `stream` runs one stateless
//! turn; a [`Session`]'s `stream` runs one after the history that a [`SessionStore`] keeps. Both
//! give an [`EventStream`]. With no provider given, [`load_provider`] picks one from the
//! environment.
//!
//! | Feature | Adds |
//! |---|---|
//! | `claude`, `openai`, `openai-chat` (default) | That backend |
//! | `schemars` (default) | Tools and output whose schemas come from Rust types |
//! | `json-schema` | Only output checked against a schema given at run time |
//! | `tools` | Read, Grep, Glob, Write, Edit and Bash; tool search, nested instructions and checkpoints |
//! | `mcp` | Those, and the client for Model Context Protocol servers |
//! | `permissions` | Those of `tools`, and rules that allow, deny or ask about calls |
//! | `skills` | Those of `tools`, and `SKILL.md` folders |
//! | `sqlite`, `postgres` | That session store |
//! | `aws`, `gcp` | Roles in place of keys: SigV4 for Bedrock, and Google's default credentials for Vertex |
//! | `ai-sdk`, `ag-ui` | That protocol for chat front ends, in the module `ui` |
//! | `anyhow` | `?` turns a [`ToolError`] into an `anyhow::Error` |
//! | `testing` | A scripted provider, record and replay, and the conformance suite for stores |

mod registry;
#[cfg(any(feature = "ag-ui", feature = "ai-sdk"))]
pub mod ui;
/// Hides the helpers for provider crates that the glob below would export from core.
#[allow(hidden_glob_reexports)]
mod wire {}

use std::ops::Deref;

#[cfg(feature = "claude")]
pub use agentkit_claude::{self as claude, Claude};
pub use agentkit_core::*;
#[cfg(feature = "openai")]
pub use agentkit_openai::{self as openai, OpenAi};
#[cfg(feature = "openai-chat")]
pub use agentkit_openai_chat::{self as openai_chat, OpenAiChat};
#[cfg(feature = "tools")]
pub use agentkit_tools as tools;

pub use self::registry::{load_provider, register_provider};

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
    ///
    /// # Errors
    /// `Config` if `owner` is empty or too long.
    pub fn for_owner(&self, owner: &str) -> Result<Self> {
        self.0.for_owner(owner).map(Self)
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
