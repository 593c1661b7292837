//! Encodes one answer as the chunks of a UI message stream.

use std::collections::{HashMap, HashSet};

use crate::ui::{
    attachment,
    citation::Cited,
    sse::{SseEncoder, frames, without_nulls},
    update::{Encoder, Progress, Question, Update, input, nested_call_id},
};
use crate::{Block, Event, Preview, StopReason, ToolResult, ToolUse, Usage, Value, json};

/// A question that the client has been asked.
pub(super) struct Asked {
    pub(super) id: String,
    pub(super) call: String,
    pub(super) is_approval: bool,
    /// The tool part with which this request answers it.
    pub(super) answer: Option<Value>,
}

/// Every call is marked `providerExecuted` except while the client has to run it. Otherwise a page
/// would get the server's calls in `onToolCall`, and post again whenever a step has its results.
#[derive(Default)]
pub(super) struct Chunks {
    pub(super) chunks: Vec<Value>,
    pub(super) questions: Vec<Asked>,
    /// The call that waits for someone else's decision.
    pub(super) waiting: Option<Value>,
    pub(super) can_reset_step: bool,
    message_id: String,
    is_in_step: bool,
    has_step_for_sub_agents: bool,
    /// The `text` and `reasoning` parts that have not ended, with their ids. The last one grows.
    open_parts: Vec<(&'static str, String)>,
    part_count: usize,
    /// The id and the tool of the call whose input is being written.
    streamed_call: Option<(String, String)>,
    progress: HashMap<String, Progress>,
    /// The calls whose sub-agent's current reply has come in deltas.
    with_deltas: HashSet<String>,
    is_finished: bool,
}

impl Chunks {
    pub(super) fn new(message_id: String) -> Self {
        let mut chunks = Self { message_id, ..Self::default() };
        chunks.restart();
        chunks
    }

    /// Drops the chunks so far, which the client has from an earlier request.
    pub(super) fn restart(&mut self) {
        self.chunks = vec![json!({"type": "start", "messageId": self.message_id})];
        (self.is_in_step, self.has_step_for_sub_agents, self.waiting) = (false, false, None);
    }

    fn begin_step(&mut self) {
        self.end_step();
        self.chunks.push(json!({"type": "start-step"}));
        self.is_in_step = true;
    }

    fn end_step(&mut self) {
        self.end_reply(false);
        if std::mem::take(&mut self.is_in_step) {
            self.chunks.push(json!({"type": "finish-step"}));
        }
    }

    /// Parts stay open until here, so that those of a failed attempt can still be marked.
    fn end_reply(&mut self, is_discarded: bool) {
        let mark = is_discarded.then(|| json!({"agentkit": {"discarded": true}}));
        for (kind, id) in self.open_parts.drain(..) {
            let end = json!({"type": format!("{kind}-end"), "id": id, "providerMetadata": mark});
            self.chunks.push(without_nulls(end));
        }
        if let Some((call, name)) = self.streamed_call.take() {
            self.chunks.push(without_nulls(json!({
                "type": "tool-input-error", "toolCallId": call, "toolName": name, "input": {},
                "errorText": "The model did not finish this call.",
                "providerExecuted": true, "providerMetadata": mark,
            })));
        }
    }

    fn delta(&mut self, kind: &'static str, text: &str) {
        if self.open_parts.last().is_none_or(|(last, _)| *last != kind) {
            self.part_count += 1;
            let id = self.part_count.to_string();
            self.chunks.push(json!({"type": format!("{kind}-start"), "id": id}));
            self.open_parts.push((kind, id));
        }
        let id = self.open_parts.last().map(|(_, id)| id);
        self.chunks.push(json!({"type": format!("{kind}-delta"), "id": id, "delta": text}));
    }

    fn source(&mut self, Cited { source, spans }: &Cited) {
        self.part_count += 1;
        let is_pdf = spans.iter().any(|span| span.get("page").is_some());
        let mut chunk = match &source.url {
            Some(url) => json!({"type": "source-url", "url": url, "title": source.title}),
            None => json!({
                "type": "source-document", "title": source.title.as_deref().unwrap_or_default(),
                "mediaType": if is_pdf { "application/pdf" } else { "text/plain" },
            }),
        };
        let own = without_nulls(json!({"id": source.id, "spans": spans}));
        chunk["sourceId"] = format!("{}-{}", self.message_id, self.part_count).into();
        chunk["providerMetadata"] = json!({"agentkit": own});
        self.chunks.push(without_nulls(chunk));
    }

    fn call_delta(&mut self, call: &str, name: &str, text: &str) {
        if self.streamed_call.is_none() {
            self.streamed_call = Some((call.into(), name.into()));
            self.chunks.push(json!({
                "type": "tool-input-start", "toolCallId": call, "toolName": name,
                "providerExecuted": true,
            }));
        }
        self.chunks
            .push(json!({"type": "tool-input-delta", "toolCallId": call, "inputTextDelta": text}));
    }

