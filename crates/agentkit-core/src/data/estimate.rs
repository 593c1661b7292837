//! Sizes of requests, for trimming, budgets and limiters. They never appear as `Usage`.

use std::ops::Deref;

use super::{block::Block, block::BlockKind, block::Media, message::Message};

/// A token is about 4 bytes of English and 3.5 of code. A low guess makes a request more likely to fit.
pub(crate) const BYTES_PER_TOKEN: u64 = 3;
/// The role markers and JSON that a chat template puts around a message, block or tool.
const FRAMING_BYTES: u64 = 24;
/// The tags around a source, and the line that says how to cite it.
const SOURCE_BYTES: u64 = 120;
const IMAGE_TOKENS: u64 = 1600;
/// A page is billed as its text plus a picture of it, and takes about 50 kB.
const DOCUMENT_BYTES_PER_TOKEN: u64 = 20;

/// The size of a request, in the units by which it is billed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    pub(crate) text_bytes: u64,
    pub(crate) images: u64,
    pub(crate) documents: u64,
    document_bytes: u64,
}

impl Size {
    pub(crate) fn estimated_tokens(self) -> u64 {
        self.text_bytes.div_ceil(BYTES_PER_TOKEN)
            + (self.images + self.documents) * IMAGE_TOKENS
            + self.document_bytes / DOCUMENT_BYTES_PER_TOKEN
    }

    pub(crate) fn add_text(&mut self, text: &str) {
        self.text_bytes += FRAMING_BYTES + text.len() as u64;
    }

    pub(crate) fn add_message(&mut self, message: &Message) {
        self.text_bytes += FRAMING_BYTES;
        message.content.iter().for_each(|block| self.add_block(block));
    }

    fn add_block(&mut self, block: &Block) {
        // Native data counts, because it holds reasoning and search results that the model reads again.
        self.text_bytes += block.native.as_ref().map_or(0, |native| native.json.len() as u64);
        if let Some(source) = &block.source {
            self.text_bytes += SOURCE_BYTES;
            source.texts().for_each(|text| self.add_text(text));
        }
        match &block.kind {
            BlockKind::Text { text } | BlockKind::Thinking { thinking: text } => {
                self.add_text(text)
            }
            BlockKind::Image { .. } => self.images += 1,
            BlockKind::Document { source } => {
                self.documents += 1;
                if let Media::Data { data, .. } = source {
                    self.document_bytes += data.len() as u64;
                }
            }
            BlockKind::ToolUse { tool_use: call }
            | BlockKind::ServerToolUse { server_tool_use: call } => {
                self.text_bytes += (call.id.len() + call.name.len()) as u64;
                self.add_text(&call.arguments);
            }
            BlockKind::ToolResult { tool_result } => {
                self.add_text(&tool_result.tool_use_id);
                tool_result.content.iter().for_each(|part| self.add_block(part));
            }
            BlockKind::RedactedThinking | BlockKind::Opaque => {}
        }
    }
}

/// The sum of each message's own estimate, so that the parts of a list add up to the whole.
pub(crate) fn estimate_tokens(messages: impl IntoIterator<Item: Deref<Target = Message>>) -> u64 {
    let each = messages.into_iter().map(|message| {
        let mut size = Size::default();
        size.add_message(&message);
        size.estimated_tokens()
    });
    each.sum()
}
