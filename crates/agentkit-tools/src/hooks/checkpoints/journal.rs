//! The checkpoints on disk.
//!
//! A turn has a folder for each process that ran it, with two files that only grow. `copies` holds the earlier contents. `journal`
//! has a line of JSON for the session, and then one for each change; a path's last line holds.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use agentkit_core::{Value, json};

use crate::{Workspace, files::change::Plan};

/// Beyond either limit, a workspace's oldest turns are forgotten.
pub(super) const MAX_TURNS: usize = 1000;
const MAX_KEPT_BYTES: u64 = 256 << 20;
/// A workspace's checkpoints are removed once it has had no new one for this long.
const MAX_IDLE: Duration = Duration::from_secs(30 * 24 * 3600);
#[cfg(unix)]
const MAX_WAIT_FOR_TURN: Duration = Duration::from_secs(10);
/// The largest file that is read to be compared or copied.
pub(super) const MAX_FILE_BYTES: u64 = 64 << 20;

pub(super) const LINK: u32 = 0o120_000;
pub(super) const FILE: u32 = 0o100_000;
const KIND: u32 = 0o170_000;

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
        let mut journal = Journal {
            folder: self.folder.join(name),
            turn_key: turn_key.into(),
            ..Journal::default()
        };
        let mut private = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut private, 0o700);
        self.make_room();
        let created = private.recursive(true).create(&journal.folder);
        journal.check(created.and_then(|()| append(&journal.file(), session.to_line().as_bytes())));
        journal
    }

    /// Each turn's session and folder, oldest first.
    pub(super) fn turns(&self) -> io::Result<Vec<(SessionKey, PathBuf)>> {
        let session = |folder: &Path| {
            let line = BufReader::new(File::open(folder.join("journal")).ok()?).lines().next()?;
            let (owners, id) = serde_json::from_str(&line.ok()?).ok()?;
            Some(SessionKey { owners, id })
        };
        let folders = sorted_entries(&self.folder.join("turns"))?.into_iter();
        Ok(folders.filter_map(|folder| Some((session(&folder)?, folder))).collect())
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

/// What one turn has changed.
#[derive(Default)]
pub(super) struct Journal {
    pub(super) folder: PathBuf,
    /// Names the turn while it runs.
    pub(super) turn_key: String,
    pub(super) files: BTreeMap<PathBuf, Checkpoint>,
    kept_bytes: u64,
    /// Why it is not all on disk.
    pub(super) failure: Option<String>,
}

#[derive(Clone)]
pub(super) struct Checkpoint {
    pub(super) before: Before,
    /// The fingerprint of what the turn left, unless it removed the file.
    pub(super) after: Option<u64>,
}

#[derive(Clone)]
pub(super) enum Before {
    /// The content is at this place in `copies`.
    Copied { offset: u64, length: u64, mode: u32, fingerprint: u64 },
    /// There was no file, and the turn may have made this many of the folders above it.
    Absent { new_folders: usize },
    /// The file cannot be restored, for this reason.
    Lost(String),
}

impl Journal {
    /// Waits a little for a turn that still has to add what a command changed.
    pub(super) fn load(folder: PathBuf) -> io::Result<Self> {
        let mut journal = Self { folder, ..Self::default() };
        let file = File::open(journal.file())?;
        #[cfg(unix)]
        lock_within(&file, MAX_WAIT_FOR_TURN).map_err(|cause| match cause.kind() {
            io::ErrorKind::WouldBlock => {
                io::Error::other("a command of that turn is still running")
            }
            _ => cause,
        })?;
        for line in BufReader::new(file).split(b'\n') {
            // The first line names the session, and a crash may have cut the last.
            journal.files.extend(serde_json::from_slice(&line?).ok().as_ref().and_then(parse));
        }
        Ok(journal)
    }

    /// Adds what a file tool has just done.
    pub(super) fn add_saved(&mut self, workspace: &Workspace, plan: &Plan, new_folders: usize) {
        let path = &plan.place.0;
        let old = plan.original.as_ref().map(|old| (mode_of(&old.permissions()), &old.bytes));
        let before = match (self.files.get(path), old) {
            (Some(earlier), _) if earlier.after == old.map(|(m, bytes)| fingerprint(m, bytes)) => {
                earlier.before.clone()
            }
            (Some(_), _) => return self.lose(path, CHANGED_MEANWHILE),
            (None, None) => Before::Absent { new_folders },
            (None, Some((mode, bytes))) => self.copy(mode, bytes),
        };
        let saved = workspace.root().join(path).metadata().ok().filter(|_| !plan.removes);
        let after = saved.map(|file| fingerprint(mode_of(&file.permissions()), &plan.bytes));
        self.set(path, Checkpoint { before, after });
    }

    /// Keeps a file's earlier content, if there is room.
    pub(super) fn copy(&mut self, mode: u32, bytes: &[u8]) -> Before {
        let (offset, length) = (self.kept_bytes, bytes.len() as u64);
        if offset + length > MAX_KEPT_BYTES {
            return Before::Lost("the turn changed more than 256 MiB, so no copy was kept".into());
        }
        self.kept_bytes += length;
        self.check(append(&self.folder.join("copies"), bytes));
        Before::Copied { offset, length, mode, fingerprint: fingerprint(mode, bytes) }
    }

    pub(super) fn read_copy(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let (mut copies, mut bytes) = (File::open(self.folder.join("copies"))?, Vec::new());
        copies.seek(SeekFrom::Start(offset))?;
        copies.take(length).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn lose(&mut self, path: &Path, reason: &str) {
        self.set(path, Checkpoint { before: Before::Lost(reason.into()), after: None });
    }

    pub(super) fn set(&mut self, path: &Path, checkpoint: Checkpoint) {
        let mut line = match &checkpoint.before {
            _ if path.to_str().is_none() => json!({"lost": "its name is not UTF-8"}),
            Before::Copied { offset, length, mode, fingerprint } => {
                json!({"offset": offset, "length": length, "mode": mode, "before": fingerprint})
            }
            Before::Absent { new_folders } => json!({"new_folders": new_folders}),
            Before::Lost(reason) => json!({"lost": reason}),
        };
        line["path"] = path.to_string_lossy().into();
        line["after"] = checkpoint.after.into();
        self.check(append(&self.file(), format!("{line}\n").as_bytes()));
        self.files.insert(path.into(), checkpoint);
    }

    /// The change has been made, so a failure to keep it can only be told to whoever undoes it.
    fn check(&mut self, written: io::Result<()>) {
        if let Err(cause) = written {
            let folder = self.folder.display();
            self.failure.get_or_insert(format!("no checkpoint could be kept in {folder}: {cause}"));
        }
    }

    pub(super) fn file(&self) -> PathBuf {
        self.folder.join("journal")
    }
}

pub(super) const CHANGED_MEANWHILE: &str = "it was changed by someone else during the turn";

impl Checkpoint {
    pub(super) fn is_change(&self) -> bool {
        match self.before {
            Before::Copied { fingerprint, .. } => self.after != Some(fingerprint),
            Before::Absent { .. } => self.after.is_some(),
            Before::Lost(_) => true,
        }
    }
}

fn parse(line: &Value) -> Option<(PathBuf, Checkpoint)> {
    let number = |name: &str| line[name].as_u64();
    let before = match (line["lost"].as_str(), number("new_folders")) {
        (Some(reason), _) => Before::Lost(reason.into()),
        (None, Some(count)) => Before::Absent { new_folders: count.try_into().ok()? },
        (None, None) => Before::Copied {
            offset: number("offset")?,
            length: number("length")?,
            mode: number("mode")?.try_into().ok()?,
            fingerprint: number("before")?,
        },
    };
    Some((line["path"].as_str()?.into(), Checkpoint { before, after: number("after") }))
}

/// The mode and the fingerprint of the file or link at `path`, or `None` if there is neither.
pub(super) fn inspect(workspace: &Workspace, path: &Path) -> io::Result<Option<(u32, u64)>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    let found = match workspace.dir().symlink_metadata(path) {
        Err(cause) if [NotFound, NotADirectory].contains(&cause.kind()) => return Ok(None),
        found => found?,
    };
    let (mode, bytes) = if found.is_symlink() {
        (LINK, workspace.dir().read_link_contents(path)?.into_os_string().into_encoded_bytes())
    } else if found.is_file() {
        let (file, mut bytes) = (workspace.open_unchecked(path)?, Vec::new());
        (&file).take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        (mode_of(&file.metadata()?.permissions()), bytes)
    } else {
        return Ok(None);
    };
    Ok(Some((mode, fingerprint(mode, &bytes))))
}

/// Tells apart what git does: the content, a link from a file, and whether a file is executable.
pub(super) fn fingerprint(mode: u32, bytes: &[u8]) -> u64 {
    stable_hash(bytes) ^ u64::from(if is_link(mode) { LINK } else { mode & 0o100 })
}

pub(super) fn is_link(mode: u32) -> bool {
    mode & KIND == LINK
}

fn mode_of(permissions: &fs::Permissions) -> u32 {
    #[cfg(unix)]
    return FILE | std::os::unix::fs::PermissionsExt::mode(permissions);
    #[cfg(not(unix))]
    return FILE | if permissions.readonly() { 0o444 } else { 0o644 };
}

/// FNV-1a. The standard library's hash may change with the compiler, and this one is stored.
fn stable_hash(bytes: &[u8]) -> u64 {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

/// Takes the file's lock, which holds across processes and ends with its holder.
#[cfg(unix)]
pub(super) fn lock_within(file: &File, limit: Duration) -> io::Result<()> {
    let start = std::time::Instant::now();
    loop {
        match file.try_lock() {
            Err(fs::TryLockError::WouldBlock) if start.elapsed() < limit => {
                std::thread::sleep(Duration::from_millis(5));
            }
            outcome => return Ok(outcome?),
        }
    }
}

pub(super) fn age(path: &Path) -> Option<Duration> {
    path.metadata().ok()?.modified().ok()?.elapsed().ok()
}

fn append(file: &Path, bytes: &[u8]) -> io::Result<()> {
    File::options().create(true).append(true).open(file)?.write_all(bytes)
}

fn sorted_entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match folder.read_dir() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
