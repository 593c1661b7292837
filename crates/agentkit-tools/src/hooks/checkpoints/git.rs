//! Finds changed files, and their earlier content, with a git repository of our own.
//!
//! It has the workspace as its work tree, and only objects and indexes: no commit, and no config
//! from the user or the project.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
    sync::mpsc,
    thread,
    time::Duration,
};

use super::{
    archive::{Archive, age},
    journal::{MAX_FILE_BYTES, lock_within},
};
use crate::util::text::head;

/// The most new files, and the most bytes in them, that are taken in at once.
const MAX_FILES: usize = 200_000;
const MAX_BYTES: u64 = 2 << 30;
const MAX_LIST_BYTES: u64 = 64 << 20;
const TIMEOUT: Duration = Duration::from_secs(120);
const PRUNE_INTERVAL: Duration = Duration::from_secs(7 * 24 * 3600);

const CONFIG: &str = "[core]\nlooseCompression = 1\nfsync = none\nhooksPath = /dev/null\n\
                      protectNTFS = false\n[index]\nskipHash = true\n";
/// Outranks the project's `.gitattributes`, so that git stores each file's very bytes.
const ATTRIBUTES: &str = "* -text -filter -ident -working-tree-encoding\n";

/// The root's unignored files as they were at the last [`update`](Self::update).
#[derive(Clone)]
pub(super) struct Index {
    pub(super) program: PathBuf,
    repository: PathBuf,
    file: PathBuf,
    root: PathBuf,
    state: PathBuf,
}

/// A file that may have changed.
pub(super) struct Difference {
    pub(super) path: PathBuf,
    /// Its mode and object's name in the index, unless it is new.
    pub(super) old: Option<(u32, String)>,
    /// Whether it is too large or cannot be read, and so is not in the index.
    pub(super) is_left_out: bool,
}

impl Index {
    /// Updates the workspace's index, and links it as `file`, so that no other turn moves it on.
    pub(super) fn start(
        archive: &Archive,
        root: &Path,
        writable: &[PathBuf],
        file: PathBuf,
    ) -> io::Result<Self> {
        let repository = archive.folder.join("git");
        let shared = Self {
            program: trusted_git(root, writable)?,
            file: repository.join("index"),
            repository,
            root: root.into(),
            state: archive.state.clone(),
        };
        let _lock = shared.open_repository()?;
        shared.update()?;
        // Git writes no index for an empty tree, and takes a missing one for that.
        if shared.file.exists() {
            fs::hard_link(&shared.file, &file)?;
        }
        let mark = shared.repository.join("pruned");
        if age(&mark).is_none_or(|age| age > PRUNE_INTERVAL) {
            fs::write(mark, "\n")?;
            shared.list(shared.git(["prune", "--expire=1.day.ago"]), &[])?;
        }
        Ok(Self { file, ..shared })
    }

    /// Creates the repository if it is missing, and waits until no other turn updates its index.
    fn open_repository(&self) -> io::Result<File> {
        for folder in ["objects", "refs", "info"] {
            fs::create_dir_all(self.repository.join(folder))?;
        }
        let lock = File::create(self.repository.join("lock"))?;
        lock_within(&lock, TIMEOUT)?;
        let head = "ref: refs/heads/none\n";
        for (name, text) in [("HEAD", head), ("config", CONFIG), ("info/attributes", ATTRIBUTES)] {
            let file = self.repository.join(name);
            if !fs::read(&file).is_ok_and(|present| present == text.as_bytes()) {
                fs::write(file, text)?;
            }
        }
        // A git that was killed has left this, if it is there.
        let _ = fs::remove_file(self.repository.join("index.lock"));
        Ok(lock)
    }

    /// Takes in the files as they are now, and returns those that differed.
    pub(super) fn update(&self) -> io::Result<Vec<Difference>> {
        let mut differences = with_retry(|| self.differences())?;
        // The list is not made again, since it would lack the files that a first try has removed.
        with_retry(|| self.take_in(&mut differences))?;
        Ok(differences)
    }

    fn differences(&self) -> io::Result<Vec<Difference>> {
        let (changed, new) = thread::scope(|scope| {
            let changed = scope.spawn(|| self.changed());
            let new = self.new_files();
            (changed.join().unwrap_or_else(|_| Err(io::Error::other("a thread failed"))), new)
        });
        let new = new?.into_iter().map(|path| Difference { path, old: None, is_left_out: false });
        Ok(changed?.into_iter().chain(new).collect())
    }

