//! Tool calls as any server streams them, and in a form that every server takes back.

use std::{borrow::Cow, collections::HashSet, collections::VecDeque, ops::Range};

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::data::definition::{MAX_NAME_LEN, is_name_char, is_valid_name};
use crate::data::{message::ToolResult, message::ToolUse};
use crate::util::ids::stable_hash;

/// The call ids that a server takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdFormat {
    /// Up to this many letters, digits, `_` and `-`.
    UpTo(usize),
    /// Exactly nine letters and digits.
    NineAlphanumerics,
}

/// Gives each call of a request a valid id of its own, and each result its call's.
///
/// An id depends only on the calls before it, so a request's prefix stays the same.
#[derive(Debug)]
pub struct CallIds {
    format: IdFormat,
    /// Hashes of the ids sent. A collision only renames a call that could have kept its id.
    sent: HashSet<u64>,
    unanswered: VecDeque<(String, String)>,
}

impl CallIds {
    /// No calls yet.
    pub fn new(format: IdFormat) -> Self {
        Self { format, sent: HashSet::new(), unanswered: VecDeque::new() }
    }

    /// The id to send for the next call: its own, if that is valid and new.
    pub fn call<'a>(&mut self, call: &'a ToolUse) -> Cow<'a, str> {
        let mut id = Cow::Borrowed(call.id.as_str());
        let mut hash = self.sent.len() as u64;
        while !(self.is_valid(&id) && self.sent.insert(stable_hash(0, id.as_bytes()))) {
            hash = stable_hash(hash, call.id.as_bytes());
            id = Cow::Owned(match self.format {
                IdFormat::UpTo(_) => format!("call_{hash:016x}"),
                IdFormat::NineAlphanumerics => format!("{:09x}", hash >> 28),
            });
        }
        self.unanswered.push_back((call.id.clone(), id.to_string()));
        id
    }

    /// The id that was sent for this result's call.
    pub fn result(&mut self, result: &ToolResult) -> String {
        let at = self.unanswered.iter().position(|(id, _)| *id == result.tool_use_id);
        let call = at.and_then(|at| self.unanswered.remove(at));
        call.map_or_else(|| result.tool_use_id.clone(), |(_, sent)| sent)
    }

    fn is_valid(&self, id: &str) -> bool {
        match self.format {
            IdFormat::UpTo(most) => (1..=most).contains(&id.len()) && id.chars().all(is_name_char),
            IdFormat::NineAlphanumerics => {
                id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
            }
        }
    }
}

/// The id for a reply's next call: the server's, unless that is empty or `is_taken`.
/// `position` is where the call stands in the reply.
pub fn unique_call_id(given: &str, position: usize, is_taken: impl Fn(&str) -> bool) -> String {
    let mut id = given.to_owned();
    let mut hash = position as u64;
    while id.is_empty() || is_taken(&id) {
        hash = stable_hash(hash, id.as_bytes());
        id = format!("call_{hash:016x}");
    }
    id
}

/// The call's name, made valid: a model can invent any.
pub fn call_name(call: &ToolUse) -> Cow<'_, str> {
    match call.name.as_str() {
        "" => "unnamed".into(),
        name if is_valid_name(name) => name.into(),
        name => {
            let valid = |c| if is_name_char(c) { c } else { '_' };
            name.chars().take(MAX_NAME_LEN).map(valid).collect()
        }
    }
}

/// The call's arguments as the text of a JSON object. Anything else that the model wrote is
/// wrapped in one, so that it can see its mistake.
pub fn call_arguments(call: &ToolUse) -> Cow<'_, str> {
    match call.arguments.trim() {
        "" | "null" => "{}".into(),
        // A check of the syntax alone would pass half a surrogate pair, or the number 1e999.
        text if serde_json::from_str::<serde_json::Map<_, _>>(text).is_ok() => text.into(),
        _ if let Ok(input @ serde_json::Value::Object(_)) = call.input() => {
            input.to_string().into()
        }
        text => serde_json::json!({ "invalid_arguments": text }).to_string().into(),
    }
}

/// The text of a result. A failure always says something.
pub fn result_text(result: &ToolResult) -> Cow<'_, str> {
    match result.text() {
        text if result.is_error && text.trim_start().is_empty() => "The tool failed.".into(),
        text => text,
    }
}

