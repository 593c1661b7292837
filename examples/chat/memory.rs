//! What the user has told chat to remember about a project. It is kept outside the project, which
//! could otherwise trust itself, in the folder that the tools cannot reach.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use agentkit::{Error, ErrorKind, Result, tools::state_folder};
use sha2::{Digest, Sha256};

use crate::terminal::warn;

#[derive(Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Memory {
    /// What the project's files asked for when the user trusted them. Anything new is asked again.
    pub(crate) trusted: BTreeSet<String>,
    /// Allow rules.
    pub(crate) allowed: BTreeSet<String>,
}

/// chat's own folder, which only the user can open. It is created if it is missing.
pub(crate) fn folder() -> Result<PathBuf> {
    let folder = state_folder()?;
    let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    created.map_err(|cause| fault(&folder, cause))?;
    Ok(folder)
}

impl Memory {
    /// A file that cannot be read grants nothing, so it only gets a warning.
    pub(crate) fn of(root: &Path) -> Self {
        let Ok(file) = state_folder().map(|folder| folder.join(file_name(root))) else {
            return Self::default();
        };
        let read = fs::read(&file).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
        read.unwrap_or_else(|cause: io::Error| {
            if cause.kind() != io::ErrorKind::NotFound {
                warn(fault(&file, cause));
            }
            Self::default()
        })
    }

    pub(crate) fn update(root: &Path, change: impl FnOnce(&mut Self)) -> Result<()> {
        let (folder, mut memory) = (folder()?, Self::of(root));
        change(&mut memory);
        let file = folder.join(file_name(root));
        let save = || -> io::Result<()> {
            let mut new = tempfile::NamedTempFile::new_in(&folder)?;
            new.write_all(&serde_json::to_vec_pretty(&memory)?)?;
            Ok(new.persist(&file).map(drop)?)
        };
        save().map_err(|cause| fault(&file, cause))
    }
}

fn file_name(root: &Path) -> String {
    let root = root.canonicalize().unwrap_or_else(|_| root.into());
    let hash = Sha256::digest(root.as_os_str().as_encoded_bytes());
    let digits: String = hash.iter().take(16).map(|byte| format!("{byte:02x}")).collect();
    format!("project-{digits}.json")
}

fn fault(path: &Path, cause: io::Error) -> Error {
    Error::new(ErrorKind::Config, format!("`{}` cannot be used: {cause}", path.display()))
}
