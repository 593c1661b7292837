//! Reads the stream of one reply.

mod block;
mod events;

use std::collections::VecDeque;

use agentkit_core::{
    Block, Error, ErrorKind, Message, Origin, Result, Role, StopReason, Usage,
    http::{Decoder, error_from_body, malformed_event},
    kit::{self, Members, Repeats},
    provider::{self, ProviderEvent},
};
use serde_json::value::RawValue;

use self::{
    block::{Kind, Open},
    events::{Counts, Delta, Event, Outline, Passes},
};
use crate::replay::Note;

type Events = VecDeque<ProviderEvent>;

pub(crate) struct Reply {
    origin: Option<Origin>,
    note: Note,
    blocks: Vec<Open>,
    repeats: Repeats,
    reported: Usage,
    /// Boxed, since few replies list any.
    passes: Option<Box<Passes>>,
    id: Option<String>,
    model: Option<String>,
    stop_reason: Option<Box<str>>,
    /// The server's explanation of a refusal.
    explanation: Option<Box<str>>,
}

impl Decoder for Reply {
    fn decode(&mut self, name: Option<&str>, data: &str, out: &mut Events) -> Result<()> {
        if let Some((at, text)) = self.repeats.read(data)
            && let Some(block) = self.blocks.get_mut(at)
            && name.is_none_or(|name| name == "content_block_delta")
        {
            block.append(text, out);
            return Ok(());
        }
        self.parse(name, data, out)
    }
}

/// An event of a kind that is not known may have any shape.
#[cold]
fn misfit(name: Option<&str>, data: &str, fault: &serde_json::Error) -> Result<()> {
    let Ok(outline) = serde_json::from_str::<Outline<'_>>(data) else {
        return match name {
            _ if data.trim() == "[DONE]" => Ok(()),
            Some("error") => Err(error_from_body(200, data)),
            _ => Err(malformed_event(fault, data)),
        };
    };
    let known = match outline.kind.as_deref().or(name).unwrap_or_default() {
        "error" => return Err(error_from_body(200, data)),
        "content_block_delta" => {
            let delta =
                outline.delta.and_then(|d| serde_json::from_str::<Members<'_>>(d.get()).ok());
            let read = ["text", "thinking", "input_json", "signature", "citations", "compaction"];
            let kind = delta.and_then(|delta| delta.text("type"));
            kind.is_none_or(|kind| read.contains(&kind.trim_end_matches("_delta")))
        }
        "content_block_start" | "message_start" | "message_delta" | "message_stop" => true,
        _ => false,
    };
    if known { Err(malformed_event(fault, data)) } else { Ok(()) }
}

impl Reply {
    pub(crate) fn new(origin: Origin, note: Note) -> Self {
        Self {
            origin: Some(origin),
            note,
            // Most replies have one block, and a server holds thousands of replies.
            blocks: Vec::with_capacity(1),
            repeats: Repeats::default(),
            reported: Usage::default(),
            passes: None,
            id: None,
            model: None,
            stop_reason: None,
            explanation: None,
        }
    }

