//! Undoes what a turn changed.
//!
//! Each turn has a [`Journal`] on disk. The file tools report their own changes to it. For what
//! commands changed, [`commands`] asks git, so that undoing itself needs only the journal.

mod archive;
#[cfg(unix)]
mod commands;
#[cfg(unix)]
mod git;
mod journal;
mod restore;

use std::{
    collections::{BTreeSet, VecDeque},
    fmt, fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use agentkit_core::{
    ApprovalRequest, Decision, Error, ErrorKind, ToolContext, async_trait,
    hook::{Hook, ModelStep, TurnContext},
};

use self::{
    archive::{Archive, MAX_TURNS, SessionKey, is_same_turn},
    journal::Journal,
};
use crate::{
    Workspace,
    files::plan::Plan,
    util::{hook_error, locked, text::head},
    workspace::observer::Observer,
};

/// The most bytes of file names in the note about an undo.
const MAX_NOTE_BYTES: usize = 4000;

/// Where agentkit keeps what outlasts a process: `agentkit` in `$XDG_STATE_HOME`, or else in
/// `~/.local/state`. [`Checkpoints`] hides all of it from commands and the file tools.
///
/// # Errors
/// [`ErrorKind::Config`] if the user has no home folder.
pub fn state_folder() -> agentkit_core::Result<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let usual = std::env::home_dir().map(|home| home.join(".local/state"));
    let base = named.into_iter().chain(usual).find(|base| base.is_absolute());
    let missing = || Error::new(ErrorKind::Config, "there is no home folder; set XDG_STATE_HOME");
    Ok(base.ok_or_else(missing)?.join("agentkit"))
}

/// A hook that keeps each file as it was before a turn changed it, so that [`undo`](Self::undo)
/// can put it back, also in a later process. Add it to the outermost agent only, since it takes the
/// start of that agent's turn for a new checkpoint. Clones share what is kept.
///
/// It covers the file tools, a sub-agent's included. With `git` installed, it also covers what Bash
/// changed in the root's unignored files. The project's own repository is never written to.
#[derive(Clone)]
pub struct Checkpoints {
    shared: Arc<Shared>,
    /// Whose turns `undo` is for, outermost first. With none, the session's id must tell.
    owners: Vec<String>,
}

/// What [`Checkpoints::undo`] did. Paths are relative to the workspace's root.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Undone {
    /// The files that are as before the turn. Those that it created are removed.
    pub restored: Vec<PathBuf>,
    /// The files that were left alone, each with the reason. `.` stands for unknown files.
    pub skipped: Vec<(PathBuf, String)>,
}

struct Shared {
    workspace: Workspace,
    archive: Result<Archive, String>,
    /// The sessions that began a turn in this process, the latest last, and what it has changed.
    sessions: Mutex<VecDeque<(SessionKey, Option<Arc<Turn>>)>>,
}

/// A turn that has changed a file or run a command.
struct Turn {
    journal: Mutex<Journal>,
    #[cfg(unix)]
    commands: commands::Commands,
}

impl Checkpoints {
    /// Keeps the files that the tools of `workspace`, or of a clone of it, change. The copies are in
    /// the [`state_folder`].
    pub fn new(workspace: &Workspace) -> Self {
        Self::with_state(workspace, state_folder().map_err(|error| error.message().into()))
    }

    /// As [`new`](Self::new), with the copies in `folder`, which it hides from the tools. It is
    /// created when it is first needed. A relative path starts at the workspace's root.
    pub fn in_folder(workspace: &Workspace, folder: impl AsRef<Path>) -> Self {
        Self::with_state(workspace, Ok(folder.as_ref().into()))
    }

