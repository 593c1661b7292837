//! Runs a turn's hooks in order, each within its time limit and with its panics caught.

use std::{panic::AssertUnwindSafe, path::Path, sync::Arc, time::Duration};

use futures::FutureExt;
use serde_json::Value;

use super::{
    Hook, Verdict, step::ApprovalRequest, step::ModelStep, step::ToolOffer, step::TurnContext,
};
use crate::data::{
    approval::Decision, block::Block, error::Error, error::ErrorKind, error::Result,
    message::Message, message::ToolResult, preview::Preview,
};
use crate::provider::Reply;
use crate::tool::context::ToolContext;
use crate::util::text::panic_message;

/// The hooks of one turn.
pub(crate) struct Hooks {
    /// The turn's own hooks, followed by those of the turns that run it as a sub-agent.
    all: Vec<Arc<dyn Hook>>,
    /// How many are the turn's own. The others only guard its tool calls.
    own: usize,
    /// Whether any hook is an agent's, and so might review calls. A validator is not.
    pub(crate) reviews_calls: bool,
    /// Whether any of the turn's own has an `after_model`.
    pub(crate) judges_replies: bool,
    timeout: Duration,
}

impl Hooks {
    /// Returns `None` if there are no hooks, so that a turn without them pays nothing.
    pub(crate) fn new(
        of_agent: &[Arc<dyn Hook>],
        agent_judges_replies: bool,
        validator: Option<&Arc<dyn Hook>>,
        of_caller: Option<&Hooks>,
        timeout: Duration,
    ) -> Option<Arc<Self>> {
        let mut all: Vec<_> = of_agent.iter().chain(validator).cloned().collect();
        let own = all.len();
        all.extend(of_caller.into_iter().flat_map(|caller| caller.all.iter().cloned()));
        let reviews_calls =
            !of_agent.is_empty() || of_caller.is_some_and(|caller| caller.reviews_calls);
        let judges_replies = agent_judges_replies || validator.is_some();
        (!all.is_empty())
            .then(|| Arc::new(Self { all, own, reviews_calls, judges_replies, timeout }))
    }

    /// Later hooks see the messages that earlier ones added, unless those are going to be ignored.
    pub(crate) async fn before_model(
        &self,
        step: &mut ModelStep,
        mut turn: TurnContext,
        takes_messages: bool,
    ) -> Result<Vec<Arc<Message>>> {
        let mut added = Vec::new();
        for hook in self.own() {
            self.run("before_model", hook.before_model(step, &turn)).await?;
            for message in step.messages.drain(..).filter(|_| takes_messages) {
                message.check_input()?;
                let message = Arc::new(message);
                turn.messages.push(message.clone());
                added.push(message);
            }
        }
        Ok(added)
    }

    pub(crate) async fn tools(&self, offer: &mut ToolOffer, turn: &TurnContext) -> Result<()> {
        for hook in self.own() {
            self.run("tools", hook.tools(offer, turn)).await?;
        }
        Ok(())
    }

    /// The feedback of the first hook that sends the reply back.
    pub(crate) async fn after_model(
        &self,
        reply: &Reply,
        turn: &TurnContext,
    ) -> Result<Option<String>> {
        for hook in self.own() {
            if let Verdict::Retry(feedback) =
                self.run("after_model", hook.after_model(reply, turn)).await?
            {
                return Ok(Some(feedback));
            }
        }
        Ok(None)
    }