    fn call(&mut self, call: &str, tool_use: &ToolUse, runs_on_server: bool) {
        self.streamed_call.take_if(|(streamed, _)| streamed == call);
        self.chunks.push(json!({
            "type": "tool-input-available", "toolCallId": call, "toolName": tool_use.name,
            "input": input(tool_use), "providerExecuted": runs_on_server,
        }));
    }

    fn start(&mut self, call: &str, tool_use: &ToolUse, preview: Option<&Preview>) {
        // A sub-agent's questions have a step of their own, in which the client would not find
        // the call that goes on with it, and would show that twice.
        let nested = format!("{}/", self.message_id);
        if self.questions.iter().any(|asked| asked.call.starts_with(&nested)) {
            return;
        }
        self.call(call, tool_use, true);
        if let Some((chunk, preview)) = self.chunks.last_mut().zip(preview) {
            chunk["title"] = preview.title.as_str().into();
        }
    }

    fn progress(&mut self, call: &str, more: &str) {
        if let Some(text) = self.progress.entry(call.into()).or_default().push(more) {
            self.chunks.push(json!({
                "type": "tool-output-available", "toolCallId": call, "output": text,
                "preliminary": true, "providerExecuted": true,
            }));
        }
    }

    fn nested(&mut self, call: &str, agent_path: &[String], event: &Event) {
        match event {
            Event::Retry { discard_partial: true, .. }
            | Event::MessageStop { is_rejected: true, .. } => {
                self.progress.remove(call);
                self.with_deltas.remove(call);
            }
            Event::TextDelta { text, .. } => {
                self.progress(call, text);
                self.with_deltas.insert(call.into());
            }
            Event::MessageStop { message, .. } => {
                let was_streamed = self.with_deltas.remove(call);
                if !was_streamed {
                    self.progress(call, &message.text());
                }
            }
            Event::ToolResult { tool_result, .. } => {
                let id = nested_call_id(&self.message_id, agent_path, &tool_result.tool_use_id);
                if self.questions.iter().any(|asked| asked.call == id && asked.answer.is_some()) {
                    self.result(&id, tool_result);
                }
            }
            _ => {}
        }
        let data = json!({"toolCallId": call, "agentPath": agent_path, "event": event});
        self.chunks.push(json!({"type": "data-agent", "data": data, "transient": true}));
    }

    fn result(&mut self, call: &str, result: &ToolResult) {
        self.progress.remove(call);
        let answer = self.forget_question(call).and_then(|asked| asked.answer);
        self.chunks.push(if result.is_denied() {
            json!({"type": "tool-output-denied", "toolCallId": call})
        } else if result.is_error {
            json!({
                "type": "tool-output-error", "toolCallId": call, "errorText": result.text(),
                "providerExecuted": true,
            })
        } else {
            // The client's own output keeps its JSON type, unless a hook has changed it.
            let is_unchanged = |sent: &Value| match sent {
                Value::String(text) => *text == result.text(),
                other => serde_json::from_str(&result.text()).is_ok_and(|v: Value| v == *other),
            };
            let sent = answer.and_then(|part| part.get("output").cloned()).filter(is_unchanged);
            json!({
                "type": "tool-output-available", "toolCallId": call,
                "output": sent.unwrap_or_else(|| output(result)), "providerExecuted": true,
            })
        });
    }

    fn forget_question(&mut self, call: &str) -> Option<Asked> {
        let at = self.questions.iter().position(|asked| asked.call == call)?;
        Some(self.questions.remove(at))
    }

    fn ask(&mut self, Question { id, is_approval, call, tool_use, agent_path, .. }: Question<'_>) {
        // Asking again would run a client's tool twice, or undo a decision that is on its way.
        if self.questions.iter().any(|asked| asked.id == id) {
            return;
        }
        let is_nested = call.is_none();
        let nested_id = || nested_call_id(&self.message_id, agent_path, &tool_use.id);
        let call = call.map_or_else(nested_id, Into::into);
        let is_on_screen = self.forget_question(&call).is_some();
        // A page answers only once the last step has no other open call, and the call that runs
        // the sub-agent is still open.
        if is_nested && !is_on_screen && !self.has_step_for_sub_agents {
            self.begin_step();
            self.has_step_for_sub_agents = true;
        }
        // This is the input that will run, which a hook may have changed.
        self.call(&call, tool_use, is_approval);
        if is_approval {
            self.chunks.push(
                json!({"type": "tool-approval-request", "approvalId": id, "toolCallId": call}),
            );
        }
        self.questions.push(Asked { id: id.into(), call, is_approval, answer: None });
    }