    fn with_state(workspace: &Workspace, state: Result<PathBuf, String>) -> Self {
        let state = state.and_then(|state| workspace.locate(&state).map_err(|e| e.to_string()));
        let archive = state.map(|state| Archive::new(state, workspace.root()));
        let shared =
            Arc::new(Shared { workspace: workspace.clone(), archive, sessions: Mutex::default() });
        workspace.observers.add(&shared);
        Self { shared, owners: Vec::new() }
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
    /// [`ErrorKind::Config`] if the copies could not be kept or read, or if sessions of several
    /// owners have this id and none was named with [`for_owner`](Self::for_owner). A file that
    /// cannot be written is among the skipped.
    pub async fn undo(&self, session_id: Option<&str>) -> agentkit_core::Result<Undone> {
        let wanted = SessionKey::new(&self.owners, session_id);
        self.blocking(move |shared| shared.undo(&wanted))
            .await?
            .map_err(|cause| Error::new(ErrorKind::Config, format!("nothing was undone: {cause}")))
    }

    /// Waits until the changes of the last commands are on disk. A drop does the same, but blocks.
    #[cfg(all(unix, feature = "mcp", feature = "permissions", feature = "skills"))]
    pub(crate) async fn flush(&self) {
        let _ = self.blocking(Shared::settle_all).await;
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> T + Send + 'static,
    ) -> agentkit_core::Result<T> {
        let shared = Arc::clone(&self.shared);
        self.shared.workspace.run(move |_, _| Ok(work(&shared))).await.map_err(hook_error)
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
        let begin = move |shared: &Shared| {
            shared.end_turn(&session);
            shared.archive.as_ref().ok()?.take_unreported(&session)
        };
        if let Some(names) = self.blocking(begin).await? {
            let shown = head(&names, MAX_NOTE_BYTES);
            let more = if shown.len() < names.len() { "..." } else { "" };
            step.add_message(format!("[The user undid your last changes to: {shown}{more}]"));
        }
        Ok(())
    }

    /// What earlier commands changed must reach the journal before what a file tool changes.
    async fn before_tool(&self, call: &ApprovalRequest) -> agentkit_core::Result<Decision> {
        let session = SessionKey::new(call.context.owners(), call.context.session_id());
        if !call.read_only
            && call.tool_use.name != "Bash"
            && let Some(turn) = self.shared.current_turn(&session)
        {
            self.blocking(move |_| turn.settle()).await?;
        }
        Ok(Decision::Allow)
    }

    fn hides_file(&self, _: &str, _: &Path, file: &Path) -> bool {
        self.shared.archive.as_ref().is_ok_and(|archive| file.starts_with(&archive.state))
    }
}

impl Shared {
    fn current_turn(&self, session: &SessionKey) -> Option<Arc<Turn>> {
        locked(&self.sessions).iter().rfind(|(known, _)| known == session)?.1.clone()
    }

    /// The turn that `call` belongs to. A tool that is called directly has no agent, and no turn.
    fn turn_of(&self, call: &ToolContext) -> Option<Arc<Turn>> {
        let archive = self.archive.as_ref().ok().filter(|_| !call.agent_id().is_empty())?;
        let session = SessionKey::new(call.owners(), call.session_id());
        let mut sessions = locked(&self.sessions);
        // A call's key begins with that of the outermost turn, in any process.
        let key = call.idempotency_key().split('-').next().unwrap_or_default().to_owned();
        // A turn that is resumed here has not ended the one before it.
        let is_current =
            |turn: &Arc<Turn>| call.session_id().is_none() || locked(&turn.journal).turn_key == key;
        let turn = take(&mut sessions, &session).filter(is_current).unwrap_or_else(|| {
            Arc::new(Turn {
                journal: Mutex::new(archive.begin(&session, &key)),
                #[cfg(unix)]
                commands: commands::Commands::new(&self.workspace),
            })
        });
        sessions.push_back((session, Some(Arc::clone(&turn))));
        Some(turn)
    }

    /// Returns why the turn's journal is not whole, if it is not.
    fn end_turn(&self, session: &SessionKey) -> Option<String> {
        let mut sessions = locked(&self.sessions);
        let turn = take(&mut sessions, session);
        sessions.push_back((session.clone(), None));
        drop(sessions);
        let turn = turn?;
        turn.settle();
        locked(&turn.journal).failure.clone()
    }

