//! The trait that every backend implements, and what passes through it.
//!
//! Behaviour is added by wrapping: a budget, a limiter and a fallback are all providers that hold
//! a provider.

pub(crate) mod encoded;
pub(crate) mod environment;
#[cfg(feature = "http")]
pub(crate) mod http;
#[cfg(feature = "http")]
pub(crate) mod kit;

#[cfg(feature = "budgets")]
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{pin::Pin, sync::Arc, time::Duration};

use futures::Stream;
use serde_json::Value;

pub use self::encoded::{Encoded, MessageEncoder};
use crate::data::{
    definition::ToolDefinition, error::Error, error::Result, estimate::Size, history::History,
    message::Message, message::StopReason, options::QueryOptions, usage::Usage,
};
use crate::util::memo::Memo;

/// The longest wait for something that depends on batched calls, each of which can take a day.
pub(crate) const MAX_BATCHED_WAIT: Duration = Duration::from_secs(30 * 24 * 3600);

/// A source of model replies.
///
/// ```
/// use agentkit_core::provider::{ProviderEvent, ProviderInfo, ProviderStream, Request};
/// use agentkit_core::{Agent, Message, Provider, StopReason, Usage};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// struct Parrot;
///
/// impl Provider for Parrot {
///     fn describe(&self, model: Option<&str>) -> ProviderInfo {
///         ProviderInfo::new("parrot", model.or(Some("grey")))
///     }
///
///     fn generate(&self, request: Request) -> ProviderStream {
///         let text = request.messages.last().map(|message| message.text()).unwrap_or_default();
///         let done = ProviderEvent::done(Message::assistant(&text), Usage::default(), StopReason::END_TURN);
///         Box::pin(futures::stream::iter([Ok(ProviderEvent::TextDelta(text)), Ok(done)]))
///     }
/// }
///
/// assert_eq!(Agent::builder().provider(Parrot).build()?.stream("Hello").finish().await?.text, "Hello");
/// # Ok(()) }
/// ```
pub trait Provider: Send + Sync + 'static {
    /// Describes the provider and `model`, or its default model for `None`. It does no I/O.
    fn describe(&self, model: Option<&str>) -> ProviderInfo;

    /// Makes one model call.
    ///
    /// The stream does nothing until polled, and ends with one [`ProviderEvent::Done`] or one
    /// error. Dropping it cancels the call.
    fn generate(&self, request: Request) -> ProviderStream;

    /// The vendor's batch API, for `Batch`. It is no part of the stable API. A wrapper does not
    /// forward it, since the batch's calls would then bypass the wrapper.
    #[cfg(feature = "batch")]
    #[doc(hidden)]
    fn batch_api(&self) -> Result<kit::batch::BatchApi> {
        Err(kit::unsupported(format!(
            "this `{}` provider has no batch API; give `Batch` a `claude`, `openai` or \
             `openai-chat` provider itself, and put any wrapper around the batch",
            self.describe(None).name
        )))
    }
}

impl<P: Provider + ?Sized> Provider for Arc<P> {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        (**self).describe(model)
    }

    fn generate(&self, request: Request) -> ProviderStream {
        (**self).generate(request)
    }

    #[cfg(feature = "batch")]
    fn batch_api(&self) -> Result<kit::batch::BatchApi> {
        (**self).batch_api()
    }
}

/// What [`Provider::generate`] returns.
pub type ProviderStream = Pin<Box<dyn Stream<Item = Result<ProviderEvent>> + Send + 'static>>;

/// What a provider knows about itself and a model. Unknown values are `None`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProviderInfo {
    /// The provider's name: the key of its vendor options, and the name in the ledger.
    pub name: String,
    /// The value of `gen_ai.provider.name` in spans, such as `anthropic`, if it is not `name`.
    pub span_name: Option<String>,
    /// The model that was asked about, else the default model.
    pub model: Option<String>,
    /// The model's context window, in tokens.
    pub context_window: Option<u64>,
    /// The most tokens that a request can have, where that is less than the window.
    pub max_input_tokens: Option<u64>,
    /// The most tokens that a reply can have when `max_tokens` is not set.
    pub max_output_tokens: Option<u32>,
    /// The model's prompt cache, if requests use one.
    pub cache: Option<PromptCache>,
    /// Whether calls go through a batch, and so may take a day.
    pub(crate) is_batched: bool,
    /// The budgets around the provider. They travel here to reach a sub-agent through any wrapper.
    pub(crate) payers: Payers,
}

/// What a model's prompt cache keeps, with the vendor's default settings.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct PromptCache {
    /// How long a prefix is kept, at least, after its last use.
    pub lifetime: Duration,
    /// The shortest prefix that is cached, in tokens.
    pub min_tokens: u64,
}

impl PromptCache {
    /// A description from its parts.
    pub fn new(lifetime: Duration, min_tokens: u64) -> Self {
        Self { lifetime, min_tokens }
    }
}

