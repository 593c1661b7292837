//! The tools, called as an agent calls them, on real files and processes.
#![cfg(unix)]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod agent;
mod bash;
mod confinement;
mod edit;
mod encodings;
mod fixture;
mod inputs;
mod names;
mod read;
mod sandbox;
mod search;
