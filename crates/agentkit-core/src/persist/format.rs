//! The stored form of log and journal entries. It is a promise: a layout that changes gets a new
//! version, and the old one stays readable.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{record::SessionUsageSummary, record::TurnRecord};
use crate::context::{compaction::Summary, learned::LearnedLimits};
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, message::Message,
    options::QueryOptions, usage::Usage,
};
use crate::state::{side_effects::Untold, step::Answered, step::Step};
use crate::storage::Entry;

/// serde_json reads 127 levels.
const SURELY_READABLE_DEPTH: usize = 120;

/// What a store keeps beside an entry's data.
pub(crate) struct Kind {
    pub(crate) name: &'static str,
    pub(crate) version: u32,
    /// Whether a release that does not know the kind would misread the session without it.
    pub(crate) required: bool,
}

/// Values that are stored as entries of the log or of the journal.
pub(crate) trait Lane: Serialize + Sized {
    const NAME: &str;

    fn kind(&self) -> Kind;

    /// Returns `None` for a kind or version that this release does not know.
    fn parse(entry: &Entry) -> Option<serde_json::Result<Self>>;

    fn to_entry(&self) -> Result<Entry> {
        let Kind { name, version, required } = self.kind();
        let mut data = serde_json::to_vec(self).map_err(|fault| {
            Error::new(ErrorKind::Store, format!("a `{name}` entry cannot be written: {fault}"))
        })?;
        data.shrink_to_fit();
        let entry = Entry::new(name, version, required, data);
        // Serialising has no limit on nesting, but parsing has one, so a deep entry is tried first.
        let brackets = entry.data().iter().filter(|byte| matches!(byte, b'{' | b'[')).count();
        if brackets > SURELY_READABLE_DEPTH
            && let Some(Err(fault)) = Self::parse(&entry)
        {
            let cause = "a value in it is nested too deeply";
            let message = format!(
                "a `{name}` entry was not stored, because {cause} to be read back ({fault})"
            );
            return Err(Error::invalid_request(message));
        }
        Ok(entry)
    }

    /// Returns `None` for an unknown entry that can be skipped. `index` is its place in the lane.
    fn from_entry(entry: &Entry, index: u64) -> Result<Option<Self>> {
        let (kind, version) = (entry.kind(), entry.version());
        match Self::parse(entry) {
            Some(parsed) => parsed.map(Some).map_err(|fault| Self::damaged(entry, index, fault)),
            None if entry.is_required() => Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "{} entry {index} (`{kind}`, version {version}) must be understood, and this \
                     release does not know it; upgrade agentkit",
                    Self::NAME
                ),
            )),
            None => Ok(None),
        }
    }

    fn damaged(entry: &Entry, index: u64, fault: impl std::fmt::Display) -> Error {
        let message =
            format!("{} entry {index} (`{}`) is damaged: {fault}", Self::NAME, entry.kind());
        Error::new(ErrorKind::Store, message)
    }
}

pub(crate) const REQUIRED: bool = true;
pub(crate) const OPTIONAL: bool = false;

/// Gives each variant of an enum its kind's name, its newest version and whether it is required.
macro_rules! kinds {
    ($type:ty, $lane:literal, { $($variant:ident: $name:literal, $version:literal, $required:ident;)* }) => {
        impl $crate::persist::format::Lane for $type {
            const NAME: &str = $lane;

            fn kind(&self) -> $crate::persist::format::Kind {
                let (name, version, required) = match self {
                    $(Self::$variant(_) => ($name, $version, $crate::persist::format::$required),)*
                };
                $crate::persist::format::Kind { name, version, required }
            }

            fn parse(entry: &$crate::storage::Entry) -> Option<serde_json::Result<Self>> {
                match (entry.kind(), entry.version()) {
                    $(($name, 1..=$version) => Some(serde_json::from_slice(entry.data()).map(Self::$variant)),)*
                    _ => None,
                }
            }
        }
    };
}
#[cfg(any(feature = "batch", feature = "budgets", feature = "detached"))]
pub(crate) use kinds;

kinds!(Committed, "log", {
    Header: "session", 1, REQUIRED;
    Settings: "settings", 1, REQUIRED;
    Turn: "turn", 1, REQUIRED;
    Compaction: "compaction", 2, OPTIONAL;
    Limits: "limits", 1, OPTIONAL;
    Fork: "fork", 1, REQUIRED;
    History: "history", 1, REQUIRED;
    Rewind: "rewind", 1, REQUIRED;
    SideEffects: "side_effects", 1, REQUIRED;
    Spend: "usage", 1, OPTIONAL;
});

