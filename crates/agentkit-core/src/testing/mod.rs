//! Aids for testing agents, tools, providers and stores, with no key and no network.

mod conformance;
mod recording;
mod scripted;
mod tool_context;

pub use self::{
    conformance::check_store,
    recording::{RecordingProvider, ReplayProvider},
    scripted::{ScriptedProvider, ScriptedReply},
    tool_context::ToolContextBuilder,
};