    fn take_in(&self, differences: &mut [Difference]) -> io::Result<()> {
        let (mut taken, mut dropped, mut bytes) = (Vec::new(), Vec::new(), 0);
        for difference in &mut *differences {
            let path = self.root.join(&difference.path);
            let found = path.symlink_metadata().ok().filter(|f| f.is_file() || f.is_symlink());
            difference.is_left_out = found.as_ref().is_some_and(|found| {
                found.is_file() && (found.len() > MAX_FILE_BYTES || !is_readable(&path))
            });
            let is_behind_link = || {
                let mut folders = difference.path.ancestors().skip(1);
                difference.old.is_some() && folders.any(|at| self.root.join(at).is_symlink())
            };
            let found = found.filter(|_| !difference.is_left_out && !is_behind_link());
            bytes += found.as_ref().map_or(0, fs::Metadata::len);
            let list = if found.is_some() { &mut taken } else { &mut dropped };
            list.extend([difference.path.as_os_str().as_bytes(), b"\0"].concat());
        }
        if differences.len() > MAX_FILES || bytes > MAX_BYTES {
            return Err(too_large());
        }
        for (how, paths) in [("--force-remove", dropped), ("--add", taken)] {
            if !paths.is_empty() {
                let update = ["update-index", how, "--remove", "--replace", "-z", "--stdin"];
                self.list(self.git(update), &paths)?;
            }
        }
        Ok(())
    }

    fn changed(&self) -> io::Result<Vec<Difference>> {
        let diff = self.git(["diff-files", "--raw", "-z", "--ignore-submodules"]);
        let fields = self.list(diff, &[])?;
        // Each is `:OLD_MODE NEW_MODE OLD_NAME NEW_NAME STATUS`, and then the path.
        let parse = |[about, path]: &[PathBuf; 2]| {
            let mut words = about.to_str()?.strip_prefix(':')?.split(' ');
            let old = (u32::from_str_radix(words.next()?, 8).ok()?, words.nth(1)?.to_owned());
            Some(Difference { path: path.clone(), old: Some(old), is_left_out: false })
        };
        let differences: Option<_> = fields.as_chunks().0.iter().map(parse).collect();
        differences.ok_or_else(|| io::Error::other("git's list of changes is malformed"))
    }

    fn new_files(&self) -> io::Result<Vec<PathBuf>> {
        let (mut files, mut tops) = (Vec::new(), vec![PathBuf::new()]);
        while let Some(top) = tops.pop() {
            let folder = self.root.join(&top);
            let mut others = self.git(["ls-files", "--others", "--exclude-standard", "-z"]);
            for file in outer_ignore_files(&folder) {
                others.arg("--exclude-from").arg(file);
            }
            if top != Path::new("") {
                others.env("GIT_INDEX_FILE", self.repository.join("empty"));
                others.env("GIT_WORK_TREE", &folder).current_dir(&folder);
            }
            for name in self.list(others, &[])? {
                // Git names a nested repository as a folder, until the index has one of its files.
                let is_nested = name.as_os_str().as_bytes().ends_with(b"/");
                if !folder.join(&name).starts_with(&self.state) {
                    if is_nested { &mut tops } else { &mut files }.push(top.join(name));
                }
            }
            if files.len() > MAX_FILES {
                return Err(too_large());
            }
        }
        Ok(files)
    }

