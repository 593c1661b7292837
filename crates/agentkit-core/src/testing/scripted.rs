//! A provider that follows a script.

use std::{collections::VecDeque, sync::Arc, sync::Mutex, time::Duration};

use futures::{StreamExt, stream};
use serde_json::Value;

use crate::data::{
    block::Block, block::BlockKind, error::Error, message::Message, message::Origin, message::Role,
    message::StopReason, message::ToolUse, usage::Usage,
};
use crate::provider::{Provider, ProviderEvent, ProviderInfo, ProviderStream, Request};
use crate::util::sync::lock;

const NAME: &str = "scripted";

/// Answers each request with the next scripted reply, and records the requests. Clones share both.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, FunctionTool, json};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let script = [ScriptedReply::tool_call("now", json!({})), ScriptedReply::text("It is noon.")];
/// let provider = ScriptedProvider::new(script);
/// let now = FunctionTool::raw("now", "The time.", json!({"type": "object"}), |_, _| async { Ok("12:00") });
/// let agent = Agent::builder().provider(provider.clone()).tool(now).build()?;
///
/// assert_eq!(agent.stream("What time is it?").finish().await?.text, "It is noon.");
/// assert_eq!(provider.requests()[1].messages.len(), 3);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct ScriptedProvider {
    script: Arc<dyn Fn(&Request) -> ScriptedReply + Send + Sync>,
    requests: Arc<Mutex<Vec<Request>>>,
    context_window: Option<u64>,
}

impl ScriptedProvider {
    /// Gives these replies in order. A request after the last fails with `Config`.
    pub fn new(replies: impl IntoIterator<Item = ScriptedReply>) -> Self {
        let replies = Mutex::new(VecDeque::from_iter(replies));
        Self::from_fn(move |_| {
            let spent = || ScriptedReply::error(Error::config("the script has no reply left"));
            lock(&replies).pop_front().unwrap_or_else(spent)
        })
    }

    /// Gives the reply that `script` makes for each request.
    pub fn from_fn(script: impl Fn(&Request) -> ScriptedReply + Send + Sync + 'static) -> Self {
        Self { script: Arc::new(script), requests: Arc::default(), context_window: None }
    }

    /// Reports this context window, for truncators and compaction.
    #[must_use]
    pub fn context_window(self, tokens: u64) -> Self {
        Self { context_window: Some(tokens), ..self }
    }

    /// Every request so far.
    pub fn requests(&self) -> Vec<Request> {
        lock(&self.requests).clone()
    }
}

impl Provider for ScriptedProvider {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let info = ProviderInfo::new(NAME, model.or(Some(NAME)));
        ProviderInfo { context_window: self.context_window, ..info }
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let provider = self.clone();
        let events = async move {
            let number = {
                let mut requests = lock(&provider.requests);
                requests.push(request.clone());
                requests.len()
            };
            let reply = (provider.script)(&request);
            if !reply.delay.is_zero() {
                tokio::time::sleep(reply.delay).await;
            }
            reply.into_events(number, &request.model)
        };
        stream::once(events).flatten().boxed()
    }
}

debug_as!(ScriptedProvider, |provider, f| write!(
    f,
    "ScriptedProvider({} requests)",
    lock(&provider.requests).len()
));

/// One reply of a [`ScriptedProvider`]. Text streams word by word; usage is unreported until set.
#[derive(Clone, Debug)]
#[must_use]
pub struct ScriptedReply {
    blocks: Vec<Block>,
    usage: Usage,
    stop_reason: Option<StopReason>,
    delay: Duration,
    fault: Option<Fault>,
}

#[derive(Clone, Debug)]
enum Fault {
    Error(Error),
    Stall,
}

impl ScriptedReply {
    /// A reply of any blocks.
    pub fn blocks(blocks: impl IntoIterator<Item = Block>) -> Self {
        Self {
            blocks: blocks.into_iter().collect(),
            usage: Usage::default(),
            stop_reason: None,
            delay: Duration::ZERO,
            fault: None,
        }
    }

    /// A reply of text.
    pub fn text(text: impl Into<String>) -> Self {
        Self::blocks([Block::text(text)])
    }

    /// A reply that calls a tool.
    pub fn tool_call(name: impl Into<String>, input: Value) -> Self {
        Self::blocks([]).and_tool_call(name, input)
    }

    /// A call that fails before any content.
    pub fn error(error: Error) -> Self {
        Self::blocks([]).then_fail(error)
    }

    /// Adds a call. Its id is `call_R_B` for the request's number R and the block's B, both from 1.
    pub fn and_tool_call(mut self, name: impl Into<String>, input: Value) -> Self {
        self.blocks.push(Block::tool_use(ToolUse::new("", name, input.to_string())));
        self
    }

    /// Reports this usage.
    pub fn usage(self, usage: Usage) -> Self {
        Self { usage, ..self }
    }

    /// Stops for this reason, in place of `end_turn` or `tool_use`.
    pub fn stop_reason(self, reason: StopReason) -> Self {
        Self { stop_reason: Some(reason), ..self }
    }

    /// Waits this long before its first event.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Streams its content and then fails, as a broken connection does.
    pub fn then_fail(self, error: Error) -> Self {
        Self { fault: Some(Fault::Error(error)), ..self }
    }

    /// Streams its content and then never ends.
    pub fn then_stall(self) -> Self {
        Self { fault: Some(Fault::Stall), ..self }
    }

    fn into_events(mut self, request: usize, model: &str) -> ProviderStream {
        let mut events = Vec::from_iter(
            (self.usage != Usage::default()).then(|| ProviderEvent::usage(self.usage)),
        );
        for (block, number) in self.blocks.iter_mut().zip(1..) {
            let words =
                |text: &str| text.split_inclusive(' ').map(str::to_owned).collect::<Vec<_>>();
            match &mut block.kind {
                BlockKind::Text { text } => {
                    events.extend(words(text).into_iter().map(ProviderEvent::TextDelta))
                }
                BlockKind::Thinking { thinking } => {
                    events.extend(words(thinking).into_iter().map(ProviderEvent::ThinkingDelta));
                }
                BlockKind::ToolUse { tool_use: call } => {
                    if call.id.is_empty() {
                        call.id = format!("call_{request}_{number}");
                    }
                    events.push(ProviderEvent::tool_input_delta(
                        &call.id,
                        &call.name,
                        &call.arguments,
                    ));
                }
                _ => {}
            }
        }
        let mut message = Message::new(Role::Assistant, self.blocks);
        message.origin = Some(Origin::new(NAME, NAME, model));
        let natural = match message.tool_uses().next() {
            Some(_) => StopReason::TOOL_USE,
            None => StopReason::END_TURN,
        };
        let done = ProviderEvent::done(message, self.usage, self.stop_reason.unwrap_or(natural));
        let last = match self.fault {
            None => stream::iter([Ok(done)]).boxed(),
            Some(Fault::Error(error)) => stream::iter([Err(error)]).boxed(),
            Some(Fault::Stall) => stream::pending().boxed(),
        };
        stream::iter(events).map(Ok).chain(last).boxed()
    }
}
