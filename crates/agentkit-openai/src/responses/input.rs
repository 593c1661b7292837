//! Writes the `input` items of a request.

use std::collections::HashSet;

use agentkit_core::{
    Block, BlockKind, Media, Message, Origin, Result, ToolResult,
    kit::{self, Additions, CallIds, IdFormat, Members, Writer, is_blank, stable_hash},
};

use super::ITEM_FORMAT;
use crate::kit::{HOST, Mark, WireForm};

const MAX_ID_BYTES: usize = 64;
/// The hosted tools' items that the server refuses without an id.
const NEED_AN_ID: [&str; 15] = [
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "mcp_approval_request",
    "program",
    "program_output",
    "clock_call",
    "clock_call_output",
    "current_time_reminder",
    "reasoning_deadline",
    "video_metadata_call",
    "video_read_call",
];
/// Members that the server writes, and refuses in a request.
const OUTPUT_ONLY: [&str; 1] = ["created_by"];
/// The items that the client has to answer, unless the same reply has their output.
const FOR_THE_CLIENT: [&str; 5] =
    ["apply_patch_call", "computer_call", "local_shell_call", "mcp_approval_request", "shell_call"];

pub(crate) struct Input {
    target: Origin,
    /// Messages before this position lose their reasoning.
    reasoning_from: usize,
    additions: Additions,
    call_ids: CallIds,
    /// Hashes of the item ids sent, which must not repeat.
    item_ids: HashSet<u64>,
    /// The server pairs an item's id with the reasoning before it. Once a reply's reasoning is
    /// left out, the rest of that reply goes without ids.
    sends_ids: bool,
}

impl WireForm for Input {
    fn same_settings(&self, fresh: &Self) -> bool {
        (&self.target, self.reasoning_from, &self.additions)
            == (&fresh.target, fresh.reasoning_from, &fresh.additions)
    }

    fn user(&mut self, message: &Message, mark: Option<Mark>, json: &mut Writer<'_>) -> Result<()> {
        let is_result = |block: &Block| matches!(block.kind, BlockKind::ToolResult { .. });
        let mut parts = message.content.iter().filter(|b| !is_result(b) && !is_blank(b)).peekable();
        let mut results = message.tool_results().peekable();
        while let Some(result) = results.next() {
            let is_last = results.peek().is_none() && parts.peek().is_none();
            self.result(result, mark.filter(|_| is_last), json);
        }
        if parts.peek().is_some() {
            json.typed("message").field("role", "user").list("content");
            for block in parts {
                if kit::is_attachment(block) {
                    part_or_note(block, json);
                } else {
                    user_part(block, json)?;
                }
            }
            mark.into_iter().for_each(|mark| mark.add_to_last_part(json));
            json.end_list().end();
        }
        Ok(())
    }

    fn reply(&mut self, message: &Message, position: usize, json: &mut Writer<'_>) -> Result<()> {
        if let Some(item) = self.added_tools(position) {
            json.raw(&item);
            self.additions.mark_sent(position);
        }
        let Origin { provider, host, model, .. } = &self.target;
        let origin = message.origin.as_ref().filter(|o| o.provider == *provider && o.host == *host);
        // OpenAI sorts out what another of its models can read. Behind a gateway, another model
        // can be another vendor.
        let keeps_reasoning = position >= self.reasoning_from
            && origin.is_some_and(|origin| origin.model == *model || host == HOST);
        self.sends_ids = true;
        // The server refuses reasoning that no item follows.
        let mut last_item_end = json.0.len();
        let unanswered = waiting_for_client(&message.content);
        for (index, block) in message.content.iter().enumerate() {
            let native = kit::native(block, ITEM_FORMAT).filter(|_| origin.is_some());
            let item: Members<'_> = native.map(kit::replay_data).transpose()?.unwrap_or_default();
            let item = item.without(&OUTPUT_ONLY);
            match &block.kind {
                BlockKind::Thinking { .. } | BlockKind::RedactedThinking { .. } => {
                    self.reasoning(if keeps_reasoning { item } else { Members::default() }, json);
                    continue;
                }
                BlockKind::Text { .. } if is_blank(block) || kit::is_explanation(block) => {
                    continue;
                }
                BlockKind::Text { text, .. } => self.text(text, &item, json),
                BlockKind::ToolUse { tool_use: call, .. } => {
                    self.id(&item, Some("fc"), json.typed("function_call"));
                    json.field("call_id", self.call_ids.call(call));
                    json.field("name", kit::call_name(call));
                    json.field("arguments", kit::call_arguments(call));
                    json.members(&item.without(&["id"])).end();
                }
                BlockKind::ServerToolUse { .. } | BlockKind::Opaque { .. } => {
                    if item.is_empty() || unanswered.iter().any(|(at, _)| *at == index) {
                        continue;
                    }
                    let start = json.0.len();
                    let lost_id = !self.id(&item, None, json.object()) && item.get("id").is_some();
                    if lost_id && item.text("type").is_some_and(|kind| NEED_AN_ID.contains(&&*kind))
                    {
                        json.0.truncate(start);
                        continue;
                    }
                    json.members(&item.without(&["id"])).end();
                }
                _ => return Err(kit::misplaced_block("assistant")),
            }
            last_item_end = json.0.len();
        }
        json.0.truncate(last_item_end);
        Ok(())
    }
}

impl Input {
    pub(crate) fn new(target: Origin, reasoning_from: usize, additions: Additions) -> Self {
        Self {
            target,
            reasoning_from,
            additions,
            call_ids: CallIds::new(IdFormat::UpTo(MAX_ID_BYTES)),
            item_ids: HashSet::new(),
            sends_ids: true,
        }
    }

