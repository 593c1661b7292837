//! The registry, the environment rules and the wrappers, as a user meets them: over real HTTP.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod environment;
mod hosts;
mod registry;
mod sdk_requests;
mod signer;
mod support;
mod wrappers;
