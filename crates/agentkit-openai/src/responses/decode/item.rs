//! One output item, from its deltas to its blocks.

use std::{borrow::Cow, collections::VecDeque};

use agentkit_core::{
    Block, Native, ToolUse,
    kit::{List, Members},
    provider::ProviderEvent,
};
use serde_json::value::RawValue;

use super::events::Part;
use crate::responses::ITEM_FORMAT;

type Events = VecDeque<ProviderEvent>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Message,
    Reasoning,
    Call,
    Other,
}

impl Kind {
    pub(super) fn of(item: &Members<'_>) -> Self {
        match &*item.text("type").unwrap_or_default() {
            "message" => Self::Message,
            "reasoning" => Self::Reasoning,
            "function_call" => Self::Call,
            _ => Self::Other,
        }
    }
}

pub(super) struct Item {
    pub(super) kind: Kind,
    pub(super) index: Option<u64>,
    /// What deltas name the item by where they have no index.
    pub(super) key: Box<str>,
    /// A call's id and name.
    pub(super) call: Option<Box<ToolUse>>,
    pub(super) refused: bool,
    /// The server says that the output limit cut the item.
    pub(super) cut: bool,
    /// Whether the last event can add nothing to it.
    pub(super) settled: bool,
    /// What the deltas have built, which counts if the whole item never comes.
    streamed: String,
    /// How many bytes of its text the reader has seen.
    shown: usize,
    blocks: Option<Vec<Block>>,
}

impl Item {
    pub(super) fn new(kind: Kind, index: Option<u64>, key: &str) -> Self {
        Self {
            kind,
            index,
            key: key.into(),
            call: None,
            refused: false,
            cut: false,
            settled: false,
            streamed: String::new(),
            shown: 0,
            blocks: None,
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.blocks.is_some()
    }

    #[inline]
    pub(super) fn append(&mut self, text: Cow<'_, str>, out: &mut Events) {
        self.streamed.push_str(&text);
        self.show(text, out);
    }

    /// Takes a text that came whole, unless deltas have brought it already.
    pub(super) fn fill(&mut self, text: Cow<'_, str>, out: &mut Events) {
        if self.shown == 0 {
            self.append(text, out);
        }
    }

    #[inline]
    fn show(&mut self, text: Cow<'_, str>, out: &mut Events) {
        self.shown += text.len();
        out.push_back(match (self.kind, &self.call) {
            _ if text.is_empty() => return,
            (Kind::Message, _) => ProviderEvent::TextDelta(text.into_owned()),
            (Kind::Reasoning, _) => ProviderEvent::ThinkingDelta(text.into_owned()),
            (_, Some(call)) => ProviderEvent::tool_input_delta(&call.id, &call.name, text),
            _ => return,
        });
    }

    /// Shows what no delta has shown of `text`, which begins `offset` bytes into the item's text.
    fn catch_up(&mut self, offset: usize, text: &str, out: &mut Events) {
        if let Some(rest) = text.get(self.shown.saturating_sub(offset)..) {
            self.show(rest.into(), out);
        }
    }

    /// The item's whole text, or what the deltas built if the server did not repeat it.
    fn whole(&mut self, text: Cow<'_, str>) -> String {
        let streamed = std::mem::take(&mut self.streamed);
        if text.is_empty() || text == streamed { streamed } else { text.into_owned() }
    }

    /// Takes the whole item, which replaces what the deltas built.
    pub(super) fn complete(
        &mut self,
        item: Members<'_>,
        out: &mut Events,
    ) -> serde_json::Result<()> {
        self.settled = true;
        self.blocks = Some(match self.kind {
            Kind::Message => self.message(&item, out)?,
            Kind::Reasoning => vec![self.reasoning(item, out)?],
            Kind::Call => vec![self.function_call(item, out)],
            Kind::Other => vec![hosted(&item)],
        });
        Ok(())
    }

    /// Each part becomes a block, since its citations count from its own start.
    fn message(&mut self, item: &Members<'_>, out: &mut Events) -> serde_json::Result<Vec<Block>> {
        let (mut blocks, mut offset, mut id) = (Vec::new(), 0, item.get("id"));
        for part in item.parse::<List<Part<'_>>>("content")?.0 {
            let refusal = part.refusal.filter(|refusal| !refusal.is_empty());
            let refused = refusal.is_some();
            let Some(text) = refusal.or(part.text).filter(|text| !text.is_empty()) else {
                continue;
            };
            self.refused |= refused;
            self.catch_up(offset, &text, out);
            offset += text.len();
            let mut members = Members::default();
            let kept = [
                ("id", id.take()),
                ("phase", item.get("phase")),
                ("annotations", part.annotations),
                ("refusal", refused.then_some(RawValue::TRUE)),
            ];
            for (name, value) in kept {
                value.into_iter().for_each(|value| members.set(name, value));
            }
            blocks.push(with_members(Block::text(self.whole(text.0)), &members.filled()));
        }
        if blocks.is_empty() && !self.streamed.is_empty() {
            blocks.push(Block::text(self.whole("".into())));
        }
        Ok(blocks)
    }

