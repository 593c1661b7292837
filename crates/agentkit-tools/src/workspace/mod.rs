//! The directory that the tools work in, and the only way in which they reach its files.
//!
//! A path is first resolved by name, so that absolute paths and links work and a refusal can be
//! explained. That step is no guard, since a link can change right after it. The guard is that
//! every file is then opened through a `cap_std` handle of the root, which cannot be left.

#[cfg(any(unix, feature = "permissions"))]
pub(crate) mod access;
pub(crate) mod cancel;
pub(crate) mod encoding;
#[cfg(any(feature = "mcp", feature = "permissions"))]
pub(crate) mod json_file;
pub(crate) mod lock;
pub(crate) mod names;
pub(crate) mod observer;
pub(crate) mod protected;
#[cfg(any(feature = "mcp", feature = "permissions", feature = "skills"))]
pub(crate) mod text_file;
pub(crate) mod versions;

use std::{
    borrow::Cow,
    fmt,
    fs::File,
    io,
    path::{Component, Path, PathBuf},
    sync::{Arc, Mutex},
};

use agentkit_core::{Error, ErrorKind, Tool, ToolContext, ToolError};
use cap_std::fs::{Dir, OpenOptions};

use self::{
    cancel::{CancelFlag, CancelOnDrop},
    observer::Observers,
    versions::Versions,
};
use crate::{
    Edit, Glob, Grep, Read, Write,
    util::{Result, locked, text::head},
};

pub(crate) const DEFAULT_MAX_OUTPUT: usize = 40_000;
pub(crate) const MIN_OUTPUT: usize = 2_000;
/// The part of the output limit that is kept for the notes in brackets.
pub(crate) const ROOM_FOR_NOTES: usize = 600;
const MAX_PATH_BYTES: usize = 4096;
const MAX_LINKS: usize = 40;
const MAX_LISTED_NAMES: usize = 30;

/// The directory that the tools work in. Clones share one handle of it.
#[derive(Clone, Debug)]
pub struct Workspace {
    root: Arc<Path>,
    dir: Arc<Dir>,
    max_output: usize,
    unprotected: Vec<PathBuf>,
    /// The folders outside the root that can be read.
    pub(crate) further: Vec<Workspace>,
    /// Whether this is such a folder, whose files go by their absolute paths.
    pub(crate) is_further: bool,
    versions: Arc<Mutex<Versions>>,
    pub(crate) observers: Observers,
}

impl Workspace {
    /// Opens the directory `root`, which may be a link.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if it does not exist, is no directory or cannot be opened.
    pub fn open(root: impl AsRef<Path>) -> Result<Self, Error> {
        let given = root.as_ref();
        let open = || -> io::Result<Self> {
            let root = given.canonicalize()?;
            let dir = Dir::open_ambient_dir(&root, cap_std::ambient_authority())?;
            Ok(Self {
                root: root.into(),
                dir: dir.into(),
                max_output: DEFAULT_MAX_OUTPUT,
                unprotected: Vec::new(),
                further: Vec::new(),
                is_further: false,
                versions: Arc::default(),
                observers: Observers::default(),
            })
        };
        open().map_err(|cause| {
            let message = format!(
                "the workspace's folder `{}` cannot be opened ({cause}): create it, or name an \
                 existing directory",
                given.display()
            );
            Error::new(ErrorKind::Config, message)
        })
    }

    /// Limits the text of each result, for tools made after this call. The default is 40,000
    /// bytes, about 10,000 tokens. Less than 2,000 counts as 2,000.
    #[must_use]
    pub fn max_output_bytes(self, limit: usize) -> Self {
        Self { max_output: limit.max(MIN_OUTPUT), ..self }
    }

    /// Lifts the built-in protection from a file or folder, for tools made after this call. Without
    /// it, they withhold the values in `.env` files and private keys, and refuse to change those or
    /// a file that grants power, such as `.git/config`. `"."` stands for the whole workspace.
    #[must_use]
    pub fn unprotect(mut self, path: impl AsRef<Path>) -> Self {
        self.unprotected.push(self.locate_or_join(path));
        self
    }

    /// Lets Read, Grep, Glob and commands read a further folder, such as a dependency's source, for
    /// tools made after this call. It may start with `~/`, or be relative to the root. Secrets and
    /// rules hold there as in the root.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if it does not exist, is no directory or cannot be opened.
    pub fn allow_read(mut self, folder: impl AsRef<Path>) -> Result<Self, Error> {
        self.further.push(Self::open(self.locate_or_join(folder))?);
        Ok(self)
    }

    /// The root as an absolute path without links.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Read, Grep, Glob, Write, Edit and, on Unix, Bash in its sandbox.
    pub fn tools(&self) -> Vec<Arc<dyn Tool>> {
        let mut tools = self.file_tools();
        #[cfg(unix)]
        tools.push(Arc::new(crate::Bash::new(self)));
        tools
    }

