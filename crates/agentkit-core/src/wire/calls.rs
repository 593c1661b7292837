//! Tool calls in a form that every server takes back, whoever wrote them.

use std::{borrow::Cow, collections::HashSet, collections::VecDeque};

use crate::data::{message::ToolResult, message::ToolUse};
use crate::util::ids::stable_hash;

const MAX_NAME_CHARS: usize = 64;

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
        name if name.len() <= MAX_NAME_CHARS && name.chars().all(is_name_char) => name.into(),
        name => {
            let valid = |c| if is_name_char(c) { c } else { '_' };
            name.chars().take(MAX_NAME_CHARS).map(valid).collect()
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

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}