    /// Asks the hooks until each has accepted the final input, which it writes into `call`. So it
    /// returns `AllowWith` only for an input that is no object. Each hook may change the input once.
    pub(crate) async fn before_tool(&self, call: &mut ApprovalRequest) -> Result<Decision> {
        let mut rewrites: Vec<Option<Value>> = vec![None; self.all.len()];
        // What the hooks have said of the present input, each of them once.
        let (mut accepted_by, mut decision) = (0, Decision::Allow);
        for (index, hook) in self.all.iter().enumerate().cycle() {
            if accepted_by == self.all.len() {
                break;
            }
            let asked =
                tokio::time::timeout(self.timeout, caught("before_tool", hook.before_tool(call)));
            match asked.await.unwrap_or_else(|_| Ok(self.undecided()))? {
                Decision::Allow => {}
                Decision::AskUser if decision == Decision::Suspend => {}
                question @ (Decision::Suspend | Decision::AskUser) => decision = question,
                Decision::AllowWith(input) if input == call.input => {}
                Decision::AllowWith(input) if input.is_object() => match &rewrites[index] {
                    None => {
                        rewrites[index] = Some(input.clone());
                        call.set_input(input);
                        (accepted_by, decision) = (0, Decision::Allow);
                    }
                    Some(own) if only_repeats(own, &call.input, &input) => {}
                    Some(_) => {
                        return Ok(Decision::Deny(
                            "two hooks keep changing the same field of its input".into(),
                        ));
                    }
                },
                refusal => return Ok(refusal),
            }
            accepted_by += 1;
        }
        Ok(decision)
    }

    pub(crate) async fn after_tool(
        &self,
        call: &ApprovalRequest,
        result: &mut ToolResult,
    ) -> Result<()> {
        for hook in &self.all {
            self.run("after_tool", hook.after_tool(call, result)).await?;
        }
        if result.tool_use_id != call.tool_use.id || !result.content.iter().all(Block::is_content) {
            let message = "an `after_tool` hook changed a result's id, or added a block that is not text, \
                an image or a document";
            return Err(Error::config(message));
        }
        Ok(())
    }

    pub(crate) fn edit_progress(&self, text: &mut String, context: &ToolContext) -> Result<()> {
        catch("edit_progress", || {
            self.all.iter().for_each(|hook| hook.edit_progress(text, context))
        })
    }

    /// A change quotes a file, which a redaction has not seen. If any text is withheld, all are.
    pub(crate) fn edit_preview(&self, preview: &mut Preview, context: &ToolContext) -> Result<()> {
        let changes = preview.changes.iter_mut();
        let texts = changes.flat_map(|change| change.before.iter_mut().chain([&mut change.after]));
        let mut is_withheld = false;
        for text in texts.filter(|text| !text.is_empty()) {
            self.edit_progress(text, context)?;
            is_withheld |= text.is_empty();
        }
        preview.changes.retain(|_| !is_withheld);
        Ok(())
    }

    pub(crate) fn hides_file(&self, tool: &str, start: &Path, file: &Path) -> bool {
        self.all.iter().any(|hook| hook.hides_file(tool, start, file))
    }

    fn own(&self) -> &[Arc<dyn Hook>] {
        self.all.get(..self.own).unwrap_or_default()
    }

    async fn run<T>(&self, method: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(self.timeout, caught(method, call)).await.unwrap_or_else(|_| {
            let message =
                format!("a hook's `{method}` outlasted `hook_timeout` ({:?})", self.timeout);
            Err(Error::new(ErrorKind::Hook, message))
        })
    }

    fn undecided(&self) -> Decision {
        Decision::Deny(match self.timeout {
            DEFAULT_HOOK_TIMEOUT => "no one decided within 24 hours".into(),
            limit => format!("no one decided within {limit:?}"),
        })
    }
}

/// Long enough for an approver that waits for a person.
pub(crate) const DEFAULT_HOOK_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// Whether a hook wants to change only fields that are still as its `own` rewrite left them, as one
/// that adds a prefix to any path does.
fn only_repeats(own: &Value, present: &Value, wanted: &Value) -> bool {
    let mut fields =
        [present, wanted].into_iter().filter_map(Value::as_object).flat_map(|object| object.keys());
    fields.all(|field| {
        wanted.get(field) == present.get(field) || own.get(field) == present.get(field)
    })
}

async fn caught<T>(method: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(call).catch_unwind().await.map_err(|panic| panicked(method, &*panic))?
}

/// Runs a hook's synchronous code.
pub(crate) fn catch<T>(method: &str, call: impl FnOnce() -> T) -> Result<T> {
    std::panic::catch_unwind(AssertUnwindSafe(call)).map_err(|panic| panicked(method, &*panic))
}

fn panicked(method: &str, panic: &(dyn std::any::Any + Send)) -> Error {
    Error::new(ErrorKind::Hook, format!("a hook's `{method}` panicked: {}", panic_message(panic)))
}
