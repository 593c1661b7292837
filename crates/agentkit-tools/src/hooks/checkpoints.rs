//! Undoes what Write and Edit changed in a turn.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt,
    fs::Permissions,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use agentkit_core::{
    Error, ErrorKind, ToolContext, async_trait,
    hook::{Hook, ModelStep, TurnContext},
};

use crate::{
    Workspace,
    files::change::{self, Original, Plan},
    util::{Result, locked},
    workspace::{CancelFlag, RelativePath, lock::FileLock, observer::Observer, versions::hash},
};

/// Beyond either limit, the oldest turns are forgotten.
const MAX_TURNS: usize = 1000;
const MAX_KEPT_BYTES: usize = 256 << 20;

/// A hook that keeps each file as it was before a turn's file tools changed it, a sub-agent's
/// included, so that [`undo`](Self::undo) can put it back. Clones share what is kept. Add it
/// to the outermost agent only, since it takes the start of that agent's turn for a new checkpoint.
///
/// The copies are in memory, and end with the process. What Bash or an MCP server changes is not
/// kept.
#[derive(Clone)]
pub struct Checkpoints {
    workspace: Workspace,
    log: Arc<Mutex<Log>>,
    /// Whose turns `undo` is for, outermost first. With none, the session's id must tell.
    owners: Vec<String>,
}

/// What [`Checkpoints::undo`] did. Paths are relative to the workspace's root.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Undone {
    /// The files that are as before the turn. Those that it created are removed.
    pub restored: Vec<PathBuf>,
    /// The files that were left alone, each with the reason.
    pub skipped: Vec<(PathBuf, String)>,
}

#[derive(Default)]
struct Log {
    /// The turns that changed files, oldest first.
    turns: VecDeque<Turn>,
    /// The latest sessions that began a turn, whether or not it changed files, oldest first.
    sessions: VecDeque<SessionKey>,
    /// The files restored in each session that its model has not been told about.
    unreported: BTreeMap<SessionKey, Vec<PathBuf>>,
}

/// Sessions of different owners can have the same id.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct SessionKey {
    owners: Vec<String>,
    id: Option<String>,
}

impl SessionKey {
    fn new(owners: &[String], id: Option<&str>) -> Self {
        Self { owners: owners.to_vec(), id: id.map(str::to_owned) }
    }
}

struct Turn {
    session: SessionKey,
    /// Whether the session has begun no later turn.
    is_current: bool,
    files: BTreeMap<PathBuf, Checkpoint>,
    kept_bytes: usize,
}

struct Checkpoint {
    before: Before,
    /// The hash of the content that the turn left, unless it removed the file.
    after: Option<u64>,
}

enum Before {
    Content(Vec<u8>, Permissions),
    /// There was no file, and the turn also made this many folders above it.
    Absent {
        new_folders: usize,
    },
    /// The file cannot be restored, for this reason.
    Lost(&'static str),
}

impl Checkpoints {
    /// Keeps the files that the tools of `workspace`, or of a clone of it, change.
    pub fn new(workspace: &Workspace) -> Self {
        let log = Arc::<Mutex<Log>>::default();
        workspace.observers.add(&log);
        Self { workspace: workspace.clone(), log, owners: Vec::new() }
    }

    /// These checkpoints, with an [`undo`](Self::undo) for the sessions of one owner, as
    /// `Agent::for_owner` names them.
    #[must_use]
    pub fn for_owner(&self, owner: &str) -> Self {
        let mut owned = self.clone();
        owned.owners.push(owner.to_owned());
        owned
    }