    /// Gives the content of each object to `take`, with its position in `names`.
    pub(super) fn read_objects(
        &self,
        names: &[&str],
        mut take: impl FnMut(usize, &[u8]) + Send,
    ) -> io::Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let input = names.join("\n") + "\n";
        run(self.git(["cat-file", "--batch"]), input.as_bytes(), |output| {
            for position in 0..names.len() {
                // Each is a line `NAME blob SIZE`, the content and a line break.
                let (mut line, mut bytes) = (String::new(), Vec::new());
                output.read_line(&mut line)?;
                let size = line.split(' ').nth(2).and_then(|size| size.trim().parse::<u64>().ok());
                let size = size.ok_or_else(|| io::Error::other("git has lost a copy"))?;
                output.take(size + 1).read_to_end(&mut bytes)?;
                bytes
                    .pop()
                    .filter(|_| bytes.len() as u64 == size)
                    .ok_or(io::ErrorKind::UnexpectedEof)?;
                take(position, &bytes);
            }
            Ok(())
        })
    }

    /// Runs a command whose output is a list with a NUL after each item.
    fn list(&self, command: Command, input: &[u8]) -> io::Result<Vec<PathBuf>> {
        run(command, input, |output| {
            let mut output = output.take(MAX_LIST_BYTES);
            let items = (&mut output).split(0).map(|item| Ok(OsStr::from_bytes(&item?).into()));
            let items = items.collect::<io::Result<_>>()?;
            if output.limit() == 0 { Err(too_large()) } else { Ok(items) }
        })
    }

    fn git<const N: usize>(&self, arguments: [&str; N]) -> Command {
        let mut git = Command::new(&self.program);
        git.args(arguments).current_dir(&self.root).env_clear().env("GIT_CONFIG_NOSYSTEM", "1");
        git.env("GIT_DIR", &self.repository).env("GIT_WORK_TREE", &self.root);
        // In a group of its own, it does not get the terminal's Ctrl-C.
        git.env("GIT_INDEX_FILE", &self.file).process_group(0);
        git
    }
}

/// The next command may change a file while git reads it, which git refuses.
fn with_retry<T>(mut step: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    step().or_else(|cause| if cause.kind() == io::ErrorKind::Other { step() } else { Err(cause) })
}

/// Runs `command` within the time limit, since a pipe named `.gitignore` would hold it for ever.
fn run<T: Send>(
    mut command: Command,
    input: &[u8],
    read: impl FnOnce(&mut dyn BufRead) -> io::Result<T> + Send,
) -> io::Result<T> {
    let ((stdin, mut to_git), (from_git, stdout), (mut complaints, stderr)) =
        (io::pipe()?, io::pipe()?, io::pipe()?);
    let mut child = command.stdin(stdin).stdout(stdout).stderr(stderr).spawn()?;
    drop(command);
    thread::scope(|scope| {
        let (sender, outcome) = mpsc::channel();
        scope.spawn(move || to_git.write_all(input));
        scope.spawn(move || sender.send(read(&mut BufReader::new(from_git))));
        let said = scope.spawn(move || {
            let mut said = Vec::new();
            (&mut complaints).take(4096).read_to_end(&mut said)?;
            io::copy(&mut complaints, &mut io::sink()).map(|_| said)
        });
        let outcome = outcome.recv_timeout(TIMEOUT).unwrap_or_else(|_| {
            Err(io::Error::new(io::ErrorKind::TimedOut, format!("git took over {TIMEOUT:?}")))
        });
        if outcome.is_err() {
            child.kill()?;
        }
        if child.wait()?.success() || outcome.is_err() {
            return outcome;
        }
        let said = said.join().ok().and_then(Result::ok).unwrap_or_default();
        Err(io::Error::other(format!("git said {:?}", head(&String::from_utf8_lossy(&said), 300))))
    })
}

/// It runs outside the sandbox, so it must not be one that a command could have written.
fn trusted_git(root: &Path, writable: &[PathBuf]) -> io::Result<PathBuf> {
    let is_writable =
        |path: PathBuf| path.starts_with(root) || writable.iter().any(|at| path.starts_with(at));
    let is_trusted = |git: &PathBuf| {
        git.is_absolute()
            && git.is_file()
            && !git.ancestors().flat_map(fs::canonicalize).any(is_writable)
    };
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let found = std::env::split_paths(&path).map(|folder| folder.join("git")).find(is_trusted);
    found.ok_or_else(|| io::Error::other("no `git` is on PATH outside the workspace"))
}

/// The ignore files that the project's own repository has for `folder`, beside those inside it.
fn outer_ignore_files(folder: &Path) -> Vec<PathBuf> {
    let Some(top) = folder.ancestors().find(|at| at.join(".git").exists()) else {
        return Vec::new();
    };
    let above = folder.ancestors().skip(1).take_while(|at| at.starts_with(top));
    let mut files: Vec<_> = above.map(|at| at.join(".gitignore")).collect();
    files.push(top.join(".git/info/exclude"));
    files.into_iter().rev().filter(|file| file.is_file()).collect()
}

fn is_readable(file: &Path) -> bool {
    rustix::fs::access(file, rustix::fs::Access::READ_OK).is_ok()
}

fn too_large() -> io::Error {
    let message = "the workspace has over 200,000 files, or 2 GiB, that are new and not ignored";
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}
