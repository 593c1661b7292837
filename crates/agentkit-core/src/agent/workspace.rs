//! Reads a workspace's instruction files, and the files that they import.

use std::{
    collections::HashSet,
    fmt,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::FutureExt;

use crate::data::{error::Error, error::Result};
use crate::tool::hook::Hook;
use crate::turn::config::ReadWorkspace;

const FILES: [&str; 3] = ["CLAUDE.md", "AGENTS.md", "CLAUDE.local.md"];
const MAX_FILE_BYTES: u64 = 1 << 20;
/// How far imports are followed, as in Claude Code.
const MAX_IMPORT_DEPTH: usize = 5;
/// The most files that one instruction file brings in, directly or not.
const MAX_IMPORTS: usize = 100;

/// Checks the root, and returns what reads its files for a turn or a new session.
pub(super) fn reader(root: &Path, hooks: &[Arc<dyn Hook>]) -> Result<Box<ReadWorkspace>> {
    let (root, hooks) = (resolve(root)?, hooks.to_vec());
    Ok(Box::new(move || {
        let (root, hooks) = (root.clone(), hooks.clone());
        let files = tokio::task::spawn_blocking(move || read(&root, &hooks));
        files.map(|files| files.map_err(|_| Error::cancelled())?).boxed()
    }))
}

/// The root with its links resolved, so that a later change of directory cannot move it.
fn resolve(root: &Path) -> Result<PathBuf> {
    let fault = match root.canonicalize() {
        Ok(resolved) if resolved.is_dir() => return Ok(resolved),
        Ok(_) => "it is not a directory".to_owned(),
        Err(fault) => fault.to_string(),
    };
    Err(Error::config(format!(
        "the workspace root `{}` cannot be used: {fault}; give an existing directory",
        root.display()
    )))
}

fn read(root: &Path, hooks: &[Arc<dyn Hook>]) -> Result<Vec<String>> {
    let root = &resolve(root)?;
    // The program has asked for the root's own files, so hooks judge only what those lead to.
    let own: Vec<_> = FILES.iter().flat_map(|name| paths_for(root, name)).collect();
    let hides = |file: &Path| {
        !own.iter().any(|own| own == file)
            && hooks.iter().any(|hook| hook.hides_file("Read", root, file))
    };
    let open = |file: &Path| File::open(root.join(file));
    let files = InstructionFiles { root, max_bytes: MAX_FILE_BYTES, open: &open, hides: &hides };
    let texts = files.read(Path::new("")).into_iter().map(|(file, text)| {
        text.map_err(|fault| {
            let file = root.join(file);
            Error::config(format!(
                "the instructions in `{}` cannot be read: {fault}",
                file.display()
            ))
        })
    });
    texts.collect()
}

/// Reads the `CLAUDE.md`, `AGENTS.md` and `CLAUDE.local.md` of a workspace's folders.
pub struct InstructionFiles<'a> {
    /// The workspace's root, as an absolute path without links.
    pub root: &'a Path,
    /// The most bytes of one file together with its imports.
    pub max_bytes: u64,
    /// Opens a file by its path from the root.
    pub open: &'a dyn Fn(&Path) -> io::Result<File>,
    /// Whether the model must not be shown the file with this absolute path.
    pub hides: &'a dyn Fn(&Path) -> bool,
}

impl fmt::Debug for InstructionFiles<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InstructionFiles").field("root", &self.root).finish_non_exhaustive()
    }
}

