//! Encodes a run: its start and end, its sub-agents, and the questions that it ends with.

use std::collections::HashMap;

use super::events::{Events, Writer};
use super::thread::content;
use crate::ui::{
    citation::cited_by,
    conversation::{Conversation, turn_name},
    sse::{SseEncoder, frames, without_nulls},
    update::{Encoder, Question, Translator, Update, input, nested_call_id},
};
use crate::{Event, Outcome, StopReason, ToolResult, Usage, Value, json};

struct SubAgent {
    /// The turn's own call that runs it, or that runs one of its ancestors.
    call: String,
    path: Vec<String>,
    writer: Writer,
}

pub(super) struct Run {
    pub(super) out: Events,
    /// The ids of the calls that wait for the client's results.
    pub(super) waiting_calls: Vec<String>,
    interrupts: Vec<Value>,
    /// The call that waits for someone else's decision or result.
    waiting: Option<Value>,
    thread_id: String,
    run_id: String,
    turn_name: String,
    writer: Writer,
    sub_agents: Vec<SubAgent>,
    /// How many sub-agents this run has started under each id, which may not be used twice.
    sub_agent_ids: HashMap<String, usize>,
}

/// An interrupt's id names its turn, by which a repeated answer is told from a made-up one.
pub(super) fn interrupt_id(turn_name: &str, approval_id: &str) -> String {
    format!("{turn_name}:{approval_id}")
}

impl Run {
    pub(super) fn new(thread_id: &str, run_id: &str) -> Self {
        let mut run = Self {
            out: Events::default(),
            waiting_calls: Vec::new(),
            interrupts: Vec::new(),
            waiting: None,
            thread_id: thread_id.into(),
            run_id: run_id.into(),
            turn_name: String::new(),
            writer: Writer::default(),
            sub_agents: Vec::new(),
            sub_agent_ids: HashMap::new(),
        };
        run.out.push(json!({
            "type": "RUN_STARTED", "threadId": thread_id, "runId": run_id, "protocolVersion": "1.0",
        }));
        run
    }

    pub(super) fn set_turn(&mut self, turn_id: u64) {
        self.turn_name = turn_name(turn_id);
        self.out.id_prefix = format!("{}-{}", self.turn_name, self.run_id);
    }

    /// A whole run that only brings the client up to date: the history, and the open questions.
    pub(super) fn snapshot(mut self, conversation: &Conversation) -> Self {
        let mut translator = Translator::default();
        for turn in conversation.turns.iter().chain(&conversation.unstarted()) {
            let mut stored = Self::new(&self.thread_id, &self.run_id);
            (stored.turn_name, stored.out.id_prefix) = (turn.name.clone(), turn.name.clone());
            conversation.replay_with_unread(turn, &mut translator, &mut stored);
            let content = content(&turn.prompt.content);
            self.out.thread.push(json!({"id": turn.label.id, "role": "user", "content": content}));
            self.out.thread.append(stored.out.thread);
            (self.interrupts, self.waiting_calls) = (stored.interrupts, stored.waiting_calls);
            self.waiting = stored.waiting;
        }
        self.out.push_snapshot();
        self.finish(None, None);
        self
    }

    /// The newest call that a sub-agent made under this id of its model's, preferring an open one.
    pub(super) fn nested_call(&self, agent_path: &[String], models_id: &str) -> Option<String> {
        let (base, thread) =
            (nested_call_id(&self.turn_name, agent_path, models_id), &self.out.thread);
        let calls = thread.calls_like(&base);
        calls.iter().rfind(|call| thread.result_of(call).is_none()).or(calls.last()).cloned()
    }

