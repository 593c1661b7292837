//! How a caller goes on with a pending turn.

use std::{any::Any, sync::Arc, time::Duration, time::SystemTime};

use crate::data::{approval::Decision, approval::DecisionRecord, query::Extensions};
use crate::state::{step::Step, turn::TurnState};
use crate::storage::Revision;
use crate::tool::{Answers, ToolError, ToolOutput};

/// How to go on with a pending turn; see [`Session::resume_turn`](crate::Session::resume_turn).
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, FunctionTool, Outcome, Resume, json};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let script = [ScriptedReply::tool_call("locate", json!({})), ScriptedReply::text("You are in Oslo.")];
/// let locate = FunctionTool::client("locate", "Asks the browser.", json!({"type": "object"}));
/// let session = Agent::builder().provider(ScriptedProvider::new(script)).tool(locate).build()?.default_session();
///
/// let turn = session.stream("Where am I?").finish().await?;
/// assert_eq!(turn.outcome, Outcome::Suspended);
/// let resume = Resume::new().result(&turn.deferred[0].id, Ok("59.9 N, 10.7 E".into()));
/// assert_eq!(session.resume_turn(resume).finish().await?.text, "You are in Oslo.");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Resume {
    pub(crate) answers: Answers,
    decided_by: Option<String>,
    pub(crate) wait: Duration,
    /// The key of the turn that the caller means, if they named one.
    pub(crate) meant: Option<String>,
    /// The revision from which a worker decided to resume the turn.
    pub(crate) at: Option<Revision>,
    pub(crate) extensions: Extensions,
}

impl Resume {
    /// Goes on with no answers. A suspended turn then only asks its questions again.
    pub fn new() -> Self {
        Self::default()
    }

    /// Answers the question with this [id](crate::PendingApproval).
    pub fn decide(mut self, approval_id: impl Into<String>, decision: Decision) -> Self {
        self.answers.decision = Some((approval_id.into(), decision));
        self
    }

    /// Names who made the decision, for the turn's [record](crate::TurnRecord::decisions).
    pub fn decided_by(self, name: impl Into<String>) -> Self {
        Self { decided_by: Some(name.into()), ..self }
    }

    /// The step that records the decision, if it answers the question that `state` shows.
    pub(super) fn record(&self, state: &TurnState) -> Option<Step> {
        let (id, decision) =
            self.answers.decision.clone().filter(|(_, decision)| !decision.suspends())?;
        let approval = state.approval().filter(|approval| approval.id == id)?.clone();
        let (by, at) = (self.decided_by.clone(), SystemTime::now());
        Some(Step::DecisionRecord(Arc::new(DecisionRecord { approval, decision, by, at })))
    }

    /// Supplies the result of the deferred call with this [id](crate::DeferredCall). Results may come
    /// together or in separate resumes. Each passes through the `after_tool` hooks.
    ///
    /// It also takes the real result of a call whose [outcome is unknown](crate::PendingTurn::unknown_outcomes),
    /// under that call's own id.
    pub fn result(mut self, id: impl Into<String>, result: Result<ToolOutput, ToolError>) -> Self {
        self.answers.results.push((id.into(), result));
        self
    }

    /// Waits up to this long for a lease to end, as a dead process's does, rather than failing
    /// with `TurnInProgress` at once.
    pub fn wait_for_lease(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Adds a value for tools, as [`Query::context`](crate::Query::context) does. Those of the
    /// original query were not stored.
    pub fn context(mut self, value: impl Any + Send + Sync) -> Self {
        self.extensions.insert(value);
        self
    }
}
