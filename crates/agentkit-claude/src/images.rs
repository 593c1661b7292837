//! Claude's limits on images. One image beyond them fails the whole request, and every later one.

use std::{borrow::Cow, collections::VecDeque};

use agentkit_core::{
    Block, BlockKind, History, Media, Message, Result,
    kit::{self, unsupported},
};
use imagesize::ImageType;

/// 10 MiB in Base64.
const MAX_BYTES: usize = (10 << 20) / 4 * 3;
const MAX_SIDE: usize = 8000;
/// A request with more images than this takes none with a side over `MAX_SIDE_AMONG_MANY`.
const FEW: usize = 20;
const MAX_SIDE_AMONG_MANY: usize = 2000;

/// The position of a message in the request, and of an image among that message's images.
pub(crate) type Place = (usize, usize);

/// Refuses an image that Claude takes in no request. One whose header cannot be read is left for
/// the server to judge.
pub(crate) fn check(image: &Media) -> Result<()> {
    kit::check_image(image)?;
    let fault = match (image, dimensions(image)) {
        (_, Some((width, height))) if width.max(height) > MAX_SIDE => format!(
            "an image has {width}x{height} pixels, and Claude takes up to {MAX_SIDE} on a side; \
             scale it down or cut it into parts"
        ),
        (Media::Data { data, .. }, _) if data.len() > MAX_BYTES => format!(
            "an image has {} bytes, and Claude takes up to {MAX_BYTES}; scale it down",
            data.len()
        ),
        _ => return Ok(()),
    };
    Err(unsupported(fault))
}

/// The type that an image's bytes show. Claude refuses an image that is labelled as another.
pub(crate) fn real_type(data: &[u8]) -> Option<&'static str> {
    match imagesize::image_type(data).ok()? {
        ImageType::Jpeg => Some("image/jpeg"),
        ImageType::Png => Some("image/png"),
        ImageType::Gif => Some("image/gif"),
        ImageType::Webp => Some("image/webp"),
        _ => None,
    }
}

fn dimensions(image: &Media) -> Option<(usize, usize)> {
    let Media::Data { data, .. } = image else { return None };
    imagesize::blob_size(data).ok().map(|size| (size.width, size.height))
}

fn is_large(image: &Media) -> bool {
    dimensions(image).is_some_and(|(width, height)| width.max(height) > MAX_SIDE_AMONG_MANY)
}

/// The images that must be left out for the rest to fit in one request, in rising order.
///
/// The oldest go first. Leaving out an image that was sent before costs the prompt cache, so half
/// of the room is freed at once. An image that is left out stays out as the history grows.
pub(crate) fn excess(history: &History, max_images: usize) -> Vec<Place> {
    let mut excess = Vec::new();
    if history.iter().flat_map(|message| images(message)).nth(FEW).is_none() {
        return excess;
    }
    let (mut small, mut large) = (VecDeque::new(), VecDeque::new());
    for (position, message) in history.iter().enumerate() {
        for (nth, image) in images(message).enumerate().filter(|(_, image)| check(image).is_ok()) {
            if is_large(image) { &mut large } else { &mut small }.push_back((position, nth));
        }
        let mut shrink = |sent: &mut VecDeque<Place>, room: usize| {
            if sent.len() > room {
                let new = sent.iter().filter(|(at, _)| *at == position).count();
                let kept = new.clamp(room.div_ceil(2), room);
                excess.extend(sent.drain(..sent.len() - kept));
            }
        };
        shrink(&mut small, max_images);
        shrink(&mut large, FEW.saturating_sub(small.len()));
    }
    excess.sort_unstable();
    excess
}

/// The message at `position`, with a note in place of each of its images that is in `excess`.
pub(crate) fn without_excess<'a>(
    message: &'a Message,
    position: usize,
    excess: &[Place],
) -> Cow<'a, Message> {
    if excess.binary_search_by_key(&position, |(at, _)| *at).is_err() {
        return Cow::Borrowed(message);
    }
    let (mut message, mut nth) = (message.clone(), 0);
    let mut replace = |block: &mut Block| {
        let Some(image) = as_image(block) else { return };
        if excess.binary_search(&(position, nth)).is_ok() {
            *block = Block::text(kit::left_out(&unsupported(why_left_out(image))));
        }
        nth += 1;
    };
    for block in &mut message.content {
        match &mut block.kind {
            BlockKind::ToolResult { tool_result, .. } => {
                tool_result.content.iter_mut().for_each(&mut replace);
            }
            _ => replace(block),
        }
    }
    Cow::Owned(message)
}

fn why_left_out(image: &Media) -> String {
    if !is_large(image) {
        return "the conversation has more images than Claude takes in one request".into();
    }
    format!(
        "the conversation has over {FEW} images, and among so many Claude takes none with more \
         than {MAX_SIDE_AMONG_MANY} pixels on a side; a smaller copy would fit"
    )
}

/// The images of a message, those in its tool results included.
fn images(message: &Message) -> impl Iterator<Item = &Media> {
    crate::messages::parts(message).filter_map(as_image)
}

pub(crate) fn as_image(block: &Block) -> Option<&Media> {
    match &block.kind {
        BlockKind::Image { source, .. } => Some(source),
        _ => None,
    }
}
