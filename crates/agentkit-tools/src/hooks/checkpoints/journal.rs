//! What one turn has changed, on disk.
//!
//! A turn has a folder for each process that ran it, with two files that only grow. `copies` holds
//! the earlier contents. `journal` has a line of JSON for the session, and then one for each change;
//! a path's last line holds.

#[cfg(unix)]
use std::time::Duration;
use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use agentkit_core::{Value, json};

use crate::{Workspace, files::plan::Plan};

/// The most bytes of copies, for one turn and for all the turns of a workspace.
pub(super) const MAX_KEPT_BYTES: u64 = 256 << 20;
#[cfg(unix)]
const MAX_WAIT_FOR_TURN: Duration = Duration::from_secs(10);
/// The largest file that is read to be compared or copied.
pub(super) const MAX_FILE_BYTES: u64 = 64 << 20;

const LINK: u32 = 0o120_000;
const FILE: u32 = 0o100_000;
const KIND: u32 = 0o170_000;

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
    /// Makes the folder, which only its owner can open, and writes the session's line.
    pub(super) fn create(folder: PathBuf, turn_key: &str, first_line: &str) -> Self {
        let mut journal = Self { folder, turn_key: turn_key.into(), ..Self::default() };
        let mut private = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut private, 0o700);
        let created = private.recursive(true).create(&journal.folder);
        journal.check(created.and_then(|()| append(&journal.file(), first_line.as_bytes())));
        journal
    }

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
        let path = &plan.target.place.0;
        let old = plan.target.original.as_ref().map(|old| (mode_of(&old.permissions), &old.bytes));
        let before = match (self.files.get(path), old) {
            (Some(earlier), _) if earlier.after == old.map(|(m, bytes)| fingerprint(m, bytes)) => {
                earlier.before.clone()
            }
            (Some(_), _) => return self.lose(path, CHANGED_MEANWHILE),
            (None, None) => Before::Absent { new_folders },
            (None, Some((mode, bytes))) => self.copy(mode, bytes),
        };
        let saved = workspace.root().join(path).metadata().ok().zip(plan.content.as_ref());
        let after = saved.map(|(file, new)| fingerprint(mode_of(&file.permissions()), &new.bytes));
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
pub(super) fn stable_hash(bytes: &[u8]) -> u64 {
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

pub(super) fn append(file: &Path, bytes: &[u8]) -> io::Result<()> {
    File::options().create(true).append(true).open(file)?.write_all(bytes)
}
