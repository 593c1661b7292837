//! What a call will do, in terms that a person reads.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The most text of changed files that an event or a stored question holds.
const MAX_CHANGE_BYTES: usize = 256 << 10;

/// What a call will do, for an approver or an editor to show.
/// See [`Tool::describe_call`](crate::Tool::describe_call).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Preview {
    /// What kind of thing it does.
    pub kind: CallKind,
    /// One line, such as `Edit src/main.rs`.
    pub title: String,
    /// The files and folders that it is about, as absolute paths.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<PathBuf>,
    /// What it will do to files.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<Change>,
}

impl Preview {
    /// A preview without paths or changes.
    pub fn new(kind: CallKind, title: impl Into<String>) -> Self {
        Self { kind, title: title.into(), ..Self::default() }
    }

    pub(crate) fn change_bytes(&self) -> usize {
        let bytes =
            |change: &Change| change.before.as_ref().map_or(0, String::len) + change.after.len();
        self.changes.iter().map(bytes).sum()
    }

    /// Leaves out changes that are too large, and the paths that JSON cannot hold.
    pub(crate) fn make_storable(&mut self) {
        if self.change_bytes() > MAX_CHANGE_BYTES {
            self.changes.clear();
        }
        self.paths.retain(|path| path.to_str().is_some());
        self.changes.retain(|change| change.path.to_str().is_some());
    }
}

/// What kind of thing a call does, by which an editor picks its icon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CallKind {
    /// It reads a file.
    Read,
    /// It changes files.
    Edit,
    /// It looks for files or text.
    Search,
    /// It runs a command.
    Execute,
    /// Anything else.
    #[default]
    #[serde(other)]
    Other,
}

/// What a call would do to one file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// The file that would change, relative to the workspace's root and after following links.
    pub path: PathBuf,
    /// Its text now, or `None` if the call would create it.
    pub before: Option<String>,
    /// Its text afterwards.
    pub after: String,
    /// Whether the file would be removed.
    pub removes: bool,
}

impl Change {
    /// A change after which the file holds `after`.
    pub fn new(path: impl Into<PathBuf>, before: Option<String>, after: impl Into<String>) -> Self {
        Self { path: path.into(), before, after: after.into(), removes: false }
    }
}
