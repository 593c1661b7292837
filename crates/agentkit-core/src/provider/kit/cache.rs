//! What the protocols share to keep a cached prefix.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::json::Writer;
use crate::data::{
    definition::ToolDefinition, error::Error, error::ErrorKind, options::ToolChoice,
};
use crate::provider::Request;

/// A wire form that only saves money. A vendor's model takes it, but a gateway in front of that model
/// may not, and then gets requests without it from its first refusal on.
#[derive(Debug)]
pub struct OptionalForm {
    /// A refusal of the form has one of these.
    words: &'static [&'static str],
    is_refused: AtomicBool,
}

impl OptionalForm {
    /// A form that a server refuses by an error with one of `words` in it.
    pub fn new(words: &'static [&'static str]) -> Self {
        Self { words, is_refused: AtomicBool::new(false) }
    }

    /// Whether `error` refuses the form.
    pub fn is_refused_by(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::InvalidRequest
            && self.words.iter().any(|word| error.message().contains(word))
    }

    /// Whether an attempt may use the form, after its call was `rejected` for this reason.
    pub fn is_usable(&self, request: &Request, rejected: Option<&Error>) -> bool {
        if let Some(error) = rejected.filter(|error| self.is_refused_by(error))
            && !self.is_refused.swap(true, Relaxed)
        {
            tracing::warn!(%error, "the server refused a way to keep the prompt cache; requests go without it");
        }
        !request.is_fingerprint && !self.is_refused.load(Relaxed)
    }
}

/// A request's tools, by where they are declared.
#[derive(Debug)]
pub struct Declarations<'a> {
    /// Those for the head of the request.
    pub first: Vec<&'a ToolDefinition>,
    /// Those that joined later, each with the number of messages before it, oldest first.
    pub added: Vec<(usize, &'a ToolDefinition)>,
}

impl<'a> Declarations<'a> {
    /// All go in the head unless the server `can_add` tools later. So do they if the tool choice needs
    /// it: servers refuse one with no tool in the head, and one that names an added tool unless they
    /// `can_force` that.
    pub fn of(request: &'a Request, can_add: bool, can_force: bool) -> Self {
        let added = request.added_tools.as_deref().unwrap_or_default();
        let is_added = |name: &str| added.iter().any(|(added, _)| added == name);
        let needs_head = match &request.options.tool_choice {
            Some(ToolChoice::Tool(name)) if !can_force && is_added(name) => true,
            choice => choice.is_some() && request.tools.iter().all(|tool| is_added(&tool.name)),
        };
        if !can_add || needs_head {
            return Self { first: request.tools.iter().collect(), added: Vec::new() };
        }
        let find = |name: &str| request.tools.iter().find(|tool| tool.name == name);
        Self {
            first: request.tools.iter().filter(|tool| !is_added(&tool.name)).collect(),
            added: added.iter().filter_map(|(name, at)| Some((*at, find(name)?))).collect(),
        }
    }
}

/// The JSON that declares each added tool, for an encoder to write before the first reply that was
/// offered the tool, or else at the end of the request. Two are equal if they hold the same.
#[derive(Debug, Default)]
pub struct Additions {
    entries: Vec<(usize, Vec<u8>)>,
    sent: usize,
}

impl PartialEq for Additions {
    fn eq(&self, other: &Self) -> bool {
        self.entries == other.entries
    }
}

impl Additions {
    /// Starts the JSON of a tool that `position` messages came before. Positions must not fall.
    pub fn push(&mut self, position: usize) -> Writer<'_> {
        Writer(&mut self.entries.push_mut((position, Vec::new())).1)
    }

    /// Whether no tool was added.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The elements of a JSON array of the tools that are due at `position` and not yet sent, if any.
    pub fn due(&self, position: usize) -> Option<String> {
        let due = self.entries.iter().skip(self.sent).take_while(|(at, _)| *at <= position);
        let due: Vec<_> = due.map(|(_, json)| String::from_utf8_lossy(json)).collect();
        (!due.is_empty()).then(|| due.join(","))
    }

    /// Notes that all which were due at `position` have been written.
    pub fn mark_sent(&mut self, position: usize) {
        self.sent = self.entries.partition_point(|(at, _)| *at <= position);
    }
}
