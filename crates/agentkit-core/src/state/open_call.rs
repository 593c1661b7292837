//! One call of the latest reply, from the reply to its result.

use std::sync::Arc;

use super::{step::Deferred, step::Suspended};
use crate::data::{
    approval::Decision, approval::DeferredCall, approval::PendingApproval,
    approval::SuspendedChild, approval::Wait, message::ToolResult, message::ToolUse,
};
use crate::tool::Answers;

#[derive(Clone)]
pub(crate) struct OpenCall {
    /// The call as the model wrote it.
    pub(crate) tool_use: ToolUse,
    pub(crate) asked: Option<Box<Suspended>>,
    pub(crate) decision: Option<Decision>,
    pub(crate) started: Option<Started>,
    pub(crate) deferred: Option<Box<Deferred>>,
    /// What the call's sub-agent stored at each of its suspensions.
    pub(crate) suspensions: Vec<Arc<SuspendedChild>>,
    /// What a resume has brought for a deferred call. It is never stored: until the call's next
    /// step is, the question stays open.
    pub(crate) answers: Option<Box<Answers>>,
    pub(crate) result: Option<ToolResult>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Started {
    ReadOnly,
    WithSideEffects,
}

impl Started {
    pub(crate) fn new(read_only: bool) -> Self {
        if read_only { Self::ReadOnly } else { Self::WithSideEffects }
    }
}

impl OpenCall {
    pub(crate) fn new(tool_use: ToolUse) -> Self {
        Self {
            tool_use,
            asked: None,
            decision: None,
            started: None,
            deferred: None,
            suspensions: Vec::new(),
            answers: None,
            result: None,
        }
    }

    pub(super) fn defer(&mut self, deferred: Box<Deferred>) {
        if let Wait::Child(child) = &deferred.wait {
            if !child.continues {
                self.suspensions.clear();
            }
            self.suspensions.push(child.clone());
        }
        self.deferred = Some(deferred);
    }

    /// Whether it has started, and is not read-only.
    pub(crate) fn has_side_effect(&self) -> bool {
        self.started == Some(Started::WithSideEffects)
    }

    pub(super) fn has_unknown_outcome(&self) -> bool {
        self.has_side_effect() && self.result.is_none() && self.deferred.is_none()
    }

    /// Whether a resume may supply a result under this id.
    pub(super) fn takes_result(&self, id: &str) -> bool {
        self.deferred_calls().iter().any(|call| call.id == id)
            || (self.has_unknown_outcome() && self.tool_use.id == id)
    }

    /// The call as it was last shown or run, and whether a hook had changed its input by then.
    pub(crate) fn settled_form(&self) -> (ToolUse, bool) {
        match (&self.deferred, &self.asked) {
            (Some(deferred), _) => (deferred.tool_use.clone(), deferred.input_changed),
            (None, Some(asked)) => (asked.approval.tool_use.clone(), asked.input_changed),
            (None, None) => (self.tool_use.clone(), false),
        }
    }

    /// The question that waits for a decision: the call's own, or its sub-agent's.
    pub(super) fn approval(&self) -> Option<&PendingApproval> {
        let own = self.asked.as_ref().filter(|_| self.decision.is_none() && self.result.is_none());
        own.map(|asked| &asked.approval).or_else(|| self.wait()?.approval())
    }

    pub(super) fn deferred_calls(&self) -> &[DeferredCall] {
        self.wait().map_or(&[], Wait::deferred)
    }

    /// Later calls go on past a deferred one, but wait for a decision and for a suspended sub-agent.
    pub(super) fn holds_up_later_calls(&self) -> bool {
        self.approval().is_some() || matches!(self.wait(), Some(Wait::Child(_)))
    }

    fn wait(&self) -> Option<&Wait> {
        self.deferred.as_ref().map(|deferred| &deferred.wait)
    }
}
