//! The `chat` example as a real process, against the strict server on loopback.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod fixture;
mod interactive;
mod scripted;
mod sessions;