kinds!(Step, "journal", {
    Start: "turn_start", 1, REQUIRED;
    Reply: "reply", 1, REQUIRED;
    ToolStart: "tool_start", 1, REQUIRED;
    ToolResult: "tool_result", 1, REQUIRED;
    Suspend: "approval_request", 2, REQUIRED;
    Decide: "approval_decision", 1, REQUIRED;
    DecisionRecord: "decision_record", 1, OPTIONAL;
    Defer: "tool_deferred", 2, REQUIRED;
    Input: "input", 1, REQUIRED;
    Prompt: "prompt", 1, REQUIRED;
    Compaction: "compaction", 2, OPTIONAL;
    Refused: "refusal", 1, OPTIONAL;
    Pause: "pause", 1, OPTIONAL;
    Attempt: "attempt", 1, OPTIONAL;
    Spend: "spend", 1, OPTIONAL;
    Reported: "reported", 1, OPTIONAL;
});

kinds!(LeaseEntry, "journal", { Claim: "lease", 1, REQUIRED; });

kinds!(MetadataEntry, "metadata", { Values: "metadata", 1, REQUIRED; });

/// The one entry of a session's metadata record.
#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum MetadataEntry {
    Values(Metadata),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Metadata {
    /// Tells the record from that of a deleted session with the same id, which release 0.1.0 leaves.
    #[serde(with = "crate::util::clock")]
    pub(crate) session_created_at: SystemTime,
    pub(crate) values: serde_json::Map<String, serde_json::Value>,
}

/// An entry of the log.
#[derive(Clone, Serialize)]
#[serde(untagged)]
pub(crate) enum Committed {
    /// Always the first entry.
    Header(Box<Header>),
    Settings(Box<Settings>),
    Turn(Box<TurnRecord>),
    /// A summary, stored right before the turn in which it was written.
    Compaction(Summary),
    /// What a server's errors have shown about the requests that it accepts.
    Limits(LearnedLimits),
    /// Marks the entries before it as the parent session's.
    Fork(Forked),
    /// Replaces the history, when a record's was edited to differ from its turns.
    History(History),
    /// Cuts the history back to where an earlier turn ended.
    Rewind(Rewind),
    /// Replaces the side effects that the next turn must tell the model of.
    SideEffects(Untold),
    /// What was used outside any turn, for a summary that the caller asked for.
    Spend(Box<Usage>),
}

/// The journal entry that is no step of the turn. Only the latest one counts.
#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum LeaseEntry {
    Claim(Claim),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) state_version: u32,
    #[serde(with = "crate::util::clock")]
    pub(crate) created_at: SystemTime,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) parent_id: Option<String>,
    pub(crate) base_usage: SessionUsageSummary,
    /// Messages that belong to no turn of the log.
    pub(crate) history: History,
    pub(crate) settings: Settings,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Settings {
    #[serde(with = "crate::util::clock")]
    pub(crate) changed_at: SystemTime,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) instructions: Option<Arc<str>>,
    /// How much of the instructions is the agent's own text, for which its present text stands in.
    /// The rest is the workspace's. Sessions of earlier releases do not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) agent_bytes: Option<usize>,
    /// Whether the instructions were written for this session, through its record.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) pinned: bool,
    /// The provider that the options' model belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) provider: Option<String>,
    pub(crate) options: QueryOptions,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Rewind {
    /// How many messages stay.
    pub(crate) messages: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Forked {
    pub(crate) parent_id: String,
    #[serde(with = "crate::util::clock")]
    pub(crate) created_at: SystemTime,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) owner: String,
    /// 1970 for a lease that was given back.
    #[serde(with = "crate::util::clock")]
    pub(crate) expires_at: SystemTime,
    /// Whether the journal's steps are void once this claim has ended, as they are while a turn that
    /// is not resumable runs. They then only tell which side effects it had.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) provisional: bool,
}

/// The entry of a turn, serialised only when a store reads it. Its fields always serialise.
pub(super) fn turn_entry(turn: Committed) -> Entry {
    let Kind { name, version, .. } = turn.kind();
    Entry::deferred(name, version, move || serde_json::to_vec(&turn).unwrap_or_default())
}

/// The same for the result of a call, which is block `at` of `results`.
pub(crate) fn result_entry(call: usize, results: Arc<Message>, at: usize) -> Entry {
    Entry::deferred("tool_result", 1, move || {
        let result = results.tool_results().nth(at).cloned();
        serde_json::to_vec(&result.map(|result| Answered { call, result })).unwrap_or_default()
    })
}

pub(crate) fn to_entries<'a, L: Lane + 'a>(
    items: impl IntoIterator<Item = &'a L>,
) -> Result<Vec<Entry>> {
    items.into_iter().map(Lane::to_entry).collect()
}