    fn reasoning(&mut self, item: Members<'_>, out: &mut Events) -> serde_json::Result<Block> {
        let mut parts = item.parse::<List<Part<'_>>>("summary")?.0;
        parts.extend(item.parse::<List<Part<'_>>>("content")?.0);
        let text: String = parts.iter().filter_map(|part| part.text.as_deref()).collect();
        self.catch_up(0, &text, out);
        let item = item.without(&["status"]).filled();
        // Some servers add the encrypted content only in the last event.
        self.settled = item.get("encrypted_content").is_some();
        let text = if text.is_empty() { self.streamed.clone() } else { text };
        Ok(with_members(Block::thinking(text), &item))
    }

    fn function_call(&mut self, item: Members<'_>, out: &mut Events) -> Block {
        self.cut = item.text("status").is_some_and(|status| status == "incomplete");
        if let Some((call, name)) = self.call.as_mut().zip(item.text("name")) {
            call.name = name.into_owned();
        }
        let arguments = arguments(&item, "arguments").unwrap_or_default();
        self.catch_up(0, &arguments, out);
        let arguments = self.whole(arguments);
        let rest = item.without(&["type", "call_id", "name", "arguments", "status"]).filled();
        with_members(self.call_block(arguments), &rest)
    }

    fn call_block(&self, arguments: String) -> Block {
        let (id, name) = self.call.as_ref().map_or(("", ""), |call| (&call.id, &call.name));
        Block::tool_use(ToolUse::new(id, name, arguments))
    }

    pub(super) fn into_blocks(mut self) -> Vec<Block> {
        let streamed = std::mem::take(&mut self.streamed);
        match (self.blocks.take(), self.kind) {
            (Some(blocks), _) => blocks,
            (None, Kind::Call) => vec![self.call_block(streamed)],
            (None, Kind::Reasoning) => vec![Block::thinking(streamed)],
            (None, Kind::Message) if !streamed.is_empty() => vec![Block::text(streamed)],
            (None, _) => Vec::new(),
        }
    }
}

/// A member that holds JSON, either inside a string or directly.
fn arguments<'a>(item: &Members<'a>, name: &str) -> Option<Cow<'a, str>> {
    match item.get(name)?.get() {
        quoted if quoted.starts_with('"') => item.text(name),
        json => Some(json.into()),
    }
}

/// A call of a tool that the server runs, or any other item. It goes back whole.
fn hosted(item: &Members<'_>) -> Block {
    let native = Native::new(ITEM_FORMAT, item.to_json());
    let kind = item.text("type").unwrap_or_default();
    let Some(tool) = kind.strip_suffix("_call") else { return Block::opaque(native) };
    let id = item.text("id").or_else(|| item.text("call_id")).unwrap_or_default();
    let name = item.text("name").unwrap_or(tool.into());
    let input = arguments(item, "arguments").or_else(|| arguments(item, "action"));
    Block::server_tool_use(ToolUse::new(id, name, input.unwrap_or_default())).with_native(native)
}

fn with_members(block: Block, members: &Members<'_>) -> Block {
    if members.is_empty() {
        return block;
    }
    block.with_native(Native::new(ITEM_FORMAT, members.to_json()))
}
