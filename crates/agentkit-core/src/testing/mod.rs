//! Aids for testing agents, tools, providers and stores, with no key and no network.

mod conformance;
mod recording;
mod replay;
mod scripted;
mod tool_context;

pub use self::{
    conformance::check_store,
    recording::RecordingProvider,
    replay::ReplayProvider,
    scripted::{ScriptedProvider, ScriptedReply},
    tool_context::ToolContextBuilder,
};
