//! The registry, the environment rules and the wrappers, as a user meets them: over real HTTP.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

#[cfg(feature = "aws")]
mod aws;
mod environment;
#[cfg(feature = "gcp")]
mod gcp;
mod hosts;
mod registry;
mod sdk_requests;
mod signer;
mod support;
mod tracing;
mod wrappers;
