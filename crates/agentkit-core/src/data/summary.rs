//! How a turn ended.

use serde::{Deserialize, Serialize};

use super::{
    approval::DeferredCall, approval::PendingApproval, citation::Citation, citation::citations_of,
    history::History, message::Message, message::Role, message::StopReason, usage::ModelCall,
    usage::Usage,
};

/// How a turn that did not fail ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The model gave its final reply, and a session has committed the turn.
    Completed,
    /// The turn waits for a decision on a call, or for the results of deferred calls.
    Suspended,
    /// [`cancel_turn`](crate::Session::cancel_turn) ended the turn, and what it had done is committed.
    Cancelled,
}

/// A whole turn; see [`EventStream::finish`](crate::EventStream::finish).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TurnSummary {
    /// The turn's number.
    pub turn_id: u64,
    /// How it ended.
    pub outcome: Outcome,
    /// The text of the last reply. It is empty if a hook stopped the turn.
    pub text: String,
    /// The input and all that followed. Append them to a stateless call's history to go on.
    pub messages: History,
    /// The sum of the ledger.
    pub usage: Usage,
    /// A row for each model call.
    pub ledger: Vec<ModelCall>,
    /// Why the last reply stopped.
    pub stop_reason: StopReason,
    /// The call that waits for a decision, if the turn is suspended for one.
    pub approval: Option<PendingApproval>,
    /// The calls that wait for their results, if the turn is suspended.
    pub deferred: Vec<DeferredCall>,
}

impl TurnSummary {
    /// The citations of the last reply. Each span can be used to slice [`text`](Self::text).
    pub fn citations(&self) -> Vec<Citation> {
        citations_of(self.last_reply().into_iter().flat_map(|message| &message.content))
    }

    pub(crate) fn with_text(mut self) -> Self {
        self.text = self.last_reply().into_iter().map(Message::text).collect();
        self
    }

    /// A reply that the server paused is several assistant messages in a row.
    fn last_reply(&self) -> Vec<&Message> {
        if self.stop_reason == StopReason::STOPPED {
            return Vec::new();
        }
        let newest_first = self.messages.iter().rev().skip_while(|m| m.role != Role::Assistant);
        let parts = newest_first.take_while(|m| m.role == Role::Assistant);
        let mut reply: Vec<_> = parts.map(|message| &**message).collect();
        reply.reverse();
        reply
    }
}
