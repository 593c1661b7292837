//! Writes the `messages` of a request.

use std::collections::HashSet;

use agentkit_core::{
    Block, BlockKind, Media, Message, Result, Role, Source, ToolResult,
    kit::{self, Additions, CallIds, IdFormat, Members, Sources, Writer, stable_hash},
    provider::MessageEncoder,
};

use crate::{
    Host, images,
    loading::Loading,
    replay::{self, BLOCK_FORMAT, Note, Withheld},
    sources,
};

/// The server refuses blank text, but also thinking that ends a message or has changed neighbours.
const FILLER: &str = "[no text]";

/// What the messages written so far end with.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Last {
    Nothing,
    Prompt,
    Results,
    /// A reply of this server, which it can continue.
    Reply,
    /// Any other assistant message.
    Prefill,
}

/// What the rest of the request needs to know about the messages.
#[derive(Clone, Copy)]
pub(crate) struct Sent {
    /// Covers the tools, the system prompt and the messages, without cache marks.
    pub(crate) hash: u64,
    pub(crate) last: Last,
    pub(crate) turn_began_with_thinking: bool,
    /// Where the previous request's mark stood, and where this one's goes. A lookup reaches only
    /// about 20 blocks back, so after many parallel calls the second alone would miss the cache.
    pub(crate) cache_points: [Option<usize>; 2],
    /// Where the marks that the request asks for go.
    pub(crate) asked_points: [Option<usize>; 2],
}

/// All that the encoded messages depend on, besides the history and the added tools.
#[derive(PartialEq)]
pub(crate) struct Settings {
    pub(crate) host: String,
    pub(crate) cloud: Option<Host>,
    /// The hash of the tools and the system prompt.
    pub(crate) preamble: u64,
    pub(crate) binds_thinking: bool,
    pub(crate) withheld: Withheld,
    pub(crate) loading: Option<Loading>,
    pub(crate) cache_points: [usize; 2],
    pub(crate) sources: Sources,
    pub(crate) cites_pdfs: bool,
}

pub(crate) struct Encoder {
    settings: Settings,
    additions: Additions,
    position: usize,
    ids: CallIds,
    server_calls: HashSet<String>,
    pub(crate) sent: Sent,
}

impl MessageEncoder for Encoder {
    fn same_settings(&self, fresh: &Self) -> bool {
        self.settings == fresh.settings && self.additions == fresh.additions
    }

    fn encode(&mut self, message: &Message, out: &mut Vec<u8>) -> Result<()> {
        let excess = &self.settings.withheld.images;
        let message = images::without_excess(message, self.position, excess);
        let message = &*self.settings.sources.apply(&message);
        for (point, offset) in self.settings.cache_points.iter().zip(&mut self.sent.asked_points) {
            if *point == self.position {
                *offset = self.sent.cache_points[1];
            }
        }
        let is_reply = message.role == Role::Assistant;
        let (len_before, hash_before) = (out.len(), self.sent.hash);
        let added = is_reply.then(|| self.added_tools(self.position)).flatten();
        if let Some((messages, hash)) = &added {
            out.extend_from_slice(messages.as_bytes());
            self.sent.hash = *hash;
        }
        let start = out.len();
        let mut json = Writer(out);
        json.object().field("role", if is_reply { "assistant" } else { "user" }).list("content");
        let empty = json.0.len();
        let last =
            if is_reply { self.reply(message, &mut json)? } else { self.user(message, &mut json)? };
        self.position += 1;
        if json.0.len() == empty {
            out.truncate(len_before);
            self.sent.hash = hash_before;
            return Ok(());
        }
        if added.is_some() {
            self.additions.mark_sent(self.position - 1);
        }
        if !is_reply {
            let [earlier, latest] = self.sent.cache_points;
            let follows_reply = matches!(self.sent.last, Last::Reply | Last::Prefill);
            let previous = if follows_reply || earlier.is_none() { latest } else { earlier };
            self.sent.cache_points = [previous, Some(json.0.len() - 1)];
        }
        json.end_list().end();
        self.sent.last = last;
        self.sent.hash = stable_hash(self.sent.hash, out.get(start..).unwrap_or_default());
        Ok(())
    }
}

impl Encoder {
    pub(crate) fn new(settings: Settings, additions: Additions) -> Self {
        Self {
            sent: Sent {
                hash: settings.preamble,
                last: Last::Nothing,
                turn_began_with_thinking: false,
                cache_points: [None; 2],
                asked_points: [None; 2],
            },
            settings,
            additions,
            position: 0,
            ids: CallIds::new(IdFormat::UpTo(64)),
            server_calls: HashSet::new(),
        }
    }

