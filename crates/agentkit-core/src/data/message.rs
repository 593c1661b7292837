//! Messages, with their calls and results. Their serde form loses nothing, and is what stores keep.

use std::{borrow::Cow, fmt};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    arguments, block::Block, block::BlockKind, block::Media, block::Native, citation,
    citation::Citation, error::Error, error::ErrorKind, error::Result, history::History,
};

/// How the result of a denied call begins.
pub(crate) const DENIED: &str = "The call was denied: ";
const LOOP_FORMAT: &str = "agentkit.loop";
const REFUSAL_FORMAT: &str = "agentkit.refusal";
const STOPPED: &str = r#"{"stopped":true}"#;
/// The result of each call of a reply that a hook rejected.
pub(crate) const SENT_BACK: &str = "The call was not run: the reply was sent back.";

/// The kinds of user message that begin no turn.
#[derive(Clone, Copy)]
pub(crate) enum Mark {
    /// A hook's message, or the feedback on a reply.
    Private,
    /// A hook's message that users may see.
    Public,
    Steered,
    /// The note of the side effects that the history does not show.
    SideEffects,
}

impl Mark {
    fn json(self) -> &'static str {
        match self {
            Self::Private => "{}",
            Self::Public => r#"{"public":true}"#,
            Self::Steered => r#"{"steered":true}"#,
            Self::SideEffects => r#"{"side_effects":true}"#,
        }
    }
}

/// Who wrote a message. Tool results are the user's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// The user, or the application on their behalf.
    User,
    /// The model.
    Assistant,
}

/// One message of a conversation. Serialising and deserialising it loses nothing.
///
/// ```
/// use agentkit_core::{Block, Message};
///
/// let message = Message::user("What is this?").with(Block::image_url("https://example.com/cat.png"));
/// assert_eq!((message.text().as_str(), message.content.len()), ("What is this?", 2));
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Its blocks, in order.
    pub content: Vec<Block>,
    /// Where an assistant message came from, set by the provider that answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// What that provider needs to know later about the message as a whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub native: Option<Native>,
    /// The names of the tools that a reply was offered, if hooks can change them and they differ from
    /// those that the replies before it name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) offered_tools: Option<Box<[String]>>,
}

impl Message {
    /// A message of any blocks.
    pub fn new(role: Role, content: impl IntoIterator<Item = Block>) -> Self {
        let content = content.into_iter().collect();
        Self { role, content, origin: None, native: None, offered_tools: None }
    }

