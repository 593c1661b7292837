//! The `server` example over HTTP. `browser.rs` tests its page.
#![cfg(unix)]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod client;
mod clients_view;
mod connections;
mod detached;
mod guards;
mod inbox;
#[path = "../../../crates/agentkit-store/tests/support/postgres.rs"]
mod postgres_server;
#[path = "../support/program.rs"]
mod program;
mod replica;
mod replicas;
mod turns;
