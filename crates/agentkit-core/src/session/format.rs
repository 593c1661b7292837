//! The stored form of log and journal entries. It is a promise: a layout that changes gets a new
//! version, and the old one stays readable.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{SessionUsageSummary, TurnRecord};
use crate::{
    Decision, Error, ErrorKind, History, Message, ModelCall, PendingApproval, QueryOptions, Result,
    StopReason, ToolResult, context::Summary, provider::OutputFormat, store::Entry,
};

/// The version of every kind below.
const VERSION: u32 = 1;

/// The entries of one lane.
pub(crate) trait Lane: Serialize + Sized {
    const NAME: &str;

    fn kind(&self) -> &'static str;

    /// `None` for a kind that this release does not know.
    fn parse(kind: &str, data: &[u8]) -> Option<serde_json::Result<Self>>;

    /// Whether a release that does not know the kind would misread the session without it.
    fn is_required(&self) -> bool {
        !matches!(self.kind(), "compaction" | "spend")
    }

    fn to_entry(&self) -> Result<Entry> {
        let mut data = serde_json::to_vec(self).map_err(|fault| {
            Error::new(
                ErrorKind::Store,
                format!("a `{}` entry cannot be written: {fault}", self.kind()),
            )
        })?;
        data.shrink_to_fit();
        Ok(Entry::new(self.kind(), VERSION, self.is_required(), data))
    }

    /// `None` for an unknown entry that can be passed over. `index` is its place in the lane.
    fn from_entry(entry: &Entry, index: u64) -> Result<Option<Self>> {
        let (kind, version) = (entry.kind(), entry.version());
        match (version == VERSION).then(|| Self::parse(kind, entry.data())).flatten() {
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

fn json<T: DeserializeOwned>(data: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(data)
}

/// Declares a lane's entries, each with the name of its kind.
macro_rules! lane {
    ($lane:ident, $name:literal, { $($(#[$doc:meta])* $variant:ident($data:ty) = $kind:literal,)* }) => {
        #[derive(Clone, Serialize)]
        #[serde(untagged)]
        pub(crate) enum $lane {
            $($(#[$doc])* $variant($data),)*
        }

        impl Lane for $lane {
            const NAME: &str = $name;

            fn kind(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $kind,)*
                }
            }

            fn parse(kind: &str, data: &[u8]) -> Option<serde_json::Result<Self>> {
                match kind {
                    $($kind => Some(json(data).map(Self::$variant)),)*
                    _ => None,
                }
            }
        }
    };
}

lane!(Committed, "log", {
    /// Always the first entry.
    Header(Box<Header>) = "session",
    Settings(Box<Settings>) = "settings",
    Turn(Box<TurnRecord>) = "turn",
    /// It comes right before the turn in which it was written.
    Compaction(Summary) = "compaction",
    /// What came before belongs to the parent.
    Fork(Forked) = "fork",
    /// Replaces the history, when a record's was edited to differ from its turns.
    History(History) = "history",
});

lane!(Step, "journal", {
    /// The latest one counts.
    Lease(Claim) = "lease",
    Start(Box<Start>) = "turn_start",
    Reply(Replied) = "reply",
    ToolStart(ToolStart) = "tool_start",
    ToolResult(Box<Answered>) = "tool_result",
    Suspend(Suspended) = "approval_request",
    Decide(Box<Decided>) = "approval_decision",
    /// The loop's own message that asks again for typed output.
    Prompt(Arc<Message>) = "prompt",
    Compaction(Summary) = "compaction",
    /// Ledger rows since the last such entry.
    Spend(Vec<ModelCall>) = "spend",
});

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) state_version: u32,
    #[serde(with = "crate::clock")]
    pub(crate) created_at: SystemTime,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) parent_id: Option<String>,
    pub(crate) base_usage: SessionUsageSummary,
    /// Messages that belong to no turn of the log.
    pub(crate) history: History,
    pub(crate) settings: Settings,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Settings {
    #[serde(with = "crate::clock")]
    pub(crate) changed_at: SystemTime,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) instructions: Option<Arc<str>>,
    /// The provider that the options' model belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) provider: Option<String>,
    pub(crate) options: QueryOptions,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Forked {
    pub(crate) parent_id: String,
    #[serde(with = "crate::clock")]
    pub(crate) created_at: SystemTime,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) owner: String,
    /// 1970 for a lease that was given back.
    #[serde(with = "crate::clock")]
    pub(crate) expires_at: SystemTime,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Start {
    pub(crate) input: Arc<Message>,
    /// The turn's own options.
    pub(crate) options: QueryOptions,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) output: Option<Arc<OutputFormat>>,
    /// False if the turn is stored only because it was suspended.
    pub(crate) resumable: bool,
    /// Whether the agent that began it had an approver.
    pub(crate) reviewed: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Replied {
    pub(crate) message: Arc<Message>,
    pub(crate) stop_reason: StopReason,
}

// `call` is a position among the latest reply's calls, since their ids can repeat.

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ToolStart {
    pub(crate) call: usize,
    pub(crate) read_only: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Answered {
    pub(crate) call: usize,
    pub(crate) result: ToolResult,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Suspended {
    pub(crate) call: usize,
    pub(crate) approval: PendingApproval,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Decided {
    pub(crate) call: usize,
    pub(crate) decision: Decision,
}

/// The entry of a turn. Its strings, integers and times always serialise.
pub(crate) fn turn_entry(turn: TurnRecord) -> Entry {
    Entry::deferred("turn", VERSION, move || serde_json::to_vec(&turn).unwrap_or_default())
}

pub(crate) fn to_entries<'a, L: Lane + 'a>(
    items: impl IntoIterator<Item = &'a L>,
) -> Result<Vec<Entry>> {
    items.into_iter().map(Lane::to_entry).collect()
}