    /// A user message of one text block.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, [Block::text(text)])
    }

    /// An assistant message of one text block.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new(Role::Assistant, [Block::text(text)])
    }

    /// Appends a block: `Message::user("What is this?").with(Block::image_url(url))`.
    #[must_use]
    pub fn with(mut self, block: Block) -> Self {
        self.content.push(block);
        self
    }

    /// The text blocks, joined with no separator.
    pub fn text(&self) -> String {
        self.content.iter().filter_map(Block::as_text).collect()
    }

    /// The calls of local tools, in order.
    pub fn tool_uses(&self) -> impl Iterator<Item = &ToolUse> {
        self.content.iter().filter_map(|block| match &block.kind {
            BlockKind::ToolUse { tool_use } => Some(tool_use),
            _ => None,
        })
    }

    /// The citations of a reply. Each span can be used to slice its [`text`](Self::text).
    pub fn citations(&self) -> Vec<Citation> {
        citation::citations_of(&self.content)
    }

    /// Ties a reply's citations to the sources in `sent`.
    pub(crate) fn resolve_citations(&mut self, sent: &History) {
        citation::resolve(&mut self.content, sent);
    }

    /// Checks that a user may send this.
    pub(crate) fn check_input(&self) -> Result<()> {
        let blocks = &self.content;
        let is_blank = |block: &Block| block.as_text().is_some_and(|text| text.trim().is_empty());
        let fault = if self.role != Role::User {
            "the input must be a user message; put assistant messages in `history`"
        } else if blocks.iter().all(is_blank) {
            "the prompt is empty; give some text, an image or a document"
        } else if !blocks.iter().all(Block::is_content) {
            "the input may hold only text, images and documents; put other blocks in `history`"
        } else if let Some(fault) = blocks.iter().filter_map(Block::media).find_map(Media::fault) {
            fault
        } else {
            return Ok(());
        };
        Err(Error::invalid_request(fault))
    }

    /// Marks a user message as the loop's, so that no truncator takes it for the task.
    pub(crate) fn marked(self, mark: Mark) -> Self {
        Self { native: Some(Native::new(LOOP_FORMAT, mark.json())), ..self }
    }

    pub(crate) fn has_mark(&self, mark: Mark) -> bool {
        self.native_json(LOOP_FORMAT) == Some(mark.json())
    }

    /// The message's native data, if that is in this format.
    pub(crate) fn native_json(&self, format: &str) -> Option<&str> {
        self.native.as_ref().filter(|native| native.format == format).map(|native| &*native.json)
    }

    /// The empty reply that ends a turn which a hook stopped. Later requests leave it out, with the
    /// user's messages before it, which no model was sent.
    pub(crate) fn stop_marker() -> Self {
        Self {
            native: Some(Native::new(REFUSAL_FORMAT, STOPPED)),
            ..Self::new(Role::Assistant, [])
        }
    }

    pub(crate) fn is_stop_marker(&self) -> bool {
        self.native_json(REFUSAL_FORMAT) == Some(STOPPED)
    }

    /// Marks a reply as a refusal, so that later requests leave its turn out. The provider's own
    /// data is kept inside the mark.
    pub(crate) fn mark_as_refusal(&mut self) {
        if !self.is_refusal() {
            let json = serde_json::json!({ "native": self.native }).to_string();
            self.native = Some(Native::new(REFUSAL_FORMAT, json));
        }
    }

    pub(crate) fn is_refusal(&self) -> bool {
        self.native_json(REFUSAL_FORMAT).is_some()
    }

    /// Whether the user sent this to a running turn, by steering or queueing. It is then no
    /// [prompt](Self::is_prompt), but it is the user's words and not a hook's.
    pub fn is_steered(&self) -> bool {
        self.has_mark(Mark::Steered)
    }

    /// Whether a chat's user may see this. They may not see what a hook or the loop wrote for the
    /// model, unless the hook [said so](crate::hook::ModelStep::add_public_message).
    pub fn is_public(&self) -> bool {
        !self.has_mark(Mark::Private) && !self.has_mark(Mark::SideEffects)
    }

    /// Whether the user wrote this, rather than a model, tools or the loop.
    pub fn is_prompt(&self) -> bool {
        let is_loops = self.native_json(LOOP_FORMAT).is_some();
        self.role == Role::User && !is_loops && self.tool_results().next().is_none()
    }

    /// The tool results, in order.
    pub fn tool_results(&self) -> impl Iterator<Item = &ToolResult> {
        self.content.iter().filter_map(|block| match &block.kind {
            BlockKind::ToolResult { tool_result } => Some(tool_result),
            _ => None,
        })
    }
}

/// A user message of one text block.
impl From<String> for Message {
    fn from(text: String) -> Self {
        Self::user(text)
    }
}

/// A user message of one text block.
impl From<&str> for Message {
    fn from(text: &str) -> Self {
        Self::user(text)
    }
}

/// The provider, server and model that wrote a message. Reasoning returns only to its origin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Origin {
    /// The provider's name, such as `claude`.
    pub provider: String,
    /// The server's host, with its port if that is not the default.
    pub host: String,
    /// The model that was asked for.
    pub model: String,
}

impl Origin {
    /// An origin from its parts.
    pub fn new(
        provider: impl Into<String>,
        host: impl Into<String>,
        model: impl Into<String>,
    ) -> Self {
        Self { provider: provider.into(), host: host.into(), model: model.into() }
    }
}

/// A model's call of a tool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolUse {
    /// Pairs the call with its result. Some servers reuse ids from one reply to the next.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The input as the model wrote it, which need not be valid JSON.
    pub arguments: String,
}