    /// Read, Grep, Glob, Write and Edit: the tools that cannot leave the root.
    pub fn file_tools(&self) -> Vec<Arc<dyn Tool>> {
        let mut tools = self.read_only_tools();
        tools.push(Arc::new(Write::new(self)));
        tools.push(Arc::new(Edit::new(self)));
        tools
    }

    /// Read, Grep and Glob: the tools that change nothing, as for a sub-agent that explores.
    pub fn read_only_tools(&self) -> Vec<Arc<dyn Tool>> {
        vec![Arc::new(Read::new(self)), Arc::new(Grep::new(self)), Arc::new(Glob::new(self))]
    }

    pub(crate) fn dir(&self) -> &Dir {
        &self.dir
    }

    pub(crate) fn max_output(&self) -> usize {
        self.max_output
    }

    /// The workspace in which to read `path`, which is a further folder if it leads into one, and
    /// the path to use there.
    pub(crate) fn holding(&self, path: &str) -> (Cow<'_, Self>, String) {
        let real = self.further.first().and_then(|_| self.locate(path).ok());
        let real = real.filter(|real| !real.starts_with(&self.root)).unwrap_or_default();
        let Some(further) = self.further.iter().find(|other| real.starts_with(&other.root)) else {
            return (Cow::Borrowed(self), path.into());
        };
        let Self { root, dir, versions, .. } = further.clone();
        let further = Self { root, dir, versions, is_further: true, ..self.clone() };
        (Cow::Owned(further), real.to_string_lossy().into())
    }

    /// The bytes of a result that may be content.
    pub(crate) fn budget(&self) -> usize {
        self.max_output() - ROOM_FOR_NOTES
    }

