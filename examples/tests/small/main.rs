//! The small examples as processes, against a strict loopback server.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod hooks;
#[path = "../support/process.rs"]
mod process;
#[path = "../support/program.rs"]
mod program;
mod replies;
mod setup;
mod untrusted;

const EXAMPLES: [&str; 4] = ["basic", "tools", "streaming_input", "multi_agent"];
