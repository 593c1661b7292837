//! Prepares a model call: takes steered messages in, and lets hooks shape the request.

use std::sync::Arc;

use super::running::Turn;
use crate::data::{
    error::Error, error::Result, message::Message, message::StopReason, options::QueryOptions,
    options::ToolChoice,
};
use crate::event::{Event, InputSource};
use crate::hook::{offer::ToolOffer, step::ModelStep, step::TurnContext};
use crate::state::{step::Added, step::Step};
use crate::util::sync::lock;

impl Turn {
    /// Does all that a turn without hooks or waiting messages needs. Returns true for any other.
    pub(super) fn begin_step(&mut self) -> bool {
        if let Some(hooked) = &self.hooked {
            self.request = hooked.request.clone();
        }
        let forces = matches!(
            self.request.options.tool_choice,
            Some(ToolChoice::Required | ToolChoice::Tool(_))
        );
        // A model that is forced again after each result could never answer.
        if forces && (self.state.replies > 0 || self.state.is_continuation()) {
            Arc::make_mut(&mut self.request.options).tool_choice = None;
        }
        self.hooked.is_some() || !lock(&self.slot.inbox).is_empty()
    }

    pub(super) async fn prepare_step(&mut self) -> Result<()> {
        // No message may come between the parts of a paused reply.
        let is_paused = self.state.paused_reply().next().is_some();
        loop {
            let steered =
                if is_paused { Vec::new() } else { lock(&self.slot.inbox).take_steering() };
            if steered.is_empty() {
                break;
            }
            self.add_inputs(steered, false).await?;
        }
        let Some(hooks) = self.hooked.as_ref().map(|hooked| hooked.hooks.clone()) else {
            return Ok(());
        };
        let mut step = ModelStep { options: self.request.options.clone(), ..ModelStep::default() };
        let takes_messages = !is_paused && !self.state.has_hook_input;
        let added = hooks.before_model(&mut step, self.context(), takes_messages).await?;
        if !added.is_empty() {
            self.add_inputs(added, true).await?;
        }
        if step.is_stopped {
            self.state.stop(StopReason::STOPPED);
            return Ok(());
        }
        self.offer_tools().await?;
        self.change_request(step)
    }

    /// Asks the hooks which tools the latest model call is offered.
    pub(super) async fn offer_tools(&mut self) -> Result<()> {
        let Some(hooked) = &self.hooked else { return Ok(()) };
        let mut turn = self.context();
        if !self.state.calls.is_empty() {
            // The turn was resumed, and the offer must be the one that its open reply had.
            (turn.messages, turn.step) =
                (turn.messages.first(turn.messages.len() - 1), turn.step - 1);
        }
        let mut offer = ToolOffer::new(hooked.tools.clone(), hooked.request.options.clone());
        hooked.hooks.tools(&mut offer, &turn).await?;
        self.rules.tools = offer.finish()?;
        self.request.tools = self.rules.tools.definitions().clone();
        Ok(())
    }

    fn change_request(&mut self, step: ModelStep) -> Result<()> {
        let ModelStep { options, instructions, view_edits, .. } = step;
        if !Arc::ptr_eq(&options, &self.request.options) {
            check_changed_options(&options, &self.request.options)?;
        }
        self.rules.tools.check_choice(&options)?;
        if let Some(model) = &options.model {
            self.request.model.clone_from(model);
        }
        if self.provider.model.as_ref() != Some(&self.request.model) {
            self.provider = self.agent.provider.describe(Some(&self.request.model));
        }
        self.request.options = options;
        if !instructions.is_empty() {
            let own = self.request.instructions.as_deref().map(str::to_owned);
            let parts: Vec<String> = own.into_iter().chain(instructions).collect();
            self.request.instructions = Some(parts.join("\n\n").into());
        }
        if let Some(hooked) = &mut self.hooked {
            hooked.view_edits = view_edits;
        }
        Ok(())
    }

    pub(super) fn context(&self) -> TurnContext {
        let state = &self.state;
        let earlier_prompt = || state.history.iter().rfind(|message| message.is_prompt());
        let prompt = state.is_continuation().then(earlier_prompt).flatten();
        let hidden_messages = self.hooked.as_ref().map_or(0, |hooked| hooked.hidden_messages);
        TurnContext {
            scope: self.scope.clone(),
            messages: state.history.clone(),
            prompt: prompt.unwrap_or(&state.start.input).clone(),
            step: state.replies,
            hidden_messages: state.summarized_messages().max(hidden_messages),
        }
    }

    async fn add_inputs(&mut self, messages: Vec<Arc<Message>>, from_hook: bool) -> Result<()> {
        let steps = messages
            .iter()
            .map(|message| Step::Input(Added { message: message.clone(), from_hook }));
        let turn_id = self.scope.turn_id;
        let source = if from_hook { InputSource::Hook } else { InputSource::User };
        let steps = steps.collect();
        self.record_and_report(
            steps,
            messages.into_iter().map(|message| Event::Input { turn_id, message, source }).collect(),
        )
        .await
    }
}

fn check_changed_options(changed: &QueryOptions, before: &QueryOptions) -> Result<()> {
    let loops_own = |options: &QueryOptions| {
        (
            options.history.len(),
            options.allowed_tools.clone(),
            options.max_turns,
            options.output_retries,
        )
    };
    if loops_own(changed) != loops_own(before) {
        return Err(Error::config(
            "a hook changed `history`, `allowed_tools`, `max_turns` or `output_retries`, which are \
             fixed for a turn; use `edit_view` for messages, and `Hook::tools` for tools",
        ));
    }
    changed.check()
}