    /// Runs file work off the async threads. Dropping the future raises the work's [`CancelFlag`].
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &CancelFlag) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let guard = CancelOnDrop::default();
        let (workspace, stop) = (self.clone(), Arc::clone(&guard.0));
        tokio::task::spawn_blocking(move || work(&workspace, &stop)).await?
    }

    /// The absolute path to which `given` leads after all links, in the root or not, and whether
    /// or not something is there.
    pub(crate) fn locate(&self, given: impl AsRef<Path>) -> Result<PathBuf> {
        let given = given.as_ref();
        let name = given.to_string_lossy();
        if name.len() > MAX_PATH_BYTES || name.contains('\0') {
            let start = head(&name, 60);
            return Err(format!("{start:?} is not a path. Give one such as README.md.").into());
        }
        let mut real = self.root.to_path_buf();
        let mut links = 0;
        for component in names::expand_home(given)?.components() {
            let component = self.name_on_disk(&real, component)?;
            follow(&mut real, &component, &mut links).ok_or_else(|| {
                format!("{name} is a loop of links. Give the path of a real file.")
            })?;
        }
        Ok(real)
    }

    /// As [`locate`](Self::locate), for a path of the program's, whose faults show when it is used.
    pub(crate) fn locate_or_join(&self, path: impl AsRef<Path>) -> PathBuf {
        self.locate(&path).unwrap_or_else(|_| self.root.join(path))
    }

    /// As [`locate`](Self::locate), for a path that must stay in the root.
    pub(crate) fn resolve(&self, given: impl AsRef<Path>) -> Result<RelativePath> {
        let given = given.as_ref();
        let name = given.display();
        match self.locate(given)?.strip_prefix(&self.root) {
            Ok(inside) if inside.as_os_str().is_empty() => Ok(RelativePath(".".into())),
            Ok(inside) => Ok(RelativePath(inside.into())),
            Err(_) => {
                let cure = match self.likely_meant(given) {
                    Some(meant) => {
                        format!("Call again with {} if you meant that.", meant.display())
                    }
                    None => {
                        "Give a path relative to the workspace, with no leading /, ~ or ..".into()
                    }
                };
                Err(format!("{name} is outside the workspace, or a link out of it. {cure}").into())
            }
        }
    }

    /// As [`resolve`](Self::resolve), for a call of `tool`. Its hooks judged the path from their own
    /// root, which may be another, so they are asked about the file that it really leads to.
    pub(crate) fn resolve_for(
        &self,
        tool: &str,
        given: &str,
        call: &ToolContext,
    ) -> Result<RelativePath> {
        let place = self.resolve(given)?;
        let file = self.root.join(&place.0);
        if call.hides_file(tool, &file, &file) {
            return Err(format!("A rule protects {place}. Do not try to get around it.").into());
        }
        Ok(place)
    }

    pub(crate) fn is_unprotected(&self, file: &Path) -> bool {
        self.unprotected.iter().any(|path| self.root.join(file).starts_with(path))
    }

    /// Whether a call that has got past the hooks may use the protected file `real`. A hook that
    /// hides a file from all but the calls that name it has judged this call for that very file.
    pub(crate) fn unlocks(&self, tool: &str, real: &Path, call: &ToolContext) -> bool {
        self.is_unprotected(real) || call.hides_file(tool, &self.root, &self.root.join(real))
    }

    /// Notes that the model of `call` knows the file as it is now.
    pub(crate) fn mark_seen(&self, place: &RelativePath, call: &ToolContext) {
        if let Some(version) = versions::current(self, place) {
            locked(&self.versions).insert(place, call, version);
        }
    }

    /// Whether the model of `call` has seen the file, and it has changed since.
    pub(crate) fn has_unseen_change(&self, place: &RelativePath, call: &ToolContext) -> bool {
        let Some(seen) = locked(&self.versions).get(place, call) else { return false };
        versions::current(self, place).is_some_and(|version| version != seen)
    }

    /// `component`, or if `dir` lacks it, the one name there that looks the same to a model.
    fn name_on_disk(&self, dir: &Path, component: Component<'_>) -> Result<PathBuf> {
        let Component::Normal(name) = component else { return Ok(component.as_os_str().into()) };
        let mut path = dir.join(name);
        names::match_accents(&mut path);
        match names::lookalikes(&path).as_slice() {
            [only] => Ok(only.into()),
            // Names outside the root are never shown.
            [one, other] if dir.starts_with(&self.root) => Err(format!(
                "{} could mean {} or {}, which differ only in special spaces or quotes. Call \
                 again with one of them, with these JSON escapes.",
                name.display(),
                names::escaped(one),
                names::escaped(other)
            )
            .into()),
            _ => Ok(name.into()),
        }
    }

    /// The longest end of `given` that exists in the root, since models invent absolute paths.
    fn likely_meant<'a>(&self, given: &'a Path) -> Option<&'a Path> {
        let mut rest = given.components();
        std::iter::from_fn(|| rest.next().map(|_| rest.as_path())).find(|end| self.dir.exists(end))
    }

    /// Opens a file for reading. It does not wait, even if a pipe has just taken the file's place.
    pub(crate) fn open_unchecked(&self, path: &Path) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true);
        #[cfg(unix)]
        {
            use rustix::fs::OFlags;
            let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed();
            cap_std::fs::OpenOptionsExt::custom_flags(&mut options, flags);
        }
        Ok(self.dir.open_with(path, &options)?.into_std())
    }

    /// Opens a regular file for reading, or says what is there instead.
    pub(crate) fn open_file(&self, place: &RelativePath) -> Result<File> {
        let found = self.dir.metadata(&place.0).map_err(|cause| self.explain(place, &cause))?;
        if found.is_dir() {
            let listing = self.listing(&place.0);
            return Err(format!("{place} is a directory. Give a file's path. {listing}").into());
        }
        if !found.is_file() {
            return Err(format!("{place} is a pipe, socket or device, not a file.").into());
        }
        self.open_unchecked(&place.0).map_err(|cause| self.explain(place, &cause))
    }

    /// An I/O failure in words. For a missing file, they name what is near it.
    pub(crate) fn explain(&self, place: &RelativePath, cause: &io::Error) -> ToolError {
        if cause.kind() != io::ErrorKind::NotFound {
            return format!("{place} cannot be used: {cause}.").into();
        }
        let nearest = place.0.ancestors().find(|dir| self.dir.is_dir(dir));
        let listing = self.listing(nearest.unwrap_or(Path::new(".")));
        format!("{place} does not exist. {listing}").into()
    }

    fn listing(&self, dir: &Path) -> String {
        let entries = self.dir.read_dir(dir).into_iter().flatten().flatten().take(10_000);
        let (start, observers) = (self.root.join(dir), self.observers.current());
        let mut names: Vec<_> = entries
            .filter(|entry| !observers.hide("Glob", &start, &start.join(entry.file_name())))
            .map(|entry| {
                let slash = if entry.file_type().is_ok_and(|t| t.is_dir()) { "/" } else { "" };
                format!("{}{slash}", entry.file_name().to_string_lossy())
            })
            .collect();
        names.sort_by(|a, b| (a.starts_with('.'), a).cmp(&(b.starts_with('.'), b)));
        let all = names.join(", ");
        names.truncate(MAX_LISTED_NAMES);
        let first = names.join(", ");
        let shown = head(&first, self.budget() / 2);
        let more = if shown.len() < all.len() { ", ..." } else { "" };
        let dir =
            if dir == Path::new(".") { "The workspace".into() } else { dir.to_string_lossy() };
        if all.is_empty() {
            format!("{dir} is empty.")
        } else {
            format!("{dir} has: {shown}{more}")
        }
    }
}

/// Walks `path` from `real`, replacing each link by its target. `None` for a loop.
fn follow(real: &mut PathBuf, path: &Path, links: &mut usize) -> Option<()> {
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(real.pop()),
            Component::Prefix(_) | Component::RootDir => real.push(component),
            Component::Normal(name) => {
                real.push(name);
                names::match_accents(real);
                if let Ok(target) = real.read_link() {
                    *links += 1;
                    (*links <= MAX_LINKS).then_some(())?;
                    real.pop();
                    follow(real, &target, links)?;
                }
            }
        }
    }
    Some(())
}

/// A path relative to the root, which had no link in it when it was resolved.
#[derive(Clone, Debug)]
pub(crate) struct RelativePath(pub(crate) PathBuf);

impl fmt::Display for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}