    /// The position of the sub-agent, which is started if this is its first event.
    fn sub_agent(&mut self, call: &str, path: &[String]) -> usize {
        let find = |agents: &[SubAgent], path: &[String]| {
            agents.iter().position(|agent| agent.call == call && agent.path == path)
        };
        if let Some(at) = find(&self.sub_agents, path) {
            return at;
        }
        let base = format!("{call}/{}", path.join("/"));
        let uses = self.sub_agent_ids.entry(base.clone()).or_default();
        let id = if *uses == 0 { base } else { format!("{base}~{uses}") };
        *uses += 1;
        let (name, callers) = path.split_last().unzip();
        let parent = find(&self.sub_agents, callers.unwrap_or_default());
        let parent = parent.and_then(|at| self.sub_agents[at].writer.sub_agent.clone());
        self.out.push(json!({
            "type": "SUBAGENT_STARTED", "subagentRunId": id, "name": name,
            "parentToolCallId": parent.is_none().then_some(call), "parentSubagentRunId": parent,
        }));
        let writer = Writer::for_sub_agent(id);
        self.sub_agents.push(SubAgent { call: call.into(), path: path.into(), writer });
        self.sub_agents.len() - 1
    }

    fn nested(&mut self, call: &str, path: &[String], event: &Event) {
        let at = self.sub_agent(call, path);
        let answered = match event {
            Event::ToolResult { tool_result, .. } => {
                self.nested_call(path, &tool_result.tool_use_id)
            }
            _ => None,
        };
        let (writer, out) = (&mut self.sub_agents[at].writer, &mut self.out);
        match event {
            Event::MessageStart { .. } => writer.begin_step(out),
            Event::TextDelta { text, .. } if !text.is_empty() => writer.text(text, out),
            Event::ThinkingDelta { text, .. } if !text.is_empty() => writer.reasoning(text, out),
            Event::ToolResult { tool_result, .. } if let Some(call) = answered => {
                writer.result(&call, tool_result, out);
            }
            Event::MessageStop { is_rejected: true, .. }
            | Event::Retry { discard_partial: true, .. } => writer.discard(out),
            Event::MessageStop { message, .. } => {
                writer.show_if_withheld(message, out);
                writer.cite(&cited_by(message));
                for tool_use in message.tool_uses() {
                    let base = nested_call_id(&self.turn_name, path, &tool_use.id);
                    let id = match out.thread.calls_like(&base).len() {
                        0 => base,
                        uses => format!("{base}~{uses}"),
                    };
                    writer.call(&id, tool_use, out);
                }
                writer.close(out);
            }
            Event::TurnEnd { outcome, .. } => {
                let kind = if *outcome == Outcome::Suspended { "suspended" } else { "success" };
                writer.close(out);
                writer.push(json!({"type": "SUBAGENT_FINISHED", "outcome": {"type": kind}}), out);
                self.sub_agents.remove(at);
            }
            _ => {}
        }
    }

    /// A sub-agent that fails has no last event of its own.
    fn fail_sub_agents(&mut self, call: Option<&str>) {
        let is_over = |agent: &mut SubAgent| call.is_none_or(|call| agent.call == call);
        let failed: Vec<_> = self.sub_agents.extract_if(.., is_over).collect();
        for SubAgent { mut writer, .. } in failed.into_iter().rev() {
            writer.close(&mut self.out);
            let error = json!({"type": "SUBAGENT_ERROR", "message": "The agent did not finish."});
            writer.push(error, &mut self.out);
        }
    }

    fn result(&mut self, call: &str, result: &ToolResult) {
        self.fail_sub_agents(Some(call));
        self.writer.result(call, result, &mut self.out);
    }

    fn ask(&mut self, Question { id, is_approval, call, tool_use, agent_path, .. }: Question<'_>) {
        let shown = call.map(Into::into).or_else(|| self.nested_call(agent_path, &tool_use.id));
        // Neither the history nor a sub-agent made with `agent_tool` shows a sub-agent's calls.
        let call = shown.unwrap_or_else(|| {
            let call = nested_call_id(&self.turn_name, agent_path, &tool_use.id);
            self.writer.call(&call, tool_use, &mut self.out);
            call
        });
        if !is_approval {
            return self.waiting_calls.push(call);
        }
        let answer = json!({
            "approved": {"type": "boolean"}, "reason": {"type": "string"},
            "editedArgs": {"type": "object"},
        });
        self.interrupts.push(json!({
            "id": interrupt_id(&self.turn_name, id), "reason": "tool_call", "toolCallId": call,
            "message": format!("Allow the agent to run {}?", tool_use.name),
            "responseSchema": {"type": "object", "properties": answer, "required": ["approved"]},
            // This is the input that will run, which a hook may have changed.
            "metadata": {"toolName": tool_use.name, "input": input(tool_use)},
        }));
    }

