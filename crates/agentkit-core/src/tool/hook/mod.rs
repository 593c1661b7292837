//! Hooks: the points at which your code takes part in a turn.
//!
//! Implement [`Hook`], or use one of this module's functions to make a hook of a closure.
//!
//! ```
//! use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
//! use agentkit_core::{Agent, hook};
//!
//! # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
//! let retrieval = hook::before_model(|mut step, turn| async move {
//!     if turn.step() == 0 {
//!         step.add_message("From the handbook: the shop opens at nine.");
//!     }
//!     Ok(step)
//! });
//! let provider = ScriptedProvider::new([ScriptedReply::text("At nine.")]);
//! let agent = Agent::builder().provider(provider).hook(retrieval).build()?;
//! assert_eq!(agent.stream("When do you open?").finish().await?.messages.len(), 3);
//! # Ok(()) }
//! ```

pub(crate) mod chain;
pub(crate) mod closures;
pub(crate) mod step;

use std::{future::poll_fn, path::Path, sync::Arc, task::Poll};

use async_trait::async_trait;
use futures::future::BoxFuture;
use serde_json::Value;

pub use self::closures::{
    after_model, after_tool, before_model, before_tool, edit_progress, tools,
};
use self::step::ApprovalRequest;
pub use self::{step::ModelStep, step::ToolOffer, step::TurnContext};
use crate::data::{
    approval::Decision, error::Result, message::Message, message::StopReason, message::ToolResult,
    message::ToolUse, usage::Usage,
};
use crate::provider::Reply;
use crate::tool::{context::ToolContext, set::ToolSet};

/// Code that takes part in each turn of an agent; see
/// [`AgentBuilder::hook`](crate::AgentBuilder::hook). Every method has a default.
/// Write each one that returns a future as an `async fn`, under `#[async_trait]`.
///
/// Hooks run in the order in which they were added, and each sees the edits of those before it.
/// What a hook decides is stored with the turn, so a resumed turn does not ask it again.
///
/// # Errors
/// A hook's error fails the turn. So does a panic, with [`ErrorKind::Hook`](crate::ErrorKind::Hook),
/// and so does outlasting [`hook_timeout`](crate::AgentBuilder::hook_timeout).
///
/// ```
/// use agentkit_core::{Agent, ApprovalRequest, Decision, Hook, Result, async_trait};
///
/// struct LookOnly;
///
/// #[async_trait]
/// impl Hook for LookOnly {
///     async fn before_tool(&self, call: &ApprovalRequest) -> Result<Decision> {
///         Ok(if call.read_only { Decision::Allow } else { Decision::Deny("Change nothing.".into()) })
///     }
/// }
///
/// let agent = Agent::builder().hook(LookOnly);
/// ```
#[async_trait]
#[allow(unused_variables)]
pub trait Hook: Send + Sync + 'static {
    /// Prepares a model call. It runs once for each step, however often the call is retried.
    /// After a resume it runs again, and its messages are ignored if the step already has some.
    /// It also runs again if a message is steered in while compaction writes a summary.
    async fn before_model(&self, step: &mut ModelStep, turn: &TurnContext) -> Result<()> {
        Ok(())
    }

    /// Chooses the tools of a model call, after `before_model`. Only an offered tool can run.
    ///
    /// Tools are code and cannot be stored, so this is asked again when a turn is resumed with open
    /// calls. It then sees the messages before their reply, and should give the same answer.
    fn tools<'s, 'a, 'b, 'f>(
        &'s self,
        offer: &'a mut ToolOffer,
        turn: &'b TurnContext,
    ) -> BoxFuture<'f, Result<()>>
    where
        's: 'f,
        'a: 'f,
        'b: 'f,
        Self: 'f,
    {
        inherited(|| ())
    }

    /// Judges a reply before it is stored and before its calls run. The reader has already seen its
    /// deltas, which the front-end protocols hold back. A reply that the server paused is judged once, when it is whole.
    fn after_model<'s, 'a, 'b, 'f>(
        &'s self,
        reply: &'a Reply,
        turn: &'b TurnContext,
    ) -> BoxFuture<'f, Result<Verdict>>
    where
        's: 'f,
        'a: 'f,
        'b: 'f,
        Self: 'f,
    {
        inherited(|| Verdict::Accept)
    }

    /// Decides on a call that is about to run. `Deny` ends the chain of hooks, and `Suspend` outranks
    /// `AskUser`, which outranks `Allow`. A hook that times out denies the call.
    ///
    /// Every hook judges the input that will run: after an `AllowWith`, the earlier ones are asked again.
    async fn before_tool(&self, call: &ApprovalRequest) -> Result<Decision> {
        Ok(Decision::Allow)
    }

    /// Rewrites a call's result before it is stored, traced or emitted. It also sees the error
    /// results of calls that were denied, and the results that a resume supplies.
    fn after_tool<'s, 'a, 'b, 'f>(
        &'s self,
        call: &'a ApprovalRequest,
        result: &'b mut ToolResult,
    ) -> BoxFuture<'f, Result<()>>
    where
        's: 'f,
        'a: 'f,
        'b: 'f,
        Self: 'f,
    {
        inherited(|| ())
    }

    /// Rewrites a tool's progress note before it is emitted. A note that it empties is dropped.
    /// The texts of a call's [changes](crate::Preview::changes) pass through it too.
    ///
    /// If the hook has an `after_tool`, the default drops every note, since one can hold what that
    /// method would redact.
    fn edit_progress(&self, text: &mut String, context: &ToolContext) {
        if Methods::of(self).after_tool {
            text.clear();
        }
    }

    /// Whether the model must not be shown `file`, which `tool` came upon below `start`. Both paths
    /// are absolute. A tool that searches asks this, since its input does not name its files.
    fn hides_file(&self, tool: &str, start: &Path, file: &Path) -> bool {
        false
    }
}

