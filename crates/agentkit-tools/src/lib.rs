//! Coding tools for agentkit, an SDK for LLM agents: [`Read`], [`Grep`], [`Glob`], [`Write`],
//! [`Edit`] and, on Unix, `Bash`.
//!
//! ```no_run
//! use agentkit_claude::Claude;
//! use agentkit_core::{Agent, Result};
//! use agentkit_tools::Workspace;
//!
//! #[tokio::main]
//! async fn main() -> Result<()> {
//!     let workspace = Workspace::open(".")?;
//!     let claude = Claude::from_env()?;
//!     let agent = Agent::builder().provider(claude).tools(workspace.tools()).build()?;
//!     println!("{}", agent.stream("Where is the retry limit set?").finish().await?.text);
//!     Ok(())
//! }
//! ```
//!
//! The five file tools cannot leave the [`Workspace`]. **`Bash` can**: it starts there, but without
//! its sandbox a command can reach whatever the user can.
//!
//! The crate also has these hooks, which you add with `AgentBuilder::hook`:
//!
//! | Hook | Purpose | Needs the feature |
//! |---|---|---|
//! | `Mcp` | Offers the tools of Model Context Protocol servers | `mcp` |
//! | `Permissions` | Allows, denies or asks about calls, by rules | `permissions` |
//! | `Skills` | Lets the model load `SKILL.md` folders | `skills` |
//! | [`NestedInstructions`] | Sends a folder's `AGENTS.md` when the model works there | none |
//! | [`ToolSearch`] | Hides hundreds of tools behind one tool that finds them | none |
//! | [`Checkpoints`] | Undoes what Write and Edit changed in a turn | none |
//!
//! With its feature `tools`, the `agentkit` crate re-exports this crate as `agentkit::tools`.

#[cfg(unix)]
mod bash;
mod bookmarks;
mod change;
mod checkpoints;
mod correct;
mod edit;
mod encoding;
mod input;
#[cfg(any(feature = "mcp", feature = "permissions"))]
mod json_file;
mod lock;
#[cfg(feature = "mcp")]
mod mcp;
#[cfg(any(feature = "mcp", feature = "permissions"))]
mod mcp_name;
mod names;
mod nested_instructions;
mod observer;
#[cfg(feature = "permissions")]
mod permissions;
mod read;
mod search;
#[cfg(feature = "skills")]
mod skills;
mod text;
mod text_file;
mod tool_search;
mod workspace;
mod write;

use std::sync::{Mutex, MutexGuard, PoisonError};

use agentkit_core::{Error, ErrorKind, ToolError};

#[cfg(unix)]
pub use self::bash::Bash;
#[cfg(feature = "mcp")]
pub use self::mcp::{Elicitation, ElicitationAnswer, Mcp, McpServer, McpState, McpStatus};
#[cfg(feature = "permissions")]
pub use self::permissions::Permissions;
#[cfg(feature = "skills")]
pub use self::skills::Skills;
pub use self::{
    change::Change,
    checkpoints::{Checkpoints, Undone},
    edit::Edit,
    nested_instructions::NestedInstructions,
    read::Read,
    search::{Glob, Grep},
    tool_search::ToolSearch,
    workspace::Workspace,
    write::Write,
};

type Result<T, E = ToolError> = std::result::Result<T, E>;

/// Locks a mutex whose value stays usable even if a holder panicked.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The error for file work that failed outside a tool call.
fn hook_error(cause: ToolError) -> Error {
    Error::new(ErrorKind::Hook, cause.message())
}