    fn finish(&mut self, stop_reason: Option<&StopReason>, usage: Option<Usage>) {
        self.fail_sub_agents(None);
        self.writer.close(&mut self.out);
        let outcome = if stop_reason == Some(&StopReason::CANCELLED) {
            json!({"type": "cancelled"})
        } else if !self.interrupts.is_empty() {
            json!({"type": "interrupt", "interrupts": self.interrupts})
        } else if !self.waiting_calls.is_empty() {
            json!({"type": "success", "pendingToolCallIds": self.waiting_calls})
        } else {
            json!({"type": "success"})
        };
        let usage = usage.map(|usage| {
            [without_nulls(json!({
                "inputTokens": usage.input_tokens,
                "outputTokens": usage.output_tokens,
                "totalTokens": usage.total_tokens,
                "reasoningTokens": usage.reasoning_tokens,
                "cachedInputTokens": usage.cache_read_input_tokens,
                "cacheWriteInputTokens": usage.cache_creation_input_tokens,
            }))]
        });
        let metadata = without_nulls(json!({"stopReason": stop_reason, "waiting": self.waiting}));
        self.out.push(json!({
            "type": "RUN_FINISHED", "threadId": self.thread_id, "runId": self.run_id,
            "outcome": outcome, "usage": usage,
            "metadata": (metadata != json!({})).then_some(metadata),
        }));
    }
}

impl Encoder for Run {
    fn update(&mut self, update: Update<'_>) {
        let (writer, out) = (&mut self.writer, &mut self.out);
        match update {
            Update::Step => writer.begin_step(out),
            Update::Text(text) => writer.text(text, out),
            Update::Reasoning(text) => writer.reasoning(text, out),
            Update::Sources(cited) => writer.cite(cited),
            Update::CallDelta { call, name, text } => writer.call_delta(call, name, text, out),
            Update::Call { call, tool_use } => writer.call(call, tool_use, out),
            Update::ReplyEnd => writer.close(out),
            Update::Discard => writer.discard(out),
            Update::Start { call, tool_use, preview } => {
                let (title, kind) = preview.map(|preview| (&preview.title, preview.kind)).unzip();
                let value = json!({"toolCallId": call, "input": input(tool_use), "title": title, "kind": kind});
                out.push(
                    json!({"type": "CUSTOM", "name": "tool_start", "value": without_nulls(value)}),
                );
            }
            Update::Progress { call, text } => {
                let value = json!({"toolCallId": call, "text": text});
                out.push(json!({"type": "CUSTOM", "name": "tool_progress", "value": value}));
            }
            Update::Nested { call, agent_path, event } => self.nested(call, agent_path, event),
            Update::Result { call, result } => self.result(call, result),
            Update::Input(message) => writer.input(message, out),
            Update::Unsent(message) => {
                let value = json!({"text": message.text()});
                out.push(json!({"type": "CUSTOM", "name": "unsent", "value": value}));
            }
            Update::Question(question) => self.ask(question),
            Update::Waiting(call) => self.waiting = Some(call),
            Update::End { stop_reason, usage } => self.finish(stop_reason, Some(usage)),
            Update::Failure(error) => {
                writer.close(out);
                self.fail_sub_agents(None);
                let (message, code) = (error.message(), error.kind());
                self.out.push(json!({"type": "RUN_ERROR", "message": message, "code": code}));
            }
        }
    }
}

impl SseEncoder for Run {
    fn take_frames(&mut self) -> String {
        frames(self.out.unsent.drain(..))
    }
}
