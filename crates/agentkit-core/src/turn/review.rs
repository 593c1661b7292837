//! Decides what becomes of a call: corrects it, checks it, and asks the hooks.

use serde_json::Value;

use super::{job::Job, job::Work, running::Turn, time_limit::uncounted};
use crate::data::{
    approval::Decision, approval::Wait, error::Result, message::DENIED, message::ToolUse,
    options::ToolChoice,
};
use crate::hook::{call::ApprovalRequest, chain::Hooks};
use crate::output::nulls::drop_added_nulls;
use crate::state::{open_call::OpenCall, open_call::Started, turn_state::OUTCOME_UNKNOWN};
use crate::tool::{ToolError, context::ToolContext};
use crate::util::sync::lock;

pub(super) const TOOLS_ARE_OFF: &str =
    "Tools are switched off for this turn. Answer in plain words.";

pub(super) enum Reviewed {
    Ready(Job),
    NeedsDecision(Job),
}

impl Turn {
    pub(super) async fn review(&self, index: usize, call: OpenCall) -> Result<Reviewed> {
        let (mut job, refusal) = self.prepare(index, &call);
        if let Some((deferred, mut answers)) = call.deferred.zip(call.answers) {
            match deferred.wait {
                Wait::Result(_) => {
                    job.work = Work::Answer(
                        answers.results.pop().map_or(Ok(().into()), |(_, result)| result),
                    )
                }
                Wait::Child(child) => {
                    *lock(&job.call.context.0.resumes) = Some(Box::new((child, *answers)))
                }
            }
            return Ok(Reviewed::Ready(job));
        }
        if let Some(why) = refusal {
            return Ok(Reviewed::Ready(job.refused(why)));
        }
        let hooks = Hooks::of(&self.scope).filter(|hooks| hooks.reviews_calls);
        let decision = match (call.decision, hooks) {
            // The hooks have not seen the edited input, so they check it now.
            (Some(Decision::AllowWith(input)), Some(hooks))
                if input.is_object() && input != job.call.input =>
            {
                job.call.set_input(input);
                match uncounted(hooks.before_tool(&mut job.call)).await? {
                    Decision::Suspend => Decision::Allow,
                    decision => decision,
                }
            }
            (Some(decided), _) => decided,
            (None, Some(hooks)) => uncounted(hooks.before_tool(&mut job.call)).await?,
            (None, None) if self.state.start.reviewed => Decision::Suspend,
            (None, None) => Decision::Allow,
        };
        match decision {
            Decision::Allow | Decision::Suspend => {}
            Decision::AllowWith(ref input) if input.is_object() => {
                job.call.set_input(input.clone())
            }
            Decision::AllowWith(_) => {
                job = job.refused(
                    "The call was not run: the approver's input is not a JSON object.".into(),
                )
            }
            Decision::Deny(ref reason) => job = job.refused(format!("{DENIED}{reason}")),
        }
        job.input_changed |= job.call.tool_use.arguments != job.reported.arguments;
        Ok(if decision == Decision::Suspend {
            Reviewed::NeedsDecision(job)
        } else {
            Reviewed::Ready(job)
        })
    }

    /// The job for a call, and the reason for the model if it must not start.
    fn prepare(&self, index: usize, call: &OpenCall) -> (Job, Option<String>) {
        let (mut tool_use, input_changed) = call.settled_form();
        let found = self.rules.tools.resolve(&tool_use.name);
        let mut input = tool_use.input();
        if let (Some((tool, definition)), Ok(input @ Value::Object(_))) = (found, &mut input) {
            // A nearly right call gets its one meaning, which is what is judged, shown and run.
            // The history keeps what the model wrote.
            let written = input.clone();
            // A hook's input has been judged and shown as it is, and a resume must run just that.
            if !input_changed {
                tool.correct_input(input);
            }
            tool_use.name.clone_from(&definition.name);
            if *input != written {
                tool_use.arguments = input.to_string();
            }
            if definition.strict {
                drop_added_nulls(input, &definition.input_schema);
            }
        }
        let refusal = self.refusal(call, &tool_use, &input);
        let work = match found {
            Some((tool, definition)) => Work::Run(
                tool.clone(),
                definition.timeout.unwrap_or(self.agent.settings.tool_timeout),
            ),
            None => Work::Answer(Err(ToolError::new(self.unknown_tool(&tool_use)))),
        };
        let call = ApprovalRequest {
            context: ToolContext::new(self.scope.clone(), index, tool_use.id.clone()),
            tool_use: tool_use.clone(),
            input: input.unwrap_or_default(),
            read_only: found.is_none_or(|(_, definition)| definition.read_only),
        };
        (Job { index, reported: tool_use, call, input_changed, work }, refusal)
    }

    fn refusal(
        &self,
        call: &OpenCall,
        tool_use: &ToolUse,
        input: &Result<Value>,
    ) -> Option<String> {
        let tools = &self.rules.tools;
        // A read-only call runs again after a crash, unless its tool has gained side effects since.
        let had_effect =
            |started| started == Started::WithSideEffects || tools.has_side_effects(&tool_use.name);
        Some(match input {
            _ if call.started.is_some_and(had_effect) => OUTCOME_UNKNOWN.into(),
            // Some servers ignore `tool_choice`.
            _ if self.request.options.tool_choice == Some(ToolChoice::None) => TOOLS_ARE_OFF.into(),
            _ if tools.resolve(&tool_use.name).is_none() => self.unknown_tool(tool_use),
            Err(fault) => {
                format!("The call was not run: {fault}. Call again with a whole JSON object.")
            }
            Ok(Value::Object(_)) => return None,
            Ok(_) => "The arguments must be a JSON object. Call again with one.".into(),
        })
    }

    fn unknown_tool(&self, ToolUse { name, .. }: &ToolUse) -> String {
        format!("There is no tool named `{name}`. The tools are: {}.", self.rules.tools.names())
    }
}