impl InstructionFiles<'_> {
    /// Each file in `folder` that has text, followed by what it imports with `@path`. Paths are from
    /// the root. One file is often a link to the other, or imports it, and then counts once.
    pub fn read(&self, folder: &Path) -> Vec<(PathBuf, io::Result<String>)> {
        let (mut files, mut seen) = (Vec::<(_, io::Result<String>)>::new(), HashSet::new());
        for path in FILES.iter().flat_map(|name| paths_for(&self.root.join(folder), name)) {
            let text = self.read_once(&path, self.max_bytes, &mut seen).map(|mut text| {
                self.append_imports(&path, &mut text, &mut seen);
                text
            });
            let is_known =
                |new: &String| files.iter().any(|(_, old)| old.as_ref().ok() == Some(new));
            match &text {
                Ok(text) if text.is_empty() || is_known(text) => {}
                Err(fault) if fault.kind() == io::ErrorKind::NotFound => {}
                _ => files.push((self.relative(&path).to_owned(), text)),
            }
        }
        files
    }

    fn append_imports(&self, path: &Path, text: &mut String, seen: &mut HashSet<PathBuf>) {
        let (mut next, mut count) = (self.imports(path, text), 0);
        for _ in 0..MAX_IMPORT_DEPTH {
            for file in std::mem::take(&mut next) {
                let (name, room) = (self.relative(&file).display(), self.room_after(text));
                match self.read_once(&file, room, seen) {
                    Ok(imported) if imported.is_empty() => continue,
                    Ok(imported) => {
                        next.extend(self.imports(&file, &imported));
                        *text += &format!("\n\nThe text of {name}:\n\n{imported}");
                    }
                    Err(fault) => *text += &format!("\n\n[{name} is not imported: {fault}.]"),
                }
                count += 1;
                if count == MAX_IMPORTS {
                    return *text += &format!("\n\n[Only {MAX_IMPORTS} files are imported.]");
                }
            }
        }
    }

    /// The files in the root that the text of `file` names after an `@`, outside of code.
    fn imports(&self, file: &Path, text: &str) -> Vec<PathBuf> {
        let file = file.canonicalize().unwrap_or_else(|_| file.to_owned());
        let find = |name: &str| {
            let path = file.parent()?.join(name);
            let path = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
            (path.starts_with(self.root) && path.is_file()).then_some(path)
        };
        let mut is_in_fence = false;
        let prose = text.lines().filter(|line| {
            let is_fence = ["```", "~~~"].iter().any(|fence| line.trim_start().starts_with(fence));
            is_in_fence ^= is_fence;
            !is_in_fence
        });
        let words =
            prose.flat_map(|line| line.split('`').step_by(2)).flat_map(str::split_whitespace);
        let names = words.filter_map(|word| word.trim_start_matches(['(', '*']).strip_prefix('@'));
        let names = names.map(|name| name.split_once('#').map_or(name, |(name, _)| name));
        names
            .filter_map(|name| {
                find(name.trim_end_matches(['.', ',', ';', ':', '!', '?', ')', '*']))
            })
            .collect()
    }

    /// The file's text, which is empty if it is hidden or has been `seen`.
    fn read_once(
        &self,
        path: &Path,
        max_bytes: u64,
        seen: &mut HashSet<PathBuf>,
    ) -> io::Result<String> {
        let real = path.canonicalize()?;
        if (self.hides)(path) || (self.hides)(&real) || !seen.insert(real.clone()) {
            return Ok(String::new());
        }
        // A cloned repository must not be able to send one of the user's other files to the model.
        let Ok(inside) = real.strip_prefix(self.root) else {
            return Err(io::Error::other(
                "it links to a file outside the workspace; copy the file in",
            ));
        };
        if real.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".env")) {
            return Err(io::Error::other("it is a `.env` file, which may hold secrets"));
        }
        if !real.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(read_text((self.open)(inside)?, max_bytes)?.trim().to_owned())
    }

    fn room_after(&self, text: &str) -> u64 {
        self.max_bytes.saturating_sub(text.len() as u64)
    }

    fn relative<'p>(&self, path: &'p Path) -> &'p Path {
        path.strip_prefix(self.root).unwrap_or(path)
    }
}

/// The file with exactly this name, or else the files whose names differ from it only in case.
fn paths_for(folder: &Path, name: &str) -> Vec<PathBuf> {
    let exact = folder.join(name);
    if !matches!(exact.try_exists(), Ok(false)) {
        return vec![exact];
    }
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let alike = entries.filter(|entry| entry.file_name().eq_ignore_ascii_case(name));
    let mut paths: Vec<_> = alike.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    paths.sort();
    paths
}

/// All of a text file, with LF endings. It is UTF-8, unless a byte-order mark says UTF-16.
///
/// # Errors
/// If it cannot be read, is larger than `max_bytes`, is malformed or holds a NUL.
pub fn read_text(file: impl Read, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(max_bytes.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        let limit = max_bytes >> 10;
        return Err(io::Error::other(format!("it is larger than {limit} KiB; shorten it")));
    }
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        let encoding = encoding.name();
        return Err(io::Error::other(format!("it is not valid {encoding}; save it as UTF-8")));
    }
    let text = text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n");
    match text.lines().position(|line| line.contains('\0')) {
        Some(index) => Err(io::Error::other(format!(
            "line {} holds a NUL character (U+0000); remove it, or save the file as UTF-8",
            index + 1
        ))),
        None => Ok(text),
    }
}
