//! A command's whole output, in a file of the workspace, where Read and Grep can open it.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Mutex,
};

use cap_std::fs::{File, OpenOptions, OpenOptionsExt};

use crate::{Workspace, util::locked};

const FOLDER: &str = ".agentkit-logs";
const MAX_BYTES: usize = 64 << 20;

/// The file is made only when it is needed, and is removed with this value.
pub(super) struct Log {
    workspace: Workspace,
    path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The output so far, while there is no file.
    held: Vec<u8>,
    file: Option<io::Result<File>>,
    total: usize,
    is_kept: bool,
}

impl Log {
    pub(super) fn new(workspace: &Workspace) -> Self {
        let path = Path::new(FOLDER).join(format!("{:010x}.log", fastrand::u64(..1 << 40)));
        Self { workspace: workspace.clone(), path, state: Mutex::default() }
    }

    pub(super) fn push(&self, bytes: &[u8]) {
        let state = &mut *locked(&self.state);
        let room = MAX_BYTES.saturating_sub(state.total);
        state.total = state.total.saturating_add(bytes.len());
        state.held.extend_from_slice(bytes.get(..room).unwrap_or(bytes));
        if state.file.is_some() || state.total > self.workspace.budget() {
            self.flush(state);
        }
    }

    /// Makes sure that the file exists, and tells the model where it is.
    pub(super) fn keep(&self) -> String {
        let state = &mut *locked(&self.state);
        self.flush(state);
        state.is_kept = true;
        let path = self.path.display();
        match &state.file {
            Some(Err(cause)) => format!("The output cannot be kept in {path}: {cause}."),
            _ if state.total > MAX_BYTES => format!("The first 64 MiB are in {path}"),
            _ => format!("Read or Grep the whole output in {path}"),
        }
    }

    /// Whether the model has been told of the file.
    pub(super) fn is_kept(&self) -> bool {
        locked(&self.state).is_kept
    }

    fn flush(&self, state: &mut State) {
        let file = state.file.get_or_insert_with(|| self.create());
        if let Ok(open) = file
            && let Err(cause) = open.write_all(&state.held)
        {
            *file = Err(cause);
        }
        state.held.clear();
    }

    /// Only new files are opened, so a link that a command has put there leads nowhere.
    fn create(&self) -> io::Result<File> {
        let dir = self.workspace.dir();
        dir.create_dir_all(FOLDER)?;
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(0o600);
        if let Ok(mut ignore) = dir.open_with(Path::new(FOLDER).join(".gitignore"), &options) {
            ignore.write_all(b"*\n")?;
        }
        dir.open_with(&self.path, &options)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if locked(&self.state).file.is_none() {
            return;
        }
        // A command may have removed any of these already.
        let dir = self.workspace.dir();
        let _ = dir.remove_file(&self.path);
        if dir.read_dir(FOLDER).is_ok_and(|entries| entries.count() == 1) {
            let _ = dir.remove_file(Path::new(FOLDER).join(".gitignore"));
            let _ = dir.remove_dir(FOLDER);
        }
    }
}
