//! `tracing` spans, with the names of OpenTelemetry's conventions for generative AI.

use serde_json::{Value, json};
use tracing::{Span, field::Empty, info_span};

use crate::data::{
    block::Block, block::BlockKind, error::Error, message::Message, message::StopReason,
    message::ToolResult, message::ToolUse, usage::Usage,
};
#[cfg(feature = "detached")]
use crate::event::Event;
use crate::provider::{ProviderInfo, Reply, Request};
use crate::tool::scope::Scope;

/// Declares the fields that every span has, beside its own.
macro_rules! span {
    (parent: $parent:expr, $name:literal, $scope:expr, $($fields:tt)*) => {
        info_span!(
            target: "agentkit",
            parent: $parent,
            $name,
            gen_ai.operation.name = $name,
            gen_ai.conversation.id = $scope.session_id.as_deref(),
            agentkit.tags = tags($scope),
            "error.type" = Empty,
            otel.status_code = Empty,
            otel.status_description = Empty,
            gen_ai.response.finish_reasons = Empty,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            gen_ai.usage.cache_read.input_tokens = Empty,
            gen_ai.usage.cache_write.input_tokens = Empty,
            gen_ai.usage.cache_creation.input_tokens = Empty,
            gen_ai.usage.reasoning.output_tokens = Empty,
            $($fields)*
        )
    };
}

pub(super) fn turn(scope: &Scope) -> Span {
    let name = scope.agent_path.last().map_or("", String::as_str);
    span!(
        parent: Span::current(), "invoke_agent", scope,
        otel.name = format!("invoke_agent {name}"),
        gen_ai.agent.id = scope.agent_id,
        gen_ai.agent.name = name,
        gen_ai.provider.name = Empty,
        gen_ai.request.model = Empty,
        agentkit.turn.id = Empty,
    )
}

pub(super) fn turn_began(span: &Span, scope: &Scope, provider: &ProviderInfo, model: &str) {
    if span.is_disabled() {
        return;
    }
    span.record("gen_ai.provider.name", provider_name(provider));
    span.record("gen_ai.request.model", model);
    span.record("agentkit.turn.id", signed(scope.turn_id));
    span.record("agentkit.tags", tags(scope));
}

pub(super) fn model_call(
    parent: &Span,
    scope: &Scope,
    content: bool,
    provider: &ProviderInfo,
    request: &Request,
) -> Span {
    let instructions = || request.instructions.as_deref().map(|text| part(&Block::text(text)));
    span!(
        parent: parent, "chat", scope,
        otel.name = format!("chat {}", request.model),
        otel.kind = "client",
        gen_ai.provider.name = provider_name(provider),
        gen_ai.request.model = request.model,
        gen_ai.request.max_tokens = request.options.max_tokens.map(i64::from),
        gen_ai.request.temperature = request.options.temperature,
        gen_ai.output.type = request.output.as_ref().map(|_| "json"),
        gen_ai.system_instructions = content.then(instructions).flatten().map(|p| json!([p]).to_string()),
        gen_ai.input.messages = content.then(|| messages(request)),
        gen_ai.output.messages = Empty,
        gen_ai.response.model = Empty,
        gen_ai.response.id = Empty,
        agentkit.cache_miss = Empty,
    )
}

/// `asked` is the model of the last attempt, which stands in if the server names none.
pub(super) fn replied(span: &Span, content: bool, asked: &str, reply: &Reply) {
    span.record("gen_ai.response.model", reply.model.as_deref().unwrap_or(asked));
    span.record("gen_ai.response.id", reply.id.as_deref());
    if content && !span.is_disabled() {
        let mut output = message(&reply.message);
        output["finish_reason"] = reply.stop_reason.as_str().into();
        span.record("gen_ai.output.messages", json!([output]).to_string());
    }
}

pub(super) fn tool_call(parent: &Span, scope: &Scope, content: bool, call: &ToolUse) -> Span {
    span!(
        parent: parent, "execute_tool", scope,
        otel.name = format!("execute_tool {}", call.name),
        gen_ai.tool.name = call.name,
        gen_ai.tool.type = "function",
        gen_ai.tool.call.id = call.id,
        gen_ai.tool.call.arguments = content.then_some(&call.arguments),
        gen_ai.tool.call.result = Empty,
    )
}

