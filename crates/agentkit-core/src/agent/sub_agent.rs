//! An agent as a tool of another.

use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use serde_json::{Value, json};

use super::Agent;
use crate::data::summary::Outcome;
use crate::data::{
    definition::ToolDefinition, definition::is_name_char, error, error::ErrorKind,
    history::History, message::Role, message::StopReason, preview::CallKind, preview::Preview,
};
use crate::event::Event;
use crate::provider::MAX_BATCHED_WAIT;
use crate::state::side_effects::{Untold, side_effects_in};
use crate::tool::{Tool, ToolError, ToolOutput, context::ToolContext, scope::Note};
use crate::turn::{start::Launch, stream::EventStream};
use crate::util::sync::lock;

/// Only a tool that wraps a sub-agent sees this text. The caller's loop finds the suspended child on
/// the context, and ignores what the call returns.
const SUSPENDED: &str = "The agent is suspended.";

/// How many agents may call one another in a row. Each takes room on the stack.
const MAX_DEPTH: usize = 16;
const MAX_TITLE_CHARS: usize = 200;

/// An agent as a tool that takes `{"prompt": "..."}` and answers with its final reply.
///
/// Each call is a turn with a fresh context. It inherits the caller's tags and context values, and
/// is charged to the caller's ledger.
///
/// - Its events reach the caller's reader as [`Event::Nested`], in order and with none dropped.
/// - The caller's `before_tool`, `after_tool` and `edit_progress` hooks apply to its calls, after its own.
/// - An approval or a deferred call of its own suspends the caller, at any depth. The resume calls
///   the tool again, so a tool that wraps this one must do nothing before it that cannot be repeated.
///
/// The tool has the agent's name, with `_` for any character that a tool's name cannot hold. It is
/// read-only if all the agent's tools are and the agent has no hooks. Its failure is an error result
/// for the calling model, which says what it had done, except that a spent budget or a failed hook ends the caller's turn.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, SubAgent, json};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let provider = ScriptedProvider::new([
///     ScriptedReply::tool_call("researcher", json!({"prompt": "How tall is Everest?"})),
///     ScriptedReply::text("8,849 m."),
///     ScriptedReply::text("It is 8,849 m tall."),
/// ]);
/// let researcher = Agent::builder().name("researcher").provider(provider.clone()).build()?;
/// let lead = Agent::builder().provider(provider).tool(SubAgent::new(researcher, "Finds facts.")).build()?;
/// assert_eq!(lead.stream("Everest?").finish().await?.ledger.len(), 3);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct SubAgent {
    agent: Agent,
    description: String,
    /// True for [`agent_tool`], which shows only text.
    is_separate: bool,
    is_parallel: bool,
}

impl SubAgent {
    /// Makes `agent` a tool. The description tells the calling model when to use it.
    pub fn new(agent: impl Into<Agent>, description: impl Into<String>) -> Self {
        Self {
            agent: agent.into(),
            description: description.into(),
            is_separate: false,
            is_parallel: false,
        }
    }

    /// Lets the calls of one reply run side by side, although the agent's tools have side effects.
    #[must_use]
    pub fn parallel(self) -> Self {
        Self { is_parallel: true, ..self }
    }

    /// The call's error once the child has left its steps on the context.
    fn suspension(&self, context: &ToolContext) -> ToolError {
        let refusal = if context.0.children.load(Relaxed) > 1 {
            // A resume calls the tool from its start, which would repeat the work of the others.
            "A call that runs more than one sub-agent cannot be suspended."
        } else if self.is_separate && context.session_id().is_none() {
            "The agent suspended a stateless turn, which nothing can store; use a session."
        } else {
            return SUSPENDED.into();
        };
        *lock(&context.0.deferral) = None;
        refusal.into()
    }

    /// Progress cannot be taken back, so a reply that awaits a verdict `is_held` until it stands.
    fn note(&self, event: Event, path: &[String], is_held: &mut bool) -> Option<Note> {
        match event {
            Event::MessageStart { awaits_verdict, .. } if self.is_separate => {
                *is_held = awaits_verdict;
                None
            }
            Event::TextDelta { text, .. } if self.is_separate && !*is_held => {
                Some(Note::ChildText(text))
            }
            Event::MessageStop { message, stop_reason, is_rejected: false, .. }
                if *is_held && stop_reason != StopReason::PAUSE_TURN =>
            {
                Some(message.text()).filter(|text| !text.is_empty()).map(Note::ChildText)
            }
            _ if self.is_separate => None,
            // The caller asks these questions as its own, once it has stored them.
            Event::ApprovalRequest { .. } | Event::ToolDeferred { .. } => None,
            Event::Nested { agent_path, event, .. } => Some(Note::ChildEvent(agent_path, event)),
            event => Some(Note::ChildEvent(path.to_vec(), Box::new(event))),
        }
    }
}

