//! The tools, called as an agent calls them, on real files and processes.
#![cfg(unix)]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod agent;
mod apply_patch;
mod bash;
mod checkpoints;
mod confinement;
mod documents;
mod edit;
mod encodings;
mod fixture;
mod inputs;
mod jobs;
mod mcp;
mod names;
mod nested_instructions;
mod permissions;
mod protection;
mod read;
mod sandbox;
mod search;
mod shell_rules;
mod skills;
mod tool_search;
mod toolbox;
mod turns;