    /// The messages that add the tools which are due at `position`, and the hash that covers them
    /// too. They must stand between a user's message and a reply, so elsewhere the tools wait.
    pub(crate) fn added_tools(&self, position: usize) -> Option<(String, u64)> {
        let follows_user = matches!(self.sent.last, Last::Prompt | Last::Results);
        let loading = self.settings.loading.filter(|_| follows_user)?;
        let messages = loading.messages(&self.additions.due(position)?, self.position);
        let hash = stable_hash(self.sent.hash, messages.as_bytes());
        Some((messages, hash))
    }

    fn user(&mut self, message: &Message, json: &mut Writer<'_>) -> Result<Last> {
        for result in message.tool_results() {
            self.result(result, json);
        }
        // An error or search results can hold only text, so their images and documents follow.
        for result in message.tool_results().filter(|r| r.is_error || sources::fill(r)) {
            let media = result.content.iter().filter(|block| block.as_text().is_none());
            media.for_each(|block| part_or_note(block, &self.settings, json));
        }
        let after_results = json.0.len();
        for block in &message.content {
            if kit::is_attachment(block) {
                part_or_note(block, &self.settings, json);
            } else if !matches!(block.kind, BlockKind::ToolResult { .. }) {
                user_part(block, &self.settings, json)?;
            }
        }
        Ok(if json.0.len() == after_results { Last::Results } else { Last::Prompt })
    }

    fn result(&mut self, result: &ToolResult, json: &mut Writer<'_>) {
        json.typed("tool_result").field("tool_use_id", self.ids.result(result));
        if sources::fill(result) {
            let tool = Source::new(&result.name);
            json.list("content");
            for block in &result.content {
                if let Some(text) = block.as_text().filter(|text| !is_blank(text)) {
                    sources::write_text(block.source.as_deref().unwrap_or(&tool), text, json);
                }
            }
            json.end_list();
        } else if result.is_error || result.content.iter().all(|block| block.as_text().is_some()) {
            json.optional("content", Some(kit::result_text(result)).filter(|t| !is_blank(t)));
        } else {
            json.list("content");
            result.content.iter().for_each(|block| part_or_note(block, &self.settings, json));
            json.end_list();
        }
        json.optional("is_error", result.is_error.then_some(true)).end();
    }

    fn reply(&mut self, message: &Message, json: &mut Writer<'_>) -> Result<Last> {
        let own = replay::is_from(message, &self.settings.host);
        let same_prefix = own && Note::of(message).is_some_and(|n| n.prefix == self.sent.hash);
        let keeps_thinking = self.position >= self.settings.withheld.thinking_before
            && (same_prefix || !self.settings.binds_thinking);
        let empty = json.0.len();
        // Where the last thinking block ended, and whether the block just before was that one.
        let (mut thinking_end, mut follows_thinking) = (None, false);
        let mut begins_with_thinking = false;
        for block in &message.content {
            let native = kit::native(block, BLOCK_FORMAT).filter(|_| own);
            let native: Members<'_> = native.map(kit::replay_data).transpose()?.unwrap_or_default();
            let native = self.without_withheld_caller(native);
            let thinking = match &block.kind {
                BlockKind::Thinking { thinking, .. } => Some(thinking),
                BlockKind::RedactedThinking { .. } => None,
                _ => {
                    self.reply_part(block, &native, same_prefix, json)?;
                    follows_thinking = false;
                    continue;
                }
            };
            let is_signed = native.get("signature").or(native.get("data")).is_some();
            if keeps_thinking && is_signed {
                begins_with_thinking |= json.0.len() == empty;
                if thinking_end == Some(json.0.len()) && !follows_thinking {
                    json.typed("text").field("text", FILLER).end();
                }
                match thinking {
                    Some(text) => json.typed("thinking").field("thinking", text),
                    None => json.object(),
                };
                thinking_end = Some(json.members(&native).end().0.len());
                follows_thinking = true;
            }
        }
        if thinking_end == Some(json.0.len()) {
            json.typed("text").field("text", FILLER).end();
        }
        if matches!(self.sent.last, Last::Nothing | Last::Prompt) {
            self.sent.turn_began_with_thinking = begins_with_thinking;
        }
        Ok(if own { Last::Reply } else { Last::Prefill })
    }

