//! One content block, from its start to its stored form.

use std::collections::VecDeque;

use agentkit_core::{
    Block, Native, ToolUse,
    kit::{Arguments, List, Members},
    provider::ProviderEvent,
};
use serde_json::value::RawValue;

use crate::replay::BLOCK_FORMAT;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Text,
    Thinking,
    Redacted,
    Call,
    ServerCall,
    Other,
}

pub(super) struct Open {
    pub(super) index: u64,
    pub(super) kind: Kind,
    /// The text, the thinking or a server call's input.
    content: String,
    /// Boxed, since most blocks are plain text.
    rest: Option<Box<Rest>>,
}

#[derive(Default)]
struct Rest {
    /// A call's id, or for a server tool's result that of its call.
    id: String,
    name: String,
    /// A local call's fragments.
    arguments: Arguments,
    /// The input that a call opened with, which counts if no fragment follows.
    input: String,
    /// The members that have no field in a [`Block`], as a JSON object.
    members: String,
    /// A JSON array without its closing bracket.
    citations: String,
}

impl Open {
    /// `unique_id` gives a local call its id.
    pub(super) fn start(
        index: u64,
        start: Members<'_>,
        unique_id: impl FnOnce(&str) -> String,
        out: &mut VecDeque<ProviderEvent>,
    ) -> serde_json::Result<Self> {
        let text = |name| start.text(name).unwrap_or_default().into_owned();
        let (kind, content) = match &*start.text("type").unwrap_or_default() {
            "text" => (Kind::Text, text("text")),
            "thinking" => (Kind::Thinking, text("thinking")),
            "redacted_thinking" => (Kind::Redacted, String::new()),
            "tool_use" => (Kind::Call, String::new()),
            "server_tool_use" | "mcp_tool_use" => (Kind::ServerCall, String::new()),
            _ => (Kind::Other, String::new()),
        };
        let mut open = Self { index, kind, content: String::new(), rest: None };
        open.append(content.into(), out);
        match kind {
            Kind::Text => {
                start.parse::<List<_>>("citations")?.0.into_iter().for_each(|c| open.cite(c));
            }
            Kind::Call | Kind::ServerCall => {
                let rest = open.rest.get_or_insert_default();
                rest.id = if kind == Kind::Call { unique_id(&text("id")) } else { text("id") };
                rest.name = text("name");
                rest.input = start.get("input").map_or("{}", RawValue::get).to_owned();
            }
            Kind::Other => open.rest.get_or_insert_default().id = text("tool_use_id"),
            Kind::Thinking | Kind::Redacted => {}
        }
        let members = match kind {
            Kind::Text => start.without(&["type", "text", "citations"]).filled(),
            Kind::Thinking => start.without(&["type", "thinking"]).filled(),
            Kind::Call => start.without(&["type", "id", "name", "input"]).filled(),
            Kind::ServerCall => start.without(&["id", "name", "input"]),
            Kind::Redacted | Kind::Other => start,
        };
        if !members.is_empty() {
            open.rest.get_or_insert_default().members = members.to_json();
        }
        Ok(open)
    }

    pub(super) fn id(&self) -> &str {
        self.rest.as_ref().map_or("", |rest| &rest.id)
    }

    /// Whether `start` opens this very call again.
    pub(super) fn is_repeated_by(&self, start: &Members<'_>) -> bool {
        self.rest.as_ref().filter(|_| self.kind == Kind::Call).is_some_and(|call| {
            start.text("id").is_some_and(|id| id == call.id)
                && start.text("name").is_some_and(|name| name == call.name)
                && start.get("input").map_or("{}", RawValue::get) == call.input
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.content.is_empty()
    }

    #[inline]
    pub(super) fn append(
        &mut self,
        text: std::borrow::Cow<'_, str>,
        out: &mut VecDeque<ProviderEvent>,
    ) {
        if text.is_empty() {
            return;
        }
        if let (Kind::Call, Some(call)) = (self.kind, &mut self.rest) {
            call.arguments.push(&text);
            let delta = call.arguments.take_unshown(text);
            out.extend(
                delta.map(|text| ProviderEvent::tool_input_delta(&call.id, &call.name, text)),
            );
            return;
        }
        self.content.push_str(&text);
        out.push_back(match self.kind {
            Kind::Text => ProviderEvent::TextDelta(text.into_owned()),
            Kind::Thinking => ProviderEvent::ThinkingDelta(text.into_owned()),
            _ => return,
        });
    }

    pub(super) fn cite(&mut self, citation: &RawValue) {
        let citations = &mut self.rest.get_or_insert_default().citations;
        citations.push(if citations.is_empty() { '[' } else { ',' });
        citations.push_str(citation.get());
    }

    /// Replaces members of the block, as a signature or a compaction does.
    pub(super) fn replace<'a>(
        &mut self,
        changes: impl IntoIterator<Item = (&'a str, &'a RawValue)>,
    ) -> serde_json::Result<()> {
        let json = &mut self.rest.get_or_insert_default().members;
        let mut members: Members<'_> =
            if json.is_empty() { Members::default() } else { serde_json::from_str(json)? };
        for (name, value) in changes {
            members.set(name, value);
        }
        *json = members.to_json();
        Ok(())
    }

    pub(super) fn finish(mut self, out: &mut VecDeque<ProviderEvent>) -> serde_json::Result<Block> {
        if let Some(rest) = self.rest.as_mut().filter(|rest| !rest.citations.is_empty()) {
            let citations = RawValue::from_string(std::mem::take(&mut rest.citations) + "]")?;
            self.replace([("citations", &*citations)])?;
        }
        if self.kind == Kind::Other && !self.content.is_empty() {
            // An unknown kind of call, whose input came in fragments.
            if let Ok(input) = RawValue::from_string(std::mem::take(&mut self.content)) {
                self.replace([("input", &*input)])?;
            }
        }
        let Rest { id, name, arguments, input, members, .. } =
            self.rest.map(|rest| *rest).unwrap_or_default();
        let mut content = self.content;
        if self.kind == Kind::Call {
            let (whole, shown) = arguments.finish();
            let held_back = whole.get(shown..).filter(|rest| !rest.is_empty());
            out.extend(held_back.map(|rest| ProviderEvent::tool_input_delta(&id, &name, rest)));
            content = whole;
        }
        let call =
            |text: String| ToolUse::new(id, name, if text.is_empty() { input } else { text });
        let native = |json| Native::new(BLOCK_FORMAT, json);
        let block = match self.kind {
            Kind::Text => Block::text(content),
            Kind::Thinking => Block::thinking(content),
            Kind::Call => Block::tool_use(call(content)),
            Kind::ServerCall => Block::server_tool_use(call(content)),
            Kind::Redacted => return Ok(Block::redacted_thinking(native(members))),
            Kind::Other if members.is_empty() => return Ok(Block::opaque(native("{}".into()))),
            Kind::Other => return Ok(Block::opaque(native(members))),
        };
        Ok(if members.is_empty() { block } else { block.with_native(native(members)) })
    }
}
