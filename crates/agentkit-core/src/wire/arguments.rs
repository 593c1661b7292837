//! Joins the fragments of one call's arguments.
//!
//! Most servers send each piece once. Some send `{}` before the real arguments, some repeat the
//! whole arguments at the end, and some send all the text so far in every fragment. The plain join
//! always wins if it is valid JSON, and nothing unfinished is ever completed.

use std::{borrow::Cow, ops::Range};

use serde::de::IgnoredAny;
use serde_json::Value;

/// The arguments of a call that is being streamed.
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
