//! The `extract` example as a process, against a strict loopback server.
#![cfg(unix)]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod batch;
mod input;
mod job;
mod limits;
#[path = "../support/process.rs"]
mod process;
#[path = "../support/program.rs"]
mod program;
mod rerun;
mod results;
mod terminal;