/// A [`SubAgent`] of which the caller's reader gets only the text, as tool progress.
///
/// It is read-only if all the agent's tools are, and no hook of its own can add one. If it is suspended
/// in a stateless turn, the calling model gets an error result and the turn goes on.
pub fn agent_tool(agent: impl Into<Agent>, description: impl Into<String>) -> impl Tool {
    SubAgent { is_separate: true, ..SubAgent::new(agent, description) }
}

#[async_trait]
impl Tool for SubAgent {
    fn definition(&self) -> ToolDefinition {
        let keep = |c: char| if is_name_char(c) { c } else { '_' };
        let name: String = self.agent.name().chars().map(keep).collect();
        let prompt = json!({"type": "string", "description": "The whole task, with all context."});
        let schema =
            json!({"type": "object", "properties": {"prompt": prompt}, "required": ["prompt"]});
        let (settings, tools) =
            (&self.agent.config.settings, self.agent.config.tools.definitions());
        let has_hooks = if self.is_separate {
            self.agent.config.tools_may_grow
        } else {
            !settings.hooks.is_empty()
        };
        let read_only = !has_hooks && tools.iter().all(|tool| tool.read_only);
        // Each of a batched agent's steps can take a day, which the usual limit would cut short.
        let timeout =
            self.agent.config.provider.describe(None).is_batched.then_some(MAX_BATCHED_WAIT);
        ToolDefinition {
            read_only,
            parallel: self.is_parallel,
            timeout,
            ..ToolDefinition::new(name, &self.description, schema)
        }
    }

    async fn describe_call(&self, input: &Value, _: &ToolContext) -> Option<Preview> {
        let task = input["description"].as_str().or(input["prompt"].as_str())?;
        let start: String = task.lines().next()?.chars().take(MAX_TITLE_CHARS).collect();
        Some(Preview::new(CallKind::Other, format!("{} {start}", self.agent.name())))
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput, ToolError> {
        let prompt = input["prompt"].as_str().ok_or("Give the task as a string in `prompt`.")?;
        // Ignoring a parameter such as `model` would do another task than the one asked for. Other
        // agents' tools take a `description` for the user to read, which changes no effect.
        let mut given =
            input.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        if let Some((name, _)) =
            given.find(|(name, _)| !["prompt", "description"].contains(&&***name))
        {
            return Err(format!("There is no parameter `{name}`. Give only `prompt`.").into());
        }
        // A wrapper that takes the suspension for a failure and tries again must repeat nothing.
        if lock(&context.0.deferral).is_some() {
            return Err(SUSPENDED.into());
        }
        if context.0.scope.agent_path.len() >= MAX_DEPTH {
            return Err(format!(
                "Agents are already nested {MAX_DEPTH} deep. Do the task yourself."
            )
            .into());
        }
        let is_resumed = lock(&context.0.resumes).is_some();
        let path = [&context.0.scope.agent_path[..], &[self.agent.name().to_owned()]].concat();
        let mut launch = Launch::child(self.agent.config.clone(), prompt, context.clone());
        if let Some(callers) = &context.0.scope.provider {
            let budgets = callers.describe(None).payers.0;
            launch.provider = budgets.iter().fold(launch.provider, |own, budget| budget.cover(own));
        }
        let (mut events, mut is_held) = (EventStream::new(launch), false);
        while let Some(Ok(event)) = events.next().await {
            if let Some(note) = self.note(event, &path, &mut is_held) {
                context.send(note).await;
            }
        }
        let whole = [StopReason::END_TURN, StopReason::STOP_SEQUENCE];
        match events.finish_partial().await {
            Ok(turn) if turn.outcome == Outcome::Suspended => Err(self.suspension(&context)),
            Ok(turn) if !whole.contains(&turn.stop_reason) => Err(unfinished(
                &format!("The agent stopped early ({}).", turn.stop_reason),
                &turn.messages,
            )),
            Ok(turn) if turn.text.trim().is_empty() => {
                Err(unfinished("The agent ended without a report.", &turn.messages))
            }
            Ok(turn) => Ok(turn.text.into()),
            Err(error) if [ErrorKind::BudgetExceeded, ErrorKind::Hook].contains(&error.kind()) => {
                Err(ToolError { fatal: Some(error.kind()), ..error.into() })
            }
            // This replica cannot go on with the stored child, which no model can put right.
            Err(error) if is_resumed && error.kind() == ErrorKind::Config => {
                Err(ToolError { fatal: Some(error.kind()), ..error.into() })
            }
            Err(error) => Err(unfinished(&error::chain(&error), &error.messages())),
        }
    }
}

/// The error for a turn without a whole report. It says what was done, lest the caller order it again.
fn unfinished(why: &str, messages: &History) -> ToolError {
    let mut report = why.to_owned();
    let last_words = messages.iter().rev().filter(|message| message.role == Role::Assistant);
    if let Some(text) = last_words.map(|reply| reply.text()).find(|text| !text.trim().is_empty()) {
        report += &format!(" It had written: {text}");
    }
    let mut calls = Untold::default();
    calls.extend(side_effects_in(messages.iter(), None));
    if !calls.is_empty() {
        report += &format!("\nIt had made these calls, whose effects stand:{}", calls.list());
    }
    ToolError::new(report)
}