#[async_trait]
impl<H: Hook + ?Sized> Hook for Arc<H> {
    async fn before_model(&self, step: &mut ModelStep, turn: &TurnContext) -> Result<()> {
        (**self).before_model(step, turn).await
    }

    fn tools<'s, 'a, 'b, 'f>(
        &'s self,
        offer: &'a mut ToolOffer,
        turn: &'b TurnContext,
    ) -> BoxFuture<'f, Result<()>>
    where
        's: 'f,
        'a: 'f,
        'b: 'f,
        Self: 'f,
    {
        (**self).tools(offer, turn)
    }

    fn after_model<'s, 'a, 'b, 'f>(
        &'s self,
        reply: &'a Reply,
        turn: &'b TurnContext,
    ) -> BoxFuture<'f, Result<Verdict>>
    where
        's: 'f,
        'a: 'f,
        'b: 'f,
        Self: 'f,
    {
        (**self).after_model(reply, turn)
    }

    async fn before_tool(&self, call: &ApprovalRequest) -> Result<Decision> {
        (**self).before_tool(call).await
    }

    fn after_tool<'s, 'a, 'b, 'f>(
        &'s self,
        call: &'a ApprovalRequest,
        result: &'b mut ToolResult,
    ) -> BoxFuture<'f, Result<()>>
    where
        's: 'f,
        'a: 'f,
        'b: 'f,
        Self: 'f,
    {
        (**self).after_tool(call, result)
    }

    fn edit_progress(&self, text: &mut String, context: &ToolContext) {
        (**self).edit_progress(text, context);
    }

    fn hides_file(&self, tool: &str, start: &Path, file: &Path) -> bool {
        (**self).hides_file(tool, start, file)
    }
}

/// The future of a default method. It has no size, which that of an `async fn` always has.
fn inherited<T>(value: impl Fn() -> T + Send + 'static) -> BoxFuture<'static, Result<T>> {
    Box::pin(poll_fn(move |_| Poll::Ready(Ok(value()))))
}

/// The methods that a hook has of its own, of those whose mere presence changes what is safe.
#[derive(Clone, Copy)]
pub(crate) struct Methods {
    pub(crate) tools: bool,
    pub(crate) after_model: bool,
    after_tool: bool,
}

impl Methods {
    /// Makes each method's future, and drops it unpolled. So none of the hook's code runs, and no hook
    /// has to declare its methods, which one could forget.
    pub(crate) fn of(hook: &(impl Hook + ?Sized)) -> Self {
        let prompt = Arc::new(Message::user(""));
        let turn = TurnContext {
            model: String::new(),
            scope: Arc::default(),
            messages: [].into(),
            prompt,
            step: 0,
            hidden_messages: 0,
        };
        let mut offer = ToolOffer::new(ToolSet::default(), Arc::default());
        let reply = Reply::new(Message::assistant(""), Usage::default(), StopReason::END_TURN);
        let (tool_use, context) = (ToolUse::new("", "", ""), ToolContext::default());
        let mut result = ToolResult::new(&tool_use, []);
        let call = ApprovalRequest {
            tool: None,
            tool_use,
            input: Value::Null,
            read_only: true,
            needs_approval: false,
            context,
        };
        Self {
            tools: size_of_val(&*hook.tools(&mut offer, &turn)) > 0,
            after_model: size_of_val(&*hook.after_model(&reply, &turn)) > 0,
            after_tool: size_of_val(&*hook.after_tool(&call, &mut result)) > 0,
        }
    }
}

/// What [`Hook::after_model`] makes of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The reply stands.
    Accept,
    /// None of the reply's calls runs, and the model gets this feedback and answers again. After
    /// `output_retries` such retries the turn fails with `InvalidOutput`.
    Retry(String),
}
