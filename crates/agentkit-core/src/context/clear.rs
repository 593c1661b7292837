//! Replaces the results and bulky inputs of old tool calls with notes, and decides when that pays.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::recall::ItemId;
use crate::data::{
    block::Block, block::BlockKind, estimate::estimate_tokens, history::History, message::Message,
    message::Role, message::ToolResult, message::ToolUse,
};

/// How many of the newest steps are never cleared.
const KEPT_STEPS: usize = 10;
/// Anything shorter stays, since its note would save little.
const MIN_CLEARED_BYTES: usize = 200;
/// How many reads of a token from a prompt cache cost as much as writing it again. It is 24 on the
/// default models and 11.5 on older ones. One figure for all keeps a view the same for any provider.
const READS_PER_WRITE: u64 = 24;

/// What clearing depends on, beside the messages.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Terms {
    /// The size of a view, in estimated tokens, from which it is cleared.
    pub(super) from_tokens: u64,
    /// The tools whose results stay.
    pub(super) kept_tools: Vec<String>,
}

impl Terms {
    /// Whether a note may stand for this result. A page would lose a vendor's own data in it.
    pub(super) fn may_leave_out(&self, result: &ToolResult) -> bool {
        !self.kept_tools.iter().any(|name| name.eq_ignore_ascii_case(&result.name))
            && result.content.iter().all(|block| block.is_content() && block.native.is_none())
    }

    /// `message` with notes in place of what can be cleared, if there is any such thing.
    fn cleared(&self, message: &Message, position: usize) -> Option<Message> {
        let mut cleared: Option<Message> = None;
        for (block, original) in message.content.iter().enumerate() {
            let id = ItemId { position, block };
            let kind = match &original.kind {
                BlockKind::ToolUse { tool_use } => {
                    cleared_input(tool_use, id).map(|tool_use| BlockKind::ToolUse { tool_use })
                }
                BlockKind::ToolResult { tool_result } if self.may_leave_out(tool_result) => {
                    let result = cleared_result(tool_result, id);
                    result.map(|tool_result| BlockKind::ToolResult { tool_result })
                }
                _ => None,
            };
            if let Some(kind) = kind {
                cleared.get_or_insert_with(|| message.clone()).content[block].kind = kind;
            }
        }
        cleared
    }
}

/// Short values stay, so that the call still shows what it was about, such as a file's path.
fn cleared_input(call: &ToolUse, id: ItemId) -> Option<ToolUse> {
    if call.arguments.len() < MIN_CLEARED_BYTES {
        return None;
    }
    let mut input: Map<String, Value> = serde_json::from_str(&call.arguments).ok()?;
    let is_bulky = |value: &&mut Value| match &**value {
        Value::String(text) => text.len() >= MIN_CLEARED_BYTES,
        other => other.to_string().len() >= MIN_CLEARED_BYTES,
    };
    let cleared = input.values_mut().filter(is_bulky).map(|value| *value = id.note("").into());
    (cleared.count() > 0)
        .then(|| ToolUse::new(&call.id, &call.name, Value::from(input).to_string()))
}

/// A denial stays, since it holds a person's words.
fn cleared_result(result: &ToolResult, id: ItemId) -> Option<ToolResult> {
    let bytes = |block: &Block| block.as_text().map_or(MIN_CLEARED_BYTES, str::len);
    if result.content.iter().map(bytes).sum::<usize>() < MIN_CLEARED_BYTES || result.is_denied() {
        return None;
    }
    let outcome = if result.is_error { "It ended in an error." } else { "It ran." };
    Some(ToolResult {
        tool_use_id: result.tool_use_id.clone(),
        name: result.name.clone(),
        content: vec![Block::text(format!("{outcome} {}", id.note("")))],
        ..*result
    })
}

/// Follows a view's growth. It sees only messages and no clock, so one that is given a whole history
/// clears in the same places as one that saw every request.
#[derive(Default)]
pub(super) struct Clearing {
    /// The places in the view of its replies.
    replies: Vec<usize>,
    /// How many of the view's first messages have been looked at as old ones.
    examined: usize,
    /// The cleared forms that the next clearing puts in, by their places.
    pending: Vec<(usize, Arc<Message>)>,
    /// The tokens that they would free.
    pub(super) freeable: u64,
    /// The tokens before the first of them, which stay in the cache.
    unchanged: u64,
    /// The sum of `freeable` over the requests since the last clearing.
    reread: u64,
    /// The tokens of the examined messages, as they will be after the next clearing.
    examined_tokens: u64,
    /// How many messages the clearing before the last, and the last, have settled for good.
    pub(super) settled: [usize; 2],
}

impl Clearing {
    pub(super) fn note_message(&mut self, message: &Message, place: usize) {
        self.replies.extend((message.role == Role::Assistant).then_some(place));
    }

    /// Works out the cleared forms of the messages that have become old. `position` gives a message's
    /// position in the history.
    pub(super) fn examine(
        &mut self,
        terms: &Terms,
        messages: &History,
        position: impl Fn(usize) -> Option<usize>,
    ) {
        let old = self.replies.iter().nth_back(KEPT_STEPS - 1).copied().unwrap_or(0);
        for (place, message) in (self.examined..old).zip(messages.iter_from(self.examined)) {
            let cleared = position(place).and_then(|position| terms.cleared(message, position));
            let tokens = estimate_tokens([&**message]);
            let left = cleared.as_ref().map_or(tokens, |cleared| estimate_tokens([cleared]));
            self.examined_tokens += left;
            self.freeable += tokens.saturating_sub(left);
            self.pending.extend(cleared.map(|cleared| (place, Arc::new(cleared))));
        }
        self.examined = self.examined.max(old);
    }

    pub(super) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Counts one more request of `tokens`, and says whether to clear before it. That is once reading
    /// the old calls again has cost as much as writing the rest to the cache anew.
    pub(super) fn pays(&mut self, tokens: u64) -> bool {
        self.reread += self.freeable;
        let rewritten = tokens.saturating_sub(self.unchanged + self.freeable);
        self.has_pending() && self.reread >= rewritten * READS_PER_WRITE
    }

    /// Clears `messages`, and returns the tokens that this frees.
    pub(super) fn clear(&mut self, messages: &mut History) -> u64 {
        let Some(&(first, _)) = self.pending.first() else { return 0 };
        let mut pending = std::mem::take(&mut self.pending).into_iter().peekable();
        let mut cleared = messages.first(first);
        for (place, message) in (first..).zip(messages.iter_from(first)) {
            let form = pending.next_if(|(at, _)| *at == place);
            cleared.push(form.map_or_else(|| message.clone(), |(_, form)| form));
        }
        *messages = cleared;
        self.settled = [self.settled[1], self.examined];
        (self.unchanged, self.reread) = (self.examined_tokens, 0);
        std::mem::take(&mut self.freeable)
    }
}