impl ToolUse {
    /// A call whose input is the text `arguments`.
    pub fn new(
        id: impl Into<String>,
        name: impl Into<String>,
        arguments: impl Into<String>,
    ) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    /// The input, parsed. Empty arguments and `null` mean `{}`. An object that was encoded twice is
    /// decoded again, and a raw line break or tab inside a string is taken as that character.
    ///
    /// # Errors
    /// `InvalidOutput` if the arguments are not JSON. They are never completed by guessing.
    pub fn input(&self) -> Result<Value> {
        arguments::parse(&self.arguments).map_err(|fault| {
            Error::new(
                ErrorKind::InvalidOutput,
                format!("the arguments are not valid JSON ({fault})"),
            )
        })
    }

    /// The input to show: a string, if the model did not write JSON.
    pub(crate) fn shown_input(&self) -> Value {
        self.input().unwrap_or_else(|_| self.arguments.as_str().into())
    }
}

/// The answer to a [`ToolUse`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolResult {
    /// The id of the call.
    pub tool_use_id: String,
    /// The name of the tool.
    pub name: String,
    /// Text, image and document blocks.
    pub content: Vec<Block>,
    /// Whether the call failed.
    pub is_error: bool,
    /// Whether a chat's user may see the failure's text; see [`ToolError::public`](crate::ToolError::public).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_public: bool,
}

impl ToolResult {
    /// The successful result of `call`.
    pub fn new(call: &ToolUse, content: impl IntoIterator<Item = Block>) -> Self {
        Self {
            tool_use_id: call.id.clone(),
            name: call.name.clone(),
            content: content.into_iter().collect(),
            is_error: false,
            is_public: false,
        }
    }

    /// The failure of `call`, with a message for the model.
    pub fn error(call: &ToolUse, message: impl Into<String>) -> Self {
        Self { is_error: true, ..Self::new(call, [Block::text(message)]) }
    }

    /// Changes each text block, and the title, address and id of each source, as a hook that redacts
    /// does.
    pub fn edit_text(&mut self, mut edit: impl FnMut(&mut String)) {
        for block in &mut self.content {
            if let BlockKind::Text { text } = &mut block.kind {
                edit(text);
            }
            block.source.iter_mut().flat_map(|source| source.texts_mut()).for_each(&mut edit);
        }
    }

    /// Whether an approver or a hook denied the call. It goes by the loop's own words at the start of
    /// the text, so it also holds for stored results, unless a hook rewrote them.
    pub fn is_denied(&self) -> bool {
        self.is_error && self.text().starts_with(DENIED)
    }

    /// The text blocks, joined with newlines.
    pub fn text(&self) -> Cow<'_, str> {
        Block::joined_text(&self.content)
    }
}

/// Why a model stopped, in the same words for every provider. Other values can occur.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StopReason(Cow<'static, str>);

impl StopReason {
    /// The reply is complete.
    pub const END_TURN: Self = Self(Cow::Borrowed("end_turn"));
    /// The model waits for the results of its calls.
    pub const TOOL_USE: Self = Self(Cow::Borrowed("tool_use"));
    /// The output limit cut the reply.
    pub const MAX_TOKENS: Self = Self(Cow::Borrowed("max_tokens"));
    /// The end of the context window cut the reply.
    pub const CONTEXT_WINDOW_EXCEEDED: Self = Self(Cow::Borrowed("model_context_window_exceeded"));
    /// The model wrote a stop sequence.
    pub const STOP_SEQUENCE: Self = Self(Cow::Borrowed("stop_sequence"));
    /// The model or a content filter refused.
    pub const REFUSAL: Self = Self(Cow::Borrowed("refusal"));
    /// The server paused a long reply, and the loop continues it.
    pub const PAUSE_TURN: Self = Self(Cow::Borrowed("pause_turn"));
    /// The turn did not finish, and the caller kept its finished steps as history.
    pub const INTERRUPTED: Self = Self(Cow::Borrowed("interrupted"));
    /// [`cancel_turn`](crate::Session::cancel_turn) ended the turn, and kept what it had done.
    pub const CANCELLED: Self = Self(Cow::Borrowed("cancelled"));
    /// A hook stopped the turn.
    pub const STOPPED: Self = Self(Cow::Borrowed("stopped"));

    /// A reason that has no constant.
    pub fn new(reason: impl Into<String>) -> Self {
        Self(Cow::Owned(reason.into()))
    }

    /// The reason in snake case.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