/// Joins the fragments of the arguments of a call that is being streamed.
///
/// Most servers send each piece once. Some send `{}` before the real arguments, some repeat the
/// whole arguments at the end, and some send all the text so far in every fragment. The plain join
/// always wins if it is valid JSON, and nothing unfinished is ever completed.
#[derive(Debug, Default)]
pub struct Arguments {
    /// Every fragment, joined.
    joined: String,
    /// Where the newest version of the arguments starts in `joined`.
    start: usize,
    /// Where that version starts if the fragments that looked like all the text so far were
    /// ordinary pieces, as the two equal halves of `{"a":{"a":` are.
    start_if_pieces: Option<usize>,
    /// The first version that was a whole object with members.
    first_whole: Option<Range<usize>>,
    /// Whether a later whole version differed from it, which leaves the call without one meaning.
    ambiguous: bool,
    /// The part of `joined` that the reader has seen.
    shown: Range<usize>,
}

impl Arguments {
    /// Adds the next fragment.
    #[inline]
    pub fn push(&mut self, fragment: &str) {
        let opens = fragment.trim_start().starts_with('{') && !self.newest().trim().is_empty();
        if opens && self.is_whole() {
            self.close_version();
            (self.start, self.start_if_pieces) = (self.joined.len(), None);
            if self.shown.is_empty() {
                self.shown = self.start..self.start;
            }
        } else if opens && fragment.starts_with(self.newest()) {
            self.start_if_pieces.get_or_insert(self.start);
            self.start = self.joined.len();
        } else if self.start_if_pieces.is_some() && !fragment.trim_start().is_empty() {
            self.start = self.start_if_pieces.take().unwrap_or_default();
        }
        self.joined.push_str(fragment);
    }

    /// Gives the text that the reader has not seen, unless a later fragment could replace it.
    /// `fragment` is the one just pushed. It is nearly always that text, and then is not copied.
    #[inline]
    pub fn take_unshown<'a>(&mut self, fragment: Cow<'a, str>) -> Option<Cow<'a, str>> {
        if self.shown.start != self.start || self.is_placeholder() {
            return None;
        }
        let from = std::mem::replace(&mut self.shown.end, self.joined.len());
        let unshown = self.joined.get(from..).filter(|unshown| !unshown.is_empty())?;
        Some(if unshown.len() == fragment.len() { fragment } else { unshown.to_owned().into() })
    }

    /// The arguments, and how many of their bytes the reader has seen.
    pub fn finish(mut self) -> (String, usize) {
        if self.start == 0 {
            return (self.joined, self.shown.end);
        }
        let mut chosen = 0..self.joined.len();
        if !is_json(&self.joined) && self.is_whole() {
            self.close_version();
            if !self.ambiguous {
                chosen = self.first_whole.clone().unwrap_or(self.start..self.joined.len());
            }
        }
        let (text, shown) = (self.part(chosen), self.part(self.shown.clone()));
        (text.to_owned(), if text.starts_with(shown) { shown.len() } else { text.len() })
    }

    /// Whether no text has come.
    pub fn is_empty(&self) -> bool {
        self.joined.is_empty()
    }

    /// Whether the newest version is a whole JSON object.
    pub fn is_whole(&self) -> bool {
        self.newest().trim_end().ends_with('}') && is_json(self.newest())
    }

    /// Whether text has come that is not JSON in any reading.
    pub fn is_cut(&self) -> bool {
        !self.is_empty() && !is_json(self.newest()) && !is_json(&self.joined)
    }

    /// Whether the newest version is `{}`, which may stand in for arguments still to come.
    #[inline]
    pub fn is_placeholder(&self) -> bool {
        // The length comes first, so that a flood of blanks is not scanned for each fragment.
        let newest = self.newest();
        newest.len() <= 8 && newest.bytes().filter(|byte| !byte.is_ascii_whitespace()).eq(*b"{}")
    }

    #[cold]
    fn close_version(&mut self) {
        if self.is_placeholder() {
            return;
        }
        let first = self.first_whole.get_or_insert(self.start..self.joined.len()).clone();
        let (first, newest) = (self.part(first), self.newest());
        self.ambiguous |=
            first != newest && canonical_arguments(first) != canonical_arguments(newest);
    }

    #[inline]
    fn newest(&self) -> &str {
        self.joined.get(self.start..).unwrap_or_default()
    }

    fn part(&self, range: Range<usize>) -> &str {
        self.joined.get(range).unwrap_or_default()
    }
}

/// Text that is equal for equal arguments, since a server that repeats them may write them anew.
pub fn canonical_arguments(arguments: &str) -> String {
    let Ok(mut value) = serde_json::from_str::<Value>(arguments) else { return arguments.into() };
    value.sort_all_objects();
    value.to_string()
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text).is_ok()
}
