//! How sources are sent where a protocol has no form for them.

use std::borrow::Cow;

use crate::data::{
    block::Block, block::BlockKind, citation::Source, message::Message, options::ToolChoice,
};
use crate::provider::Request;

/// How a request's sources are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sources {
    /// Texts and PDFs go in the protocol's own form, and images as for `Labelled`.
    Native,
    /// Each goes between tags, with a label for the model to write after what it cites.
    Labelled,
    /// Each goes between tags, and no citation is asked for.
    Plain,
}

impl Sources {
    /// Where the answer is JSON, a citation's mark would end up in the data.
    pub fn of(request: &Request, has_native_form: bool) -> Self {
        let forces_call =
            matches!(request.options.tool_choice, Some(ToolChoice::Required | ToolChoice::Tool(_)));
        match has_native_form {
            _ if request.output.is_some() => Self::Plain,
            // Claude writes its own marks into the input of a forced call.
            true if !forces_call => Self::Native,
            _ => Self::Labelled,
        }
    }

    /// The title and the address of a source in a native form. The loop knows the source by them.
    pub fn names(source: &Source) -> [String; 2] {
        source.names()
    }

    /// `message`, with ordinary blocks in place of the sources that have no native form.
    pub fn apply(self, message: &Message) -> Cow<'_, Message> {
        let mut parts = message.content.iter().flat_map(Block::parts);
        if parts.all(|part| self.source_to_write(part).is_none()) {
            return Cow::Borrowed(message);
        }
        let mut message = message.clone();
        self.write_out(&mut message.content);
        Cow::Owned(message)
    }

    fn source_to_write(self, block: &Block) -> Option<&Source> {
        let is_image = matches!(block.kind, BlockKind::Image { .. });
        block.source.as_deref().filter(|_| is_image || block.is_content() && self != Self::Native)
    }

    fn write_out(self, blocks: &mut Vec<Block>) {
        for mut block in std::mem::take(blocks) {
            if let BlockKind::ToolResult { tool_result } = &mut block.kind {
                self.write_out(&mut tool_result.content);
            }
            let Some(source) = self.source_to_write(&block) else {
                blocks.push(block);
                continue;
            };
            let attributes =
                [("title", &source.title), ("url", &source.url)].map(|(name, value)| {
                    let quoted = value.as_deref().map(serde_json::Value::from);
                    quoted.map(|quoted| format!(" {name}={quoted}")).unwrap_or_default()
                });
            let text = block.as_text().unwrap_or("[The attachment that follows.]");
            let mut tagged = format!("<source{}>\n{text}\n</source>", attributes.concat());
            if self != Self::Plain {
                let label = source.label();
                tagged += &format!(
                    "\nCite this source by writing [{label}] after each statement that rests on it."
                );
            }
            blocks.push(Block::text(tagged));
            blocks.extend(block.as_text().is_none().then(|| Block::of(block.kind)));
        }
    }
}
