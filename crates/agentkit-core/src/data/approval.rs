//! Asking before a tool runs.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::message::ToolUse;

/// What happens to a call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Decision {
    /// Run it.
    Allow,
    /// Run it with this input instead. The history keeps the model's own, and the result tells
    /// the model of the change.
    AllowWith(Value),
    /// Do not run it; the model reads this reason.
    Deny(String),
    /// Store the turn and end its stream, so that any process can decide later with
    /// [`Session::resume_turn`](crate::Session::resume_turn). Only a session can do this.
    Suspend,
}

/// A call at which a turn is suspended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PendingApproval {
    /// Names this question for [`Resume::decide`](crate::Resume::decide). Unlike a call's id it
    /// never repeats, so a late or doubled answer cannot approve another call.
    pub id: String,
    /// The call, with its exact input.
    pub tool_use: ToolUse,
}
