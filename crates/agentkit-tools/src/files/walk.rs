//! The files that a search covers.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use agentkit_core::ToolContext;
use ignore::{
    DirEntry, WalkBuilder, WalkState,
    types::{Types, TypesBuilder},
};

use super::{filter::Filter, results::Results};
use crate::{
    Workspace,
    util::{Result, locked, text::head},
    workspace::{RelativePath, cancel::CancelFlag, observer::Current},
};

const VERSION_CONTROL: [&str; 4] = [".git", ".hg", ".svn", ".jj"];
const ENDLESS: &str = "is a pipe or device";

pub(super) struct Walk<'a> {
    tool: &'static str,
    workspace: &'a Workspace,
    pub(super) context: &'a ToolContext,
    observers: Current,
    pub(super) start: RelativePath,
    absolute_start: PathBuf,
    pub(super) is_one_file: bool,
    filter: Option<Filter>,
    types: Types,
    results: Arc<Mutex<Results>>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        tool: &'static str,
        workspace: &'a Workspace,
        context: &'a ToolContext,
        path: &str,
        glob: Option<&str>,
    ) -> Result<Self> {
        let start = workspace.resolve(path)?;
        let is_one_file = !workspace.dir().is_dir(&start.0);
        if is_one_file {
            workspace.open_file(&start)?;
        }
        let absolute_start: PathBuf = workspace.root().join(&start.0).components().collect();
        if let Some(name) = absolute_start.ancestors().find_map(endless_ignore_file) {
            return Err(format!("{start} cannot be searched: a {name} for it {ENDLESS}.").into());
        }
        let filter = glob.map(|glob| Filter::new(glob, workspace.root())).transpose()?;
        let results = Arc::new(Mutex::new(Results::new(workspace.budget())));
        let observers = workspace.observers.current();
        Ok(Self {
            tool,
            workspace,
            context,
            observers,
            start,
            absolute_start,
            is_one_file,
            filter,
            types: Types::empty(),
            results,
        })
    }

    /// Keeps only the files of one of ripgrep's types.
    pub(super) fn select_type(&mut self, name: &str) -> Result<()> {
        self.types = TypesBuilder::new().add_defaults().select(name).build().map_err(|_| {
            format!("There is no file type `{}`. Use `glob`, as in *.tsx.", head(name, 40))
        })?;
        Ok(())
    }

    pub(super) fn results(&self) -> MutexGuard<'_, Results> {
        locked(&self.results)
    }

    /// Gives each file to one of the visitors, which run a thread each. A visitor gets the path to
    /// show and the path to open, which differ for a link.
    ///
    /// Directories are listed by name, so a visitor must reach the file through the workspace's
    /// handle before it shows anything of it, even its name.
    pub(super) fn run<V: FnMut(&Path, &Path) + Send>(
        &self,
        stop: &CancelFlag,
        visitor: impl Fn() -> V,
    ) {
        let root = self.workspace.root();
        let in_repository = root.ancestors().any(|dir| dir.join(".git").exists());
        let (workspace, results) = (self.workspace.clone(), Arc::clone(&self.results));
        WalkBuilder::new(&self.absolute_start)
            .types(self.types.clone())
            .hidden(false)
            .git_global(false)
            // In a repository, the ignore files above its top do not count.
            .require_git(in_repository)
            .filter_entry(move |entry| {
                let is_dir = entry.file_type().is_some_and(|kind| kind.is_dir());
                if is_dir && let Some(name) = endless_ignore_file(entry.path()) {
                    note(&workspace, &results, entry.path(), format_args!("its {name} {ENDLESS}"));
                    return false;
                }
                !VERSION_CONTROL.iter().any(|name| entry.file_name() == *name)
            })
            .build_parallel()
            .run(|| {
                let mut visit = visitor();
                Box::new(move |entry| {
                    match entry {
                        Ok(entry) => self.offer(&entry, &mut visit),
                        Err(error) => self.note_error(&error),
                    }
                    if stop.check().is_ok() { WalkState::Continue } else { WalkState::Quit }
                })
            });
    }

    fn offer(&self, entry: &DirEntry, visit: &mut impl FnMut(&Path, &Path)) {
        let Some(kind) = entry.file_type().filter(|kind| !kind.is_dir()) else { return };
        let Ok(path) = entry.path().strip_prefix(self.workspace.root()) else { return };
        if self.filter.as_ref().is_some_and(|filter| !filter.admits(path, &self.start.0)) {
            return;
        }
        if self.is_hidden(entry.path()) {
            return;
        }
        let shown = if self.workspace.is_further { entry.path() } else { path };
        if kind.is_file() {
            visit(shown, path);
        } else if let Ok(target) = self.workspace.resolve(Path::new(".").join(path))
            && self.workspace.dir().is_file(&target.0)
            && !self.is_hidden(&self.workspace.root().join(&target.0))
        {
            visit(shown, &target.0);
        }
    }

    fn is_hidden(&self, file: &Path) -> bool {
        let (tool, start) = (self.tool, &self.absolute_start);
        self.context.hides_file(tool, start, file) || self.observers.hide(tool, start, file)
    }

    fn note_error(&self, error: &ignore::Error) {
        match error {
            ignore::Error::WithDepth { err, .. } => self.note_error(err),
            ignore::Error::WithPath { path, err } => {
                if let Some(cause) = err.io_error() {
                    note(self.workspace, &self.results, path, cause.kind());
                }
            }
            _ => {}
        }
    }
}

/// Reports a directory that could not be searched, if it really is in the workspace.
fn note(workspace: &Workspace, results: &Mutex<Results>, dir: &Path, cause: impl Display) {
    if let Ok(dir) = dir.strip_prefix(workspace.root())
        && workspace.dir().is_dir(Path::new(".").join(dir))
    {
        locked(results).fail(format_args!("{}: {cause}", dir.display()));
    }
}

/// The walker reads ignore files to their end, which a pipe or a link to a device never reaches.
fn endless_ignore_file(dir: &Path) -> Option<&'static str> {
    let endless =
        |name: &&str| dir.join(name).metadata().is_ok_and(|m| !m.is_file() && !m.is_dir());
    [".gitignore", ".ignore"].into_iter().find(endless)
}
