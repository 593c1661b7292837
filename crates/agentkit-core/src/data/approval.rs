//! What a suspended turn waits for: decisions on calls, and results from elsewhere.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};

use super::{message::ToolUse, preview::Preview};
use crate::util::memo::Memo;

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
    /// Only your own code decides: the client of a chat front end cannot.
    Suspend,
    /// As `Suspend`, but the chat's user may decide too, through the front end.
    AskUser,
}

impl Decision {
    pub(crate) fn suspends(&self) -> bool {
        matches!(self, Self::Suspend | Self::AskUser)
    }
}

/// A decision that a turn was resumed with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DecisionRecord {
    /// The question that it answered.
    pub approval: PendingApproval,
    /// The answer.
    pub decision: Decision,
    /// The name that was given to [`Resume::decided_by`](crate::Resume::decided_by).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// When the turn was resumed with it.
    #[serde(with = "crate::util::clock")]
    pub at: SystemTime,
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
    /// If a sub-agent made the call, the agents' names from the turn's own down to it. Else empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub agent_path: Vec<String>,
    /// Whether the chat's user may decide, since it came from [`Decision::AskUser`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub user_may_decide: bool,
    /// What the tool says that the call would do, as in [`ToolStart`](crate::Event::ToolStart).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preview: Option<Box<Preview>>,
}

/// A call that waits for its result; see [`ToolContext::defer`](crate::ToolContext::defer).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeferredCall {
    /// Names this call for [`Resume::result`](crate::Resume::result). It never repeats.
    pub id: String,
    /// The call, with the input that the tool was given.
    pub tool_use: ToolUse,
    /// What the tool passed to `defer`, such as the id of a job.
    pub payload: Value,
    /// If a sub-agent made the call, the agents' names from the turn's own down to it. Else empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub agent_path: Vec<String>,
    /// Whether the chat's user may supply the result, since the call was
    /// [deferred to them](crate::ToolContext::defer_to_user). Otherwise only the application may.
    #[serde(default = "anyone_may_answer")]
    pub user_may_answer: bool,
}

/// Earlier releases store no `user_may_answer`, and their client-side calls must stay answerable.
pub(crate) fn anyone_may_answer() -> bool {
    true
}

/// A sub-agent's suspended turn, as its caller stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SuspendedChild {
    pub(crate) agent_id: String,
    /// The child's journal entries. They stay JSON text, so that children nest to any depth.
    pub(crate) steps: Box<RawValue>,
    /// Whether the steps follow those of the child's last suspension. Otherwise they begin its turn.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) continues: bool,
    /// What the child waits for, repeated here so that the caller need not read its steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) approval: Option<PendingApproval>,
    pub(crate) deferred: Vec<DeferredCall>,
    /// The child's turn up to here, which a resume leaves for the next to go on from.
    #[serde(skip)]
    pub(crate) folded: Memo,
}

/// Why a call that has started has no result yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wait {
    Result(DeferredCall),
    Child(Arc<SuspendedChild>),
}

impl Wait {
    pub(crate) fn approval(&self) -> Option<&PendingApproval> {
        match self {
            Self::Result(_) => None,
            Self::Child(child) => child.approval.as_ref(),
        }
    }

    pub(crate) fn deferred(&self) -> &[DeferredCall] {
        match self {
            Self::Result(call) => std::slice::from_ref(call),
            Self::Child(child) => &child.deferred,
        }
    }
}
