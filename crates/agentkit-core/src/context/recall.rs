//! The notes that stand for what a view leaves out of a tool call, and the built-in call that
//! fetches it back from the history.

use std::{ops::Range, sync::Arc};

use serde_json::{Value, json};

use super::refusal::refused_turns;
use crate::data::{
    block::Block, block::BlockKind, definition::ToolDefinition, definition::is_spelling_of,
    error::Result, history::History, message::Message, message::SENT_BACK, message::ToolResult,
    message::ToolUse,
};
use crate::provider::Request;

pub(super) const NAME: &str = "recall_cleared";
const NOTE_START: &str = "[cleared: recall id ";
/// The most of one result that a view shows, which is the size from which it is cleared by default.
pub(super) const MAX_SHOWN_BYTES: usize = 120_000;
const DEFAULT_PAGE_BYTES: usize = 50_000;
/// A page holds at least one character.
const MIN_PAGE_BYTES: usize = 4;

/// Names a call's input or result by its place in the history.
#[derive(Clone, Copy)]
pub(super) struct ItemId {
    pub(super) position: usize,
    pub(super) block: usize,
}

impl ItemId {
    fn parse(text: &str) -> Option<Self> {
        let (position, block) = text.trim().split_once('.')?;
        Some(Self { position: position.parse().ok()?, block: block.parse().ok()? })
    }

    pub(super) fn note(self, details: &str) -> String {
        format!("{NOTE_START}{}.{}{details}]", self.position, self.block)
    }

    /// The note for these bytes of the item's text.
    pub(super) fn gap_note(self, gap: &Range<usize>) -> String {
        self.note(&format!(", {} bytes left out from offset {}", gap.len(), gap.start))
    }
}

/// What a request needs because its view has notes.
#[derive(Default)]
pub(super) struct Notes {
    /// How many messages the clearing before the last, and the last, have settled for good.
    pub(super) settled: [usize; 2],
    /// The most that one page can hold without being cut again.
    pub(super) page_bytes: usize,
    /// The tools of the latest request, and the same with the one that recalls.
    own_tools: Arc<[ToolDefinition]>,
    all_tools: Arc<[ToolDefinition]>,
}

impl Notes {
    /// Gives a request the tool that recalls, and its places for the cache.
    pub(super) fn complete(&mut self, request: &mut Request) {
        if self.all_tools.is_empty() || !Arc::ptr_eq(&self.own_tools, &request.tools) {
            self.all_tools = request.tools.iter().cloned().chain([definition()]).collect();
        }
        self.own_tools = std::mem::replace(&mut request.tools, self.all_tools.clone());
        request.cache_points =
            self.settled.map(|at| if at < request.messages.len() { at } else { 0 });
    }
}

fn definition() -> ToolDefinition {
    let description = "To save room, old tool results, long tool inputs and the middle of huge \
        results are shown as `[cleared: recall id ID]`. Those calls were made in full. This returns \
        what a note stands for, as it was then. Never write such a note yourself.";
    let properties = json!({
        "id": {"type": "string", "description": "The note's ID, such as 57.0"},
        "offset": {"type": "integer", "description": "The byte to start at"},
        "limit": {"type": "integer", "description": "The most bytes to return"},
    });
    let schema = json!({"type": "object", "properties": properties, "required": ["id"]});
    ToolDefinition::new(NAME, description, schema).read_only()
}

/// Answers calls from the history.
pub(super) struct Recall<'a> {
    pub(super) history: &'a History,
    /// The hooks' edits. What they keep from the model must not come back this way.
    pub(super) edit: &'a (dyn Fn(History) -> Result<History> + Sync),
    pub(super) page_bytes: usize,
}

