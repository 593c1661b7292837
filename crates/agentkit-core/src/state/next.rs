//! The loop's decisions: which steps a reply stands for, and what the turn does next.

use std::sync::Arc;

use super::{open_call::OpenCall, step::Feedback, step::Replied, step::Step, turn::TurnState};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, message::Mark, message::Message,
    message::SENT_BACK, message::StopReason, options::QueryOptions, options::ToolChoice,
};
use crate::output::OutputCheck;
use crate::tool::set::ToolSet;

const DEFAULT_MAX_TURNS: u32 = 500;
const DEFAULT_OUTPUT_RETRIES: u32 = 2;
pub(crate) const TOOLS_ARE_OFF: &str =
    "Tools are switched off for this turn. Answer in plain words.";

/// What the decisions depend on, beside the turn's state.
pub(crate) struct Rules {
    pub(crate) tools: ToolSet,
    /// Whether the latest request forbade calls. Some servers ignore that.
    pub(crate) tools_are_off: bool,
    output_check: Option<OutputCheck>,
    max_turns: u32,
    /// The number of the last reply that the turn may ask for.
    last_reply: u32,
    pub(crate) output_retries: u32,
}

impl Rules {
    /// A resumed turn goes on counting its replies. One resumed at its limit gets as many again.
    pub(crate) fn new(
        state: &TurnState,
        options: &QueryOptions,
        tools: ToolSet,
        output_check: Option<OutputCheck>,
    ) -> Self {
        let max_turns = options.max_turns.unwrap_or(DEFAULT_MAX_TURNS).max(1);
        let last_reply = (state.replies / max_turns + 1).saturating_mul(max_turns);
        let output_retries = options.output_retries.unwrap_or(DEFAULT_OUTPUT_RETRIES);
        let tools_are_off = options.tool_choice == Some(ToolChoice::None);
        Self { tools, tools_are_off, output_check, max_turns, last_reply, output_retries }
    }
}

#[derive(Debug)]
pub(crate) enum Action {
    CallModel,
    /// Answer the calls at these positions in the latest reply, at the same time.
    RunTools(Vec<usize>),
    Suspend,
    Commit,
    Fail(Error),
}

impl TurnState {
    pub(crate) fn next(&self, rules: &Rules) -> Action {
        if self.is_answered {
            return Action::Commit;
        }
        // The last reply's calls stay unrun, since the model could never hear what they did.
        if self.replies >= rules.last_reply {
            let most = rules.max_turns;
            let message =
                format!("the model was not done after {most} round trips; raise `max_turns`");
            return Action::Fail(Error::new(ErrorKind::MaxTurnsExceeded, message));
        }
        if self.calls.is_empty() {
            return Action::CallModel;
        }
        if let Some(index) = self.calls.iter().position(|call| call.answers.is_some()) {
            return Action::RunTools(vec![index]);
        }
        let mut ready = self.ready_calls();
        let Some((index, first)) = ready.next() else { return Action::Suspend };
        // A call with side effects runs alone. Neighbours that have none, or are `parallel`, run together.
        let is_parallel = |call: &OpenCall| !rules.tools.runs_alone(&call.tool_use.name);
        let rest = ready.take_while(|(_, call)| is_parallel(first) && is_parallel(call));
        Action::RunTools([index].into_iter().chain(rest.map(|(index, _)| index)).collect())
    }

    /// Whether the turn has open calls, and can go on with none of them.
    pub(crate) fn is_blocked(&self) -> bool {
        !self.calls.is_empty() && self.ready_calls().next().is_none()
    }

    fn ready_calls(&self) -> impl Iterator<Item = (usize, &OpenCall)> {
        let reachable =
            self.calls.iter().enumerate().take_while(|(_, call)| !call.holds_up_later_calls());
        reachable.filter(|(_, call)| call.result.is_none() && call.deferred.is_none())
    }

