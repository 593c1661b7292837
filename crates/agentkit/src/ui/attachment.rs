//! The files of a message. They travel as `data:` URLs, and no other URL is ever fetched.

use base64::{Engine, engine::general_purpose::STANDARD};
use data_url::DataUrl;

use super::failure::invalid;
use crate::{Block, BlockKind, Media, Result};

/// An image or a PDF as such a block, and any other file as text under a line that names it.
pub(super) fn read(url: &str, media_type: Option<&str>, name: Option<&str>) -> Result<Block> {
    let name = name.unwrap_or("file");
    let refuse = |why: &str| invalid(format!("the attachment {name:?} {why}"));
    let url = DataUrl::process(url)
        .map_err(|_| refuse("must be sent as a data: URL, since the server fetches no URL"))?;
    let (bytes, _) = url.decode_to_vec().map_err(|_| refuse("is not valid Base64"))?;
    let in_url = format!("{}/{}", url.mime_type().type_, url.mime_type().subtype);
    let media_type = media_type.filter(|given| !given.is_empty()).unwrap_or(&in_url);
    match media_type.to_ascii_lowercase().as_str() {
        _ if bytes.is_empty() => Err(refuse("is empty")),
        "application/pdf" => Ok(Block::pdf_data(bytes)),
        image if image.starts_with("image/") && image != "image/svg+xml" => {
            Ok(Block::image_data(image, bytes))
        }
        // Browsers give source code and CSV files all kinds of media types, so the bytes decide.
        _ => match encoding_rs::UTF_8.decode(&bytes) {
            (content, _, false) if !content.contains('\0') => Ok(text(name, &content)),
            _ => Err(refuse("is not an image, a PDF, or text in UTF-8")),
        },
    }
}

pub(super) fn from_base64(
    data: &str,
    media_type: Option<&str>,
    name: Option<&str>,
) -> Result<Block> {
    read(&format!("data:;base64,{data}"), media_type, name)
}

pub(super) fn text(name: &str, content: &str) -> Block {
    Block::text(format!("Attached file {name:?}:\n{content}"))
}

/// The media type and the URL of an image or a document.
pub(super) fn media(block: &Block) -> Option<(&str, String)> {
    let (source, kind) = match &block.kind {
        BlockKind::Image { source, .. } => (source, "image/*"),
        BlockKind::Document { source, .. } => (source, "application/pdf"),
        _ => return None,
    };
    match source {
        Media::Data { media_type, data, .. } => Some((media_type, data_url(media_type, data))),
        Media::Url { url, .. } => Some((kind, url.clone())),
        _ => None,
    }
}

pub(super) fn data_url(media_type: &str, bytes: &[u8]) -> String {
    format!("data:{media_type};base64,{}", STANDARD.encode(bytes))
}

pub(super) fn base64_of(url: &str) -> Option<&str> {
    Some(url.strip_prefix("data:")?.split_once(";base64,")?.1)
}
