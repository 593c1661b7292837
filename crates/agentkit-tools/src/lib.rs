//! Coding tools for agentkit, an SDK for LLM agents: [`Read`], [`Grep`], [`Glob`], [`Write`],
//! [`Edit`], [`ApplyPatch`] and, on Unix, `Bash`.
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
//! The file tools cannot leave the [`Workspace`]. `Bash` runs commands in a sandbox, where they
//! can change only the workspace, and see neither the user's other files nor the network.
//!
//! The crate also has these hooks, which you add with `AgentBuilder::hook`:
//!
//! | Hook | Purpose | Needs the feature |
//! |---|---|---|
//! | `Mcp` | Offers the tools of Model Context Protocol servers | `mcp`; `mcp-oauth` to sign in |
//! | `Permissions` | Allows, denies or asks about calls, by rules | `permissions` |
//! | `Skills` | Lets the model load `SKILL.md` folders | `skills` |
//! | [`NestedInstructions`] | Sends a folder's `AGENTS.md` when the model works there | none |
//! | [`ToolSearch`] | Hides hundreds of tools behind one tool that finds them | none |
//! | [`Checkpoints`] | Undoes what a turn changed | none |
//!
//! With all three features, `Toolbox` sets up the tools and all of these in one value.
//!
//! With its feature `tools`, the `agentkit` crate re-exports this crate as `agentkit::tools`.

#[cfg(unix)]
mod bash;
mod files;
mod hooks;
mod input;
#[cfg(feature = "mcp")]
mod mcp;
#[cfg(all(unix, feature = "mcp", feature = "permissions", feature = "skills"))]
mod toolbox;
mod util;
mod workspace;

pub use agentkit_core::Change;

#[cfg(unix)]
pub use self::bash::Bash;
#[cfg(feature = "permissions")]
pub use self::hooks::permissions::Permissions;
#[cfg(feature = "skills")]
pub use self::hooks::skills::Skills;
#[cfg(feature = "mcp")]
pub use self::mcp::*;
#[cfg(all(unix, feature = "mcp", feature = "permissions", feature = "skills"))]
pub use self::toolbox::{Question, Toolbox, ToolboxBuilder};
pub use self::{
    files::{
        apply_patch::ApplyPatch, edit::Edit, glob::Glob, grep::Grep, read::Read, write::Write,
    },
    hooks::{
        checkpoints::{Checkpoints, Undone, state_folder},
        nested_instructions::NestedInstructions,
        tool_search::ToolSearch,
    },
    workspace::Workspace,
};
