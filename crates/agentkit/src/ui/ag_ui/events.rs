//! Writes the messages of one agent as AG-UI events: the turn's own agent, or a sub-agent.

use super::thread::{Thread, content};
use crate::ui::{citation::Cited, sse::without_nulls};
use crate::{BlockKind, Message, ToolResult, ToolUse, Value, json};

/// The events of a run that have not been sent, and the messages that all its events make.
#[derive(Default)]
pub(super) struct Events {
    pub(super) unsent: Vec<Value>,
    pub(super) thread: Thread,
    /// Makes the ids of this run's messages unlike those of any other run.
    pub(super) id_prefix: String,
    /// The calls whose results came with the request.
    pub(super) answered_by_client: Vec<String>,
    id_count: usize,
}

impl Events {
    pub(super) fn push(&mut self, event: Value) {
        let event = without_nulls(event);
        self.thread.apply(&event);
        self.unsent.push(event);
    }

    pub(super) fn push_snapshot(&mut self) {
        self.unsent.push(json!({"type": "MESSAGES_SNAPSHOT", "messages": self.thread.messages()}));
    }

    fn new_id(&mut self) -> String {
        self.id_count += 1;
        format!("{}-{}", self.id_prefix, self.id_count)
    }
}

/// What one agent has open. A reply is one assistant message, with its reasoning in others.
#[derive(Default)]
pub(super) struct Writer {
    /// The `subagentRunId` of its events.
    pub(super) sub_agent: Option<String>,
    reply: Option<String>,
    is_text_open: bool,
    /// What the open text cites.
    sources: Vec<Value>,
    open_reasoning: Option<String>,
    /// The id of the call whose input is being written, and that input so far.
    streamed_call: Option<(String, String)>,
    /// The ids of the messages of the current model call.
    messages_of_step: Vec<String>,
}

impl Writer {
    pub(super) fn for_sub_agent(run_id: String) -> Self {
        Self { sub_agent: Some(run_id), ..Self::default() }
    }

    pub(super) fn push(&self, mut event: Value, out: &mut Events) {
        event["subagentRunId"] = json!(self.sub_agent);
        out.push(event);
    }

    pub(super) fn begin_step(&mut self, out: &mut Events) {
        self.close(out);
        (self.reply, self.messages_of_step) = (None, Vec::new());
    }

    fn new_message(&mut self, out: &mut Events) -> String {
        let id = out.new_id();
        self.messages_of_step.push(id.clone());
        id
    }

    fn reply(&mut self, out: &mut Events) -> String {
        self.close_reasoning(out);
        let id = self.reply.take().unwrap_or_else(|| self.new_message(out));
        self.reply.insert(id).clone()
    }

    pub(super) fn text(&mut self, delta: &str, out: &mut Events) {
        let id = self.reply(out);
        if !std::mem::replace(&mut self.is_text_open, true) {
            self.push(
                json!({"type": "TEXT_MESSAGE_START", "messageId": id, "role": "assistant"}),
                out,
            );
        }
        self.push(json!({"type": "TEXT_MESSAGE_CONTENT", "messageId": id, "delta": delta}), out);
    }

    pub(super) fn reasoning(&mut self, delta: &str, out: &mut Events) {
        if self.open_reasoning.is_none() {
            let id = self.new_message(out);
            self.push(json!({"type": "REASONING_START", "messageId": id}), out);
            self.push(
                json!({"type": "REASONING_MESSAGE_START", "messageId": id, "role": "reasoning"}),
                out,
            );
            self.open_reasoning = Some(id);
        }
        let id = &self.open_reasoning;
        self.push(
            json!({"type": "REASONING_MESSAGE_CONTENT", "messageId": id, "delta": delta}),
            out,
        );
    }

    pub(super) fn cite(&mut self, cited: &[Cited]) {
        let source = |Cited { source, spans }: &Cited| {
            without_nulls(
                json!({"title": source.title, "url": source.url, "id": source.id, "spans": spans}),
            )
        };
        self.sources = cited.iter().map(source).collect();
    }

