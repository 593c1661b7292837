//! Finds the turns that a model refused, and the messages that a hook blocked, so that later views
//! leave them out. A server goes on refusing for as long as such a turn is in the request.
//!
//! The mark is on the refusing reply itself. It therefore travels with the messages through forks,
//! rewrites, exports and a stateless caller's own history.

use std::{cmp::Reverse, collections::BTreeSet, ops::Range, sync::Arc};

use super::prompt_of;
use crate::data::{block::Native, history::History, message::Message, message::Role};

const CANCELLED_FORMAT: &str = "agentkit.cancelled";

/// The text so far of a reply that was cancelled. It is marked, because the rest might have been a
/// refusal.
pub(crate) fn cancelled_reply(text: &str) -> Message {
    Message { native: Some(Native::new(CANCELLED_FORMAT, "{}")), ..Message::assistant(text) }
}

/// The positions of the finished turns that ended in a refusal, and of blocked messages, in order.
pub(super) fn refused_turns(history: &History) -> Vec<Range<usize>> {
    let is_stop = |at: &usize| history.get(*at).is_some_and(|reply| reply.is_stop_marker());
    let (stops, refusals): (Vec<usize>, Vec<usize>) =
        history.refusals().iter().copied().partition(is_stop);
    let mut turns: Vec<Range<usize>> = Vec::new();
    for mut turn in refusals.into_iter().filter_map(|reply| turn_ended_by(history, reply)) {
        if let Some(previous) = turns.pop_if(|previous| previous.end == turn.start) {
            // Leaving the previous turn out did not help. The cause may be in an interrupted turn
            // right before it, whose last message no model has answered in full.
            let earliest = turns.last().map_or(0, |earlier| earlier.end);
            turn.start = previous.start;
            while turn.start > earliest
                && history.get(turn.start - 1).is_some_and(|last| is_unjudged(last))
            {
                turn.start = prompt_of(history, turn.start - 1).unwrap_or(0);
            }
        }
        turns.push(turn);
    }
    turns.extend(stops.into_iter().map(|marker| blocked_by(history, marker)));
    turns.sort_by_key(|turn| (turn.start, Reverse(turn.end)));
    turns.dedup_by(|inner, outer| inner.end <= outer.end);
    turns
}

/// The position from which the next turn's requests leave out all of `history`, if they do.
pub(crate) fn refused_tail(history: &History) -> Option<usize> {
    let mut next = history.clone();
    next.push(Message::user(""));
    refused_turns(&next).pop().filter(|turn| turn.end == history.len()).map(|turn| turn.start)
}

/// The positions of the messages of each turn that ended before a model had answered it in full.
pub(super) fn interrupted_turns(history: &History) -> BTreeSet<usize> {
    let ends = history.iter().zip(history.iter_from(1)).enumerate();
    let ends = ends.filter(|(_, (last, next))| next.is_prompt() && is_unjudged(last));
    ends.flat_map(|(last, _)| prompt_of(history, last).unwrap_or(0)..=last).collect()
}

/// A stop's marker, and the user messages of its turn that no reply has followed.
fn blocked_by(history: &History, marker: usize) -> Range<usize> {
    let mut start = marker;
    while let Some(before) = start.checked_sub(1).and_then(|at| history.get(at))
        && before.role == Role::User
        && before.tool_results().next().is_none()
    {
        start -= 1;
        if before.is_prompt() {
            break;
        }
    }
    start..marker + 1
}

/// The turn whose last reply is at `reply`, if another turn follows it.
fn turn_ended_by(history: &History, reply: usize) -> Option<Range<usize>> {
    let mut later = (reply + 1..).zip(history.iter_from(reply + 1));
    let (end, next) = later.find(|(_, next)| next.is_prompt() || next.role == Role::Assistant)?;
    next.is_prompt().then(|| prompt_of(history, reply).unwrap_or(0)..end)
}

/// Whether a turn that ends with this message may hold text that a server would refuse.
fn is_unjudged(last: &Message) -> bool {
    last.role == Role::User || last.is_stop_marker() || last.native_json(CANCELLED_FORMAT).is_some()
}

/// Marks the last reply of a turn that was stored with the stop reason `refusal`. Release 0.1.0
/// stores such a reply without the mark.
pub(crate) fn mark_last_reply(output: &mut [Arc<Message>]) {
    let last_reply = output.iter_mut().rfind(|message| message.role == Role::Assistant);
    if let Some(reply) = last_reply.filter(|reply| !reply.is_refusal()) {
        Arc::make_mut(reply).mark_as_refusal();
    }
}

/// Marks the refusals of `original` in `rewritten`, which release 0.1.0 may have stored without
/// marks. A refusal is recognised by its reply together with the message that it answered.
pub(crate) fn carry_marks(original: &History, rewritten: History) -> History {
    if original.refusals().is_empty() {
        return rewritten;
    }
    let marked = |index: usize, reply: &Message| {
        let asked = rewritten.get(index.checked_sub(1)?);
        original.refusals().iter().find_map(|at| {
            let refusal = original.get(*at)?;
            let same =
                refusal.content == reply.content && original.get(at.checked_sub(1)?) == asked;
            same.then_some(refusal)
        })
    };
    let messages = rewritten.iter().enumerate();
    messages.map(|(index, message)| marked(index, message).unwrap_or(message).clone()).collect()
}
