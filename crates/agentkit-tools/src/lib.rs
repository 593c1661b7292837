//! Coding tools for agentkit: [`Read`], [`Grep`], [`Glob`], [`Write`], [`Edit`] and `Bash`.
//!
//! ```
//! use agentkit_core::{Tool, ToolContext, json};
//! use agentkit_tools::{Read, Workspace};
//!
//! # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
//! let workspace = Workspace::open(".")?;
//! // An agent's builder takes `workspace.tools()`. A tool can also be called directly:
//! let read = Read::new(&workspace);
//! let page = read.call(json!({"path": "Cargo.toml"}), ToolContext::default()).await.unwrap();
//! assert!(page.content[0].as_text().unwrap().contains("[package]"));
//! # Ok(()) }
//! ```
//!
//! The five file tools cannot leave the [`Workspace`]. `Bash` only starts in it: without its
//! sandbox, a command can reach whatever the user can.
//!
//! The rest are hooks, which an agent's builder takes with `hook`:
//!
//! | Hook | Does | Feature |
//! |---|---|---|
//! | `Mcp` | Offers the tools of Model Context Protocol servers | `mcp` |
//! | `Permissions` | Allows, denies or asks about calls, by rules | `permissions` |
//! | `Skills` | Lets the model load `SKILL.md` folders | `skills` |
//! | [`NestedInstructions`] | Sends a folder's `AGENTS.md` when the model works there | |
//! | [`ToolSearch`] | Hides hundreds of tools behind one that finds them | |
//! | [`Checkpoints`] | Undoes what Write and Edit changed in a turn | |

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
