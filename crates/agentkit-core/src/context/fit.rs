//! Shortens tool results that are too large to show. No cut can remove the newest results, or the
//! turn's note of side effects, so they must fit by themselves.

use std::{ops::Range, sync::Arc};

use super::{clear::Terms, note, recall, recall::ItemId, recall::MAX_SHOWN_BYTES};
use crate::data::{
    block::Block, block::BlockKind, estimate::BYTES_PER_TOKEN, estimate::estimate_tokens,
    message::Mark, message::Message, message::Role, message::ToolResult,
};
use crate::util::text;

/// The bytes that one message of results may take, which is half of the token budget.
pub(super) fn result_bytes(token_budget: u64) -> usize {
    usize::try_from((token_budget / 2).saturating_mul(BYTES_PER_TOKEN)).unwrap_or(usize::MAX)
}

/// `message`, with the middle of its results left out if they are too large. Given the message's
/// position in the history, it leaves notes by which the model can recall that, and returns whether it did.
pub(super) fn fit(
    message: &Arc<Message>,
    token_budget: u64,
    recallable: Option<(&Terms, usize)>,
) -> (Arc<Message>, bool) {
    let holds_results = message.role == Role::User && !message.is_prompt();
    let is_huge = |result: &ToolResult| text_bytes(&result.content) > MAX_SHOWN_BYTES;
    let has_huge = recallable.is_some() && message.tool_results().any(is_huge);
    if !has_huge && (!holds_results || estimate_tokens([&**message]) <= token_budget / 2) {
        return (message.clone(), false);
    }
    let (mut fitted, mut bytes) = (Message::clone(message), result_bytes(token_budget));
    if message.has_mark(Mark::SideEffects) {
        fitted.content = Message::user(note::shortened(&message.text(), bytes)).content;
        return (Arc::new(fitted), false);
    }
    let mut parts: Vec<(Option<ItemId>, &mut [Block])> = Vec::new();
    for (block, result) in results_mut(&mut fitted) {
        let id = recallable
            .filter(|(terms, _)| terms.may_leave_out(result))
            .map(|(_, position)| ItemId { position, block });
        // A result that can be recalled has one gap. Of any other, each text keeps its two ends.
        let blocks = if id.is_some() { usize::MAX } else { 1 };
        parts.extend(result.content.chunks_mut(blocks).map(|part| (id, part)));
    }
    // Short parts leave their unused share to the long ones.
    parts.sort_by_key(|(_, part)| text_bytes(part));
    let mut has_notes = false;
    for (left, (id, part)) in (1..=parts.len()).rev().zip(parts) {
        let share = (bytes / left).min(if id.is_some() { MAX_SHOWN_BYTES } else { usize::MAX });
        bytes -= text_bytes(part).min(share);
        if text_bytes(part) > share {
            has_notes |= id.is_some();
            let gap = text::middle(&Block::joined_text(part), share);
            let note = id.map_or_else(|| text::left_out(&gap), |id| id.gap_note(&gap));
            replace_text(part, gap, format!("\n{note}\n"));
        }
    }
    for (_, result) in results_mut(&mut fitted).filter(|_| has_notes) {
        result.content.retain(|block| block.as_text() != Some(""));
    }
    (Arc::new(fitted), has_notes)
}

fn text_bytes(blocks: &[Block]) -> usize {
    blocks.iter().filter_map(Block::as_text).map(str::len).sum()
}

/// The results of a message, each with its place among the blocks.
fn results_mut(message: &mut Message) -> impl Iterator<Item = (usize, &mut ToolResult)> {
    message.content.iter_mut().enumerate().filter_map(|(at, block)| match &mut block.kind {
        BlockKind::ToolResult { tool_result } => Some((at, tool_result)),
        _ => None,
    })
}

/// Puts `note` in place of these bytes of the blocks' joined text. What stays keeps its source.
fn replace_text(blocks: &mut [Block], gap: Range<usize>, mut note: String) {
    let offsets = recall::offsets(blocks);
    for (block, offset) in blocks.iter_mut().zip(offsets) {
        if let BlockKind::Text { text } = &mut block.kind
            && offset < gap.end
            && let Some(before) = text.get(..gap.start.saturating_sub(offset))
        {
            let after = text.get(gap.end - offset..).unwrap_or_default();
            *text = [before, &std::mem::take(&mut note), after].concat();
        }
    }
}
