//! Gets the model's next reply, and records it.

use std::sync::Arc;

use super::{running::Turn, watch::ToolWatch};
use crate::data::{error::ErrorKind, error::Result};
use crate::event::Event;
use crate::provider::Reply;
use crate::state::{step::Replied, step::Step};
use crate::tool::scope::ToolContext;

impl Turn {
    pub(super) async fn next_reply(&mut self) -> Result<()> {
        let reply = self.ask_model().await?;
        Box::pin(self.take_reply(*reply)).await
    }

    async fn take_reply(&mut self, Reply { message, usage, stop_reason }: Reply) -> Result<()> {
        let (turn_id, reply) =
            (self.scope.turn_id, Replied { message: Arc::new(message), stop_reason });
        let steps = self.state.steps_for(&reply, &self.rules);
        if let Ok(steps) = &steps {
            self.record(steps.iter().cloned()).await?;
        }
        let Replied { message, stop_reason } = reply;
        for tool_use in message.tool_uses().cloned() {
            self.slot.emit(Event::ToolUse { turn_id, tool_use }).await;
        }
        let stop = Event::MessageStop { turn_id, message: message.clone(), usage, stop_reason };
        if !self.state.is_answered {
            self.slot.emit(stop).await;
            return steps.map(drop);
        }
        self.after_commit.push(stop);
        // The steps after a final reply are the error results of its unfinished calls.
        for (call, step) in message.tool_uses().zip(steps?.into_iter().skip(1)) {
            let Step::ToolResult(answered) = step else { continue };
            let context = ToolContext::new(self.scope.clone(), call.id.clone());
            ToolWatch::start(self.reporter(), &self.span, call, &context)
                .finish(&answered.result, ErrorKind::Tool);
            self.after_commit.push(Event::ToolResult { turn_id, tool_result: answered.result });
        }
        Ok(())
    }
}