pub(super) fn tool_returned(span: &Span, content: bool, result: &ToolResult) {
    if content {
        span.record("gen_ai.tool.call.result", &*result.text());
    }
}

pub(super) fn ended(
    span: &Span,
    content: bool,
    usage: Usage,
    stop_reason: Option<&StopReason>,
    error: Option<&Error>,
) {
    if span.is_disabled() {
        return;
    }
    for (field, count) in [
        ("gen_ai.usage.input_tokens", usage.input_tokens),
        ("gen_ai.usage.output_tokens", usage.output_tokens),
        ("gen_ai.usage.cache_read.input_tokens", usage.cache_read_input_tokens),
        ("gen_ai.usage.cache_write.input_tokens", usage.cache_creation_input_tokens),
        // This is the older name of the same count, which existing dashboards read.
        ("gen_ai.usage.cache_creation.input_tokens", usage.cache_creation_input_tokens),
        ("gen_ai.usage.reasoning.output_tokens", usage.reasoning_tokens),
    ] {
        span.record(field, count.map(signed));
    }
    span.record("gen_ai.response.finish_reasons", stop_reason.map(|why| json!([why]).to_string()));
    if let Some(error) = error {
        span.record("error.type", error.kind().as_str());
        span.record("otel.status_code", "ERROR");
        // A server's or a tool's message can quote the content.
        if content {
            span.record("otel.status_description", error.message());
        }
    }
}

fn provider_name(provider: &ProviderInfo) -> &str {
    provider.span_name.as_ref().unwrap_or(&provider.name)
}

/// The tags as one JSON object, since a span's field names are fixed when it is compiled.
fn tags(scope: &Scope) -> Option<String> {
    (!scope.tags.is_empty()).then(|| json!(scope.tags).to_string())
}

/// Makes a count signed. OpenTelemetry has no unsigned integer, and would record a string.
fn signed(count: u64) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}

fn messages(request: &Request) -> String {
    Value::from_iter(request.messages.iter().map(|each| message(each))).to_string()
}

fn message(message: &Message) -> Value {
    let role =
        if message.tool_results().next().is_some() { json!("tool") } else { json!(message.role) };
    json!({"role": role, "parts": Value::from_iter(message.content.iter().map(part))})
}

fn part(block: &Block) -> Value {
    match &block.kind {
        BlockKind::Text { text } => json!({"type": "text", "content": text}),
        BlockKind::Thinking { thinking } => json!({"type": "reasoning", "content": thinking}),
        BlockKind::ToolUse { tool_use: call }
        | BlockKind::ServerToolUse { server_tool_use: call } => {
            json!({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.shown_input()})
        }
        BlockKind::ToolResult { tool_result: result } => {
            json!({"type": "tool_call_response", "id": result.tool_use_id, "response": result.text()})
        }
        BlockKind::Image { .. } => json!({"type": "image"}),
        BlockKind::Document { .. } => json!({"type": "document"}),
        BlockKind::RedactedThinking | BlockKind::Opaque => json!({"type": "opaque"}),
    }
}

/// Logs the cause, if this item of a turn's stream is a failure.
#[cfg(feature = "detached")]
pub(crate) fn log_failure(session_id: &str, item: Result<&Event, &Error>) {
    /// The most of a tool's error that is logged.
    const MAX_LOGGED_BYTES: usize = 2000;
    match item {
        Err(error) => tracing::error!(target: "agentkit", session_id, ?error, "a turn failed"),
        Ok(Event::Retry { error, .. }) => {
            tracing::warn!(target: "agentkit", session_id, ?error, "a model call is tried again");
        }
        Ok(Event::ToolResult { tool_result: result, .. })
            if result.is_error && !result.is_denied() =>
        {
            let (tool, text) = (result.name.as_str(), result.text());
            let error = crate::util::text::start(&text, MAX_LOGGED_BYTES);
            tracing::warn!(target: "agentkit", session_id, tool, error, "a tool call failed");
        }
        Ok(Event::Nested { event, .. }) => log_failure(session_id, Ok(event)),
        Ok(_) => {}
    }
}
