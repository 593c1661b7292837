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

#[cfg(unix)]
mod bash;
mod change;
mod correct;
mod edit;
mod encoding;
mod input;
mod lock;
mod names;
mod read;
mod search;
mod text;
mod workspace;
mod write;

#[cfg(unix)]
pub use self::bash::Bash;
pub use self::{
    change::Change,
    edit::Edit,
    read::Read,
    search::{Glob, Grep},
    workspace::Workspace,
    write::Write,
};

type Result<T, E = agentkit_core::ToolError> = std::result::Result<T, E>;
