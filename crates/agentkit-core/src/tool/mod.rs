//! Tools: what a model can call.

pub(crate) mod clock;
pub(crate) mod context;
pub(crate) mod function;
pub mod hook;
pub(crate) mod scope;
pub(crate) mod set;

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use serde_json::Value;

use crate::data::{
    approval::Decision, block::Block, definition::ToolDefinition, error, error::Error,
    error::ErrorKind, preview::Preview,
};
use crate::tool::context::ToolContext;

/// Something that a model can call. For a closure, use [`FunctionTool`](crate::FunctionTool).
///
/// ```
/// use agentkit_core::{Tool, ToolContext, ToolDefinition, ToolError, ToolOutput, Value, async_trait, json};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// struct Length;
///
/// #[async_trait]
/// impl Tool for Length {
///     fn definition(&self) -> ToolDefinition {
///         let schema = json!({"type": "object", "properties": {"text": {"type": "string"}}});
///         ToolDefinition::new("length", "Counts the characters of a text.", schema).read_only()
///     }
///
///     async fn call(&self, input: Value, _: ToolContext) -> Result<ToolOutput, ToolError> {
///         let text = input["text"].as_str().ok_or("Give the text as a string in `text`.")?;
///         Ok(text.chars().count().to_string().into())
///     }
/// }
///
/// assert_eq!(Length.call(json!({"text": "née"}), ToolContext::default()).await?, "3".into());
/// # Ok(()) }
/// ```
#[async_trait]
pub trait Tool: Send + Sync + 'static {
    /// How the tool is shown to the model. An agent asks once, when it is built.
    fn definition(&self) -> ToolDefinition;

    /// Rewrites input that is nearly right and has only one meaning, such as a parameter under
    /// another name. The loop calls this first, so approvers judge the input that will run.
    /// A tool that wraps another should forward it.
    fn correct_input(&self, input: &mut Value) {
        let _ = input;
    }

    /// Says what a call with this input would do, and changes nothing. It is asked for the call's
    /// [`ToolStart`](crate::Event::ToolStart) event, and by an [approver](crate::ApprovalRequest::preview).
    /// A tool that wraps another should forward it.
    async fn describe_call(&self, input: &Value, context: &ToolContext) -> Option<Preview> {
        let _ = (input, context);
        None
    }

    /// Runs one call. `input` is a JSON object, which the tool must check itself.
    ///
    /// When the turn is cancelled or the call times out, the future is dropped. It runs on the
    /// task that reads the turn's events, so blocking work belongs in `spawn_blocking`.
    ///
    /// # Errors
    /// An error or a panic becomes an error result that the model reads, so say how to correct
    /// the call. Only [`ToolError::fatal`] ends the turn.
    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput, ToolError>;
}

macro_rules! forward_tool {
    ($($header:tt)*) => {
        #[async_trait]
        $($header)* {
            fn definition(&self) -> ToolDefinition {
                (**self).definition()
            }

            fn correct_input(&self, input: &mut Value) {
                (**self).correct_input(input);
            }

            async fn describe_call(&self, input: &Value, context: &ToolContext) -> Option<Preview> {
                (**self).describe_call(input, context).await
            }

            async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput, ToolError> {
                (**self).call(input, context).await
            }
        }
    };
}

forward_tool!(impl<T: Tool + ?Sized> Tool for Arc<T>);
// A blanket `Box<T>` could collide with an implementation that a user has written.
forward_tool!(impl Tool for Box<dyn Tool>);

/// What a tool returns. Make one with `into()` from text, a JSON value, [`Json`], `()`, a
/// block or blocks.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolOutput {
    /// Text, image and document blocks.
    pub content: Vec<Block>,
    /// Whether the content only says why a value could not be serialised.
    pub(crate) is_error: bool,
}

impl From<Vec<Block>> for ToolOutput {
    fn from(content: Vec<Block>) -> Self {
        Self { content, is_error: false }
    }
}

impl From<Block> for ToolOutput {
    fn from(block: Block) -> Self {
        vec![block].into()
    }
}

impl From<String> for ToolOutput {
    fn from(text: String) -> Self {
        Block::text(text).into()
    }
}

impl From<&str> for ToolOutput {
    fn from(text: &str) -> Self {
        Block::text(text).into()
    }
}

impl From<Value> for ToolOutput {
    fn from(json: Value) -> Self {
        json.to_string().into()
    }
}

/// For a tool that has nothing to say. The model reads `Done.`
impl From<()> for ToolOutput {
    fn from((): ()) -> Self {
        "Done.".into()
    }
}

/// Lets a tool return any value that can be serialised: `Ok(Json(order))`. The model reads it as
/// JSON text, or gets an error result if it cannot be serialised.
#[derive(Clone, Debug)]
pub struct Json<T>(pub T);

impl<T: serde::Serialize> From<Json<T>> for ToolOutput {
    fn from(Json(value): Json<T>) -> Self {
        serde_json::to_string(&value).map(Self::from).unwrap_or_else(|fault| {
            let text = format!("The tool ran, but its result cannot be written as JSON: {fault}");
            Self { is_error: true, ..text.into() }
        })
    }
}

/// A tool's failure. `?` makes one from any error, `anyhow`'s included.
#[derive(Clone, Debug)]
pub struct ToolError {
    pub(crate) message: String,
    /// The kind of error that ends the turn.
    pub(crate) fatal: Option<ErrorKind>,
    pub(crate) is_public: bool,
}

impl ToolError {
    /// A failure that the model reads and can recover from.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), fatal: None, is_public: false }
    }

    /// As [`new`](Self::new), for a message that a chat's user may see too. Any other failure reaches
    /// a browser as a fixed sentence, since it can hold an address or a password.
    pub fn public(message: impl Into<String>) -> Self {
        Self { is_public: true, ..Self::new(message) }
    }

    /// A failure that ends the turn with [`ErrorKind::Tool`].
    pub fn fatal(message: impl Into<String>) -> Self {
        Self { fatal: Some(ErrorKind::Tool), ..Self::new(message) }
    }

    /// What went wrong.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Whether it ends the turn.
    pub fn is_fatal(&self) -> bool {
        self.fatal.is_some()
    }
}

impl fmt::Display for ToolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// This conversion is why `ToolError` cannot itself implement `std::error::Error`.
impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for ToolError {
    fn from(cause: E) -> Self {
        Self::new(error::chain(&*cause.into()))
    }
}

/// Lets `tool.call(..).await?` work in a function that returns agentkit's [`Error`].
impl From<ToolError> for Error {
    fn from(failure: ToolError) -> Self {
        Self::new(failure.fatal.unwrap_or(ErrorKind::Tool), failure.message)
    }
}

#[cfg(feature = "anyhow")]
impl From<ToolError> for anyhow::Error {
    fn from(failure: ToolError) -> Self {
        Error::from(failure).into()
    }
}

/// A decision and results, each with the id of the question that it answers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Answers {
    pub(crate) decision: Option<(String, Decision)>,
    pub(crate) results: Vec<(String, Result<ToolOutput, ToolError>)>,
}
