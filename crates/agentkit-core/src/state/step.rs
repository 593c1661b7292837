//! The things that a turn does. Each is stored as one journal entry; see `persist/format.rs`.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::context::compaction::Summary;
use crate::data::{
    approval::Decision, approval::DecisionRecord, approval::PendingApproval, approval::Wait,
    error::Error, error::ErrorKind, error::Result, message::Message, message::StopReason,
    message::ToolResult, message::ToolUse, options::QueryOptions, usage::ModelCall, usage::Usage,
};
use crate::provider::OutputFormat;

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub(crate) enum Step {
    Start(Arc<Start>),
    Reply(Replied),
    ToolStart(ToolStart),
    ToolResult(Box<Answered>),
    Suspend(Box<Suspended>),
    Decide(Box<Decided>),
    /// Who made a decision, on one of the turn's calls or a sub-agent's.
    DecisionRecord(Arc<DecisionRecord>),
    Defer(Box<Deferred>),
    Input(Added),
    Prompt(Feedback),
    Compaction(Summary),
    /// The server refused the request, and the turn fails without a reply.
    Refused(Empty),
    /// The turn stopped running without a commit.
    Pause(Box<Pause>),
    /// A worker resumed the turn.
    Attempt(Empty),
    /// The ledger rows since the last such step.
    Spend(Vec<ModelCall>),
    /// How many ledger rows telemetry had been told of when the turn was last resumed.
    Reported(usize),
}

impl Step {
    pub(crate) fn pause(cause: PauseCause, at: SystemTime) -> Self {
        Self::Pause(Box::new(Pause { at, cause }))
    }

    /// The result of a call that the loop does not run, or did not see to its end.
    pub(crate) fn unrun(call: usize, tool_use: &ToolUse, why: &str) -> Self {
        Self::ToolResult(Box::new(Answered { call, result: ToolResult::error(tool_use, why) }))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Start {
    pub(crate) input: Arc<Message>,
    /// The turn's own options, without those of its session and agent.
    pub(crate) options: Arc<QueryOptions>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) output: Option<Arc<OutputFormat>>,
    /// False if the turn is stored only because it was suspended.
    pub(crate) resumable: bool,
    /// Whether the agent that began it had an approver or another hook.
    pub(crate) reviewed: bool,
    /// Names a session's turn through all its resumes. Release 0.1.0 stores none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) key: Option<String>,
    /// Follows the input, to tell the model of the side effects that its history does not show.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) note: Option<Arc<Message>>,
    /// The input's key, if it came from the inbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) mail: Option<String>,
    /// Whether a worker's callback is to hear of the turn.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) notifies: bool,
}

impl Start {
    pub(crate) fn key(&self) -> &str {
        self.key.as_deref().unwrap_or("unnamed")
    }
}

/// Fails if the caller meant another turn than the one whose key is `found`.
pub(crate) fn require_turn(meant: Option<&str>, found: &str) -> Result<()> {
    if meant.is_none_or(|meant| meant == found) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Conflict,
        "the session has moved on to another turn than the one that was meant; read it again",
    ))
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Replied {
    pub(crate) message: Arc<Message>,
    pub(crate) stop_reason: StopReason,
    /// For the reply's event. The journal has it in the ledger.
    #[serde(skip)]
    pub(crate) usage: Box<Usage>,
    /// For its event too. The journal has the feedback that follows.
    #[serde(skip)]
    pub(crate) is_rejected: bool,
}

impl Replied {
    /// Whether the model is done: it neither paused nor made calls in a reply that it finished.
    pub(crate) fn is_final(&self) -> bool {
        let is_whole = [StopReason::TOOL_USE, StopReason::END_TURN].contains(&self.stop_reason);
        self.stop_reason != StopReason::PAUSE_TURN
            && !(is_whole && self.message.tool_uses().next().is_some())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Empty {}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pause {
    #[serde(with = "crate::util::clock")]
    pub(crate) at: SystemTime,
    #[serde(flatten)]
    pub(crate) cause: PauseCause,
}

impl Pause {
    pub(crate) fn error(&self) -> Option<&Error> {
        if let PauseCause::Failed { error, .. } = &self.cause { Some(error) } else { None }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "cause", rename_all = "snake_case")]
pub(crate) enum PauseCause {
    /// It waits for a decision or a result.
    Suspended,
    /// Its process shut down.
    Parked,
    Failed {
        error: Error,
        retryable: bool,
    },
}

/// The loop's own message that sends a reply back, because a hook or typed output refused it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Feedback {
    pub(crate) message: Arc<Message>,
    /// Only a hook's feedback has an event.
    #[serde(skip)]
    pub(crate) from_hook: bool,
}

/// A user message that joins the turn between two replies.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Added {
    pub(crate) message: Arc<Message>,
    /// False for a message that was steered or queued.
    pub(crate) from_hook: bool,
    /// Its key, if it came from the inbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) mail: Option<String>,
}

// `call` is a position among the latest reply's calls, since their ids can repeat.

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ToolStart {
    pub(crate) call: usize,
    pub(crate) read_only: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Answered {
    pub(crate) call: usize,
    pub(crate) result: ToolResult,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Suspended {
    pub(crate) call: usize,
    pub(crate) approval: PendingApproval,
    /// Whether a hook changed the input before the question was asked. Version 1 lacks it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) input_changed: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Deferred {
    pub(crate) call: usize,
    /// The call as it ran.
    pub(crate) tool_use: ToolUse,
    pub(crate) input_changed: bool,
    pub(crate) wait: Wait,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Decided {
    pub(crate) call: usize,
    pub(crate) decision: Decision,
}
