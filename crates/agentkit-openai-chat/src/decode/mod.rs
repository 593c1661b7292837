//! Reads the stream of one reply, from any server.

mod calls;
mod chunk;
mod pages;
mod reasoning;

use std::{borrow::Cow, collections::VecDeque};

use agentkit_core::{
    Block, Error, ErrorKind, Message, Native, Origin, Result, Role, StopReason, Usage,
    http::{Decoder, error_from_body, malformed_event},
    kit::{self, List, Members, Repeats},
    provider::{self, ProviderEvent},
};
use serde::de::IgnoredAny;

use self::{
    calls::Calls,
    chunk::{Chunk, Content, Delta},
    pages::Pages,
    reasoning::Reasoning,
};
use crate::{BLOCK_FORMAT, RESTART_FORMAT};

type Events = VecDeque<ProviderEvent>;

pub(crate) struct Reply {
    origin: Option<Origin>,
    /// Whether the request had to leave out all earlier reasoning.
    restarted: bool,
    id: Option<String>,
    model: Option<String>,
    text: String,
    /// The elements of a JSON array.
    annotations: String,
    pages: Option<Box<Pages>>,
    reasoning: Option<Box<Reasoning>>,
    calls: Calls,
    repeats: Repeats,
    usage: Option<Box<Usage>>,
    started: bool,
    finished: bool,
    /// Why the reply ended, unless it came to its natural end.
    cut_by: Option<StopReason>,
}

impl Decoder for Reply {
    fn decode(&mut self, name: Option<&str>, data: &str, out: &mut Events) -> Result<()> {
        if let Some((_, text)) = self.repeats.read(data).filter(|_| name != Some("error")) {
            self.say(text, out);
            return Ok(());
        }
        self.parse(name, data, out)
    }

    /// Some servers never send `[DONE]`.
    fn end(&mut self, out: &mut Events) -> Result<()> {
        if self.finished {
            self.finish(out);
        }
        Ok(())
    }
}

#[cold]
fn is_flat_error(data: &str) -> bool {
    let members: Members<'_> = serde_json::from_str(data).unwrap_or_default();
    let says_error = |name| members.text(name).is_some_and(|text| text.contains("error"));
    says_error("object") || says_error("type") || members.get("code").is_some()
}

impl Reply {
    pub(crate) fn new(origin: Origin, restarted: bool) -> Self {
        Self {
            origin: Some(origin),
            restarted,
            id: None,
            model: None,
            text: String::new(),
            annotations: String::new(),
            pages: None,
            reasoning: None,
            calls: Calls::default(),
            repeats: Repeats::default(),
            usage: None,
            started: false,
            finished: false,
            cut_by: None,
        }
    }

