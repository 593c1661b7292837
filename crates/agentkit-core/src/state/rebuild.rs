//! Writes a state back as steps, so that a turn need not keep its steps in case it is suspended.

use super::{
    open_call::OpenCall, open_call::Started, step::Added, step::Answered, step::Decided,
    step::Replied, step::Step, step::ToolStart, turn_state::TurnState,
};
use crate::data::{message::Role, message::StopReason, message::ToolResult};

impl TurnState {
    /// Steps that fold to this state. They leave out what no longer matters, such as the starts of
    /// calls that have their results.
    pub(crate) fn steps(&self) -> Vec<Step> {
        let mut steps = vec![Step::Start(self.start.clone())];
        let mut replies_left = self.replies;
        for (at, message) in (self.input_at + 1..).zip(self.output().cloned()) {
            if message.role == Role::Assistant {
                replies_left = replies_left.saturating_sub(1);
                let is_continued =
                    self.history.get(at + 1).is_some_and(|next| next.role == Role::Assistant);
                let stop_reason = match &self.stop_reason {
                    Some(latest) if replies_left == 0 => latest.clone(),
                    _ if message.tool_uses().next().is_some() => StopReason::TOOL_USE,
                    _ if is_continued => StopReason::PAUSE_TURN,
                    _ => StopReason::END_TURN,
                };
                steps.push(Step::Reply(Replied { message, stop_reason }));
            } else if message.tool_results().next().is_some() {
                steps.extend(message.tool_results().enumerate().map(result_step));
            } else if self.retry_prompts.binary_search(&at).is_ok() {
                steps.push(Step::Prompt(message));
            } else {
                steps.push(Step::Input(Added { message, from_hook: self.has_hook_input }));
            }
        }
        steps.extend(self.summary.clone().filter(|_| self.summary_is_new).map(Step::Compaction));
        for (index, call) in self.calls.iter().enumerate() {
            match &call.result {
                Some(result) => steps.push(result_step((index, result))),
                None => steps.extend(open_steps(index, call.clone())),
            }
        }
        steps
    }
}

fn result_step((call, result): (usize, &ToolResult)) -> Step {
    Step::ToolResult(Box::new(Answered { call, result: result.clone() }))
}

fn open_steps(call: usize, open: OpenCall) -> impl Iterator<Item = Step> {
    let decide = |decision| Step::Decide(Box::new(Decided { call, decision }));
    let start =
        |started| Step::ToolStart(ToolStart { call, read_only: started == Started::ReadOnly });
    let steps = [
        open.asked.map(Step::Suspend),
        open.decision.map(decide),
        open.started.map(start),
        open.deferred.map(Step::Defer),
    ];
    steps.into_iter().flatten()
}
