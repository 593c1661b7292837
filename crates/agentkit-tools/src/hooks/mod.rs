//! The hooks that come with the tools.

mod bookmarks;
pub(crate) mod checkpoints;
pub(crate) mod nested_instructions;
#[cfg(feature = "permissions")]
pub(crate) mod permissions;
#[cfg(feature = "skills")]
pub(crate) mod skills;
pub(crate) mod tool_search;
