//! A change to one file, from the file as it is now to the bytes that replace it in one step.

use std::{
    fs::{File, Permissions},
    io::{self, Read, Write},
    path::Path,
};

use agentkit_core::Change;
use cap_std::fs::OpenOptions;
use encoding_rs::Encoding;

use crate::{
    Workspace,
    util::Result,
    workspace::{RelativePath, cancel::CancelFlag, encoding::Format, protected},
};

/// The largest file that is held in memory to be changed.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// A file as it is now.
pub(crate) struct Original {
    pub(crate) bytes: Vec<u8>,
    /// `None` if it is binary.
    pub(super) format: Option<Format>,
    /// Its content as UTF-8, but for the malformed bytes of a file that is taken for UTF-8.
    pub(super) text: Vec<u8>,
    pub(crate) permissions: Permissions,
}

impl Original {
    fn load(workspace: &Workspace, place: &RelativePath, named: &'static Encoding) -> Result<Self> {
        let failed = |cause| workspace.explain(place, &cause);
        let file = workspace.open_file(place)?;
        let permissions = file.metadata().map_err(failed)?.permissions();
        // A rename would succeed, but the file's owner has said no.
        if permissions.readonly() {
            return Err(format!("{place} is read-only. Ask the user to make it writable.").into());
        }
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(failed)?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(format!("{place} is over 64 MiB. Change it with a shell command.").into());
        }
        let format = Format::of(&bytes, named);
        let text = format.map_or_else(|| bytes.clone(), |format| format.decode(&bytes).into());
        Ok(Self { bytes, format, text, permissions })
    }

    /// Whether it is in an encoding that neither a mark nor the call names.
    pub(super) fn has_unknown_encoding(&self) -> bool {
        self.format.is_some_and(Format::is_default) && str::from_utf8(&self.text).is_err()
    }
}

/// A file that a call names, whether or not it exists.
pub(crate) struct Target {
    /// The path as the call has it, which can be that of a link.
    pub(super) given: String,
    pub(crate) place: RelativePath,
    pub(crate) original: Option<Original>,
}

impl Target {
    pub(super) fn load(
        workspace: &Workspace,
        given: &str,
        place: RelativePath,
        named: &'static Encoding,
    ) -> Result<Self> {
        let exists = workspace.dir().try_exists(&place.0);
        let exists = exists.map_err(|cause| workspace.explain(&place, &cause))?;
        let original = exists.then(|| Original::load(workspace, &place, named)).transpose()?;
        Ok(Self { given: given.into(), place, original })
    }

    /// The file, or the error that names what is near a missing one.
    pub(super) fn existing(&self, workspace: &Workspace) -> Result<&Original> {
        let missing = || workspace.explain(&self.place, &io::ErrorKind::NotFound.into());
        self.original.as_ref().ok_or_else(missing)
    }

    pub(super) fn is_private_key(&self) -> bool {
        self.original.iter().any(|old| protected::is_private_key(&self.place.0, &old.bytes))
    }

    pub(super) fn is_secret(&self) -> bool {
        let paths = [self.given.as_ref(), self.place.0.as_path()];
        self.original.is_some() && paths.into_iter().any(protected::is_dot_env)
            || self.is_private_key()
    }

    /// A file counts both by its given path and by its real one.
    pub(super) fn is_protected(&self, workspace: &Workspace) -> bool {
        let given = Path::new(&self.given);
        protected::grants_power(given.strip_prefix(workspace.root()).unwrap_or(given))
            || protected::grants_power(&self.place.0)
            || self.is_secret()
    }
}

/// A change that is worked out and not yet made.
pub(crate) struct Plan {
    pub(crate) target: Target,
    /// `None` if the file is removed.
    pub(crate) content: Option<Content>,
    /// Whether it would erase a change that the model has not seen.
    pub(super) replaces_all: bool,
    /// What the model is told once it is made.
    pub(super) report: String,
}

pub(crate) struct Content {
    /// As UTF-8, and as it is saved.
    pub(super) text: Vec<u8>,
    pub(crate) bytes: Vec<u8>,
    /// `None` for those that any new file gets.
    pub(super) permissions: Option<Permissions>,
}

