//! Searches the folders that commands see for the files that need [`Guards`].

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::File,
    io::{self, Read},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::atomic::Ordering,
    thread,
    time::{Duration, SystemTime},
};

use agentkit_core::ToolContext;

use super::{
    guards::Guards,
    view::{View, outermost},
};
use crate::{
    Workspace,
    util::Result,
    workspace::{
        observer::{Current, RULES_VERSION},
        protected,
    },
};

/// Agents and shells take these from the root unasked.
const SETTINGS: [&str; 5] = [".claude", ".cursor", ".envrc", ".gemini", ".mcp.json"];
/// Folders of built or installed files, each with a file that shows it to be one. Only their top
/// is searched, since the files are many, and the keys among them are for tests.
const GENERATED: [(&str, &str); 4] = [
    ("node_modules", "."),
    ("target", "CACHEDIR.TAG"),
    (".venv", "pyvenv.cfg"),
    ("venv", "pyvenv.cfg"),
];
const MAX_FOLDERS: usize = 200_000;
/// Fewer folders are not worth a thread.
const FOLDERS_PER_THREAD: usize = 200;
const MAX_GUARDS: usize = 1000;
/// How much of a file is read to tell whether it is a key.
const KEY_START_BYTES: usize = 8192;
/// A folder that has changed within this time could change again and keep its time stamp.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// What one folder holds.
#[derive(Default)]
struct Listing {
    /// The folder's inode and time of change, unless it had changed just before.
    stamp: Option<(u64, i64, i64)>,
    guards: Guards,
    folders: Vec<PathBuf>,
    repository: Option<PathBuf>,
}

/// Remembers each folder's listing, so that a later call of the turn costs one `stat` for it.
#[derive(Default)]
pub(super) struct Scanner {
    /// The agent, turn and version of the rules for which the listings hold.
    made_for: (String, u64, u64),
    listings: HashMap<OsString, Listing>,
}

impl Scanner {
    pub(super) fn scan(
        &mut self,
        workspace: &Workspace,
        view: &View,
        hidden: &[PathBuf],
        call: &ToolContext,
    ) -> Result<Guards> {
        let now = (call.agent_id().into(), call.turn_id(), RULES_VERSION.load(Ordering::SeqCst));
        let mut known = std::mem::take(&mut self.listings);
        if std::mem::replace(&mut self.made_for, now) != self.made_for {
            known.clear();
        }
        let judge = Judge { workspace, view, call, observers: workspace.observers.current() };
        let mut guards = Guards { hidden: view.credentials().collect(), ..Guards::default() };
        guards.hidden.extend_from_slice(hidden);
        guards.pinned.extend(hidden.iter().filter_map(|path| path.parent()?.canonicalize().ok()));
        let settings = SETTINGS.iter().map(|name| view.root.join(name));
        for path in settings.filter(|path| !workspace.is_unprotected(path)) {
            guards.keep_unchanged(path);
        }
        view.common_git.iter().for_each(|git| guards.add_repository(git));

        let mut folders = outermost(view.named.clone());
        while !folders.is_empty() {
            if self.listings.len() + folders.len() > MAX_FOLDERS {
                return Err(too_many(MAX_FOLDERS, "folders to search for secrets").into());
            }
            let with_listing =
                |folder: PathBuf| (known.remove(folder.as_os_str()).unwrap_or_default(), folder);
            let mut level: Vec<_> = folders.drain(..).map(with_listing).collect();
            judge.refresh(&mut level);
            for (listing, folder) in level {
                folders.extend_from_slice(&listing.folders);
                guards.hidden.extend_from_slice(&listing.guards.hidden);
                guards.read_only.extend_from_slice(&listing.guards.read_only);
                guards.pinned.extend_from_slice(&listing.guards.pinned);
                listing.repository.iter().for_each(|git| guards.add_repository(git));
                self.listings.insert(folder.into(), listing);
            }
        }
        guards.simplify(view);
        if guards.hidden.len() + guards.read_only.len() + guards.pinned.len() > MAX_GUARDS {
            return Err(too_many(MAX_GUARDS, "secret, protected or denied files").into());
        }
        Ok(guards)
    }
}

fn too_many(limit: usize, what: &str) -> String {
    format!(
        "The command did not run: the sandbox has over {limit} {what}. Ask the user for a smaller \
         workspace, or for rules that name whole folders."
    )
}

