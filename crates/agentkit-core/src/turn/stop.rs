//! Ends a turn early, and makes history of what it has done.

use std::sync::Arc;

use super::running::Turn;
use crate::context::refusal::cancelled_reply;
use crate::data::{message::StopReason, usage::Usage};
use crate::event::{Event, Outcome};

impl Turn {
    /// The loop has been dropped at one of its waits. The events for what this adds follow the commit.
    pub(super) fn keep_what_was_done(&mut self) -> Outcome {
        let turn_id = self.scope.turn_id;
        let events = &mut self.unreported;
        if self.state.is_answered {
            return Outcome::Completed;
        }
        let open: Vec<bool> = self.state.calls.iter().map(|call| call.result.is_none()).collect();
        self.state.stop(StopReason::CANCELLED);
        let results = self.state.history.last().into_iter().flat_map(|last| last.tool_results());
        let results = results.zip(open).filter(|(_, was_open)| *was_open);
        events.extend(
            results.map(|(result, _)| Event::ToolResult { turn_id, tool_result: result.clone() }),
        );
        let text = self.slot.stop.get().filter(|text| self.is_streaming && !text.trim().is_empty());
        if let Some(text) = text {
            let message = Arc::new(cancelled_reply(text));
            self.state.history.push(message.clone());
            events.push_back(Event::MessageStop {
                turn_id,
                message,
                usage: Usage::default(),
                stop_reason: StopReason::CANCELLED,
            });
        }
        Outcome::Cancelled
    }
}
