//! The calls with side effects that ran in a session, and the note that tells a model of those which
//! its history does not show.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::context::note;
use crate::data::message::{Mark, Message};
use crate::util::text;

/// The most of a call's input, and of its result, that a note repeats.
const MAX_PART_BYTES: usize = 500;
/// A note gives the details of the newest calls within this size, and only counts the older ones.
const MAX_DETAIL_BYTES: usize = 64 << 10;

const PREFACE: &str = "Note from the system: the calls below have side effects, and have already run \
    in this conversation. The attempts that made them failed or were replaced, so they are not shown \
    above. What they did has not been undone, so do not do it a second time.";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SideEffect {
    name: String,
    /// The input and the result, unless they may hold text that must not be sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<String>,
}

/// The side effects in a turn's `output`. `positions` count its calls; a turn that was stored
/// without them gives every call that was not denied.
pub(crate) fn side_effects_in<'a>(
    output: impl Iterator<Item = &'a Arc<Message>>,
    positions: Option<&[usize]>,
) -> Vec<SideEffect> {
    if positions.is_some_and(<[_]>::is_empty) {
        return Vec::new();
    }
    let output: Vec<_> = output.collect();
    let calls = output.iter().flat_map(|message| message.tool_uses());
    let answered = calls.zip(output.iter().flat_map(|message| message.tool_results()));
    let ran = answered.enumerate().filter(|(at, (_, result))| {
        positions
            .map_or_else(|| !result.is_denied(), |positions| positions.binary_search(at).is_ok())
    });
    let effects = ran.map(|(_, (call, result))| {
        let (verb, output) = (if result.is_error { "failed" } else { "returned" }, result.text());
        let [input, output] =
            [&*call.arguments, &output].map(|part| text::head(part, MAX_PART_BYTES));
        SideEffect { name: result.name.clone(), details: Some(format!("{input} {verb}: {output}")) }
    });
    effects.collect()
}

/// The side effects that the model's view of a history does not show, the oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Untold {
    calls: Vec<SideEffect>,
}

impl Untold {
    pub(crate) fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub(crate) fn extend(&mut self, effects: impl IntoIterator<Item = SideEffect>) {
        self.calls.extend(effects);
        let mut bytes = 0;
        for call in self.calls.iter_mut().rev() {
            bytes += call.details.as_ref().map_or(0, String::len);
            call.details.take_if(|_| bytes > MAX_DETAIL_BYTES);
        }
    }

    pub(crate) fn take(&mut self) -> Vec<SideEffect> {
        std::mem::take(&mut self.calls)
    }

    /// Keeps only the names, after a refusal or a redaction that may have been about the details.
    pub(crate) fn forget_details(&mut self) {
        self.calls.iter_mut().for_each(|call| call.details = None);
    }

    pub(crate) fn note(&self) -> Option<Message> {
        (!self.is_empty())
            .then(|| Message::user(format!("{PREFACE}{}", self.list())).marked(Mark::SideEffects))
    }

    /// The calls for a model to read, each on a new line.
    pub(crate) fn list(&self) -> String {
        let mut counts = BTreeMap::<&str, usize>::new();
        for call in self.calls.iter().filter(|call| call.details.is_none()) {
            *counts.entry(&call.name).or_default() += 1;
        }
        let calls =
            self.calls.iter().filter_map(|call| Some((&*call.name, call.details.as_deref()?)));
        note::list(counts, calls)
    }
}
