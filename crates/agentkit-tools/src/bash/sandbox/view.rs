//! The parts of the file system that commands see. Everything else does not exist for them.

use std::{
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
};

use crate::{bash::variables::Environment, util::Result, workspace::access::Access};

const SYSTEM: &[&str] = &[
    "/bin",
    "/etc",
    "/home/linuxbrew",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/opt",
    "/run/current-system",
    "/sbin",
    "/sys",
    "/usr",
];

pub(super) const GIT_IGNORE: &str = ".config/git/ignore";
/// Toolchains, fetched packages and git's settings, relative to the home folder.
const TOOLCHAINS: &[&str] = &[
    ".asdf",
    ".config/git/attributes",
    ".config/git/config",
    GIT_IGNORE,
    ".gitconfig",
    ".gitignore",
    ".gitignore_global",
    ".local/lib",
    ".local/share/fnm",
    ".local/share/mise",
    ".local/share/pipx",
    ".local/share/uv/python",
    ".local/share/uv/tools",
    ".nvm",
    ".pyenv",
    ".rbenv",
    ".rustup",
    ".sdkman",
    ".tool-versions",
    ".volta",
    "go/pkg/mod",
];
/// Cargo's home without its credentials and locks.
const CARGO: [&str; 4] = ["bin", "config.toml", "git", "registry"];
/// What the programs of a `bin` folder need from beside it.
const BESIDE_PROGRAMS: [&str; 3] = ["include", "lib", "libexec"];
/// Variables that name a toolchain or the certificates to trust.
const PATH_VARIABLES: &[&str] = &[
    "CONDA_PREFIX",
    "GOROOT",
    "JAVA_HOME",
    "NODE_EXTRA_CA_CERTS",
    "NVM_DIR",
    "PYENV_ROOT",
    "REQUESTS_CA_BUNDLE",
    "RUSTUP_HOME",
    "SSL_CERT_FILE",
    "VIRTUAL_ENV",
];

/// These stay closed even if a folder above them is shared. Relative ones are in the home folder.
const CREDENTIALS: &[&str] = &[
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/ssh",
    "/etc/ssl/private",
    ".aws",
    ".azure",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude/.credentials.json",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".docker",
    ".git-credentials",
    ".gnupg",
    ".kube",
    ".local/state/agentkit",
    ".netrc",
    ".npmrc",
    ".pgpass",
    ".pypirc",
    ".ssh",
];

pub(super) struct View {
    pub(super) root: PathBuf,
    /// Where the user's home folder is, and so where commands find their own.
    pub(super) home: PathBuf,
    /// None is inside another.
    pub(super) readable: Vec<PathBuf>,
    pub(super) writable: Vec<PathBuf>,
    /// The root and the folders that the program has named, which are searched for secrets.
    pub(super) named: Vec<PathBuf>,
    /// The main repository's `.git`, if the root is a linked worktree.
    pub(super) common_git: Option<PathBuf>,
    /// The folders of `PATH` that no command can change.
    pub(super) trusted_path: Vec<PathBuf>,
}

impl View {
    pub(super) fn new(root: &Path, access: &Access, environment: &Environment) -> Result<Self> {
        let mut writable = [&[root.to_owned()], &access.writable[..]].concat();
        let named = [&writable[..], &access.readable].concat();
        if let Some(missing) = named.iter().find(|path| !path.exists()) {
            let missing = missing.display();
            return Err(format!("The command did not run: {missing} does not exist.").into());
        }
        // A command could have made a path that leads through its own folders point anywhere.
        let is_trusted = |path: &PathBuf| {
            let mut steps = path.ancestors().filter_map(|step| step.canonicalize().ok());
            path.exists() && !steps.any(|step| is_within(&step, &writable))
        };
        let home = environment.path("HOME").filter(|home| home.parent().is_some());
        let home = home.unwrap_or_else(|| "/home/sandbox".into());
        let cargo = environment.path("CARGO_HOME").unwrap_or_else(|| home.join(".cargo"));
        let trusted_path: Vec<_> = environment.program_folders().filter(is_trusted).collect();
        let prefixes = trusted_path.iter().filter(|folder| folder.ends_with("bin"));
        let prefixes = prefixes.filter_map(|bin| bin.parent()).filter(|prefix| *prefix != home);
        let toolchains = (SYSTEM.iter().chain(TOOLCHAINS).map(|path| home.join(path)))
            .chain(CARGO.map(|name| cargo.join(name)))
            .chain(PATH_VARIABLES.iter().filter_map(|name| environment.path(name)))
            .chain(trusted_path.iter().cloned())
            .chain(prefixes.flat_map(|prefix| BESIDE_PROGRAMS.map(|name| prefix.join(name))))
            .filter(|path| SYSTEM.iter().any(|system| path == *system) || !home.starts_with(path))
            .filter(is_trusted);
        let readable = outermost(toolchains.chain(access.readable.iter().cloned()).collect());
        let common_git = common_git(root, &writable);
        writable.extend(common_git.clone());
        Ok(Self { root: root.into(), home, readable, writable, named, common_git, trusted_path })
    }

    pub(super) fn shows(&self, path: &Path) -> bool {
        is_within(path, &self.readable) || is_within(path, &self.writable)
    }

    pub(super) fn hides(&self, path: &Path) -> bool {
        path.is_absolute() && !self.shows(path)
    }

    /// The usual places of credentials, but for those that the program has named.
    pub(super) fn credentials(&self) -> impl Iterator<Item = PathBuf> {
        let existing = CREDENTIALS.iter().flat_map(|path| self.home.join(path).canonicalize());
        existing.filter(|path| !self.named.iter().any(|named| named.starts_with(path)))
    }

    /// Finds a program that will run outside the sandbox.
    pub(super) fn trusted_program(&self, name: &str) -> io::Result<PathBuf> {
        let found = self.trusted_path.iter().map(|folder| folder.join(name)).find(|program| {
            program.canonicalize().is_ok_and(|real| !is_within(&real, &self.writable))
        });
        found.ok_or_else(|| {
            io::Error::other(format!("no `{name}` is on PATH outside the workspace"))
        })
    }
}

pub(super) fn is_within(path: &Path, folders: &[PathBuf]) -> bool {
    folders.iter().any(|folder| path.starts_with(folder))
}

/// Sorts the paths, and drops each that is inside another.
pub(super) fn outermost(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    paths.sort();
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    paths
}

/// A command could have written the root's `.git` file, so the repository must point back to it.
fn common_git(root: &Path, writable: &[PathBuf]) -> Option<PathBuf> {
    let follow = |file: &Path| {
        file.metadata().ok().filter(|found| found.is_file() && found.len() < 8192)?;
        let text = fs::read_to_string(file).ok()?;
        file.parent()?.join(text.trim_start_matches("gitdir:").trim()).canonicalize().ok()
    };
    let own = follow(&root.join(".git")).filter(|own| !is_within(own, writable))?;
    let list = own.parent().filter(|list| list.file_name() == Some(OsStr::new("worktrees")))?;
    (follow(&own.join("gitdir"))? == root.join(".git")).then(|| list.parent().map(Into::into))?
}
