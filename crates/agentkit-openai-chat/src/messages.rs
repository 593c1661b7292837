//! Writes the `messages` of a request.

use std::borrow::Cow;

use agentkit_core::{
    Block, BlockKind, Media, Message, Origin, Result, ToolResult,
    kit::{self, CallIds, IdFormat, Members, Writer, is_blank, unsupported},
};
use agentkit_openai::kit::{Mark, WireForm};

use crate::{
    BLOCK_FORMAT,
    server::{PdfPart, Reasoning, Server},
};

/// Google's stand-in for the signature of a call that another model made.
const NO_SIGNATURE: &str = r#"{"google":{"thought_signature":"skip_thought_signature_validator"}}"#;

pub(crate) struct Messages {
    target: Origin,
    server: Server,
    ids: CallIds,
    after_tool: bool,
    /// Messages before this position lose their reasoning and signatures.
    reasoning_from: usize,
}

impl WireForm for Messages {
    fn same_settings(&self, fresh: &Self) -> bool {
        self.target == fresh.target
            && self.server == fresh.server
            && self.reasoning_from == fresh.reasoning_from
    }

    /// A tool message holds only text, so the results' images and documents follow in the user's.
    fn user(&mut self, message: &Message, mark: Option<Mark>, json: &mut Writer<'_>) -> Result<()> {
        let mut parts: Vec<Cow<'_, Block>> = Vec::new();
        let is_part = |block: &&Block| {
            !matches!(block.kind, BlockKind::ToolResult { .. }) && !is_blank(block)
        };
        let mut own_parts = message.content.iter().filter(is_part).peekable();
        let mut results = message.tool_results().peekable();
        while let Some(result) = results.next() {
            let is_last = results.peek().is_none() && own_parts.peek().is_none();
            self.result(result, mark.filter(|_| is_last), &mut parts, json);
        }
        for block in own_parts {
            parts.push(match self.check(block) {
                Ok(()) => Cow::Borrowed(block),
                Err(reason) if kit::is_attachment(block) => {
                    Cow::Owned(Block::text(kit::left_out(&reason)))
                }
                Err(misplaced) => return Err(misplaced),
            });
        }
        if parts.is_empty() {
            return Ok(());
        }
        if std::mem::take(&mut self.after_tool) && !self.server.user_after_tool {
            json.object().field("role", "assistant").field("content", "Noted.").end();
        }
        json.object().field("role", "user");
        if let [only] = &parts[..]
            && let Some(text) = only.as_text()
        {
            Mark::write_text(mark, json, "content", "text", text);
        } else {
            json.list("content");
            parts.iter().for_each(|block| user_part(block, self.server.pdf_part, json));
            mark.into_iter().for_each(|mark| mark.add_to_last_part(json));
            json.end_list();
        }
        json.end();
        Ok(())
    }

    fn reply(&mut self, message: &Message, position: usize, json: &mut Writer<'_>) -> Result<()> {
        // Behind a gateway, another model can be another vendor.
        let same_model = message.origin.as_ref() == Some(&self.target);
        let own = same_model && position >= self.reasoning_from;
        // A model that has signed a call wants a signature, whatever server is in front of it.
        let is_signed = |block: &Block| {
            let native = kit::native(block, BLOCK_FORMAT).filter(|_| same_model);
            native.is_some_and(|json| json.contains("\"thought_signature\""))
        };
        let needs_stand_in = !own
            && (self.server.reasoning == Reasoning::Signed
                || message.content.iter().any(is_signed));
        let native = |block| {
            let native = kit::native(block, BLOCK_FORMAT).filter(|_| own);
            native.map(kit::replay_data::<Members<'_>>).transpose().map(Option::unwrap_or_default)
        };
        let (mut thinking, mut reasoning, mut calls) = ("", Members::default(), Vec::new());
        for block in &message.content {
            match &block.kind {
                BlockKind::Thinking { thinking: text, .. } => {
                    (thinking, reasoning) = (text, native(block)?);
                }
                BlockKind::ToolUse { tool_use, .. } => calls.push((tool_use, native(block)?)),
                BlockKind::Text { .. }
                | BlockKind::RedactedThinking { .. }
                | BlockKind::ServerToolUse { .. }
                | BlockKind::Opaque { .. } => {}
                _ => return Err(kit::misplaced_block("assistant")),
            }
        }
        let own_words = message.content.iter().filter(|block| !kit::is_explanation(block));
        let text: String = own_words.filter_map(Block::as_text).collect();
        let text = Some(text).filter(|text| !text.trim_start().is_empty());
        if text.is_none() && calls.is_empty() {
            return Ok(());
        }
        self.after_tool = false;
        json.object().field("role", "assistant");
        let field = reasoning.text("field");
        content(text, field.as_deref().map(|field| (field, thinking)), json);
        json.optional("reasoning_details", reasoning.get("reasoning_details"));
        if calls.is_empty() {
            json.end();
            return Ok(());
        }
        if self.server.reasoning == Reasoning::Switched
            && field.as_deref() != Some("reasoning_content")
        {
            json.field("reasoning_content", "");
        }
        json.list("tool_calls");
        for (index, (call, extra)) in calls.iter().enumerate() {
            json.object().field("id", self.ids.call(call)).field("type", "function");
            json.key("function").object().field("name", kit::call_name(call));
            json.field("arguments", kit::call_arguments(call)).end().members(extra);
            if needs_stand_in && index == 0 {
                json.key("extra_content").raw(NO_SIGNATURE);
            }
            json.end();
        }
        json.end_list().end();
        Ok(())
    }
}

impl Messages {
    pub(crate) fn new(target: Origin, server: Server, reasoning_from: usize) -> Self {
        let ids =
            if server.short_call_ids { IdFormat::NineAlphanumerics } else { IdFormat::UpTo(40) };
        Self { target, server, ids: CallIds::new(ids), after_tool: false, reasoning_from }
    }