    /// Writes the reasoning and the text of a reply that had no deltas.
    pub(super) fn show_if_withheld(&mut self, reply: &Message, out: &mut Events) {
        if !self.messages_of_step.is_empty() {
            return;
        }
        for block in &reply.content {
            match &block.kind {
                BlockKind::Text { text, .. } if !text.is_empty() => self.text(text, out),
                BlockKind::Thinking { thinking, .. } if !thinking.is_empty() => {
                    self.reasoning(thinking, out);
                }
                _ => {}
            }
        }
    }

    fn begin_call(&mut self, call: &str, name: &str, out: &mut Events) {
        let reply = self.reply(out);
        let start = json!({
            "type": "TOOL_CALL_START", "toolCallId": call, "toolCallName": name,
            "parentMessageId": reply,
        });
        self.push(start, out);
    }

    fn arguments(&self, call: &str, delta: &str, out: &mut Events) {
        if !delta.is_empty() {
            self.push(json!({"type": "TOOL_CALL_ARGS", "toolCallId": call, "delta": delta}), out);
        }
    }

    pub(super) fn call_delta(&mut self, call: &str, name: &str, delta: &str, out: &mut Events) {
        if self.streamed_call.is_none() {
            self.begin_call(call, name, out);
        }
        self.streamed_call.get_or_insert_with(|| (call.into(), String::new())).1.push_str(delta);
        self.arguments(call, delta, out);
    }

    pub(super) fn call(&mut self, call: &str, tool_use: &ToolUse, out: &mut Events) {
        let streamed = self.streamed_call.take_if(|(id, _)| id == call).map(|(_, sent)| sent);
        if streamed.is_none() {
            self.begin_call(call, &tool_use.name, out);
        }
        // A client parses the arguments, so a call with none gets `{}`.
        let whole = if tool_use.arguments.is_empty() { "{}" } else { &tool_use.arguments };
        let rest = whole.strip_prefix(streamed.as_deref().unwrap_or_default());
        self.arguments(call, rest.unwrap_or_default(), out);
        self.push(json!({"type": "TOOL_CALL_END", "toolCallId": call}), out);
    }

    pub(super) fn result(&self, call: &str, result: &ToolResult, out: &mut Events) {
        // The client already has the result of a call that it ran itself.
        if out.answered_by_client.iter().any(|answered| answered == call) {
            return;
        }
        let status = if result.is_denied() { "denied" } else { "error" };
        let event = json!({
            "type": "TOOL_CALL_RESULT", "messageId": out.new_id(), "toolCallId": call,
            "role": "tool", "content": content(&result.content),
            "metadata": result.is_error.then(|| json!({"status": status})),
        });
        self.push(event, out);
    }

    pub(super) fn input(&mut self, message: &Message, out: &mut Events) {
        self.close(out);
        let id = out.new_id();
        self.push(json!({"type": "TEXT_MESSAGE_START", "messageId": id, "role": "user"}), out);
        self.push(
            json!({"type": "TEXT_MESSAGE_CONTENT", "messageId": id, "delta": message.text()}),
            out,
        );
        self.push(json!({"type": "TEXT_MESSAGE_END", "messageId": id}), out);
    }

    /// Takes back the messages of the current model call.
    pub(super) fn discard(&mut self, out: &mut Events) {
        self.close(out);
        if !self.messages_of_step.is_empty() {
            out.thread.discard(&self.messages_of_step);
            out.push_snapshot();
        }
        self.begin_step(out);
    }

    pub(super) fn close(&mut self, out: &mut Events) {
        self.close_reasoning(out);
        let sources = std::mem::take(&mut self.sources);
        if std::mem::take(&mut self.is_text_open) {
            let metadata = (!sources.is_empty()).then(|| json!({"sources": sources}));
            self.push(
                json!({"type": "TEXT_MESSAGE_END", "messageId": self.reply, "metadata": metadata}),
                out,
            );
        }
        if let Some((call, _)) = self.streamed_call.take() {
            self.push(json!({"type": "TOOL_CALL_END", "toolCallId": call}), out);
        }
    }

    fn close_reasoning(&mut self, out: &mut Events) {
        if let Some(id) = self.open_reasoning.take() {
            self.push(json!({"type": "REASONING_MESSAGE_END", "messageId": id}), out);
            self.push(json!({"type": "REASONING_END", "messageId": id}), out);
        }
    }
}
