//! Asks the model for a reply, and asks again with a smaller view if the server refuses its size.

use std::sync::Arc;

use super::{running::Turn, view::MAX_OVERFLOW_RETRIES, watch::Purpose};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, options::QueryOptions,
    options::ToolChoice,
};
use crate::event::Event;
use crate::provider::{Reply, Request};

impl Turn {
    /// Asks for the next reply, and shrinks the context for as long as that helps against overflow.
    pub(super) async fn ask_model(&mut self) -> Result<Box<Reply>> {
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