    fn result<'a>(
        &mut self,
        result: &'a ToolResult,
        mark: Option<Mark>,
        attached: &mut Vec<Cow<'a, Block>>,
        json: &mut Writer<'_>,
    ) {
        let (id, mut text) = (self.ids.result(result), kit::result_text(result));
        for block in result.content.iter().filter(|block| block.as_text().is_none()) {
            let note = match self.check(block) {
                Ok(()) => {
                    let label = Block::text(format!("Attached to the result of call {id}:"));
                    attached.extend([Cow::Owned(label), Cow::Borrowed(block)]);
                    "[An attachment follows in the next user message.]".into()
                }
                Err(reason) => kit::left_out(&reason),
            };
            let gap = if text.is_empty() { "" } else { "\n" };
            text.to_mut().extend([gap, &note]);
        }
        json.object().field("role", "tool").field("tool_call_id", id);
        Mark::write_text(mark.filter(|_| attached.is_empty()), json, "content", "text", &text);
        json.end();
        self.after_tool = true;
    }

    /// Whether the server takes this block from the user.
    pub(crate) fn check(&self, block: &Block) -> Result<()> {
        let refused = |what| {
            let host = &self.target.host;
            unsupported(format!("{host} takes no {what}; if it does, say so with `Server::{what}`"))
        };
        match &block.kind {
            BlockKind::Text { .. } => Ok(()),
            BlockKind::Image { .. } if !self.server.images => Err(refused("images")),
            BlockKind::Image { source: Media::Url { .. }, .. } if !self.server.image_urls => {
                Err(refused("image_urls"))
            }
            BlockKind::Image { source: Media::Data { media_type, .. }, .. }
                if media_type == "image/gif" && !self.server.gifs =>
            {
                Err(refused("gifs"))
            }
            BlockKind::Image { source, .. } => kit::check_image(source),
            BlockKind::Document { .. } if !self.server.pdfs => Err(refused("pdfs")),
            BlockKind::Document { .. } if self.server.pdf_part == PdfPart::DocumentUrl => Ok(()),
            BlockKind::Document { source: Media::Url { .. }, .. } => Err(unsupported(
                "Chat Completions takes no PDF by its URL; send its bytes with `Block::pdf_data`",
            )),
            BlockKind::Document { .. } => Ok(()),
            _ => Err(kit::misplaced_block("user")),
        }
    }
}

/// Writes a reply's text, and its thinking in the field that it came in.
fn content(text: Option<String>, thinking: Option<(&str, &str)>, json: &mut Writer<'_>) {
    match thinking {
        Some(("content", thinking)) => {
            json.list("content").typed("thinking").list("thinking");
            json.typed("text").field("text", thinking).end().end_list().end();
            if let Some(text) = text {
                json.typed("text").field("text", text).end();
            }
            json.end_list()
        }
        Some((field, thinking)) => json.field("content", text).field(field, thinking),
        None => json.field("content", text),
    };
}

/// Writes a block that [`Messages::check`] has passed.
fn user_part(block: &Block, pdf_part: PdfPart, json: &mut Writer<'_>) {
    match (&block.kind, pdf_part) {
        (BlockKind::Image { source, .. }, _)
        | (BlockKind::Document { source, .. }, PdfPart::ImageUrl) => {
            json.typed("image_url").key("image_url").object();
            json.field("url", kit::media_url(source)).end()
        }
        (BlockKind::Document { source, .. }, PdfPart::DocumentUrl) => {
            json.typed("document_url").field("document_url", kit::media_url(source))
        }
        (BlockKind::Document { source, .. }, PdfPart::File) => {
            json.typed("file").key("file").object().field("filename", "document.pdf");
            json.field("file_data", kit::media_url(source)).end()
        }
        _ => json.typed("text").field("text", block.as_text()),
    };
    json.end();
}
