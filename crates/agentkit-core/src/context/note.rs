//! The list in a note of side effects. It has a line for each call, or a count of those of one name.

use std::{collections::BTreeMap, fmt::Write};

use super::{recall, refusal::refused_turns};
use crate::data::{block::Block, definition::ToolDefinition, history::History, message::Mark};

const NEW_ITEM: &str = "\n- ";

/// Lists the `counts` of calls whose details are left out, and then each of `calls`.
pub(crate) fn list<'a>(
    counts: BTreeMap<&str, usize>,
    calls: impl Iterator<Item = (&'a str, &'a str)>,
) -> String {
    let mut list = String::new();
    for (name, count) in counts {
        let _ = write!(list, "{NEW_ITEM}{name}: {count} call(s), whose details are left out");
    }
    for (name, details) in calls {
        let _ = write!(list, "{NEW_ITEM}{name} {}", details.replace('\n', " "));
    }
    list
}

/// Counts the calls that may have had side effects in the first `covers` messages, for a summary that
/// may lack some. Those of a refused turn are left to the note that follows it.
pub(super) fn counted(history: &History, covers: usize, tools: &[ToolDefinition]) -> String {
    let (mut counts, refused) = (BTreeMap::<&str, usize>::new(), refused_turns(history));
    let covered = history.iter().take(covers).enumerate();
    for (_, message) in covered.filter(|(at, _)| !refused.iter().any(|turn| turn.contains(at))) {
        for result in message.tool_results() {
            let is_harmless = result.name == recall::NAME
                || tools.iter().any(|tool| tool.name == result.name && tool.read_only);
            if !is_harmless && !result.is_denied() {
                *counts.entry(&result.name).or_default() += 1;
            }
        }
        if message.has_mark(Mark::SideEffects) {
            let notes = message.content.iter().filter_map(Block::as_text);
            notes.flat_map(items).for_each(|item| count(&mut counts, item));
        }
    }
    list(counts, std::iter::empty())
}

/// `note` in about `bytes`. The oldest calls are counted instead, so that none goes unmentioned.
pub(super) fn shortened(note: &str, bytes: usize) -> String {
    let preface = note.split(NEW_ITEM).next().unwrap_or_default();
    let (mut size, mut counts, mut kept) = (preface.len(), BTreeMap::new(), Vec::new());
    for item @ (name, rest) in items(note) {
        size += NEW_ITEM.len() + name.len() + rest.len();
        if size <= bytes && !name.ends_with(':') {
            kept.push(item);
        } else {
            count(&mut counts, item);
        }
    }
    format!("{preface}{}", list(counts, kept.into_iter().rev()))
}

/// The first word and the rest of each line of a note's list, the newest first. They are read back
/// from the text, which is all that a history holds of a note.
fn items(note: &str) -> impl Iterator<Item = (&str, &str)> {
    let list = note.split_once(NEW_ITEM).map_or("", |(_, list)| list);
    list.rsplit(NEW_ITEM).filter_map(|item| item.split_once(' '))
}

/// Adds the calls that one such line stands for.
fn count<'a>(counts: &mut BTreeMap<&'a str, usize>, (name, rest): (&'a str, &str)) {
    let counted = name.strip_suffix(':');
    let calls = counted.and_then(|_| rest.split(' ').next()?.parse().ok()).unwrap_or(1);
    let total = counts.entry(counted.unwrap_or(name)).or_default();
    *total = total.saturating_add(calls);
}
