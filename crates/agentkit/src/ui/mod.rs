//! Serves a session to a chat front end, from any web framework, or to an editor with `acp`.
//!
//! Each web protocol has a module with a `Request`, which you deserialise from the HTTP body, and whose
//! `respond` gives the body of the answer as an [`Sse`] stream. The turn is
//! [detached](crate::EventStream::detach), so it goes on if the client disconnects.
//!
//! The session holds the history. From the client's copy only three things are taken: the new user
//! message, the decision on an approval that is the user's, and the results of open client-side calls.
//!
//! A client gets only what passes a [`Filter`]. The causes of failures go to `tracing`, so install
//! a subscriber.

// Each protocol uses only some of what they share.
#![cfg_attr(not(all(feature = "acp", feature = "ag-ui", feature = "ai-sdk")), allow(dead_code))]

#[cfg(feature = "acp")]
pub mod acp;
#[cfg(feature = "ag-ui")]
pub mod ag_ui;
#[cfg(feature = "ai-sdk")]
pub mod ai_sdk;
mod attachment;
mod citation;
mod conversation;
mod failure;
mod filter;
mod launch;
mod sse;
mod update;
#[cfg(feature = "axum")]
mod web;

pub use agentkit_core::log_failure;

#[cfg(feature = "axum")]
pub use self::web::{Refusal, serve};
pub use self::{
    failure::{explain, status},
    filter::{Filter, public_messages},
    sse::Sse,
};