fn stamp(folder: &Path) -> Option<(u64, i64, i64)> {
    let found = folder.symlink_metadata().ok()?;
    let now = SystemTime::UNIX_EPOCH.elapsed().ok()?;
    let is_settled = found.ctime() < now.saturating_sub(SETTLING_TIME).as_secs().cast_signed();
    is_settled.then(|| (found.ino(), found.ctime(), found.ctime_nsec()))
}

/// Decides about each file, by the built-in protection and the turn's rules.
struct Judge<'a> {
    workspace: &'a Workspace,
    view: &'a View,
    call: &'a ToolContext,
    observers: Current,
}

impl Judge<'_> {
    /// Lists each folder again that has changed since its listing, on all cores.
    fn refresh(&self, level: &mut [(Listing, PathBuf)]) {
        let refresh = |share: &mut [(Listing, PathBuf)]| {
            for (listing, folder) in share {
                let stamp = stamp(folder);
                if stamp.is_none() || listing.stamp != stamp {
                    *listing = Listing { stamp, ..self.list(folder) };
                }
            }
        };
        if level.len() <= FOLDERS_PER_THREAD {
            return refresh(level);
        }
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let size = level.len().div_ceil(cores).max(FOLDERS_PER_THREAD);
        thread::scope(|scope| {
            level.chunks_mut(size).for_each(|share| drop(scope.spawn(|| refresh(share))));
        });
    }

    fn list(&self, folder: &Path) -> Listing {
        let mut listing = Listing::default();
        let entries: Vec<_> = match folder.join(".").read_dir() {
            Ok(entries) => entries.flatten().collect(),
            Err(cause) => {
                // A command could make the folder readable again, and find its secrets unguarded.
                if cause.kind() == io::ErrorKind::PermissionDenied {
                    listing.guards.pinned.push(folder.into());
                    listing.guards.hidden.push(folder.into());
                }
                return listing;
            }
        };
        let is_generated = !self.view.named.iter().any(|named| named == folder)
            && GENERATED
                .iter()
                .any(|(name, mark)| folder.ends_with(name) && folder.join(mark).exists());
        for entry in entries {
            let name = PathBuf::from(entry.file_name());
            let (path, is_folder) =
                (folder.join(&name), entry.file_type().is_ok_and(|t| t.is_dir()));
            let is_protected = || !self.workspace.is_unprotected(&path);
            if self.denies("Read", &path, is_folder)
                || !is_folder && is_secret(&path) && is_protected()
            {
                listing.guards.pinned.push(folder.into());
                listing.guards.hidden.push(path);
                continue;
            } else if is_folder && name == Path::new(".git") {
                listing.repository = is_protected().then(|| path.clone());
                continue;
            } else if protected::grants_power(&name) && is_protected() {
                listing.guards.read_only.push(path.clone());
            } else if self.denies("Write", &path, is_folder) {
                listing.guards.pinned.push(folder.into());
                listing.guards.read_only.push(path.clone());
            }
            if is_folder && !is_generated {
                listing.folders.push(path);
            }
        }
        listing
    }

    /// A folder is denied as a whole if a file of any name in it would be.
    fn denies(&self, tool: &str, path: &Path, is_folder: bool) -> bool {
        let root = &self.view.root;
        let hides = |file: &Path| {
            self.call.hides_file(tool, root, file) || self.observers.hide(tool, root, file)
        };
        hides(path) || is_folder && hides(&path.join("\u{1}"))
    }
}

fn is_secret(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().as_encoded_bytes();
    let is_key = || {
        // Keys are small, and a pipe would never end.
        let found =
            file.metadata().ok().filter(|found| found.is_file() && found.len() < 1 << 16)?;
        let mut start = Vec::with_capacity(KEY_START_BYTES);
        match File::open(file)
            .and_then(|open| open.take(KEY_START_BYTES as u64).read_to_end(&mut start))
        {
            Ok(_) => Some(protected::is_private_key(file, &start)),
            Err(_) => Some(found.permissions().mode() & 0o400 == 0),
        }
    };
    let may_be_key = name.starts_with(b"id_")
        || [&b".pem"[..], b".key", b"_key", b".json"].iter().any(|end| name.ends_with(end));
    protected::is_dot_env(file) && file.is_file() || may_be_key && is_key() == Some(true)
}
