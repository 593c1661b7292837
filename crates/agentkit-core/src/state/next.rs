//! The loop's decisions: which steps a reply stands for, and what the turn does next.

use std::sync::Arc;

use super::{
    step::Answered, step::Replied, step::Step, turn_state::OpenCall, turn_state::TurnState,
};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, message::Message, message::StopReason,
    message::ToolResult, options::QueryOptions,
};
use crate::output::OutputCheck;
use crate::tool::set::ToolSet;

const DEFAULT_MAX_TURNS: u32 = 500;
const DEFAULT_OUTPUT_RETRIES: u32 = 2;

/// What the decisions depend on, beside the turn's state.
pub(crate) struct Rules {
    pub(crate) tools: ToolSet,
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
        Self { tools, output_check, max_turns, last_reply, output_retries }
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
        if self.awaited().is_some() {
            return Action::Suspend;
        }
        let mut open = self.calls.iter().enumerate().filter(|(_, call)| call.result.is_none());
        let Some((index, first)) = open.next() else { return Action::CallModel };
        // A call with side effects runs alone. Neighbours that have none run together.
        let is_harmless = |call: &OpenCall| !rules.tools.has_side_effects(&call.tool_use.name);
        let rest = open.take_while(|(_, call)| is_harmless(first) && is_harmless(call));
        Action::RunTools([index].into_iter().chain(rest.map(|(index, _)| index)).collect())
    }

    /// The steps that record `reply` with the verdict on it, so that one write stores both.
    /// It fails if typed output was asked for and the reply leaves no way to get it.
    pub(crate) fn steps_for(&self, reply: &Replied, rules: &Rules) -> Result<Vec<Step>> {
        let mut steps = vec![Step::Reply(reply.clone())];
        match &rules.output_check {
            _ if !reply.is_final() => {}
            None => steps.extend(unfinished_calls(reply)),
            Some(check) => steps.extend(self.judge_output(reply, check, rules)?),
        }
        Ok(steps)
    }

    /// The prompt that asks again, if the answer is not valid.
    fn judge_output(
        &self,
        reply: &Replied,
        output: &OutputCheck,
        rules: &Rules,
    ) -> Result<Option<Step>> {
        let Replied { message, stop_reason } = reply;
        let may_retry =
            self.output_retries < rules.output_retries && self.replies + 1 < rules.last_reply;
        let (kind, fault) = if *stop_reason == StopReason::REFUSAL {
            (ErrorKind::Refused, "the model refused to answer".to_owned())
        } else if *stop_reason == StopReason::MAX_TOKENS {
            (ErrorKind::InvalidOutput, "the output limit cut the answer; raise `max_tokens`".into())
        } else if *stop_reason == StopReason::CONTEXT_WINDOW_EXCEEDED {
            (
                ErrorKind::InvalidOutput,
                "the context window cut the answer; shorten the input, or turn on compaction"
                    .into(),
            )
        } else if message.tool_uses().next().is_some() {
            (ErrorKind::InvalidOutput, format!("the model stopped ({stop_reason}) in a tool call"))
        } else {
            let Err(fault) = (output.check)(message) else { return Ok(None) };
            if may_retry {
                let prompt = format!(
                    "Your answer is not valid: {fault}\nReply with only the corrected JSON."
                );
                return Ok(Some(Step::Prompt(Arc::new(Message::from_loop(prompt)))));
            }
            (ErrorKind::InvalidOutput, format!("the answer is not valid: {fault}"))
        };
        Err(Error::new(kind, fault).with_raw_output(message.text()))
    }
}

/// Error results for the calls of a reply that was cut or refused, none of which may run.
fn unfinished_calls(Replied { message, stop_reason }: &Replied) -> impl Iterator<Item = Step> {
    message.tool_uses().enumerate().map(move |(call, tool_use)| {
        let why = if *stop_reason == StopReason::MAX_TOKENS {
            "the output limit cut the reply. Call again with less input".into()
        } else {
            format!("the reply stopped with `{stop_reason}`")
        };
        let result = ToolResult::error(tool_use, format!("The call was not run: {why}."));
        Step::ToolResult(Box::new(Answered { call, result }))
    })
}