/// A budget as the layers below `wrap` know it, so that a sub-agent can be put under its caller's.
pub(crate) trait Payer: std::fmt::Debug + Send + Sync {
    /// `provider`, with its calls charged to this budget unless they already are.
    fn cover(&self, provider: Arc<dyn Provider>) -> Arc<dyn Provider>;

    /// Names the account that pays for `request`.
    #[cfg(feature = "budgets")]
    fn account_for(&self, request: &Request) -> Option<String>;
}

/// The budgets that a provider's calls are charged to. They play no part in comparing descriptions.
#[derive(Clone, Debug, Default)]
pub(crate) struct Payers(pub(crate) Vec<Arc<dyn Payer>>);

impl PartialEq for Payers {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl ProviderInfo {
    /// A description with no known limits.
    pub fn new(name: impl Into<String>, model: Option<&str>) -> Self {
        Self {
            name: name.into(),
            span_name: None,
            model: model.map(str::to_owned),
            context_window: None,
            max_input_tokens: None,
            max_output_tokens: None,
            cache: None,
            is_batched: false,
            payers: Payers::default(),
        }
    }
}

/// One model call. Cloning it is cheap.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The model to ask.
    pub model: String,
    /// The system prompt.
    pub instructions: Option<Arc<str>>,
    /// The conversation as the model should see it. Every call has its result directly after it.
    pub messages: History,
    /// The tools on offer, in a stable order.
    pub tools: Arc<[ToolDefinition]>,
    /// Those of `tools` that were not on offer from the start, oldest first: each one's name, and
    /// how many of `messages` came before it. A provider that declares them at those places keeps
    /// its cached prefix. It is `None` if no hook can add a tool.
    pub added_tools: Option<Arc<[(String, usize)]>>,
    /// The turn's options. The loop has applied `history`, `model`, `allowed_tools`, `max_turns`,
    /// `output_retries` and `context_truncator`; `tags` are for wrappers. A provider honours or
    /// rejects the rest.
    pub options: Arc<QueryOptions>,
    /// The shape that the final answer must have, for typed output.
    pub output: Option<Arc<OutputFormat>>,
    /// A short ASCII text that is the same for every request of a session, and for stateless turns
    /// with the same agent id, instructions and tools.
    pub cache_key: Option<Arc<str>>,
    /// Whether no later request is expected to repeat the messages, so that only the tools and the
    /// instructions are worth writing to the prompt cache.
    pub is_one_off: bool,
    /// Numbers of leading messages that should be cached as prefixes of their own, because the
    /// messages after them have changed or will. 0 stands for none.
    pub cache_points: [usize; 2],
    /// Whether the request is encoded only to be recognised in a batch's record.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub(crate) is_fingerprint: bool,
    /// Whether another provider takes over if this one fails, so that a busy server is not waited out.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    pub(crate) has_fallback: bool,
    /// The encoded messages, which all requests of a turn share.
    prefix: Memo,
    /// The accounts that pay for this call, so that none is charged twice.
    #[cfg(feature = "budgets")]
    pub(crate) charged_to: Vec<String>,
    /// How many wrappers hold this request, or a clone of it, in their queues.
    #[cfg(feature = "budgets")]
    queued: Arc<AtomicUsize>,
    /// A batch may answer this only from a request that it has already submitted.
    #[cfg_attr(not(feature = "batch"), allow(dead_code))]
    pub(crate) collect_only: bool,
    /// Whether a resumable turn asks. Its session's id outlasts a restart, so a batch gives it no
    /// other caller's reply.
    #[cfg_attr(not(feature = "batch"), allow(dead_code))]
    pub(crate) is_resumable: bool,
}

/// Marks a request as queued for as long as it lives.
#[cfg(feature = "budgets")]
pub(crate) struct Queued(Arc<AtomicUsize>);

#[cfg(feature = "budgets")]
impl Drop for Queued {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Request {
    /// A request with no instructions, tools or options.
    pub fn new(model: impl Into<String>, messages: impl Into<History>) -> Self {
        Self {
            model: model.into(),
            instructions: None,
            messages: messages.into(),
            tools: Arc::default(),
            added_tools: None,
            options: Arc::default(),
            output: None,
            cache_key: None,
            is_one_off: false,
            cache_points: [0; 2],
            is_fingerprint: false,
            has_fallback: false,
            prefix: Memo::default(),
            #[cfg(feature = "budgets")]
            charged_to: Vec::new(),
            #[cfg(feature = "budgets")]
            queued: Arc::default(),
            collect_only: false,
            is_resumable: false,
        }
    }

    /// Tells the wrappers further out that the request has not been sent yet.
    #[cfg(feature = "budgets")]
    pub(crate) fn mark_queued(&self) -> Queued {
        self.queued.fetch_add(1, SeqCst);
        Queued(self.queued.clone())
    }

    #[cfg(feature = "budgets")]
    pub(crate) fn is_queued(&self) -> bool {
        self.queued.load(SeqCst) > 0
    }

    /// A clone that does not share the turn's encoded messages.
    #[cfg(feature = "batch")]
    pub(crate) fn without_encoded_prefix(&self) -> Self {
        Self { prefix: Memo::default(), ..self.clone() }
    }

