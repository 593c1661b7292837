//! Puts notes in place of the images and documents that a server will not take.
//!
//! The attachments of the prompt that is being worked on always stay. An answer that was given
//! without them would pass for a real one, and the caller can change that prompt.

use std::{collections::BTreeSet, collections::VecDeque, sync::Arc};

use super::prompt_of;
use crate::data::{
    block::Block, block::BlockKind, block::Media, error::Error, estimate::Size, history::History,
    message::Message, message::Role,
};
use crate::util::ids::stable_hash;

const REFUSED_NOTE: &str = "[An attachment was left out: the server refused the request with it]";
const TOO_LARGE_NOTE: &str = "[An attachment was left out: the request was too large with it]";

// Servers have no code for a refused attachment, so these words of their messages stand for one.
const IMAGE_WORDS: &[&str] = &["image", "media", "download"];
const DOCUMENT_WORDS: &[&str] = &["pdf", "document", "file", "media", "download"];
const TOO_MANY_WORDS: &[&str] =
    &["too many", "too much", "many-image", "at most", "number of", "maximum of"];

/// How many bytes from each end of an attachment go into its fingerprint.
const FINGERPRINT_BYTES: usize = 1024;

struct Attachment<'a> {
    /// The id of the call that returned it, or nothing if a user attached it.
    call_id: &'a str,
    is_image: bool,
    source: &'a Media,
}

impl Attachment<'_> {
    /// Its size in a request, where data is written in Base64.
    fn bytes(&self) -> u64 {
        match self.source {
            Media::Url { url } => url.len() as u64,
            Media::Data { data, .. } => data.len().div_ceil(3) as u64 * 4,
        }
    }

    /// Identifies it without its position, which a cut or a rewrite changes. The call's id is part
    /// of it, so that a tool which returns the same image again gets another chance.
    fn fingerprint(&self) -> u64 {
        let content = match self.source {
            Media::Url { url } => url.as_bytes(),
            Media::Data { data, .. } => data,
        };
        let ends =
            [content.chunks(FINGERPRINT_BYTES).next(), content.rchunks(FINGERPRINT_BYTES).next()];
        let parts = ends.into_iter().flatten().chain([self.call_id.as_bytes()]);
        parts.fold(content.len() as u64, stable_hash)
    }
}

fn attachments(message: &Message) -> impl Iterator<Item = Attachment<'_>> {
    message.content.iter().flat_map(|block| {
        let call_id = match &block.kind {
            BlockKind::ToolResult { tool_result } => &*tool_result.tool_use_id,
            _ => "",
        };
        block.parts().iter().filter_map(move |part| {
            let is_image = matches!(part.kind, BlockKind::Image { .. });
            Some(Attachment { call_id, is_image, source: part.media()? })
        })
    })
}

/// A copy of `message` in which each attachment that has a note, in order, is replaced by it.
fn replaced(message: &Message, notes: &[Option<&str>]) -> Message {
    let (mut message, mut notes) = (message.clone(), notes.iter());
    for block in &mut message.content {
        let blocks = match block {
            Block { kind: BlockKind::ToolResult { tool_result }, .. } => &mut *tool_result.content,
            block => std::slice::from_mut(block),
        };
        for block in blocks {
            if block.media().is_some()
                && let Some(Some(note)) = notes.next()
            {
                *block = Block::text(*note);
            }
        }
    }
    message
}

fn text_bytes(message: &Message) -> u64 {
    let mut size = Size::default();
    size.add_message(message);
    size.text_bytes
}

fn attachment_bytes(message: &Message) -> u64 {
    attachments(message).map(|attachment| attachment.bytes()).sum()
}

/// About how many bytes the messages take in a request.
pub(crate) fn message_bytes(messages: &History) -> u64 {
    messages.iter().map(|message| text_bytes(message) + attachment_bytes(message)).sum()
}

/// The byte budget to try after a 413 for `sent`. It is `wanted`, unless that would cost the newest
/// message its attachments while older ones have not been left out yet.
pub(crate) fn next_byte_budget(sent: &History, wanted: u64) -> u64 {
    let prompt = prompt_of(sent, sent.len());
    let older =
        sent.iter().enumerate().filter(|(at, _)| at + 1 < sent.len() && Some(*at) != prompt);
    match older.map(|(_, message)| attachment_bytes(message)).sum() {
        0 => wanted,
        older => wanted.max(message_bytes(sent) - older),
    }
}

/// Leaves out the attachments in `refused`, and the oldest of the others beyond `byte_budget`.
pub(crate) fn with_notes(
    messages: &History,
    refused: &BTreeSet<u64>,
    byte_budget: Option<u64>,
) -> History {
    let (prompt, budget) = (prompt_of(messages, messages.len()), byte_budget.unwrap_or(u64::MAX));
    let mut notes: Vec<Vec<Option<&str>>> = vec![Vec::new(); messages.len()];
    // The attachments that are still in, oldest first: message, position in it, and bytes.
    let mut kept: VecDeque<(usize, usize, u64)> = VecDeque::new();
    let mut total = 0;
    for (index, message) in messages.iter().enumerate() {
        total += text_bytes(message);
        if Some(index) == prompt {
            total += attachment_bytes(message);
        } else {
            for (position, attachment) in attachments(message).enumerate() {
                notes[index].push(if refused.contains(&attachment.fingerprint()) {
                    Some(REFUSED_NOTE)
                } else if attachment.bytes() > budget {
                    Some(TOO_LARGE_NOTE)
                } else {
                    total += attachment.bytes();
                    kept.push_back((index, position, attachment.bytes()));
                    None
                });
            }
        }
        if total <= budget {
            continue;
        }
        // A quarter of the budget is freed at once, so that the next requests hit the prompt cache.
        while let Some(&(owner, position, bytes)) = kept.front()
            && total > if owner == index { budget } else { budget / 4 * 3 }
        {
            notes[owner][position] = Some(TOO_LARGE_NOTE);
            total -= bytes;
            kept.pop_front();
        }
    }
    let noted = messages.iter().zip(notes).map(|(message, notes)| {
        let changes = notes.iter().any(Option::is_some);
        if changes { Arc::new(replaced(message, &notes)) } else { message.clone() }
    });
    noted.collect()
}

/// If the `InvalidRequest` is about an attachment of `sent`, the sets of fingerprints to leave
/// out, one set for each further attempt. A server seldom says which attachment it means.
pub(crate) fn suspects(sent: &History, error: &Error) -> Vec<BTreeSet<u64>> {
    let message = error.message().to_ascii_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| message.contains(word));
    let (blames_images, blames_documents) = (says(IMAGE_WORDS), says(DOCUMENT_WORDS));
    let prompt = prompt_of(sent, sent.len());
    let (mut answered, mut new) = (BTreeSet::new(), BTreeSet::new());
    for (index, message) in sent.iter().enumerate() {
        if message.role == Role::Assistant {
            answered.extend(std::mem::take(&mut new));
        }
        if Some(index) != prompt {
            let blamed = attachments(message)
                .filter(|each| if each.is_image { blames_images } else { blames_documents });
            new.extend(blamed.map(|attachment| attachment.fingerprint()));
        }
    }
    let all = &answered | &new;
    // A bad attachment is most likely one that is new. With too many, the old ones matter least.
    let mut sets = if says(TOO_MANY_WORDS) { vec![answered, new] } else { vec![new, answered] };
    sets.retain(|set| !set.is_empty() && *set != all);
    sets.extend((!all.is_empty()).then_some(all));
    sets
}