    fn settle_all(&self) {
        let turns: Vec<_> = locked(&self.sessions).iter().flat_map(|(_, t)| t.clone()).collect();
        turns.iter().for_each(|turn| turn.settle());
    }

    fn undo(&self, wanted: &SessionKey) -> io::Result<Undone> {
        let archive = self.archive.as_ref().map_err(|cause| io::Error::other(cause.clone()))?;
        let mut stored = archive.turns()?;
        stored.retain(|(session, _)| wanted.covers(session));
        // An owner who has nothing to undo must not undo another's turn either.
        let mut known: BTreeSet<_> = stored.iter().map(|(session, _)| session.clone()).collect();
        let sessions = locked(&self.sessions);
        known.extend(sessions.iter().map(|(s, _)| s).filter(|s| wanted.covers(s)).cloned());
        drop(sessions);
        let Some(session) = known.pop_first() else { return Ok(Undone::default()) };
        if !known.is_empty() {
            let message = "several owners have a session with this id; name one with `for_owner`";
            return Err(io::Error::other(message));
        }
        if let Some(failure) = self.end_turn(&session) {
            return Err(io::Error::other(failure));
        }
        for parts in stored.chunk_by(|(_, one), (_, other)| is_same_turn(one, other)).rev() {
            let mut undone = Undone::default();
            for (_, folder) in parts.iter().rev() {
                let part = restore::turn(&self.workspace, &Journal::load(folder.clone())?);
                fs::remove_dir_all(folder)?;
                undone.restored.extend(part.restored);
                undone.skipped.extend(part.skipped);
            }
            undone.restored.sort();
            undone.restored.dedup();
            if undone != Undone::default() {
                archive.add_unreported(&session, &undone.restored)?;
                return Ok(undone);
            }
        }
        Ok(Undone::default())
    }
}

/// Removes the session, or else makes room for it. Returns its turn.
fn take(
    sessions: &mut VecDeque<(SessionKey, Option<Arc<Turn>>)>,
    session: &SessionKey,
) -> Option<Arc<Turn>> {
    let Some(at) = sessions.iter().rposition(|(known, _)| known == session) else {
        sessions.drain(..(sessions.len() + 1).saturating_sub(MAX_TURNS));
        return None;
    };
    sessions.remove(at)?.1
}

/// The process may be about to exit, before a command's changes are on disk.
impl Drop for Shared {
    fn drop(&mut self) {
        self.settle_all();
    }
}

/// The tools report each change themselves, under the file's lock. A copy made by the hook before
/// the call would miss what happens to the file while the call waits for approval.
impl Observer for Shared {
    fn saved(&self, plan: &Plan, new_folders: usize, context: &ToolContext) {
        if let Some(turn) = self.turn_of(context) {
            locked(&turn.journal).add_saved(&self.workspace, plan, new_folders);
        }
    }

    #[cfg(unix)]
    fn command_starts(
        &self,
        writable: &[PathBuf],
        is_job: bool,
        call: &ToolContext,
    ) -> Option<Box<dyn Send + Sync>> {
        let (archive, turn) = (self.archive.as_ref().ok()?, self.turn_of(call)?);
        Some(Box::new(commands::Running::start(turn, archive, writable, is_job)))
    }

    #[cfg(unix)]
    fn access(&self) -> crate::workspace::access::Access {
        let hidden = self.archive.iter().map(|archive| archive.state.clone()).collect();
        crate::workspace::access::Access { hidden, ..Default::default() }
    }
}

impl Turn {
    /// Blocks until what the ended commands have changed is in the journal.
    fn settle(&self) {
        #[cfg(unix)]
        self.commands.settle(&self.journal);
    }
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let root = self.shared.workspace.root();
        f.debug_struct("Checkpoints").field("root", &root).finish_non_exhaustive()
    }
}
