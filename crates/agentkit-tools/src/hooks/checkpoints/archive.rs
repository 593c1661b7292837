//! Where the journals of a workspace are, whose each is, and how long they are kept.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use agentkit_core::json;

use super::journal::{Journal, MAX_KEPT_BYTES, append, stable_hash};
use crate::util::sorted_entries;

/// Beyond this many, a workspace's oldest turns are forgotten.
pub(super) const MAX_TURNS: usize = 1000;
/// A workspace's checkpoints are removed once it has had no new one for this long.
const MAX_IDLE: Duration = Duration::from_secs(30 * 24 * 3600);

/// Sessions of different owners can have the same id.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SessionKey {
    owners: Vec<String>,
    id: Option<String>,
}

impl SessionKey {
    pub(super) fn new(owners: &[String], id: Option<&str>) -> Self {
        Self { owners: owners.to_vec(), id: id.map(str::to_owned) }
    }

    /// Whether it can mean `other`. With no owners, it means any owner's session of that id.
    pub(super) fn covers(&self, other: &Self) -> bool {
        self.id == other.id && (self.owners.is_empty() || self.owners == other.owners)
    }

    fn to_line(&self) -> String {
        format!("{}\n", json!([self.owners, self.id]))
    }
}

/// The checkpoints of one workspace.
pub(super) struct Archive {
    /// The folder that holds those of all workspaces, and that no tool may reach.
    pub(super) state: PathBuf,
    pub(super) folder: PathBuf,
}

impl Archive {
    pub(super) fn new(state: PathBuf, root: &Path) -> Self {
        let name = format!("{:016x}", stable_hash(root.as_os_str().as_encoded_bytes()));
        Self { folder: state.join("checkpoints").join(name), state }
    }

    pub(super) fn begin(&self, session: &SessionKey, turn_key: &str) -> Journal {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let name = format!("turns/{now:020}-{:016x}", stable_hash(turn_key.as_bytes()));
        self.make_room();
        Journal::create(self.folder.join(name), turn_key, &session.to_line())
    }

    /// Each turn's session and folder, oldest first.
    pub(super) fn turns(&self) -> io::Result<Vec<(SessionKey, PathBuf)>> {
        let session = |folder: &Path| {
            let line = BufReader::new(File::open(folder.join("journal")).ok()?).lines().next()?;
            let (owners, id) = serde_json::from_str(&line.ok()?).ok()?;
            Some(SessionKey { owners, id })
        };
        let folders = match sorted_entries(&self.folder.join("turns")) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
            folders => folders?,
        };
        Ok(folders.into_iter().filter_map(|folder| Some((session(&folder)?, folder))).collect())
    }

    /// Notes restored files for the session's model, whose next turn may be in another process.
    pub(super) fn add_unreported(&self, session: &SessionKey, paths: &[PathBuf]) -> io::Result<()> {
        if session.id.is_none() || paths.is_empty() {
            return Ok(());
        }
        let names: String = paths.iter().map(|path| format!(", {}", path.display())).collect();
        append(&self.unreported(session), names.as_bytes())
    }

    pub(super) fn take_unreported(&self, session: &SessionKey) -> Option<String> {
        let names = fs::read_to_string(self.unreported(session)).ok()?;
        fs::remove_file(self.unreported(session)).ok()?;
        names.strip_prefix(", ").map(str::to_owned)
    }

    fn unreported(&self, session: &SessionKey) -> PathBuf {
        self.folder.join(format!("undone-{:016x}", stable_hash(session.to_line().as_bytes())))
    }

    /// Removes the oldest turns and the idle workspaces. What cannot be removed is left for later.
    fn make_room(&self) {
        let turns = sorted_entries(&self.folder.join("turns")).unwrap_or_default();
        let mut bytes = 0;
        for (newer, turn) in turns.iter().rev().enumerate() {
            let files = ["journal", "copies", "index"].map(|name| turn.join(name));
            bytes += files.iter().flat_map(fs::metadata).map(|file| file.len()).sum::<u64>();
            if newer + 1 >= MAX_TURNS || newer > 0 && bytes > MAX_KEPT_BYTES {
                let _ = fs::remove_dir_all(turn);
            }
        }
        for workspace in sorted_entries(&self.state.join("checkpoints")).unwrap_or_default() {
            if age(&workspace.join("turns")).is_some_and(|age| age > MAX_IDLE) {
                let _ = fs::remove_dir_all(workspace);
            }
        }
    }
}

/// Whether two of [`Archive::turns`] are parts of one turn, which was resumed in another process.
pub(super) fn is_same_turn(one: &Path, other: &Path) -> bool {
    let turn = |folder: &Path| Some(folder.file_name()?.to_str()?.split_once('-')?.1.to_owned());
    turn(one) == turn(other)
}

pub(super) fn age(path: &Path) -> Option<Duration> {
    path.metadata().ok()?.modified().ok()?.elapsed().ok()
}
