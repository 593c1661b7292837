//! Tools made of closures.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use serde_json::Value;

use super::{Tool, ToolError, ToolOutput, context::ToolContext};
use crate::data::definition::ToolDefinition;

type Handler =
    dyn Fn(Value, ToolContext) -> BoxFuture<'static, Result<ToolOutput, ToolError>> + Send + Sync;

/// A [`Tool`] made of an async closure.
///
/// ```
/// use agentkit_core::{FunctionTool, json};
///
/// let schema = json!({"type": "object", "properties": {"text": {"type": "string"}}});
/// let shout = FunctionTool::raw("shout", "Writes text in capitals.", schema, |input, _| async move {
///     Ok(input["text"].as_str().ok_or("`text` must be a string")?.to_uppercase())
/// })
/// .read_only();
/// ```
#[derive(Clone)]
#[must_use]
pub struct FunctionTool {
    definition: ToolDefinition,
    handler: Arc<Handler>,
}

impl FunctionTool {
    /// A tool whose input is a Rust type. The schema comes from the type and its doc comments,
    /// and input that does not fit goes back to the model with the field at fault.
    #[cfg(feature = "schemars")]
    pub fn typed<I, O, F>(
        name: impl Into<String>,
        description: impl Into<String>,
        handler: impl Fn(I, ToolContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        I: serde::de::DeserializeOwned + schemars::JsonSchema,
        O: Into<ToolOutput>,
        F: Future<Output = Result<O, ToolError>> + Send + 'static,
    {
        let schema = crate::schema::of::<I>();
        // A schema that the checker cannot compile still has its type to check the input.
        let checker = crate::schema::Checker::new(&schema).ok();
        Self::raw(name, description, schema, move |input, context| {
            let checked = checker.as_ref().map_or(Ok(()), |checker| checker.check(&input));
            let parsed = crate::schema::deserialize(&input).and_then(|i| checked.map(|()| i));
            let call = parsed.map(|input| handler(input, context)).map_err(|fault| {
                ToolError::new(format!("Invalid input: {fault}. Correct it and call again."))
            });
            async { call?.await }
        })
    }

    /// A tool with a schema given at run time. The handler gets the model's JSON object unchecked.
    pub fn raw<O, F>(
        name: impl Into<String>,
        description: impl Into<String>,
        input_schema: Value,
        handler: impl Fn(Value, ToolContext) -> F + Send + Sync + 'static,
    ) -> Self
    where
        O: Into<ToolOutput>,
        F: Future<Output = Result<O, ToolError>> + Send + 'static,
    {
        Self {
            definition: ToolDefinition::new(name, description, input_schema),
            handler: Arc::new(move |input, context| {
                handler(input, context).map_ok(|output| output.into()).boxed()
            }),
        }
    }

    /// A tool that your client runs, such as a browser. Each call is
    /// [deferred to the user](ToolContext::defer_to_user) with its input as the payload, and you
    /// supply the result when the client has it.
    pub fn client(
        name: impl Into<String>,
        description: impl Into<String>,
        input_schema: Value,
    ) -> Self {
        Self::raw(name, description, input_schema, |input, context| {
            std::future::ready(Err::<(), _>(context.defer_to_user(input)))
        })
    }

    /// Marks the tool as free of side effects; see [`ToolDefinition`].
    pub fn read_only(mut self) -> Self {
        self.definition.read_only = true;
        self
    }

    /// Lets a call be made again after a crash. Pass its [key](ToolContext::idempotency_key) on to
    /// whatever has the effect.
    pub fn idempotent(mut self) -> Self {
        self.definition.idempotent = true;
        self
    }

    /// Lets calls run beside their neighbours, although they have side effects.
    pub fn parallel(mut self) -> Self {
        self.definition.parallel = true;
        self
    }

    /// Keeps the tool's results in the model's view when old ones are [cleared](crate::Compaction).
    pub fn keep_results(mut self) -> Self {
        self.definition.keep_results = true;
        self
    }

    /// Asks the provider to hold the model to the schema.
    pub fn strict(mut self) -> Self {
        self.definition.strict = true;
        self
    }

    /// Sets the longest that a call may take, in place of the agent's `tool_timeout`.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.definition.timeout = Some(limit);
        self
    }
}

#[async_trait]
impl Tool for FunctionTool {
    fn definition(&self) -> ToolDefinition {
        self.definition.clone()
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput, ToolError> {
        (self.handler)(input, context).await
    }
}

debug_as!(FunctionTool, |tool, f| f
    .debug_tuple("FunctionTool")
    .field(&tool.definition.name)
    .finish());
