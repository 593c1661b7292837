//! The strict server refuses what it should, and nothing that the vendors took.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod content;
mod recordings;
mod rules;
mod served;
