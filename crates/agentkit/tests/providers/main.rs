//! Each provider by itself, over loopback HTTP: recorded traffic, settings and wire details.
#![cfg(all(feature = "claude", feature = "openai", feature = "openai-chat"))]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod citations;
mod endings;
mod errors;
mod fragments;
mod handovers;
mod recordings;
mod requests;
mod rig;
mod settings;
mod streams;