    fn parse(&mut self, name: Option<&str>, data: &str, out: &mut Events) -> Result<()> {
        let event: Event<'_> = match serde_json::from_str(data) {
            Ok(event) => event,
            Err(fault) => return misfit(name, data, &fault),
        };
        let missing = |field| malformed_event(format_args!("no `{field}`"), data);
        match event.kind.as_deref().or(name).unwrap_or_default() {
            "content_block_delta" => {
                let delta = event.delta.ok_or_else(|| missing("delta"))?;
                self.extend(event.index, delta, data, out)?;
            }
            "content_block_start" => {
                let start = event.content_block.ok_or_else(|| missing("content_block"))?;
                self.open(event.index, start, data, out)?;
            }
            "message_start" => {
                let message = event.message.ok_or_else(|| missing("message"))?;
                if !self.blocks.is_empty() {
                    return Err(malformed_event("a second message in one stream", data));
                }
                (self.id, self.model) = (message.id.0, message.model.0);
                self.count(message.usage.0, out);
                self.keep_container(message.container);
                self.stop_reason = message.stop_reason;
                for start in message.content.unwrap_or_default().0 {
                    self.open(None, start, data, out)?;
                }
            }
            "message_delta" => {
                self.count(event.usage.0.map(|counts| *counts), out);
                if let Some(delta) = event.delta {
                    self.keep_container(delta.container);
                    let explanation = delta.stop_details.and_then(|d| d.text("explanation"));
                    self.explanation = explanation.map(Box::from).or(self.explanation.take());
                    self.stop_reason = delta.stop_reason.or(self.stop_reason.take());
                }
            }
            "message_stop" => self.finish(data, out)?,
            "error" => return Err(error_from_body(200, data)),
            "" if event.error.is_some() => return Err(error_from_body(200, data)),
            _ => {}
        }
        Ok(())
    }

    fn count(&mut self, counts: Option<Counts>, out: &mut Events) {
        if let Some(counts) = counts {
            self.reported.merge(counts.reported());
            self.passes = counts.passes().map(Box::new).or(self.passes.take());
            out.push_back(ProviderEvent::usage(self.usage()));
        }
    }

    /// The usage of the model that answered.
    fn own_usage(&self) -> Usage {
        let mut usage = self.reported;
        self.passes.iter().for_each(|passes| usage.accumulate(passes.compactions));
        events::with_cache(usage)
    }

    fn usage(&self) -> Usage {
        let mut usage = self.own_usage();
        let others = self.passes.iter().flat_map(|passes| &passes.by_others);
        others.for_each(|(_, other)| usage.accumulate(*other));
        usage
    }

    /// Each model's part of the usage, or nothing if `asked` did it all.
    fn usage_by_model(&self, asked: &str) -> Vec<(String, Usage)> {
        let Some(Passes { served_by, by_others, .. }) = self.passes.as_deref() else {
            return Vec::new();
        };
        if served_by.is_none() && by_others.is_empty() {
            return Vec::new();
        }
        let parts = by_others.iter().cloned().chain([(served_by.clone(), self.own_usage())]);
        parts.map(|(model, usage)| (model.unwrap_or_else(|| asked.into()), usage)).collect()
    }

    /// The model that was writing has declined, and `to` goes on from its text. Its thinking and
    /// the calls that have not run are void, and the server refuses them in a later request.
    #[cold]
    fn fall_back(&mut self, to: Members<'_>) {
        self.model = to.text("model").map(String::from).or(self.model.take());
        let results = self.blocks.iter().filter(|block| block.kind == Kind::Other);
        let answered: Vec<String> = results.map(|result| result.id().to_owned()).collect();
        self.blocks.retain(|block| match block.kind {
            Kind::Thinking | Kind::Redacted | Kind::Call => false,
            Kind::ServerCall => answered.iter().any(|id| id == block.id()),
            Kind::Text | Kind::Other => true,
        });
    }

    fn keep_container(&mut self, container: Option<&RawValue>) {
        let container = container.and_then(|json| serde_json::from_str(json.get()).ok());
        self.note.container = container.or(self.note.container.take());
    }

    fn open(
        &mut self,
        index: Option<u64>,
        start: Members<'_>,
        data: &str,
        out: &mut Events,
    ) -> Result<()> {
        // A second block for a call that a gateway sends again would run the tool twice.
        if self.blocks.iter().any(|b| index == Some(b.index) && b.is_repeated_by(&start)) {
            return Ok(());
        }
        if start.text("type").is_some_and(|kind| kind == "fallback") {
            self.fall_back(start.parse("to").unwrap_or_default());
        }
        let position = self.blocks.len();
        kit::room_for_block(position)?;
        let is_taken = |id: &str| self.blocks.iter().any(|b| b.kind == Kind::Call && b.id() == id);
        let unique_id = |given: &str| kit::unique_call_id(given, position, is_taken);
        let open = Open::start(index.unwrap_or(position as u64), start, unique_id, out);
        self.blocks.push(open.map_err(|fault| malformed_event(fault, data))?);
        Ok(())
    }

    fn extend(
        &mut self,
        index: Option<u64>,
        delta: Delta<'_>,
        data: &str,
        out: &mut Events,
    ) -> Result<()> {
        let malformed = |fault: &str| malformed_event(fault, data);
        let mut blocks = self.blocks.iter_mut().enumerate();
        let block = blocks.rfind(|(_, block)| index.is_none_or(|i| block.index == i));
        let (at, block) =
            block.ok_or_else(|| malformed("a delta for a block that has not started"))?;
        let replaced = match (delta.kind.as_deref().unwrap_or_default(), block.kind) {
            ("text_delta", Kind::Text)
            | ("thinking_delta", Kind::Thinking)
            | ("input_json_delta", Kind::Call | Kind::ServerCall | Kind::Other) => {
                let text = delta.text.ok_or_else(|| malformed("an empty delta"))?.0;
                let key = match block.kind {
                    Kind::Text => "\"text\":",
                    Kind::Thinking => "\"thinking\":",
                    _ => "\"partial_json\":",
                };
                self.repeats.learn(data, key, &text, at);
                block.append(text, out);
                Ok(())
            }
            ("signature_delta", _) => {
                let signature = delta.signature.filter(|signature| signature.get() != "\"\"");
                signature.map_or(Ok(()), |signature| block.replace([("signature", signature)]))
            }
            ("citations_delta", _) => {
                delta.citation.into_iter().for_each(|citation| block.cite(citation));
                Ok(())
            }
            ("compaction_delta", _) => compact(block, data),
            ("text_delta" | "thinking_delta" | "input_json_delta", kind) if kind != Kind::Other => {
                return Err(malformed("a delta of another kind than its block"));
            }
            _ => Ok(()),
        };
        replaced.map_err(|fault| malformed_event(fault, data))
    }

    fn finish(&mut self, data: &str, out: &mut Events) -> Result<()> {
        let has_calls = self.blocks.iter().any(|block| block.kind == Kind::Call);
        let stop_reason = match self.stop_reason.as_deref() {
            None | Some("end_turn" | "tool_use") => kit::natural_stop(has_calls),
            Some("max_tokens") => StopReason::MAX_TOKENS,
            Some("model_context_window_exceeded") => StopReason::CONTEXT_WINDOW_EXCEEDED,
            Some("pause_turn" | "compaction") => StopReason::PAUSE_TURN,
            Some("schema_enforcement_failed") => {
                let message = "the model's reply did not match the schema \
                               (schema_enforcement_failed); if this repeats, simplify the schema";
                return Err(Error::new(ErrorKind::InvalidOutput, message).with_retryable(true));
            }
            Some(other) => StopReason::new(other),
        };
        let explanation = if stop_reason == StopReason::REFUSAL { self.refuse(out) } else { None };
        if stop_reason != StopReason::END_TURN {
            let calls = self.blocks.iter().filter(|block| block.kind == Kind::ServerCall);
            self.note.waiting.extend(calls.map(|call| call.id().to_owned()));
        }
        let answered = |id: &str| self.blocks.iter().any(|b| b.kind == Kind::Other && b.id() == id);
        self.note.waiting.retain(|id| !answered(id));
        let blocks: serde_json::Result<Vec<_>> =
            self.blocks.drain(..).map(|block| block.finish(out)).collect();
        let blocks = blocks.map_err(|fault| malformed_event(fault, data))?;
        let mut message = Message::new(Role::Assistant, blocks.into_iter().chain(explanation));
        let parts = self.origin.as_ref().map(|asked| self.usage_by_model(&asked.model));
        message.origin = self.origin.take();
        message.native = self.note.to_native();
        let mut reply = provider::Reply::new(message, self.usage(), stop_reason);
        (reply.id, reply.model) = (self.id.take(), self.model.take());
        reply.usage_by_model = parts.unwrap_or_default();
        out.push_back(ProviderEvent::Done(reply.into()));
        Ok(())
    }

    /// Keeps only the text of a refused reply, since the reader has seen it, and gives the block
    /// for the server's explanation.
    fn refuse(&mut self, out: &mut Events) -> Option<Block> {
        self.blocks.retain(|block| block.kind == Kind::Text && !block.is_empty());
        let gap = if self.blocks.is_empty() { "" } else { "\n\n" };
        let text = format!("{gap}{}", self.explanation.take()?);
        out.push_back(ProviderEvent::TextDelta(text.clone()));
        Some(kit::explanation(text))
    }
}

/// Each member of a compaction delta replaces the block's.
#[cold]
fn compact(block: &mut Open, data: &str) -> serde_json::Result<()> {
    let event: Members<'_> = serde_json::from_str(data)?;
    block.replace(event.parse::<Members<'_>>("delta")?.without(&["type"]).iter())
}