    /// The steps that record `reply` with the verdict on it, so that one write stores both.
    /// `feedback` is from a hook that sent the reply back. It fails if the reply will not do and
    /// cannot be asked for again.
    pub(crate) fn steps_for(
        &self,
        reply: &Replied,
        feedback: Option<&str>,
        rules: &Rules,
    ) -> Result<Vec<Step>> {
        let mut steps = vec![Step::Reply(reply.clone())];
        match (feedback, &rules.output_check) {
            (Some(feedback), _) => {
                steps.extend(unrun_calls(reply, SENT_BACK));
                self.require_retry(reply, feedback, rules)?;
                let prompt = if feedback.trim().is_empty() { "Try again." } else { feedback };
                steps.push(ask_again(prompt.into(), true));
            }
            // A hook's options are not stored, so a resume could not tell that it must refuse.
            (None, _) if !reply.is_final() && rules.tools_are_off => {
                steps.extend(unrun_calls(reply, TOOLS_ARE_OFF));
            }
            (None, _) if !reply.is_final() => {}
            (None, None) if reply.stop_reason == StopReason::MAX_TOKENS => {
                let why = "The call was not run: the output limit cut the reply. Call again with less input.";
                steps.extend(unrun_calls(reply, why));
            }
            (None, None) => {
                let why = format!(
                    "The call was not run: the reply stopped with `{}`.",
                    reply.stop_reason
                );
                steps.extend(unrun_calls(reply, &why));
            }
            (None, Some(output)) => {
                require_whole_answer(reply)?;
                if let Err(fault) = (output.check)(&reply.message) {
                    let prompt = format!(
                        "Your answer is not valid: {fault}\nReply with only the corrected JSON."
                    );
                    self.require_retry(reply, &fault, rules)?;
                    steps.push(ask_again(prompt, false));
                }
            }
        }
        if let [Step::Reply(reply), .., Step::Prompt(_)] = &mut steps[..] {
            reply.is_rejected = true;
        }
        Ok(steps)
    }

    /// Whether the turn could take a waiting message after this final reply. It does not after a
    /// refusal, whose turn must end to be left out of later requests, nor at its limit of replies.
    pub(crate) fn may_go_on_after(&self, reply: &Replied, rules: &Rules) -> bool {
        let is_dead_end =
            [StopReason::REFUSAL, StopReason::CONTEXT_WINDOW_EXCEEDED].contains(&reply.stop_reason);
        !is_dead_end && self.replies + 1 < rules.last_reply
    }

    /// Fails with `fault` unless the turn may send another reply back.
    fn require_retry(&self, reply: &Replied, fault: &str, rules: &Rules) -> Result<()> {
        if self.retries < rules.output_retries && self.replies + 1 < rules.last_reply {
            return Ok(());
        }
        let error =
            Error::new(ErrorKind::InvalidOutput, format!("the answer is not valid: {fault}"));
        Err(error.with_raw_output(reply.message.text()))
    }
}

/// Asking again for typed output cannot help after a reply that was refused or cut.
fn require_whole_answer(Replied { message, stop_reason, .. }: &Replied) -> Result<()> {
    let error = Error::partial_answer(stop_reason).or_else(|| {
        let fault = format!("the model stopped ({stop_reason}) in a tool call");
        message.tool_uses().next().map(|_| Error::new(ErrorKind::InvalidOutput, fault))
    });
    error.map_or(Ok(()), |error| Err(error.with_raw_output(message.text())))
}

/// Error results for the calls of a reply, none of which may run.
fn unrun_calls(reply: &Replied, why: &str) -> impl Iterator<Item = Step> {
    reply
        .message
        .tool_uses()
        .enumerate()
        .map(move |(call, tool_use)| Step::unrun(call, tool_use, why))
}

fn ask_again(prompt: String, from_hook: bool) -> Step {
    Step::Prompt(Feedback {
        message: Arc::new(Message::user(prompt).marked(Mark::Private)),
        from_hook,
    })
}
