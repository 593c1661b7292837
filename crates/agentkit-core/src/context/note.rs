//! The list in a note of side effects. It has a line for each call, or a count of those of one name.

use std::{collections::BTreeMap, fmt::Write};

use super::recall;
use crate::data::{definition::ToolDefinition, history::History};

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

/// Counts the calls in `messages` that may have had side effects, for a summary that may lack some.
pub(super) fn counted(messages: &History, tools: &[ToolDefinition]) -> String {
    let mut counts = BTreeMap::<&str, usize>::new();
    for result in messages.iter().flat_map(|message| message.tool_results()) {
        let is_harmless = result.name == recall::NAME
            || tools.iter().any(|tool| tool.name == result.name && tool.read_only);
        if !is_harmless && !result.is_denied() {
            *counts.entry(&result.name).or_default() += 1;
        }
    }
    list(counts, std::iter::empty())
}

/// `note` in about `bytes`. The oldest calls are counted instead, so that none goes unmentioned.
/// It reads the list back from the text, which is all that a history holds of a note.
pub(super) fn shortened(note: &str, bytes: usize) -> String {
    let (preface, items) = note.split_once(NEW_ITEM).unwrap_or((note, ""));
    let (mut size, mut counts, mut kept) = (preface.len(), BTreeMap::new(), Vec::new());
    for (name, rest) in items.rsplit(NEW_ITEM).filter_map(|item| item.split_once(' ')) {
        size += NEW_ITEM.len() + name.len() + rest.len();
        let (name, count) = match name.strip_suffix(':') {
            Some(name) => (name, rest.split(' ').next().and_then(|count| count.parse().ok())),
            None if size <= bytes => {
                kept.push((name, rest));
                continue;
            }
            None => (name, None),
        };
        let total: &mut usize = counts.entry(name).or_default();
        *total = total.saturating_add(count.unwrap_or(1));
    }
    format!("{preface}{}", list(counts, kept.into_iter().rev()))
}
