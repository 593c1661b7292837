//! Tells the model to load a skill again once a summary or a cut has hidden its text.

use std::collections::BTreeMap;

use agentkit_core::{Message, Role, hook::TurnContext};

use super::{NAME, PARAMETERS};
use crate::{
    hooks::bookmarks::{Bookmarks, messages_from},
    input::correct,
};

/// A skill's name follows on each further line. Sessions store this text, and it is how a later
/// step knows that the model was told.
const HEADING: &str = "[You loaded these skills, and their text is no longer shown. If your task \
                       still needs one, load it again with the Skill tool.]";

/// For each history, the index of the last message that loaded or named each skill.
#[derive(Debug, Default)]
pub(super) struct Reminder(Bookmarks<BTreeMap<String, usize>>);

impl Reminder {
    /// The message that names the skills of which the model sees nothing any more, if there are any.
    pub(super) fn due(
        &self,
        turn: &TurnContext,
        real_name: impl Fn(&str) -> Option<String>,
    ) -> Option<String> {
        let history = turn.messages();
        let (read, mut last_seen) = self.0.take(history);
        let first = read.saturating_sub(1);
        let messages = messages_from(history, first);
        for (index, (before, message)) in
            (first + 1..).zip(messages.iter().zip(messages.iter().skip(1)))
        {
            let names = loaded(before, message).chain(named(message));
            last_seen.extend(names.filter_map(|name| Some((real_name(&name)?, index))));
        }
        let hidden = last_seen.iter().filter(|(_, index)| **index < turn.hidden_messages());
        let names: String = hidden.map(|(name, _)| format!("\n{name}")).collect();
        self.0.put(history, last_seen);
        (!names.is_empty()).then(|| format!("{HEADING}{names}"))
    }
}

/// The skills whose own text the calls of `reply` have got in `results`.
fn loaded(reply: &Message, results: &Message) -> impl Iterator<Item = String> {
    correct::succeeded_calls(reply, results, &[NAME], PARAMETERS).filter_map(|input| {
        let is_own_text = matches!(input["file"].as_str(), None | Some("" | "SKILL.md"));
        input["name"].as_str().filter(|_| is_own_text).map(str::to_owned)
    })
}

/// The skills that `message` names, if it is a reminder.
fn named(message: &Message) -> impl Iterator<Item = String> {
    let blocks = message.content.iter().filter(|_| message.role == Role::User);
    let lists = blocks.filter_map(|block| block.as_text()?.strip_prefix(HEADING));
    lists.flat_map(str::lines).map(str::to_owned)
}
