//! Aids for testing agents, providers and stores, with no key and no network.

mod conformance;

pub use self::conformance::check_store;
mod recording;
mod scripted;

pub use self::{
    recording::{RecordingProvider, ReplayProvider},
    scripted::{ScriptedProvider, ScriptedReply},
};
