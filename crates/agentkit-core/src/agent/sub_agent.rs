//! An agent as a tool of another.

use async_trait::async_trait;
use serde_json::{Value, json};

use super::Agent;
use crate::data::{
    definition::ToolDefinition, error::ErrorKind, message::StopReason, query::Query,
};
use crate::event::Event;
use crate::tool::{Tool, ToolError, ToolOutput, scope::ToolContext};
use crate::turn::{launch::Input, launch::Launch, stream::EventStream};

/// Makes `agent` a tool that takes `{"prompt": "..."}` and answers with its final reply.
///
/// The tool has the agent's name, with `_` for any character that a tool's name cannot hold, and
/// is read-only if all the agent's tools are. Each call is a stateless turn that inherits the
/// caller's tags and context values, streams its text as tool progress, and is charged to the
/// caller's ledger. The sub-agent's own approver reviews its calls, not the caller's.
///
/// Its failure is an error result for the calling model, except that a spent budget ends the turn.
pub fn agent_tool(agent: impl Into<Agent>, description: impl Into<String>) -> impl Tool {
    AgentTool { agent: agent.into(), description: description.into() }
}

struct AgentTool {
    agent: Agent,
    description: String,
}

#[async_trait]
impl Tool for AgentTool {
    fn definition(&self) -> ToolDefinition {
        let keep = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        let name: String = self.agent.name().chars().map(keep).collect();
        let prompt = json!({"type": "string", "description": "The whole task, with all context."});
        let schema =
            json!({"type": "object", "properties": {"prompt": prompt}, "required": ["prompt"]});
        let read_only = self.agent.0.tools.definitions().iter().all(|tool| tool.read_only);
        ToolDefinition { read_only, ..ToolDefinition::new(name, &self.description, schema) }
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput, ToolError> {
        let prompt = input["prompt"].as_str().ok_or("Give the task as a string in `prompt`.")?;
        let caller = context.0.scope.clone();
        let query = Query { extensions: caller.extensions.clone(), ..prompt.into() };
        let launch = Launch::new(self.agent.0.clone(), None, Input::New(query));
        let mut events = EventStream::new(Launch { parent: Some(caller), ..launch });
        while let Some(event) = events.next().await {
            if let Ok(Event::TextDelta { text, .. }) = event {
                context.progress(text);
            }
        }
        match events.finish().await {
            Ok(turn)
                if [StopReason::END_TURN, StopReason::STOP_SEQUENCE]
                    .contains(&turn.stop_reason) =>
            {
                Ok(turn.text.into())
            }
            Ok(turn) => Err(ToolError::new(format!(
                "The agent stopped early ({}). It had written: {}",
                turn.stop_reason, turn.text
            ))),
            Err(error) if error.kind() == ErrorKind::BudgetExceeded => {
                Err(ToolError { fatal: Some(error.kind()), ..error.into() })
            }
            Err(error) => Err(error.into()),
        }
    }
}