    /// The item that declares the added tools which are due at `position`.
    pub(crate) fn added_tools(&self, position: usize) -> Option<String> {
        let tools = self.additions.due(position)?;
        Some(format!(r#"{{"type":"additional_tools","role":"developer","tools":[{tools}]}}"#))
    }

    fn result(&mut self, result: &ToolResult, mark: Option<Mark>, json: &mut Writer<'_>) {
        json.typed("function_call_output").field("call_id", self.call_ids.result(result));
        if result.content.iter().all(|block| block.as_text().is_some()) {
            Mark::write_text(mark, json, "output", "input_text", &kit::result_text(result));
        } else {
            json.list("output");
            for block in result.content.iter().filter(|block| !is_blank(block)) {
                part_or_note(block, json);
            }
            mark.into_iter().for_each(|mark| mark.add_to_last_part(json));
            json.end_list();
        }
        json.end();
    }

    /// OpenAI can read only encrypted reasoning. Other servers send it in the clear, and some of
    /// them need it back; its id would refer to something that was never stored.
    fn reasoning(&mut self, item: Members<'_>, json: &mut Writer<'_>) {
        let encrypted = item.get("encrypted_content").is_some();
        if !encrypted && item.get("content").is_none() {
            self.sends_ids = false;
            return;
        }
        json.object();
        self.sends_ids = encrypted;
        if !self.id(&item, Some(""), json) {
            self.sends_ids = false;
        }
        if item.get("summary").is_none() {
            json.list("summary").end_list();
        }
        json.members(&item.without(&["id"])).end();
    }

    fn text(&mut self, text: &str, item: &Members<'_>, json: &mut Writer<'_>) {
        json.typed("message").field("role", "assistant");
        if self.id(item, Some("msg"), json) {
            json.field("status", "completed");
        }
        json.optional("phase", item.get("phase")).list("content");
        if item.get("refusal").is_some() {
            json.typed("refusal").field("refusal", text);
        } else {
            json.typed("output_text").field("text", text).key("annotations");
            json.raw(item.get("annotations").map_or("[]", |annotations| annotations.get()));
        }
        json.end().end_list().end();
    }

    /// Writes the item's id if the server would take it, and tells whether it did. `prefix` is what
    /// the id of such an item starts with. A hosted tool's item has none: its id is all that
    /// names it, so it goes back in any form.
    fn id(&mut self, item: &Members<'_>, prefix: Option<&str>, json: &mut Writer<'_>) -> bool {
        let id = item.text("id").filter(|id| {
            self.sends_ids
                && prefix.is_none_or(|prefix| id.starts_with(prefix) && id.len() <= MAX_ID_BYTES)
                && self.item_ids.insert(stable_hash(0, id.as_bytes()))
        });
        json.optional("id", id.as_ref());
        id.is_some()
    }
}

/// The position and the type of each item of a reply that waits for the client. Nothing answers
/// such an item, and the server refuses it in a request without its answer.
pub(super) fn waiting_for_client(blocks: &[Block]) -> Vec<(usize, String)> {
    let (mut waiting, mut answered, mut text_follows) = (Vec::new(), HashSet::new(), false);
    for (position, block) in blocks.iter().enumerate().rev() {
        text_follows |= block.as_text().is_some();
        let is_hosted =
            matches!(block.kind, BlockKind::ServerToolUse { .. } | BlockKind::Opaque { .. });
        let Some(json) = kit::native(block, ITEM_FORMAT).filter(|_| is_hosted) else { continue };
        let item: Members<'_> = serde_json::from_str(json).unwrap_or_default();
        let (kind, call_id) = (item.text("type").unwrap_or_default(), item.text("call_id"));
        // xAI reports the searches that it runs itself as custom calls, and then answers.
        let is_for_client = FOR_THE_CLIENT.contains(&&*kind)
            || item.text("execution").is_some_and(|side| side == "client")
            || kind == "custom_tool_call" && !text_follows;
        if kind.ends_with("_output") {
            answered.extend(call_id);
        } else if is_for_client && call_id.is_none_or(|id| !answered.contains(&id)) {
            waiting.push((position, kind.into_owned()));
        }
    }
    waiting
}

fn part_or_note(block: &Block, json: &mut Writer<'_>) {
    if let Err(reason) = user_part(block, json) {
        json.typed("input_text").field("text", kit::left_out(&reason)).end();
    }
}

/// Whether the server takes this image or document.
pub(crate) fn check_attachment(block: &Block) -> Result<()> {
    match &block.kind {
        BlockKind::Image { source, .. } => kit::check_image(source),
        _ => Ok(()),
    }
}

/// Writes nothing if it fails.
fn user_part(block: &Block, json: &mut Writer<'_>) -> Result<()> {
    match &block.kind {
        BlockKind::Text { text, .. } => json.typed("input_text").field("text", text),
        BlockKind::Image { source, .. } => {
            kit::check_image(source)?;
            json.typed("input_image").field("image_url", kit::media_url(source));
            json.field("detail", "auto")
        }
        BlockKind::Document { source: Media::Url { url, .. }, .. } => {
            json.typed("input_file").field("file_url", url)
        }
        BlockKind::Document { source, .. } => {
            json.typed("input_file").field("filename", "document.pdf");
            json.field("file_data", kit::media_url(source))
        }
        _ => return Err(kit::misplaced_block("user")),
    };
    json.end();
    Ok(())
}
