//! Shortens tool results that are too large to show. No cut can remove the newest results, or the
//! turn's note of side effects, so they must fit by themselves.

use std::sync::Arc;

use super::{clear::Terms, note, recall, recall::ItemId, recall::MAX_SHOWN_BYTES};
use crate::data::{
    estimate::BYTES_PER_TOKEN, estimate::estimate_tokens, message::Block, message::BlockKind,
    message::Mark, message::Message, message::Role, message::ToolResult,
};
use crate::util::text;

/// The bytes that one message of results may take, which is half of the token budget.
pub(super) fn result_bytes(token_budget: u64) -> usize {
    usize::try_from((token_budget / 2).saturating_mul(BYTES_PER_TOKEN)).unwrap_or(usize::MAX)
}

/// `message`, with the middle of its results left out for good if they are too large.
pub(super) fn fit_results(message: &Arc<Message>, token_budget: u64) -> Arc<Message> {
    fit(message, token_budget, None).0
}

/// As `fit_results`. Given the message's position in the history, it leaves notes by which the model can
/// recall the rest, and returns whether it did.
pub(super) fn fit(
    message: &Arc<Message>,
    token_budget: u64,
    recallable: Option<(&Terms, usize)>,
) -> (Arc<Message>, bool) {
    let holds_results = message.role == Role::User && !message.is_prompt();
    let is_huge = |result: &ToolResult| {
        result.content.iter().filter_map(Block::as_text).map(str::len).sum::<usize>()
            > MAX_SHOWN_BYTES
    };
    let has_huge = recallable.is_some() && message.tool_results().any(is_huge);
    if !has_huge && (!holds_results || estimate_tokens([&**message]) <= token_budget / 2) {
        return (message.clone(), false);
    }
    let (mut fitted, mut bytes) = (Message::clone(message), result_bytes(token_budget));
    if message.has_mark(Mark::SideEffects) {
        fitted.content = Message::user(note::shortened(&message.text(), bytes)).content;
        return (Arc::new(fitted), false);
    }
    let mut texts: Vec<(Option<ItemId>, usize, &mut String)> = Vec::new();
    for (block, Block { kind, .. }) in fitted.content.iter_mut().enumerate() {
        let BlockKind::ToolResult { tool_result: result } = kind else { continue };
        let id = recallable
            .filter(|(terms, _)| {
                !terms.keeps(result) && result.content.iter().all(recall::is_recallable)
            })
            .map(|(_, position)| ItemId { position, block });
        if id.is_some() && is_huge(result) {
            join_texts(result);
        }
        let offsets = recall::offsets(&result.content);
        texts.extend(result.content.iter_mut().zip(offsets).filter_map(|(part, offset)| {
            match &mut part.kind {
                BlockKind::Text { text } => Some((id, offset, text)),
                _ => None,
            }
        }));
    }
    // Short results leave their unused share to the long ones.
    texts.sort_by_key(|(.., text)| text.len());
    let mut has_notes = false;
    for (left, (id, offset, text)) in (1..=texts.len()).rev().zip(texts) {
        let share = (bytes / left).min(if id.is_some() { MAX_SHOWN_BYTES } else { usize::MAX });
        bytes -= text.len().min(share);
        if text.len() > share {
            has_notes |= id.is_some();
            *text = id.map_or_else(
                || text::head_and_tail(text, share).into(),
                |id| id.shorten(text, offset, share),
            );
        }
    }
    (Arc::new(fitted), has_notes)
}

/// The limit is for a whole result, however many texts it has.
fn join_texts(result: &mut ToolResult) {
    if result.content.iter().filter_map(Block::as_text).count() > 1 {
        let whole = Block::text(result.text());
        result.content.retain(|block| block.as_text().is_none());
        result.content.insert(0, whole);
    }
}
