//! Works out what a turn's commands have changed.
//!
//! Only the turn's first command waits for git. After each one, a thread compares the files with
//! the index while the model works on.

use std::{
    collections::HashSet,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
    thread,
    time::{Duration, SystemTime},
};

use super::{
    Turn,
    archive::Archive,
    git::{Difference, Index},
    journal::{self, Before, CHANGED_MEANWHILE, Checkpoint, Journal},
};
use crate::{Workspace, util::locked};

/// The path under which a journal says that unknown files may have changed.
const UNKNOWN_FILES: &str = ".";
/// How far a file's time stamp can lag behind the clock, and how far if it has only whole seconds.
const STAMP_LAG: Duration = Duration::from_millis(20);
const COARSE_STAMP_LAG: Duration = Duration::from_secs(2);

pub(super) struct Commands {
    workspace: Workspace,
    /// `None` if git cannot be used. The lock is held during a comparison.
    index: OnceLock<Mutex<Option<Index>>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: usize,
    /// When the first command started whose changes have not been looked for.
    since: Option<SystemTime>,
    /// Holds the journal's lock until they are in it, so that an undo elsewhere waits for them.
    unfinished: Option<fs::File>,
    has_job: bool,
    /// Whether the journal says for good that commands have changed unknown files.
    has_failed: bool,
}

/// A command of the turn. Drop it when the command has ended.
pub(super) struct Running(Arc<Turn>);

impl Running {
    pub(super) fn start(
        turn: Arc<Turn>,
        archive: &Archive,
        writable: &[PathBuf],
        is_job: bool,
    ) -> Self {
        let Turn { journal, commands } = &*turn;
        commands.index.get_or_init(|| {
            let file = locked(journal).folder.join("index");
            let index = Index::start(archive, commands.workspace.root(), writable, file);
            Mutex::new(index.inspect_err(|cause| commands.fail(journal, cause)).ok())
        });
        let mut state = locked(&commands.state);
        state.running += 1;
        state.has_job |= is_job;
        if state.since.is_none() && !state.has_failed {
            state.since = Some(SystemTime::now());
            let reason = "the program ended before it saw what the last command had changed";
            let mut journal = locked(journal);
            journal.lose(UNKNOWN_FILES.as_ref(), reason);
            let lock =
                || fs::File::open(journal.file()).ok().filter(|file| file.try_lock().is_ok());
            state.unfinished = state.unfinished.take().or_else(lock);
        }
        drop(state);
        Self(turn)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        locked(&self.0.commands.state).running -= 1;
        let turn = Arc::clone(&self.0);
        // Without this thread, whoever next needs the journal does its work.
        let _ = thread::Builder::new().spawn(move || turn.settle());
    }
}

impl Commands {
    pub(super) fn new(workspace: &Workspace) -> Self {
        Self { workspace: workspace.clone(), index: OnceLock::new(), state: Mutex::default() }
    }

    /// Adds the changes of the ended commands to `journal`. While one runs, its end will do that.
    pub(super) fn settle(&self, journal: &Mutex<Journal>) {
        let Some(index) = self.index.get().map(locked) else { return };
        let mut state = locked(&self.state);
        let is_idle = state.running == 0;
        let Some((index, since)) = index.as_ref().zip(state.since.take_if(|_| is_idle)) else {
            return;
        };
        let (workspace, began) = (&self.workspace, SystemTime::now());
        let comparison = Comparison { workspace, since, began, has_job: state.has_job };
        drop(state);
        if let Err(cause) = comparison.run(index, journal) {
            return self.fail(journal, &cause);
        }
        let mut state = locked(&self.state);
        if state.since.is_none() && !state.has_failed {
            let unchanged = Checkpoint { before: Before::Absent { new_folders: 0 }, after: None };
            locked(journal).set(UNKNOWN_FILES.as_ref(), unchanged);
            state.unfinished = None;
        }
    }

    fn fail(&self, journal: &Mutex<Journal>, cause: &io::Error) {
        let mut state = locked(&self.state);
        state.has_failed = true;
        let reason = format!("what commands changed is not known: {cause}");
        locked(journal).lose(UNKNOWN_FILES.as_ref(), &reason);
        state.unfinished = None;
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = fs::remove_file(locked(&self.journal).folder.join("index"));
    }
}

struct Comparison<'a> {
    workspace: &'a Workspace,
    /// When the commands began, and when this comparison did.
    since: SystemTime,
    began: SystemTime,
    has_job: bool,
}