impl Recall<'_> {
    /// The result of `call` if it must not reach a tool: it fetches, or it would pass a note on.
    pub(super) fn answer(&self, call: &ToolUse) -> Result<Option<ToolResult>> {
        if is_spelling_of(&call.name, NAME) {
            return self.fetch(call).map(Some);
        }
        let why = format!(
            "The call was not run: its input has a note, `{NOTE_START}...]`, in place of real \
             content. Call again with the whole content. `{NAME}` returns what a note stands for."
        );
        let repeats_note = call.input().is_ok_and(|input| holds_note(&input));
        Ok(repeats_note.then(|| ToolResult::error(call, why)))
    }

    fn fetch(&self, call: &ToolUse) -> Result<ToolResult> {
        let input = call.input().unwrap_or_default();
        let word = |name: &str| match &input[name] {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        // Written as a number, the id 57.10 has become 57.1.
        let is_certain = |id: &ItemId| {
            let blocks = self.history.get(id.position).map_or(0, |message| message.content.len());
            input["id"].is_string() || id.block == 0 || id.block.saturating_mul(10) >= blocks
        };
        let id = ItemId::parse(&word("id")).filter(is_certain);
        let Some(item) = id.map_or(Ok(None), |id| self.item(id))? else {
            let why = "Nothing has this `id`. Copy it from a note as a string, such as \"57.0\".";
            return Ok(ToolResult::error(call, why));
        };
        let whole = item.text();
        let start = whole.floor_char_boundary(word("offset").parse().unwrap_or(0));
        let limit = word("limit").parse().ok().filter(|limit| *limit > 0);
        let limit = limit.unwrap_or(DEFAULT_PAGE_BYTES).min(self.page_bytes).max(MIN_PAGE_BYTES);
        let end = whole.floor_char_boundary(start + limit);
        let mut content = page(&item.content, start..end);
        if end < whole.len() {
            content.push(Block::text(format!(
                "[{} bytes follow from offset {end}]",
                whole.len() - end
            )));
        } else if start == end && start > 0 {
            content.push(Block::text(format!("[It has only {end} bytes]")));
        }
        // A failure stays one, so that a browser is shown no more of it than the first time.
        let (is_error, is_public) = (item.is_error, item.is_public);
        Ok(ToolResult { is_error, is_public, ..ToolResult::new(call, content) })
    }

    /// The result or the input that `id` names, as the hooks let the model see it.
    fn item(&self, id: ItemId) -> Result<Option<ToolResult>> {
        let is_refused = refused_turns(self.history).iter().any(|turn| turn.contains(&id.position));
        let message = self.history.get(id.position).filter(|_| !is_refused);
        let (call_id, is_input) = match message.and_then(|message| message.content.get(id.block)) {
            Some(Block { kind: BlockKind::ToolUse { tool_use }, .. }) => (&tool_use.id, true),
            Some(Block { kind: BlockKind::ToolResult { tool_result }, .. }) => {
                (&tool_result.tool_use_id, false)
            }
            _ => return Ok(None),
        };
        // An edit may move messages, and ids can repeat, so the call is counted from the end.
        let answers = |message: &&Arc<Message>| {
            message.tool_results().any(|done| done.tool_use_id == *call_id)
        };
        let later =
            self.history.iter_from(id.position + 1 + usize::from(is_input)).filter(answers).count();
        let edited = (self.edit)(self.history.clone())?;
        let mut newest_first = edited.iter().rev();
        let results = newest_first.by_ref().filter(answers).nth(later);
        let result = results
            .and_then(|results| results.tool_results().find(|done| done.tool_use_id == *call_id));
        if !is_input {
            return Ok(result.cloned());
        }
        let call =
            newest_first.flat_map(|reply| reply.tool_uses()).find(|call| call.id == *call_id);
        Ok(call.zip(result).map(|(call, result)| ToolResult {
            // No browser may see a reply that was sent back.
            is_error: result.text() == SENT_BACK,
            ..ToolResult::new(call, [Block::text(&call.arguments)])
        }))
    }
}

/// The part of `blocks` that holds these bytes of their text. Each keeps its source, so that it can still
/// be cited, and the first page has the attachments.
fn page(blocks: &[Block], bytes: Range<usize>) -> Vec<Block> {
    let parts = blocks.iter().zip(offsets(blocks)).filter_map(|(block, offset)| {
        let Some(text) = block.as_text() else { return (bytes.start == 0).then(|| block.clone()) };
        let part =
            bytes.start.saturating_sub(offset)..bytes.end.checked_sub(offset)?.min(text.len());
        let text = text.get(part).filter(|part| !part.is_empty())?;
        Some(Block { source: block.source.clone(), ..Block::text(text) })
    });
    parts.collect()
}

/// Where each block begins in the text of their result, which joins them with line breaks.
pub(super) fn offsets(blocks: &[Block]) -> Vec<usize> {
    let sizes = blocks.iter().map(|block| block.as_text().map_or(0, |text| text.len() + 1));
    sizes.scan(0, |next, size| Some(std::mem::replace(next, *next + size))).collect()
}

fn holds_note(value: &Value) -> bool {
    match value {
        Value::String(text) => {
            let mut after_starts = text.split(NOTE_START).skip(1);
            after_starts.any(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
        }
        Value::Array(items) => items.iter().any(holds_note),
        Value::Object(fields) => fields.values().any(holds_note),
        _ => false,
    }
}
