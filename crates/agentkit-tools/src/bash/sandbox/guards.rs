//! The files, among those that commands see, that they must not read or must not change.

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use super::view::{View, is_within, outermost};

/// Whoever can write one of these in a repository's own folder can make git run a program.
const GIT_SETTINGS: [&str; 4] = ["commondir", "config", "config.worktree", "hooks"];

#[derive(Default)]
pub(super) struct Guards {
    pub(super) hidden: Vec<PathBuf>,
    pub(super) read_only: Vec<PathBuf>,
    /// Folders that must keep their names, since a guard below them goes by its path.
    pub(super) pinned: Vec<PathBuf>,
    /// No mount can guard a missing file or a link. These are such paths, with the link's target.
    pub(super) watched: Vec<(PathBuf, Option<PathBuf>)>,
}

impl Guards {
    /// Renames what has appeared at a watched path, and returns the new names. It is not deleted,
    /// because the user may have made it meanwhile.
    pub(super) fn set_aside_planted_files(&self, root: &Path) -> Vec<String> {
        let is_planted = |(path, link): &&(PathBuf, Option<PathBuf>)| {
            let is_missing = path.symlink_metadata().is_err_and(|cause| {
                matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
            });
            !is_missing && (link.is_none() || path.read_link().ok() != *link)
        };
        let set_aside = |(path, _): &(PathBuf, _)| {
            let aside = path.with_added_extension(format!("blocked-{:08x}", fastrand::u32(..)));
            let name = aside.strip_prefix(root).unwrap_or(&aside).display();
            Some(match unlock(path.parent()?).and_then(|()| fs::rename(path, &aside)) {
                Ok(()) => name.to_string(),
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => return None,
                Err(cause) => format!("{name} (which failed: {cause})"),
            })
        };
        self.watched.iter().filter(is_planted).filter_map(set_aside).collect()
    }

    pub(super) fn keep_unchanged(&mut self, path: PathBuf) {
        if path.is_symlink() || !path.exists() {
            self.watched.push((path.clone(), path.read_link().ok()));
        }
        self.read_only.push(path);
    }

    /// Guards a repository's own folder, and those of its worktrees and submodules.
    pub(super) fn add_repository(&mut self, git: &Path) {
        let mut folders = vec![git.to_owned()];
        while let Some(folder) = folders.pop() {
            // A command can make links that lead back up, and the search would never end.
            if folder != git && folder.is_symlink() {
                continue;
            }
            if folder == git || folder.join("HEAD").exists() {
                GIT_SETTINGS.iter().for_each(|name| self.keep_unchanged(folder.join(name)));
                folders.extend(["modules", "worktrees"].map(|name| folder.join(name)));
                self.pinned.push(folder);
            } else {
                let entries = folder.read_dir().into_iter().flatten().flatten();
                let inner = entries.filter(|entry| entry.file_type().is_ok_and(|t| t.is_dir()));
                folders.extend(inner.map(|entry| entry.path()));
            }
        }
    }

    /// Follows links, and drops what commands cannot reach anyway or another guard covers.
    pub(super) fn simplify(&mut self, view: &View) {
        let real = |paths: &[PathBuf]| outermost(paths.iter().flat_map(fs::canonicalize).collect());
        self.hidden = real(&self.hidden);
        // A hidden folder that commands do not see can hold a toolchain that they do.
        let shown_inside = view.readable.iter().filter(|shown| is_within(shown, &self.hidden));
        let shown_inside: Vec<_> = shown_inside.cloned().collect();
        self.hidden.retain(|path| view.shows(path));
        self.hidden = outermost([std::mem::take(&mut self.hidden), shown_inside].concat());
        let is_open =
            |path: &Path| is_within(path, &view.writable) && !is_within(path, &self.hidden);
        self.read_only = real(&self.read_only);
        self.read_only.retain(|path| is_open(path));
        let above = self.pinned.iter().flat_map(|folder| folder.ancestors());
        self.pinned = above.filter(|folder| is_open(folder)).map(Into::into).collect();
        self.pinned.retain(|folder| !view.writable.contains(folder));
        self.pinned.sort();
        self.pinned.dedup();
    }
}

/// Gives a folder's owner back the rights that a command may have taken, to keep its file in place.
fn unlock(folder: &Path) -> io::Result<()> {
    match folder.metadata()?.mode() {
        mode if mode & 0o700 == 0o700 => Ok(()),
        mode => fs::set_permissions(folder, fs::Permissions::from_mode(mode | 0o700)),
    }
}