impl Plan {
    /// Gives the target a new content. It keeps its permissions.
    pub(super) fn saving(target: Target, text: Vec<u8>, bytes: Vec<u8>, report: String) -> Self {
        let permissions = target.original.as_ref().map(|old| old.permissions.clone());
        let content = Some(Content { text, bytes, permissions });
        Self { target, content, replaces_all: false, report }
    }

    pub(super) fn into_change(self) -> Change {
        let string = |text: Vec<u8>| String::from_utf8_lossy(&text).into_owned();
        let before = self.target.original.map(|original| string(original.text));
        let mut change = Change::new(self.target.place.0, before, "");
        change.removes = self.content.is_none();
        change.after = self.content.map(|content| string(content.text)).unwrap_or_default();
        change
    }

    /// Returns how many folders it has made above the file. After an error nothing has changed.
    pub(super) fn carry_out(&self, workspace: &Workspace, stop: &CancelFlag) -> io::Result<usize> {
        let path = &self.target.place.0;
        let Some(Content { bytes, permissions, .. }) = &self.content else {
            return workspace.dir().remove_file(path).map(|()| 0);
        };
        let is_missing = |folder: &&Path| !workspace.root().join(folder).exists();
        let new_folders = path.ancestors().skip(1).take_while(is_missing).count();
        let saved = save(workspace, path, bytes, permissions.clone(), stop);
        saved.map(|()| new_folders).inspect_err(|_| remove_folders(workspace, path, new_folders))
    }

    /// Takes back [`carry_out`](Self::carry_out).
    pub(super) fn revert(&self, workspace: &Workspace, new_folders: usize) -> io::Result<()> {
        let path = &self.target.place.0;
        let Some(Original { bytes, permissions, .. }) = &self.target.original else {
            workspace.dir().remove_file(path)?;
            remove_folders(workspace, path, new_folders);
            return Ok(());
        };
        save(workspace, path, bytes, Some(permissions.clone()), &CancelFlag::default())
    }
}

/// Removes the innermost folders above `path`, but for those that someone else has filled.
fn remove_folders(workspace: &Workspace, path: &Path, count: usize) {
    path.ancestors().skip(1).take(count).for_each(|new| drop(workspace.dir().remove_dir(new)));
}

/// Writes a temporary file beside `path` and renames it, so that no reader and no crash sees half
/// a file. The rename replaces a link that has appeared meanwhile, and does not follow it.
pub(crate) fn save(
    workspace: &Workspace,
    path: &Path,
    bytes: &[u8],
    permissions: Option<Permissions>,
    stop: &CancelFlag,
) -> io::Result<()> {
    stop.check()?;
    let name = path.file_name().ok_or(io::ErrorKind::IsADirectory)?;
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    if let Some(parent) = parent {
        workspace.dir().create_dir_all(parent)?;
    }
    let dir = workspace.dir().open_dir(parent.unwrap_or(Path::new(".")))?;

    let mut options = OpenOptions::new();
    options.write(true).create_new(true);
    #[cfg(unix)]
    if permissions.is_some() {
        // Nobody else may open it before it has those permissions.
        cap_std::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    let temporary = format!(".agentkit-{:016x}.tmp", fastrand::u64(..));
    let file = dir.open_with(&temporary, &options)?.into_std();
    #[cfg(unix)]
    if let Ok(replaced) = dir.symlink_metadata(name) {
        use {cap_std::fs::MetadataExt, std::os::unix::fs::fchown};
        // Only root may give a file away; others can still keep its group.
        let _ = fchown(&file, Some(replaced.uid()), Some(replaced.gid()))
            .or_else(|_| fchown(&file, None, Some(replaced.gid())));
    }
    let saved = fill(file, bytes, permissions)
        .and_then(|()| stop.check())
        .and_then(|()| dir.rename(&temporary, &dir, name));
    if saved.is_err() {
        let _ = dir.remove_file(&temporary);
    }
    saved
}

fn fill(mut file: File, bytes: &[u8], permissions: Option<Permissions>) -> io::Result<()> {
    file.write_all(bytes)?;
    permissions.map_or(Ok(()), |permissions| file.set_permissions(permissions))?;
    file.sync_all()
}
