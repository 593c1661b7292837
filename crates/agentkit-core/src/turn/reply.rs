//! Gets the model's next reply, and records it.

use std::sync::Arc;

use super::{running::Turn, view::MAX_OVERFLOW_RETRIES, watch::Purpose, watch::ToolWatch};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, options::QueryOptions,
    options::ToolChoice,
};
use crate::event::Event;
use crate::provider::{Reply, Request};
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

    /// Asks for the next reply, and shrinks the context for as long as that helps against overflow.
    async fn ask_model(&mut self) -> Result<Box<Reply>> {
        let mut request = Box::pin(self.first_attempt()).await?;
        let mut overflows = 0;
        loop {
            let sent = request.messages.clone();
            match self.call_model(request, Purpose::Reply).await {
                Err(error)
                    if error.kind() == ErrorKind::ContextOverflow
                        && overflows < MAX_OVERFLOW_RETRIES =>
                {
                    request = Box::pin(self.smaller_attempt(sent, overflows, error)).await?;
                    overflows += 1;
                }
                result => return result.inspect(|_| self.remember_token_budget()),
            }
        }
    }

    async fn first_attempt(&mut self) -> Result<Box<Request>> {
        let messages = self.fitted_messages().await?;
        self.slot.emit(Event::MessageStart { turn_id: self.scope.turn_id }).await;
        Ok(self.request_with(messages))
    }

    async fn smaller_attempt(
        &mut self,
        sent: History,
        overflows: u32,
        error: Error,
    ) -> Result<Box<Request>> {
        let Some(messages) = self.shrunk_messages(&sent, overflows).await? else {
            return Err(error);
        };
        let (turn_id, delay) = (self.scope.turn_id, std::time::Duration::ZERO);
        self.slot.emit(Event::Retry { turn_id, delay, discard_partial: true, error }).await;
        Ok(self.request_with(messages))
    }

    fn request_with(&self, messages: History) -> Box<Request> {
        let mut request = Box::new(self.request.clone());
        request.messages = messages;
        let forces =
            matches!(request.options.tool_choice, Some(ToolChoice::Required | ToolChoice::Tool(_)));
        // A model that is forced again after each result could never answer.
        if forces && self.state.output().next().is_some() {
            let options =
                QueryOptions { tool_choice: None, ..QueryOptions::clone(&request.options) };
            request.options = Arc::new(options);
        }
        request
    }
}
