//! Gets the model's next reply, has it judged, and records it with the verdict.

use std::sync::Arc;

use super::{review::TOOLS_ARE_OFF, running::Turn, watch::ToolWatch};
use crate::data::{
    error::ErrorKind, error::Result, message::StopReason, message::ToolResult, options::ToolChoice,
};
use crate::event::{Event, InputSource};
use crate::provider::{Reply, Request};
use crate::state::{step::Added, step::Answered, step::Replied, step::Step};
use crate::tool::context::ToolContext;
use crate::util::sync::lock;

impl Turn {
    pub(super) async fn next_reply(&mut self) -> Result<()> {
        if self.begin_step() {
            Box::pin(self.prepare_step()).await?;
            if self.state.is_answered {
                return Ok(());
            }
        }
        let Some(reply) = self.ask_model().await? else { return Ok(()) };
        Box::pin(self.take_reply(*reply)).await
    }

    async fn take_reply(&mut self, reply: Reply) -> Result<()> {
        let feedback = self.feedback_on(&reply).await?;
        let (turn_id, usage) = (self.scope.turn_id, reply.usage);
        let reply = Replied { message: Arc::new(reply.message), stop_reason: reply.stop_reason };
        let mut steps = self.state.steps_for(&reply, feedback.as_deref(), &self.rules);
        if let Ok(steps) = &mut steps {
            let is_sent_back = matches!(steps.last(), Some(Step::Prompt(_)));
            if !reply.is_final() && !is_sent_back && self.hook_switched_tools_off() {
                // The hook's options are not stored, so a resume could not tell that it must refuse.
                steps.extend(reply.message.tool_uses().enumerate().map(|(call, tool_use)| {
                    let result = ToolResult::error(tool_use, TOOLS_ARE_OFF);
                    Step::ToolResult(Box::new(Answered { call, result }))
                }));
            }
            if reply.is_final() && !is_sent_back && self.state.may_go_on_after(&reply, &self.rules)
            {
                let waiting = lock(&self.slot.inbox).take_or_close().into_iter();
                steps.extend(
                    waiting.map(|message| Step::Input(Added { message, from_hook: false })),
                );
            }
        }
        let Replied { message, stop_reason } = reply;
        let calls =
            message.tool_uses().cloned().map(|tool_use| Event::ToolUse { turn_id, tool_use });
        let mut events: Vec<_> = calls.collect();
        events.push(Event::MessageStop { turn_id, message: message.clone(), usage, stop_reason });
        let mut calls = message.tool_uses().enumerate();
        for step in steps.iter().flatten().cloned() {
            events.push(match step {
                Step::ToolResult(answered) if let Some((index, call)) = calls.next() => {
                    let context = ToolContext::new(self.scope.clone(), index, call.id.clone());
                    ToolWatch::start(self.reporter(), &self.span, call, &context)
                        .finish(&answered.result, ErrorKind::Tool);
                    Event::ToolResult { turn_id, tool_result: answered.result }
                }
                Step::Prompt(message) if feedback.is_some() => {
                    Event::Input { turn_id, message, source: InputSource::Retry }
                }
                Step::Input(Added { message, .. }) => {
                    Event::Input { turn_id, message, source: InputSource::User }
                }
                _ => continue,
            });
        }
        self.is_streaming = false;
        match steps {
            Ok(steps) => self.record_and_report(steps, events).await?,
            Err(error) => {
                self.unreported.extend(events);
                self.report().await;
                return Err(error);
            }
        }
        // The calls of a final reply are shown before the commit, as those of any other reply are.
        while let Some(call) =
            self.unreported.pop_front_if(|event| matches!(event, Event::ToolUse { .. }))
        {
            self.slot.emit(call).await;
        }
        Ok(())
    }

    fn hook_switched_tools_off(&self) -> bool {
        let is_off = |request: &Request| request.options.tool_choice == Some(ToolChoice::None);
        self.hooked.as_ref().is_some_and(|hooked| is_off(&self.request) && !is_off(&hooked.request))
    }

    /// Asks the hooks about a reply. They see one that the server paused once, with all its parts.
    async fn feedback_on(&self, reply: &Reply) -> Result<Option<String>> {
        let Some(hooked) = &self.hooked else { return Ok(None) };
        if reply.stop_reason == StopReason::PAUSE_TURN && reply.message.tool_uses().next().is_none()
        {
            return Ok(None);
        }
        let mut whole = std::borrow::Cow::Borrowed(reply);
        for earlier in self.state.paused_reply() {
            whole.to_mut().message.content.splice(..0, earlier.content.iter().cloned());
        }
        hooked.hooks.after_model(&whole, &self.context()).await
    }
}
