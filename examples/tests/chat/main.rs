//! The `chat` example as a real process, against the strict server on loopback.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod ci;
mod daily;
mod fixture;
mod interactive;
mod mcp;
#[path = "../support/program.rs"]
mod program;
mod project;
mod rules;
mod sandbox;
mod scripted;
mod sessions;
mod sign_in;
mod steering;
mod task;
mod terminal;
