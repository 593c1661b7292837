//! Puts back the files of one journal.

use std::path::{Path, PathBuf};

use super::{
    Undone,
    journal::{self, Before, Checkpoint, Journal},
};
use crate::{
    Workspace,
    files::plan::save,
    util::Result,
    workspace::{cancel::CancelFlag, lock::FileLock},
};

const CHANGED: &str = "it was changed by someone else since the turn";

pub(super) fn turn(workspace: &Workspace, journal: &Journal) -> Undone {
    let mut changes: Vec<_> = journal.files.iter().filter(|(_, kept)| kept.is_change()).collect();
    // What the turn created goes first, since it may stand where a file or folder was.
    changes.sort_by_key(|(_, kept)| !matches!(kept.before, Before::Absent { .. }));
    let mut undone = Undone::default();
    for (path, checkpoint) in changes {
        match file(workspace, journal, path, checkpoint) {
            Ok(()) => undone.restored.push(path.clone()),
            Err(reason) => undone.skipped.push((path.clone(), reason.to_string())),
        }
    }
    let mut new_folders: Vec<PathBuf> = Vec::new();
    for (path, checkpoint) in &journal.files {
        if let Before::Absent { new_folders: count } = checkpoint.before {
            new_folders.extend(path.ancestors().skip(1).take(count).map(Into::into));
        }
    }
    new_folders.sort();
    new_folders.dedup();
    for folder in new_folders.iter().rev() {
        // This fails for a folder that is not empty, which is meant to stay.
        let _ = workspace.dir().remove_dir(folder);
    }
    undone.restored.sort();
    undone.skipped.sort();
    undone
}

fn file(workspace: &Workspace, journal: &Journal, path: &Path, kept: &Checkpoint) -> Result<()> {
    if let Before::Lost(reason) = &kept.before {
        return Err(reason.as_str().into());
    }
    let _lock = FileLock::wait_for([workspace.root().join(path)]);
    let folder = path.parent().unwrap_or(path);
    if workspace.locate(Path::new(".").join(folder))? != workspace.root().join(folder) {
        return Err(CHANGED.into());
    }
    let now = journal::inspect(workspace, path)?;
    match (&kept.before, now) {
        (Before::Absent { .. }, None) => Ok(()),
        (_, None) if kept.after.is_some() => Err("it was removed since the turn".into()),
        _ if now.map(|(_, fingerprint)| fingerprint) != kept.after => Err(CHANGED.into()),
        (&Before::Copied { offset, length, mode, fingerprint }, _) => {
            let bytes = journal.read_copy(offset, length)?;
            if journal::fingerprint(mode, &bytes) != fingerprint {
                return Err("its copy is damaged".into());
            }
            match now {
                Some((present, _)) if journal::is_link(present) || journal::is_link(mode) => {
                    workspace.dir().remove_file(path)?;
                }
                Some(_) => {}
                None => remove_empty_folders(workspace, path),
            }
            put_back(workspace, path, mode, bytes)
        }
        _ => Ok(workspace.dir().remove_file(path)?),
    }
}

/// Clears the place of a file that a command replaced by a folder.
fn remove_empty_folders(workspace: &Workspace, path: &Path) {
    for entry in workspace.dir().read_dir(path).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove_empty_folders(workspace, &path.join(entry.file_name()));
        }
    }
    let _ = workspace.dir().remove_dir(path);
}

#[cfg(unix)]
fn put_back(workspace: &Workspace, path: &Path, mode: u32, bytes: Vec<u8>) -> Result<()> {
    use std::os::unix::{ffi::OsStringExt, fs::PermissionsExt};
    if journal::is_link(mode) {
        workspace.dir().create_dir_all(Path::new(".").join(path.parent().unwrap_or(path)))?;
        return Ok(workspace.dir().symlink_contents(std::ffi::OsString::from_vec(bytes), path)?);
    }
    let permissions = std::fs::Permissions::from_mode(mode & 0o7777);
    Ok(save(workspace, path, &bytes, Some(permissions), &CancelFlag::default())?)
}

#[cfg(not(unix))]
fn put_back(workspace: &Workspace, path: &Path, _mode: u32, bytes: Vec<u8>) -> Result<()> {
    Ok(save(workspace, path, &bytes, None, &CancelFlag::default())?)
}