    /// A sub-agent made with `agent_tool` reports no results. Its answered calls are closed here, or
    /// the page would send the same answers for ever.
    fn close_answered_calls(&mut self) {
        for Asked { call, answer, .. } in std::mem::take(&mut self.questions) {
            let Some(part) = answer else { continue };
            let mut chunk = if part["approval"]["approved"] == false {
                json!({"type": "tool-output-denied"})
            } else if let Some(why) = part["errorText"].as_str() {
                json!({"type": "tool-output-error", "errorText": why})
            } else {
                json!({"type": "tool-output-available", "output": part["output"]})
            };
            (chunk["toolCallId"], chunk["providerExecuted"]) = (call.into(), true.into());
            self.chunks.push(chunk);
        }
    }

    fn finish(&mut self, stop_reason: Option<&StopReason>, usage: Usage) {
        self.close_answered_calls();
        self.end_step();
        let reason = match stop_reason.map(StopReason::as_str) {
            None => "tool-calls",
            Some("end_turn" | "stop_sequence") => "stop",
            Some("max_tokens" | "model_context_window_exceeded") => "length",
            Some("refusal") => "content-filter",
            Some(_) => "other",
        };
        let usage = without_nulls(json!({
            "inputTokens": usage.input_tokens,
            "outputTokens": usage.output_tokens,
            "totalTokens": usage.total_tokens,
            "reasoningTokens": usage.reasoning_tokens,
            "cacheReadTokens": usage.cache_read_input_tokens,
            "cacheWriteTokens": usage.cache_creation_input_tokens,
        }));
        let metadata = without_nulls(
            json!({"stopReason": stop_reason, "usage": usage, "waiting": self.waiting}),
        );
        self.chunks
            .push(json!({"type": "finish", "finishReason": reason, "messageMetadata": metadata}));
        self.is_finished = true;
    }
}

impl Encoder for Chunks {
    fn update(&mut self, update: Update<'_>) {
        match update {
            Update::Step => {
                self.begin_step();
                self.has_step_for_sub_agents = false;
            }
            Update::Text(text) => self.delta("text", text),
            Update::Reasoning(text) => self.delta("reasoning", text),
            Update::Sources(cited) => cited.iter().for_each(|cited| self.source(cited)),
            Update::CallDelta { call, name, text } => self.call_delta(call, name, text),
            Update::Call { call, tool_use } => self.call(call, tool_use, true),
            Update::ReplyEnd => self.end_reply(false),
            Update::Discard if self.can_reset_step => {
                (self.open_parts, self.streamed_call) = (Vec::new(), None);
                self.chunks.push(json!({"type": "reset-step"}));
            }
            Update::Discard => {
                self.end_reply(true);
                self.begin_step();
            }
            Update::Start { call, tool_use, preview } => self.start(call, tool_use, preview),
            Update::Progress { call, text } => self.progress(call, text),
            Update::Nested { call, agent_path, event } => self.nested(call, agent_path, event),
            Update::Result { call, result } => self.result(call, result),
            Update::Input(message) => {
                self.chunks.push(json!({"type": "data-input", "data": {"text": message.text()}}));
            }
            Update::Unsent(message) => {
                let data = json!({"text": message.text()});
                self.chunks.push(json!({"type": "data-unsent", "data": data, "transient": true}));
            }
            Update::Question(question) => self.ask(question),
            Update::Waiting(call) => self.waiting = Some(call),
            Update::End { stop_reason, usage } => self.finish(stop_reason, usage),
            Update::Failure(error) => {
                self.end_step();
                self.chunks.push(json!({"type": "error", "errorText": error.message()}));
                self.chunks.push(json!({"type": "finish", "finishReason": "error"}));
                self.is_finished = true;
            }
        }
    }
}

impl SseEncoder for Chunks {
    fn take_frames(&mut self) -> String {
        frames(self.chunks.drain(..)) + if self.is_finished { "data: [DONE]\n\n" } else { "" }
    }
}

/// A JSON object or array as such, other text as a string, and content with media as parts.
fn output(result: &ToolResult) -> Value {
    if result.content.iter().any(|block| block.as_text().is_none()) {
        return result.content.iter().filter_map(part).collect();
    }
    let text = result.text();
    let parsed = serde_json::from_str::<Value>(&text).ok();
    parsed.filter(|value| value.is_object() || value.is_array()).unwrap_or_else(|| text.into())
}

/// A block as a `text` or `file` part.
pub(super) fn part(block: &Block) -> Option<Value> {
    if let Some(text) = block.as_text() {
        return Some(json!({"type": "text", "text": text}));
    }
    let (media_type, url) = attachment::media(block)?;
    Some(json!({"type": "file", "mediaType": media_type, "url": url}))
}
