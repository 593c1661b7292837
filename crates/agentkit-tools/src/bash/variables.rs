//! The variables that a command gets.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fmt,
    path::PathBuf,
};

/// A variable is a secret if a word of its name ends in one of these, or in its plural.
const SECRET_ENDINGS: [&str; 9] =
    ["KEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "HEADER", "DSN"];
/// These count only as a whole word after the first, since `PWD` and `BYPASS` are no secrets.
const SECRET_WORDS: [&str; 3] = ["PASS", "PAT", "PWD"];

fn is_secret(name: &OsStr, value: &OsStr) -> bool {
    let name = name.to_string_lossy().trim().to_ascii_uppercase();
    let is_telling = |word: &str| {
        SECRET_ENDINGS.iter().any(|ending| word.trim_end_matches('S').ends_with(ending))
    };
    // Git fails if one of these names of settings is missing.
    let by_name = !name.starts_with("GIT_CONFIG_KEY_")
        && (name.split(|c: char| !c.is_ascii_alphabetic()).any(is_telling)
            || name.split('_').skip(1).any(|word| SECRET_WORDS.contains(&word)));
    by_name || has_password(&value.to_string_lossy())
}

/// Whether `value` has a URL or a connection string with a password.
fn has_password(value: &str) -> bool {
    let has_login = |rest: &str| {
        let authority = rest.split(['/', ' ']).next().unwrap_or_default();
        authority.rsplit_once('@').is_some_and(|(login, _)| login.contains(':'))
    };
    value.split("://").skip(1).any(has_login) || value.to_ascii_lowercase().contains("password=")
}

/// All the variables of one command.
pub(super) struct Environment(pub(super) BTreeMap<OsString, OsString>);

impl Environment {
    /// The variable's value, if that is an absolute path.
    pub(super) fn path(&self, name: &str) -> Option<PathBuf> {
        self.0.get(OsStr::new(name)).map(PathBuf::from).filter(|path| path.is_absolute())
    }

    /// The absolute folders of `PATH`.
    pub(super) fn program_folders(&self) -> impl Iterator<Item = PathBuf> {
        let path = self.0.get(OsStr::new("PATH"));
        std::env::split_paths(path.map_or("/usr/bin:/bin".as_ref(), OsString::as_os_str))
            .filter(|folder| folder.is_absolute())
    }

    pub(super) fn shell(&self) -> PathBuf {
        let mut candidates = self.program_folders().map(|folder| folder.join("bash"));
        candidates.find(|program| program.is_file()).unwrap_or_else(|| "/bin/sh".into())
    }
}

/// How a command's variables differ from this process's.
#[derive(Clone, Default)]
pub(super) struct Variables {
    /// `None` hides a variable.
    changed: BTreeMap<OsString, Option<OsString>>,
    passed: BTreeSet<OsString>,
}

impl Variables {
    pub(super) fn set(&mut self, name: OsString, value: OsString) {
        self.changed.insert(name, Some(value));
    }

    pub(super) fn hide(&mut self, name: OsString) {
        self.changed.insert(name, None);
    }

    pub(super) fn pass(&mut self, name: OsString) {
        self.changed.remove(&name);
        self.passed.insert(name);
    }

    pub(super) fn resolve(&self) -> Environment {
        let inherited = std::env::vars_os().filter(|(name, value)| {
            !self.changed.contains_key(name)
                && (self.passed.contains(name) || !is_secret(name, value))
        });
        let set =
            self.changed.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        Environment(inherited.chain(set).collect())
    }
}

/// Shows the names only, since values can be keys.
impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.changed.keys()).entries(&self.passed).finish()
    }
}
