//! The protocol's content blocks, to and from a message's own.

use agent_client_protocol::v1::schema::{ContentBlock, EmbeddedResourceResource, ImageContent};

use crate::ui::{attachment, conversation::Label, failure::invalid};
use crate::{Block, Message, Result};

/// A linked file is only named. If the model reads it with a tool, the agent's rules apply.
pub(super) fn prompt(content: Vec<ContentBlock>) -> Result<Message> {
    let (mut label, mut blocks) = (Label::default(), Vec::new());
    for block in content {
        let (block, uri) = match block {
            ContentBlock::Text(given) if given.text.is_empty() => continue,
            ContentBlock::Text(given) => (Block::text(given.text), None),
            ContentBlock::Image(image) => {
                (attachment::from_base64(&image.data, Some(&image.mime_type), None)?, None)
            }
            ContentBlock::ResourceLink(link) => {
                (Block::text(format!("Linked file {:?}: {}", link.name, link.uri)), Some(link.uri))
            }
            ContentBlock::Resource(embedded) => match embedded.resource {
                EmbeddedResourceResource::TextResourceContents(file) => {
                    (attachment::text(&file.uri, &file.text), Some(file.uri))
                }
                EmbeddedResourceResource::BlobResourceContents(file) => {
                    let media_type = file.mime_type.as_deref();
                    (
                        attachment::from_base64(&file.blob, media_type, Some(&file.uri))?,
                        Some(file.uri),
                    )
                }
                _ => return Err(invalid("an attached file must have `text` or `blob`")),
            },
            _ => return Err(invalid("a prompt can hold only text, images and files")),
        };
        label.files.extend(uri.map(|uri| (blocks.len(), Some(uri))));
        blocks.push(block);
    }
    label.prompt(blocks)
}

/// An image whose bytes the block holds.
pub(super) fn image(block: &Block) -> Option<ContentBlock> {
    let (media_type, url) = attachment::media(block)?;
    let data = attachment::base64_of(&url).filter(|_| media_type.starts_with("image/"))?;
    Some(ContentBlock::Image(ImageContent::new(data, media_type)))
}

/// Editors read text as Markdown. A tool's output must show as it is, and load no image.
pub(super) fn fenced(text: &str) -> ContentBlock {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}\n{}\n{fence}", text.trim_end_matches('\n')).into()
}