    fn parse(&mut self, name: Option<&str>, data: &str, out: &mut Events) -> Result<()> {
        let chunk: Chunk<'_> = match serde_json::from_str(data) {
            Ok(chunk) => chunk,
            Err(fault) => return self.misfit(name, data, &fault, out),
        };
        if let Some(text) = chunk.only_text() {
            self.repeats.learn(data, "\"content\":", text, 0);
        }
        if let Some(urls) = chunk.citations.filter(|urls| urls.get() != "[]") {
            self.pages = Some(Box::new(Pages::read(urls, chunk.search_results)));
        }
        let groq_error = chunk.x_groq.as_ref().and_then(|groq| groq.error);
        if let Some(counts) = chunk.usage.0.or_else(|| chunk.x_groq?.usage.0) {
            self.count(counts.usage(), out);
        }
        if let Some(error) = groq_error {
            return Err(error_from_body(200, &format!(r#"{{"error":{error}}}"#)));
        }
        let flat_error = chunk.choices.is_none() && chunk.message.is_some() && is_flat_error(data);
        if chunk.error.is_some() || flat_error || name == Some("error") {
            return Err(error_from_body(200, data));
        }
        let Some(choice) = chunk.choices else { return Ok(()) };
        if let Some(error) = choice.error {
            return Err(error_from_body(200, error.get()));
        }
        if !std::mem::replace(&mut self.started, true) {
            let first: Members<'_> = serde_json::from_str(data).unwrap_or_default();
            [self.id, self.model] = ["id", "model"].map(|name| first.text(name).map(String::from));
        }
        if let Some(delta) = choice.delta {
            self.extend(delta, data, out)?;
        }
        match choice.finish_reason.as_deref() {
            None | Some("") => Ok(()),
            Some(reason) => self.stop(reason),
        }
    }

    /// Data that is no chunk: the end marker, an error, or an event of a server's own.
    #[cold]
    fn misfit(
        &mut self,
        name: Option<&str>,
        data: &str,
        fault: &serde_json::Error,
        out: &mut Events,
    ) -> Result<()> {
        if data.trim() == "[DONE]" {
            if !self.finished && (!self.started || self.calls.any_is_cut()) {
                let message = "incomplete stream: the server ended it in the middle of the reply";
                return Err(Error::new(ErrorKind::Transport, message));
            }
            self.finish(out);
            return Ok(());
        }
        let listed: List<Members<'_>> = serde_json::from_str(data).unwrap_or_default();
        match name {
            Some("error") => Err(error_from_body(200, data)),
            _ if listed.0.iter().any(|body| body.get("error").is_some()) => {
                Err(error_from_body(200, data))
            }
            Some(name) if name != "message" && serde_json::from_str::<IgnoredAny>(data).is_ok() => {
                Ok(())
            }
            _ => Err(malformed_event(fault, data)),
        }
    }

    /// Some servers repeat the totals on every chunk.
    fn count(&mut self, reported: Usage, out: &mut Events) {
        let usage = self.usage.get_or_insert_default();
        let before = **usage;
        usage.merge(reported);
        if **usage != before {
            out.push_back(ProviderEvent::usage(**usage));
        }
    }

    #[inline]
    fn extend(&mut self, delta: Delta<'_>, data: &str, out: &mut Events) -> Result<()> {
        if let Some(text) = delta.reasoning_content {
            self.reasoning.get_or_insert_default().add("reasoning_content", text.0, out);
        }
        if let Some(text) = delta.reasoning {
            self.reasoning.get_or_insert_default().add("reasoning", text.0, out);
        }
        if let Some(List(details)) = delta.reasoning_details {
            for detail in details {
                self.reasoning.get_or_insert_default().add_detail(detail, out)?;
            }
        }
        match delta.content {
            Some(Content::Text(text)) => self.say(text, out),
            Some(Content::Parts(parts)) => parts.iter().for_each(|part| self.add_part(part, out)),
            None => {}
        }
        if let Some(refusal) = delta.refusal.filter(|refusal| !refusal.is_empty()) {
            self.cut_by = Some(StopReason::REFUSAL);
            self.say(refusal.0, out);
        }
        if let Some(List(fragments)) = delta.tool_calls {
            for fragment in fragments {
                self.calls.add(fragment, data, out)?;
            }
        }
        if let Some(extra_content) = delta.extra_content {
            self.calls.sign(extra_content);
        }
        if let Some(annotations) = delta.annotations {
            self.annotate(annotations.get());
        }
        Ok(())
    }

    #[inline]
    fn say(&mut self, text: Cow<'_, str>, out: &mut Events) {
        if !text.is_empty() {
            self.text.push_str(&text);
            out.push_back(ProviderEvent::TextDelta(text.into_owned()));
        }
    }

    fn add_part(&mut self, part: &Members<'_>, out: &mut Events) {
        if part.get("thinking").is_none() {
            return self.say(part.text("text").unwrap_or_default(), out);
        }
        let inner: List<Members<'_>> = part.parse("thinking").unwrap_or_default();
        for text in inner.0.iter().filter_map(|part| part.text("text")).chain(part.text("thinking"))
        {
            self.reasoning.get_or_insert_default().add("content", text, out);
        }
    }

    fn annotate(&mut self, array: &str) {
        let elements = array.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        if let Some(elements) = elements.map(str::trim).filter(|elements| !elements.is_empty()) {
            let gap = if self.annotations.is_empty() { "" } else { "," };
            self.annotations.extend([gap, elements]);
        }
    }

    fn stop(&mut self, reason: &str) -> Result<()> {
        self.finished = true;
        let lowercase = reason.to_ascii_lowercase();
        // Gemini puts its own reason after a colon.
        self.cut_by = Some(match lowercase.split(':').next().unwrap_or_default().trim() {
            // Whether there are calls is told by the calls: servers get this word wrong.
            "stop" | "tool_calls" | "function_call" | "tool_use" | "end_turn" | "eos"
            | "eos_token" => return Ok(()),
            "length" | "max_tokens" | "continuation" => StopReason::MAX_TOKENS,
            "model_length" | "model_context_window_exceeded" => StopReason::CONTEXT_WINDOW_EXCEEDED,
            // Gateways pass on Gemini's own reasons without the prefix.
            "content_filter"
            | "safety"
            | "recitation"
            | "prohibited_content"
            | "blocklist"
            | "spii"
            | "model_armor"
            | "escalation"
            | "image_safety"
            | "image_recitation"
            | "image_prohibited_content" => StopReason::REFUSAL,
            "function_call_filter"
            | "malformed_function_call"
            | "malformed_response"
            | "unexpected_tool_call" => {
                let message = format!(
                    "the server could not use the model's reply (finish reason `{reason}`)"
                );
                return Err(Error::new(ErrorKind::InvalidOutput, message).with_retryable(true));
            }
            "error" | "network_error" | "abort" | "insufficient_system_resource" => {
                let message = format!("the server gave up on the reply (finish reason `{reason}`)");
                return Err(Error::new(ErrorKind::Overloaded, message));
            }
            _ => StopReason::new(&*lowercase),
        });
        Ok(())
    }

    fn finish(&mut self, out: &mut Events) {
        let thinking = self.reasoning.take().and_then(|reasoning| reasoning.into_block());
        let text = (!self.text.is_empty()).then(|| {
            // Annotations, where a server sends both, say more.
            let mut block = match self.pages.take().filter(|_| self.annotations.is_empty()) {
                Some(pages) => Block::text(&self.text).with_citations(pages.cited_in(&self.text)),
                None => Block::text(std::mem::take(&mut self.text)),
            };
            block.native = (!self.annotations.is_empty()).then(|| {
                Native::new(BLOCK_FORMAT, format!(r#"{{"annotations":[{}]}}"#, self.annotations))
            });
            block
        });
        let calls = std::mem::take(&mut self.calls).finish(out);
        let mut message =
            Message::new(Role::Assistant, thinking.into_iter().chain(text).chain(calls));
        message.origin = self.origin.take();
        message.native = self.restarted.then(|| Native::new(RESTART_FORMAT, "{}"));
        let natural = kit::natural_stop(message.tool_uses().next().is_some());
        let usage = self.usage.take().map(|usage| *usage).unwrap_or_default();
        let mut reply = provider::Reply::new(message, usage, self.cut_by.take().unwrap_or(natural));
        (reply.id, reply.model) = (self.id.take(), self.model.take());
        out.push_back(ProviderEvent::Done(reply.into()));
    }
}