    /// Undoes the session's latest turn that changed files; calling it again goes further back.
    /// `None` stands for the turns that have no session.
    ///
    /// A file that someone else has changed since is left alone. The history stays, and the model
    /// is told in its next turn. If there is nothing to undo, both lists are empty.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if sessions of several owners have this id, and none was named with
    /// [`for_owner`](Self::for_owner). A file that cannot be written is among the skipped.
    pub async fn undo(&self, session_id: Option<&str>) -> agentkit_core::Result<Undone> {
        let wanted = SessionKey::new(&self.owners, session_id);
        let Some(turn) = locked(&self.log).take_latest(&wanted)? else {
            return Ok(Undone::default());
        };
        let log = Arc::clone(&self.log);
        let undo = move |workspace: &Workspace, _: &CancelFlag| {
            let mut undone = Undone::default();
            let mut new_folders = Vec::new();
            for (path, checkpoint) in turn.files {
                if let Before::Absent { new_folders: count } = checkpoint.before {
                    new_folders.extend(path.ancestors().skip(1).take(count).map(Path::to_owned));
                }
                match restore(workspace, &path, checkpoint) {
                    Ok(()) => undone.restored.push(path),
                    Err(reason) => undone.skipped.push((path, reason.to_string())),
                }
            }
            new_folders.sort();
            for folder in new_folders.iter().rev() {
                // This fails for a folder that is not empty, which is meant to stay.
                let _ = workspace.dir().remove_dir(folder);
            }
            if turn.session.id.is_some() && !undone.restored.is_empty() {
                locked(&log)
                    .unreported
                    .entry(turn.session)
                    .or_default()
                    .extend(undone.restored.clone());
            }
            Ok(undone)
        };
        self.workspace.run(undo).await.map_err(crate::util::hook_error)
    }
}

#[async_trait]
impl Hook for Checkpoints {
    async fn before_model(
        &self,
        step: &mut ModelStep,
        turn: &TurnContext,
    ) -> agentkit_core::Result<()> {
        if turn.step() > 0 {
            return Ok(());
        }
        let session = SessionKey::new(turn.owners(), turn.session_id());
        let mut log = locked(&self.log);
        for earlier in log.turns.iter_mut().filter(|earlier| earlier.session == session) {
            earlier.is_current = false;
        }
        if let Some(paths) = log.unreported.remove(&session) {
            let names: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
            let names = names.join(", ");
            step.add_message(format!("[The user undid your last changes to: {names}]"));
        }
        log.sessions.retain(|known| *known != session);
        log.sessions.push_back(session);
        if log.sessions.len() > MAX_TURNS {
            log.sessions.pop_front();
        }
        Ok(())
    }
}

impl Log {
    fn take_latest(&mut self, wanted: &SessionKey) -> agentkit_core::Result<Option<Turn>> {
        let fits = |session: &SessionKey| {
            session.id == wanted.id && (wanted.owners.is_empty() || session.owners == wanted.owners)
        };
        let latest = self.turns.iter().rposition(|turn| fits(&turn.session));
        // An owner who has nothing to undo must not undo another's turn either.
        let known = self.turns.iter().map(|turn| &turn.session).chain(&self.sessions);
        if known.filter(|session| fits(session)).collect::<BTreeSet<_>>().len() > 1 {
            let message = "several owners have a session with this id; name one with `for_owner`";
            return Err(Error::new(ErrorKind::Config, message));
        }
        Ok(latest.and_then(|index| self.turns.remove(index)))
    }
}

fn restore(workspace: &Workspace, path: &Path, checkpoint: Checkpoint) -> Result<()> {
    const CHANGED: &str = "it was changed by someone else since the turn";
    let place = RelativePath(path.to_owned());
    let _lock = FileLock::wait_for(&workspace.root().join(path));
    let exists = workspace.dir().symlink_metadata(path).is_ok();
    if !exists && matches!(checkpoint.before, Before::Absent { .. }) {
        return Ok(());
    }
    if !exists && checkpoint.after.is_some() {
        return Err("it was removed since the turn".into());
    }
    if workspace.resolve(Path::new(".").join(path))?.0 != path {
        return Err(CHANGED.into());
    }
    let current = exists.then(|| Original::load(workspace, &place, encoding_rs::UTF_8));
    let current = current.transpose()?.map(|current| hash(&current.bytes));
    match checkpoint.before {
        Before::Lost(reason) => Err(reason.into()),
        _ if current != checkpoint.after => Err(CHANGED.into()),
        Before::Absent { .. } => Ok(workspace.dir().remove_file(path)?),
        Before::Content(bytes, permissions) => {
            Ok(change::put_back(workspace, &place, bytes, permissions)?)
        }
    }
}

/// The tools report each change themselves, under the file's lock. A copy made by the hook before
/// the call would miss what happens to the file while the call waits for approval.
impl Observer for Mutex<Log> {
    fn saved(&self, plan: &Plan, new_folders: usize, context: &ToolContext) {
        // A tool that is called directly has no agent, and belongs to no turn.
        if context.agent_id().is_empty() {
            return;
        }
        let session = SessionKey::new(context.owners(), context.session_id());
        let found = plan.original.as_ref();
        let found_hash = found.map(|original| hash(&original.bytes));
        let after = (!plan.removes).then(|| hash(&plan.bytes));
        let mut log = locked(self);
        let is_current = |turn: &Turn| turn.is_current && turn.session == session;
        let current = log.turns.iter().rposition(is_current).and_then(|at| log.turns.remove(at));
        let mut turn = current.unwrap_or_else(|| Turn {
            session,
            is_current: true,
            files: BTreeMap::new(),
            kept_bytes: 0,
        });
        let before = match (turn.files.remove(&plan.place.0), found) {
            (Some(earlier), _) if found_hash == earlier.after => earlier.before,
            (Some(_), _) => Before::Lost("it was changed by someone else during the turn"),
            (None, None) => Before::Absent { new_folders },
            (None, Some(old)) if turn.kept_bytes + old.bytes.len() > MAX_KEPT_BYTES => {
                Before::Lost("the turn changed more than 256 MiB, so no copy was kept")
            }
            (None, Some(old)) => {
                turn.kept_bytes += old.bytes.len();
                Before::Content(old.bytes.clone(), old.permissions())
            }
        };
        turn.files.insert(plan.place.0.clone(), Checkpoint { before, after });
        log.turns.push_back(turn);
        while log.turns.len() > MAX_TURNS
            || log.turns.iter().map(|turn| turn.kept_bytes).sum::<usize>() > MAX_KEPT_BYTES
        {
            log.turns.pop_front();
        }
    }
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoints").field("root", &self.workspace.root()).finish_non_exhaustive()
    }
}