    /// The form whose encoding names this request in a batch's record. Records outlive a release, so
    /// it has the cache marks that every release would send, and no others.
    #[cfg(feature = "batch")]
    pub(crate) fn for_fingerprint(&self) -> Self {
        Self {
            added_tools: None,
            is_one_off: self.output.is_some() && self.tools.is_empty() && self.messages.len() == 1,
            cache_points: [0; 2],
            is_fingerprint: true,
            ..self.without_encoded_prefix()
        }
    }

    /// The size of the request without its messages.
    pub(crate) fn preamble_size(&self) -> Size {
        let mut size = Size::default();
        size.add_text(self.instructions.as_deref().unwrap_or_default());
        for tool in self.tools.iter() {
            for text in [&tool.name, &tool.description, &tool.input_schema.to_string()] {
                size.add_text(text);
            }
        }
        let output = self.output.iter().map(|format| &format.schema);
        for json in output.chain(self.options.vendor.values()) {
            size.add_text(&json.to_string());
        }
        size
    }

    #[cfg(feature = "budgets")]
    pub(crate) fn size(&self) -> Size {
        let mut size = self.preamble_size();
        self.messages.iter().for_each(|message| size.add_message(message));
        size
    }
}

/// The JSON that a model must answer with.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct OutputFormat {
    /// A name of at most 64 letters, digits, `_` and `-`.
    pub name: String,
    /// A JSON Schema whose root is an object, not yet adapted to any vendor's strict subset.
    pub schema: Value,
}

impl OutputFormat {
    /// A format from its parts.
    pub fn new(name: impl Into<String>, schema: Value) -> Self {
        Self { name: name.into(), schema }
    }
}

/// One step of a model call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ProviderEvent {
    /// More of the answer.
    TextDelta(String),
    /// More of the reasoning.
    ThinkingDelta(String),
    /// More of a tool call's input.
    ToolInputDelta(Box<ToolInputDelta>),
    /// What has been reported so far, so that a broken or cancelled call is still accounted for.
    Usage(Box<Usage>),
    /// The attempt failed, and its deltas and usage no longer describe the reply. The next attempt
    /// starts only when the stream is polled again, which lets a wrapper hold it back.
    Retry(Box<Retry>),
    /// The whole reply; the last event.
    Done(Box<Reply>),
}

impl ProviderEvent {
    /// A [`ToolInputDelta`](Self::ToolInputDelta) event.
    pub fn tool_input_delta(
        id: impl Into<String>,
        name: impl Into<String>,
        text: impl Into<String>,
    ) -> Self {
        let delta = ToolInputDelta { id: id.into(), name: name.into(), text: text.into() };
        Self::ToolInputDelta(Box::new(delta))
    }

    /// A [`Usage`](Self::Usage) event.
    pub fn usage(usage: Usage) -> Self {
        Self::Usage(Box::new(usage))
    }

    /// A [`Retry`](Self::Retry) event.
    pub fn retry(error: Error, delay: Duration) -> Self {
        Self::Retry(Box::new(Retry { error, delay, next: None }))
    }

    /// A [`Done`](Self::Done) event.
    pub fn done(message: Message, usage: Usage, stop_reason: StopReason) -> Self {
        Self::Done(Box::new(Reply::new(message, usage, stop_reason)))
    }

    /// The size of the content that this event shows to the reader, if it shows any.
    pub(crate) fn delta_len(&self) -> Option<usize> {
        match self {
            Self::TextDelta(text) | Self::ThinkingDelta(text) => Some(text.len()),
            Self::ToolInputDelta(delta) => Some(delta.text.len()),
            Self::Usage(_) | Self::Retry(_) | Self::Done(_) => None,
        }
    }
}

/// A fragment of a tool call's input.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolInputDelta {
    /// The call's id.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The fragment.
    pub text: String,
}

/// A failed attempt that will be followed by another.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Retry {
    /// Why it failed, with the usage reported for it.
    pub error: Error,
    /// The wait before the next attempt.
    pub delay: Duration,
    /// The provider and model of the next attempt, if they differ.
    pub next: Option<ProviderInfo>,
}

/// A model's whole reply.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Reply {
    /// The assistant message, with its origin and everything needed to send it back.
    pub message: Message,
    /// What the provider reported for this attempt.
    pub usage: Usage,
    /// Why the model stopped.
    pub stop_reason: StopReason,
    /// The server's id for the reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The model that answered, as the server names it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Each model's part of `usage`, if the server used another than the one that was asked, as
    /// after a fallback of its own. Otherwise it is empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub usage_by_model: Vec<(String, Usage)>,
    /// Whether an earlier run was given this very reply, and so may have run its calls.
    #[serde(skip)]
    pub(crate) is_replayed: bool,
}

impl Reply {
    /// A reply for which the server has named no id and no model.
    pub fn new(message: Message, usage: Usage, stop_reason: StopReason) -> Self {
        Self {
            message,
            usage,
            stop_reason,
            id: None,
            model: None,
            usage_by_model: Vec::new(),
            is_replayed: false,
        }
    }
}
