//! Claude's limits on images. The server reads the header of a PNG, and of no other format.

use serde_json::Value;

use super::claude::Model;
use super::{Verdict, among};
use crate::images::Header;
use crate::request::{Request, list, string};

pub(super) fn check(request: &Request) -> Verdict {
    let mut images = Vec::new();
    for (index, message) in request.messages().iter().enumerate() {
        for (position, block) in list(&message["content"]).iter().enumerate() {
            let inside = [block].into_iter().chain(list(&block["content"]));
            let found = inside.filter(|block| block["type"] == "image");
            images.extend(found.map(|image| (index, position, &image["source"])));
        }
    }
    let (count, old) = (images.len(), Model::of(request).is_some_and(|model| model.version < 46));
    let most = if old { 100 } else { 600 };
    require!(18, count <= most, "Too much media: 0 document pages + {count} images > {most}");
    for (index, position, source) in images {
        if source["type"] == "base64" {
            let path = format!("messages.{index}.content.{position}.image.source.base64");
            image(source, count > 20, &path)?;
        }
    }
    Ok(())
}

fn image(source: &Value, one_of_many: bool, path: &str) -> Verdict {
    const MAX_BYTES: usize = 10 << 20;
    let (media, data) = (string(&source["media_type"]), string(&source["data"]));
    let known = among(media, "image/jpeg image/png image/gif image/webp");
    require!(18, known, "{path}.media_type: '{media}' is not supported");
    require!(
        18,
        data.len() <= MAX_BYTES,
        "{path}: image exceeds 10 MB maximum: {} bytes > {MAX_BYTES} bytes",
        data.len()
    );
    let Some(Header { longest_side, damaged }) = Header::read(data) else { return Ok(()) };
    require!(18, !damaged, "Could not process image");
    require!(
        18,
        media == "image/png",
        "{path}: The image was specified using the {media} media type, but the image appears to \
         be a image/png image"
    );
    let exceeds = "At least one of the image dimensions exceed max allowed size";
    require!(18, longest_side <= 8000, "{path}.data: {exceeds}: 8000 pixels");
    require!(
        18,
        longest_side <= 2000 || !one_of_many,
        "{path}.data: {exceeds} for many-image requests: 2000 pixels"
    );
    Ok(())
}