    /// A call that the server's code made becomes an ordinary one once that code is left out.
    fn without_withheld_caller<'a>(&self, native: Members<'a>) -> Members<'a> {
        if self.settings.withheld.server_calls.is_empty() {
            return native;
        }
        let code = native.parse::<Members<'_>>("caller").ok().and_then(|c| c.text("tool_id"));
        let is_withheld =
            self.settings.withheld.server_calls.iter().any(|id| code.as_deref() == Some(id));
        if is_withheld { native.without(&["caller"]) } else { native }
    }

    /// Any block of a reply but thinking. `native` is empty unless this server wrote the block.
    fn reply_part(
        &mut self,
        block: &Block,
        native: &Members<'_>,
        same_prefix: bool,
        json: &mut Writer<'_>,
    ) -> Result<()> {
        match &block.kind {
            BlockKind::Text { text, .. } if is_blank(text) || kit::is_explanation(block) => {}
            // After a cut or a clearing, that place may hold another source or none.
            BlockKind::Text { text, .. } if !same_prefix && sources::cite_by_place(native) => {
                json.typed("text").field("text", text).end();
            }
            BlockKind::Text { text, .. } => {
                json.typed("text").field("text", text).members(native).end();
            }
            BlockKind::ToolUse { tool_use: call, .. } => {
                json.typed("tool_use").field("id", self.ids.call(call));
                json.field("name", kit::call_name(call));
                json.key("input").raw(&kit::call_arguments(call)).members(native).end();
            }
            BlockKind::ServerToolUse { server_tool_use: call, .. } => {
                if !native.is_empty() && !self.settings.withheld.server_calls.contains(&call.id) {
                    self.server_calls.insert(call.id.clone());
                    json.object().members(native).field("id", &call.id).field("name", &call.name);
                    json.key("input").raw(&kit::call_arguments(call)).end();
                }
            }
            BlockKind::Opaque { .. } => {
                // A server tool's result can be in a later message than its call, which a
                // truncation may have removed.
                let has_call = |id: &str| same_prefix || self.server_calls.contains(id);
                if !native.is_empty() && native.text("tool_use_id").is_none_or(|id| has_call(&id)) {
                    json.object().members(native).end();
                }
            }
            _ => return Err(kit::misplaced_block("assistant")),
        }
        Ok(())
    }
}

/// Refuses an image or a document that the server takes in no request.
pub(crate) fn check_attachment(block: &Block, cloud: Option<Host>) -> Result<()> {
    match (&block.kind, cloud.filter(|cloud| !cloud.takes_urls())) {
        (
            BlockKind::Image { source: Media::Url { .. }, .. }
            | BlockKind::Document { source: Media::Url { .. }, .. },
            Some(cloud),
        ) => Err(kit::unsupported(format!(
            "{cloud:?} does not fetch an image or a document from its URL; send its bytes"
        ))),
        _ => images::as_image(block).map_or(Ok(()), images::check),
    }
}

/// The blocks of a message, with those of each tool result in its place.
pub(crate) fn parts(message: &Message) -> impl Iterator<Item = &Block> {
    message.content.iter().flat_map(|block| match &block.kind {
        BlockKind::ToolResult { tool_result, .. } => &tool_result.content,
        _ => std::slice::from_ref(block),
    })
}

fn part_or_note(block: &Block, settings: &Settings, json: &mut Writer<'_>) {
    let checked = check_attachment(block, settings.cloud);
    if let Err(reason) = checked.and_then(|()| user_part(block, settings, json)) {
        json.typed("text").field("text", kit::left_out(&reason)).end();
    }
}

/// Writes nothing if it fails.
fn user_part(block: &Block, settings: &Settings, json: &mut Writer<'_>) -> Result<()> {
    let (kind, source) = match &block.kind {
        BlockKind::Text { text, .. } => {
            match &block.source {
                _ if is_blank(text) => {}
                Some(source) => sources::write_text(source, text, json),
                None => _ = json.typed("text").field("text", text).end(),
            }
            return Ok(());
        }
        BlockKind::Image { source, .. } => ("image", source),
        BlockKind::Document { source, .. } => ("document", source),
        _ => return Err(kit::misplaced_block("user")),
    };
    json.typed(kind).key("source");
    match source {
        Media::Data { media_type, data, .. } => {
            let real = (kind == "image").then(|| images::real_type(data)).flatten();
            let media_type = real.unwrap_or(media_type);
            json.typed("base64").field("media_type", media_type).field("data", kit::base64(data))
        }
        _ => json.typed("url").field("url", kit::media_url(source)),
    };
    json.end();
    if kind == "document" && settings.cites_pdfs {
        sources::enable_for_pdf(block.source.as_deref(), json);
    }
    json.end();
    Ok(())
}

fn is_blank(text: &str) -> bool {
    text.trim_start().is_empty()
}