impl Comparison<'_> {
    fn run(&self, index: &Index, journal: &Mutex<Journal>) -> io::Result<()> {
        let differences = index.update()?;
        let known: Vec<_> =
            differences.iter().filter_map(|found| Some((found, found.old.as_ref()?))).collect();
        let names: Vec<_> = known.iter().map(|(_, (_, name))| name.as_str()).collect();
        let mut removed = HashSet::new();
        index.read_objects(&names, |position, bytes| {
            let (found, &(mode, _)) = known[position];
            let now = journal::inspect(self.workspace, &found.path).unwrap_or_default();
            let is_recent = self.has_changed(&found.path, self.since);
            removed.extend(now.is_none().then(|| journal::fingerprint(mode, bytes)));
            self.add(&mut locked(journal), found, Some((mode, bytes)), now, is_recent);
        })?;
        for found in differences.iter().filter(|found| found.old.is_none()) {
            let readable = Some(&found.path).filter(|_| !found.is_left_out);
            let now = readable.and_then(|path| journal::inspect(self.workspace, path).ok()?);
            // A file keeps its time stamp when its folder is moved.
            let is_moved = now.is_some_and(|(_, fingerprint)| removed.contains(&fingerprint));
            self.add(
                &mut locked(journal),
                found,
                None,
                now,
                is_moved || self.has_changed(&found.path, self.since),
            );
        }
        Ok(())
    }

    /// `old` is the file's mode and content in the index, and `now` its mode and fingerprint. A
    /// change that is not recent came while no command ran, as from the user's editor.
    fn add(
        &self,
        journal: &mut Journal,
        Difference { path, is_left_out, .. }: &Difference,
        old: Option<(u32, &[u8])>,
        now: Option<(u32, u64)>,
        is_recent: bool,
    ) {
        if *is_left_out {
            if is_recent {
                journal.lose(path, "it is over 64 MiB or cannot be read, so no copy was kept");
            }
            return;
        }
        let after = now.map(|(_, fingerprint)| fingerprint);
        let is_as_before = old.map(|(mode, bytes)| journal::fingerprint(mode, bytes)) == after;
        let before = match (journal.files.get(path), old) {
            (Some(earlier), _) if earlier.after == after => return,
            // If the next command has only just changed it back, the index has the content in
            // between, which the next comparison must not take for the one before the turn.
            (None, _) if is_as_before && !self.has_changed(path, self.began) => return,
            _ if !is_recent && self.has_job => {
                return journal.lose(path, "a background job or someone else changed it");
            }
            (Some(_), _) if !is_recent => return journal.lose(path, CHANGED_MEANWHILE),
            (None, _) if !is_recent => return,
            (Some(earlier), _) => earlier.before.clone(),
            (None, None) => Before::Absent { new_folders: path.components().count() - 1 },
            (None, Some((mode, bytes))) => journal.copy(likely_mode(mode, now), bytes),
        };
        journal.set(path, Checkpoint { before, after });
    }

    /// Whether the file, or the nearest folder above a removed one, has changed since `time`.
    fn has_changed(&self, path: &Path, time: SystemTime) -> bool {
        let path = self.workspace.root().join(path);
        path.ancestors().flat_map(fs::symlink_metadata).next().is_some_and(|found| {
            let lag = if found.ctime_nsec() == 0 { COARSE_STAMP_LAG } else { STAMP_LAG };
            let stamp =
                Duration::new(found.ctime().max(0).cast_unsigned(), found.ctime_nsec() as u32);
            SystemTime::UNIX_EPOCH + stamp + lag >= time
        })
    }
}

/// Git keeps only whether a file was executable, so the other permissions are the present ones.
fn likely_mode(kept: u32, now: Option<(u32, u64)>) -> u32 {
    match now {
        Some((mode, _)) if !journal::is_link(mode) && !journal::is_link(kept) => {
            match (kept & 0o100, mode & 0o100) {
                (0, 0) | (1.., 1..) => mode,
                (0, _) => mode & !0o111,
                _ => mode | 0o100 | (mode & 0o044) >> 2,
            }
        }
        _ => kept,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::hooks::checkpoints::restore;

    /// The files after a command has renamed `old` to `new` and is undone. The first time that git
    /// takes in files, `script` runs in its place.
    fn after_undo(script: &str) -> Vec<PathBuf> {
        let (state, root) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (state, workspace) = (state.path(), &Workspace::open(root.path()).unwrap());
        let root = workspace.root();
        fs::write(root.join("old"), "text").unwrap();
        let archive = Archive::new(state.into(), root);
        let mut index = Index::start(&archive, root, &[], state.join("index")).unwrap();
        let git = std::mem::replace(&mut index.program, state.join("git"));
        let wrapper = format!(
            "#!/bin/sh\nPATH=/usr/bin:/bin; git='{}'\n\
             if [ \"$2\" = --add ] && mkdir \"$0.ran\"; then {script}; else \"$git\" \"$@\"; fi",
            git.display()
        );
        fs::write(&index.program, wrapper).unwrap();
        fs::set_permissions(&index.program, fs::Permissions::from_mode(0o755)).unwrap();

        let (journal, since) =
            (Mutex::new(Journal::create(state.into(), "", "")), SystemTime::now());
        fs::rename(root.join("old"), root.join("new")).unwrap();
        for _ in 0..2 {
            let comparison =
                Comparison { workspace, since, began: SystemTime::now(), has_job: false };
            comparison.run(&index, &journal).unwrap();
        }
        assert!(state.join("git.ran").exists());
        restore::turn(workspace, &locked(&journal));
        root.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into()).collect()
    }

    #[test]
    fn the_next_command_may_change_files_while_git_takes_them_in() {
        for script in ["exit 1", r#""$git" "$@"; rm new"#, r#""$git" "$@"; mv new old"#] {
            assert_eq!(after_undo(script), [Path::new("old")], "{script}");
        }
    }
}
