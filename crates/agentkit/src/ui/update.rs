//! Turns live events and stored messages into one series of updates, which each protocol encodes.
//! A reloaded chat therefore looks like the one that was streamed.

use std::{collections::HashMap, sync::Arc};

use super::citation::{Cited, cited_by};
use crate::{
    BlockKind, Error, Event, Message, Outcome, PendingTurn, Preview, Role, StopReason, ToolResult,
    ToolUse, Usage, Value, json,
};

/// The most of a running call's progress that is shown. Beyond it the older half is dropped.
const MAX_PROGRESS_BYTES: usize = 64 << 10;

/// A change to the answer on the screen. Each `call` is an id that is unique in the conversation.
pub(super) enum Update<'a> {
    /// A model call begins.
    Step,
    Text(&'a str),
    Reasoning(&'a str),
    /// What the text of this step cites.
    Sources(&'a [Cited]),
    CallDelta {
        call: &'a str,
        name: &'a str,
        text: &'a str,
    },
    Call {
        call: &'a str,
        tool_use: &'a ToolUse,
    },
    /// The model's reply is whole.
    ReplyEnd,
    /// What the step has shown came from a failed attempt, or was rejected.
    Discard,
    /// A call has begun, with this input.
    Start {
        call: &'a str,
        tool_use: &'a ToolUse,
        preview: Option<&'a Preview>,
    },
    Progress {
        call: &'a str,
        text: &'a str,
    },
    Nested {
        call: &'a str,
        agent_path: &'a [String],
        event: &'a Event,
    },
    Result {
        call: &'a str,
        result: &'a ToolResult,
    },
    /// A message joined the running turn.
    Input(&'a Message),
    /// The turn is ending without this steered message.
    Unsent(&'a Message),
    Question(Question<'a>),
    /// The turn waits for someone else's decision on, or result of, the call that this describes.
    Waiting(Value),
    /// The turn is over. It has no stop reason if it is suspended.
    End {
        stop_reason: Option<&'a StopReason>,
        usage: Usage,
    },
    /// The turn failed. The error's message is for the client.
    Failure(&'a Error),
}

/// What a suspended turn asks the client.
pub(super) struct Question<'a> {
    /// The id that a resume answers it by.
    pub(super) id: &'a str,
    /// Whether it waits for a decision, and not for a result.
    pub(super) is_approval: bool,
    /// `None` if a sub-agent made the call.
    pub(super) call: Option<&'a str>,
    pub(super) tool_use: &'a ToolUse,
    pub(super) preview: Option<&'a Preview>,
    pub(super) agent_path: &'a [String],
}

impl<'a> Question<'a> {
    fn new(id: &'a str, tool_use: &'a ToolUse, agent_path: &'a [String]) -> Self {
        Self { id, is_approval: false, call: None, tool_use, preview: None, agent_path }
    }
}

pub(super) trait Encoder {
    fn update(&mut self, update: Update<'_>);
}

/// A running call's progress, for a protocol in which each report repeats the text so far.
#[derive(Default)]
pub(super) struct Progress {
    text: String,
    unsent_bytes: usize,
}

impl Progress {
    /// Adds `more`, and returns the text whenever it has grown by an eighth. That keeps the sum of
    /// the reports proportional to the text.
    pub(super) fn push(&mut self, more: &str) -> Option<&str> {
        let Self { text, unsent_bytes } = self;
        text.push_str(more);
        *unsent_bytes += more.len();
        if text.len() > MAX_PROGRESS_BYTES {
            text.drain(..text.ceil_char_boundary(text.len() - MAX_PROGRESS_BYTES / 2));
        }
        if *unsent_bytes <= text.len() / 8 {
            return None;
        }
        *unsent_bytes = 0;
        Some(text)
    }
}

struct Call {
    id: String,
    tool_use: ToolUse,
    has_result: bool,
}

/// A reply's calls are shown one by one, as the turn reaches them. A client that saw a call behind
/// an open approval would wait for its result before sending the decision, or would run it early.
#[derive(Default)]
pub(super) struct Translator {
    /// How often each of the model's ids was used. Some servers reuse them, and clients mix them up.
    uses: HashMap<String, u32>,
    /// The calls of the latest reply, of which the first `shown` are on the screen.
    calls: Vec<Call>,
    shown: usize,
    /// The model's id of the reply's first call, whose input is shown as it is written.
    streamed: Option<String>,
    has_text: bool,
    has_reasoning: bool,
    /// Why the latest reply stopped, if nothing has followed it.
    stop_reason: Option<StopReason>,
    /// The texts of the unread messages that the client already shows.
    pub(super) shown_inputs: Vec<String>,
}

impl Translator {
    pub(super) fn after<'a>(earlier: impl Iterator<Item = &'a Arc<Message>>) -> Self {
        let mut translator = Self::default();
        for tool_use in earlier.flat_map(|message| message.tool_uses()) {
            *translator.uses.entry(tool_use.id.clone()).or_default() += 1;
        }
        translator
    }

    /// Takes an event that has passed the filter.
    pub(super) fn event(&mut self, event: &Event, out: &mut impl Encoder) {
        match event {
            Event::MessageStart { .. } => self.begin_step(out),
            Event::TextDelta { text, .. } => self.text(text, out),
            Event::ThinkingDelta { text, .. } if !text.is_empty() => {
                self.has_reasoning = true;
                out.update(Update::Reasoning(text));
            }
            Event::ToolInputDelta { tool_use_id, name, text, .. } => {
                let first_call = self.streamed.get_or_insert_with(|| tool_use_id.clone());
                if first_call == tool_use_id {
                    out.update(Update::CallDelta { call: &self.next_id(tool_use_id), name, text });
                }
            }
            Event::MessageStop { is_rejected: true, .. }
            | Event::Retry { discard_partial: true, .. } => {
                let was_shown = self.has_text || self.has_reasoning || self.streamed.is_some();
                (self.streamed, self.has_text, self.has_reasoning) = (None, false, false);
                if was_shown {
                    out.update(Update::Discard);
                }
            }
            Event::MessageStop { message, stop_reason, .. } => {
                self.stop_reason = Some(stop_reason.clone());
                self.end_reply(message, out);
            }
            Event::ToolStart { tool_use, preview, .. } => {
                if let Some(call) = self.show(&tool_use.id, out) {
                    out.update(Update::Start {
                        call: &call.id,
                        tool_use,
                        preview: preview.as_deref(),
                    });
                }
            }
            Event::ToolProgress { tool_use_id, text, .. } => {
                if let Some(call) = self.show(tool_use_id, out) {
                    out.update(Update::Progress { call: &call.id, text });
                }
            }
            Event::Nested { tool_use_id, agent_path, event, .. } => {
                if let Some(call) = self.show(tool_use_id, out) {
                    out.update(Update::Nested { call: &call.id, agent_path, event });
                }
            }
            Event::ToolResult { tool_result, .. } => self.result(tool_result, out),
            Event::Input { message, .. } => {
                self.stop_reason = None;
                match self.shown_inputs.iter().position(|text| *text == message.text()) {
                    Some(at) => drop(self.shown_inputs.remove(at)),
                    None => out.update(Update::Input(message)),
                }
            }
            Event::Unsent { message, .. } => out.update(Update::Unsent(message)),
            Event::ToolDeferred { user_may_answer: false, tool_use, agent_path, .. }
            | Event::ApprovalRequest { user_may_decide: false, tool_use, agent_path, .. } => {
                self.wait(tool_use, agent_path, out);
            }
            Event::ToolDeferred { deferred_id, tool_use, agent_path, .. } => {
                self.ask(Question::new(deferred_id, tool_use, agent_path), out);
            }
            Event::ApprovalRequest { approval_id, tool_use, agent_path, preview, .. } => {
                let question = Question::new(approval_id, tool_use, agent_path);
                self.ask(
                    Question { is_approval: true, preview: preview.as_deref(), ..question },
                    out,
                );
            }
            Event::TurnEnd { outcome, usage, .. } => {
                let stop_reason = self.last_stop_reason(*outcome);
                out.update(Update::End { stop_reason: stop_reason.as_ref(), usage: *usage });
            }
            _ => {}
        }
    }

    /// Takes the public messages that follow a turn's prompt.
    pub(super) fn replay<'a>(
        &mut self,
        messages: impl IntoIterator<Item = &'a Arc<Message>>,
        out: &mut impl Encoder,
    ) {
        for message in messages {
            if message.role == Role::Assistant {
                self.begin_step(out);
                self.end_reply(message, out);
            } else if message.tool_results().next().is_some() {
                message.tool_results().for_each(|result| self.result(result, out));
            } else {
                out.update(Update::Input(message));
            }
        }
    }

    pub(super) fn replay_questions(&mut self, pending: &PendingTurn, out: &mut impl Encoder) {
        for call in &pending.deferred {
            match call.user_may_answer {
                true => self.ask(Question::new(&call.id, &call.tool_use, &call.agent_path), out),
                false => self.wait(&call.tool_use, &call.agent_path, out),
            }
        }
        match &pending.approval {
            Some(call) if call.user_may_decide => {
                let question = Question::new(&call.id, &call.tool_use, &call.agent_path);
                self.ask(Question { is_approval: true, ..question }, out);
            }
            Some(call) => self.wait(&call.tool_use, &call.agent_path, out),
            None => {}
        }
    }

    fn last_stop_reason(&mut self, outcome: Outcome) -> Option<StopReason> {
        let is_final =
            |reason: &StopReason| ![StopReason::TOOL_USE, StopReason::PAUSE_TURN].contains(reason);
        match outcome {
            Outcome::Suspended => None,
            Outcome::Cancelled => Some(StopReason::CANCELLED),
            // A turn that completes without a final reply was stopped by a hook.
            _ => self.stop_reason.take().filter(is_final).or(Some(StopReason::STOPPED)),
        }
    }

    fn begin_step(&mut self, out: &mut impl Encoder) {
        let Self { uses, shown_inputs, .. } = std::mem::take(self);
        *self = Self { uses, shown_inputs, ..Self::default() };
        out.update(Update::Step);
    }

    fn text(&mut self, text: &str, out: &mut impl Encoder) {
        if !text.is_empty() {
            self.has_text = true;
            out.update(Update::Text(text));
        }
    }

    fn next_id(&self, models_id: &str) -> String {
        self.uses.get(models_id).map_or(models_id.into(), |uses| format!("{models_id}~{uses}"))
    }

    /// Shows what no delta has shown. That is all of a reply that was stored or withheld.
    fn end_reply(&mut self, reply: &Message, out: &mut impl Encoder) {
        let (had_text, had_reasoning) = (self.has_text, self.has_reasoning);
        for block in &reply.content {
            match &block.kind {
                BlockKind::Text { text, .. } if !had_text => self.text(text, out),
                BlockKind::Thinking { thinking, .. } if !had_reasoning && !thinking.is_empty() => {
                    out.update(Update::Reasoning(thinking));
                }
                _ => {}
            }
        }
        out.update(Update::Sources(&cited_by(reply)));
        for tool_use in reply.tool_uses() {
            let id = self.next_id(&tool_use.id);
            *self.uses.entry(tool_use.id.clone()).or_default() += 1;
            self.calls.push(Call { id, tool_use: tool_use.clone(), has_result: false });
        }
        self.show_first(1, out);
        if let Some(streamed) = self.streamed.take() {
            self.show(&streamed, out);
        }
        out.update(Update::ReplyEnd);
    }

    fn show_first(&mut self, count: usize, out: &mut impl Encoder) {
        for Call { id, tool_use, .. } in self.calls.iter().take(count).skip(self.shown) {
            out.update(Update::Call { call: id, tool_use });
            self.shown += 1;
        }
    }

    /// Shows the open call with this id of the model's, and those before it.
    fn show(&mut self, models_id: &str, out: &mut impl Encoder) -> Option<&mut Call> {
        let is_meant = |call: &Call| call.tool_use.id == models_id && !call.has_result;
        let at = self.calls.iter().position(is_meant)?;
        self.show_first(at + 1, out);
        self.calls.get_mut(at)
    }

    fn result(&mut self, result: &ToolResult, out: &mut impl Encoder) {
        let Some(call) = self.show(&result.tool_use_id, out) else { return };
        call.has_result = true;
        out.update(Update::Result { call: &call.id, result });
        if self.calls.iter().take(self.shown).all(|call| call.has_result) {
            self.show_first(self.shown + 1, out);
        }
    }

    fn wait(&mut self, tool_use: &ToolUse, agent_path: &[String], out: &mut impl Encoder) {
        let mut waiting = json!({"toolName": tool_use.name});
        if agent_path.is_empty()
            && let Some(call) = self.show(&tool_use.id, out)
        {
            waiting["toolCallId"] = call.id.as_str().into();
        }
        out.update(Update::Waiting(waiting));
    }

    fn ask(&mut self, question: Question<'_>, out: &mut impl Encoder) {
        let is_own = question.agent_path.is_empty();
        let call = if is_own { self.show(&question.tool_use.id, out) } else { None };
        out.update(Update::Question(Question {
            call: call.map(|call| call.id.as_str()),
            ..question
        }));
    }
}

/// A call's input, or the text that the model wrote if that is not JSON.
pub(super) fn input(tool_use: &ToolUse) -> Value {
    tool_use.input().unwrap_or_else(|_| tool_use.arguments.as_str().into())
}

/// The id of a sub-agent's call. It is the same in each request that the turn spans.
pub(super) fn nested_call_id(turn_name: &str, agent_path: &[String], models_id: &str) -> String {
    format!("{turn_name}/{}/{models_id}", agent_path.join("/"))
}
