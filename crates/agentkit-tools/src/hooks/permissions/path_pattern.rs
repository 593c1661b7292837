//! The pattern of a rule for files, which is written as in `.gitignore`.

use std::{
    borrow::Cow,
    path::{Component, Path, PathBuf},
};

use globset::{GlobBuilder, GlobMatcher};
use memchr::{memchr_iter, memmem};

use crate::{
    Workspace,
    files::filter::with_literal_brackets,
    workspace::names::{expand_home, plain_name},
};

/// The usual file systems there take `.ENV` for `.env`.
const IGNORES_CASE: bool = cfg!(any(target_os = "macos", windows));

/// Matches absolute paths: those that fit the pattern, and all below them.
#[derive(Clone)]
pub(super) struct PathPattern {
    written: Anchored,
    /// The same with the links in its literal start followed, if there are any.
    through_links: Option<Anchored>,
    is_absolute: bool,
    /// The later rules with `!` that take files out of this one.
    exceptions: Vec<PathPattern>,
}

/// A glob for what follows the literal start of a pattern.
#[derive(Clone)]
struct Anchored {
    start: PathBuf,
    rest: Option<GlobMatcher>,
    /// A literal part of `rest`, without which nothing matches.
    needed_name: Option<String>,
}

impl PathPattern {
    /// The pattern of a deny or ask rule, which must not miss what its author meant.
    pub(super) fn restricting(pattern: &str, workspace: &Workspace) -> Result<Self, String> {
        let mut escapes = pattern.split("\\\\").flat_map(|part| part.split('\\').skip(1));
        if escapes
            .any(|escaped| !escaped.starts_with(['[', ']', '{', '}', '(', ')', ' ', '!', '#']))
        {
            return Err("write `/` between folders, and `[*]` for a star in a name".into());
        }
        // As in Claude Code, `secrets/**` covers every folder of that name.
        let folder = pattern.strip_suffix("/**").filter(|name| !name.contains('/'));
        Self::new(folder.filter(|name| !name.is_empty()).unwrap_or(pattern), workspace)
    }

    pub(super) fn new(pattern: &str, workspace: &Workspace) -> Result<Self, String> {
        if pattern.starts_with('!') {
            return Err("only a deny or ask rule in a settings file can be negated with `!`".into());
        }
        let root = workspace.root();
        let (base, relative) = if let Some(rest) = pattern.strip_prefix("//") {
            (PathBuf::from("/"), rest.to_owned())
        } else if let Some(rest) = pattern.strip_prefix("~/").or((pattern == "~").then_some("")) {
            (expand_home("~".as_ref()).map_err(|cause| cause.to_string())?, rest.to_owned())
        } else if let Ok(inside) = Path::new(pattern).strip_prefix(root) {
            // One slash means the project, but the project's own path can mean nothing else.
            (root.to_owned(), inside.to_string_lossy().into_owned())
        } else if pattern.trim_end_matches('/').contains('/')
            || pattern.starts_with("..")
            || pattern.trim_end_matches('/') == "."
        {
            (root.to_owned(), pattern.to_owned())
        } else {
            (root.to_owned(), format!("**/{pattern}"))
        };
        let mut parts: Vec<_> = relative.split('/').filter(|part| !part.is_empty()).collect();
        // A folder's contents are covered anyway, and a search of the folder should match too.
        while parts.pop_if(|part| *part == "**").is_some() {}
        let is_literal = |part: &&&str| !part.contains(['*', '?', '[', '{', '\\']);
        let (literal, rest) = parts.split_at(parts.iter().take_while(is_literal).count());
        let has_choices = IGNORES_CASE || relative.contains(['{', '[']);
        let needed_name =
            rest.iter().filter(is_literal).find(|name| name.is_ascii() && !has_choices);
        let needed_name = needed_name.map(|name| (*name).to_owned());
        let rest = (!rest.is_empty()).then(|| glob(&rest.join("/"))).transpose()?;

        let start = base.join(literal.join("/"));
        let anchored = |start: &Path| Anchored {
            start: comparable(start).into(),
            rest: rest.clone(),
            needed_name: needed_name.clone(),
        };
        let real = workspace.locate(&start).ok().filter(|real| *real != start);
        Ok(Self {
            written: anchored(&start),
            through_links: real.map(|real| anchored(&real)),
            is_absolute: base != root,
            exceptions: Vec::new(),
        })
    }

    /// Takes the files of `exception` out of a pattern that starts at the root.
    pub(super) fn except(&mut self, exception: &Self) {
        self.exceptions.extend((!self.is_absolute).then(|| exception.clone()));
    }

    /// Whether a deny or ask rule covers `path`, which [`comparable`] has made. A rule that names a
    /// link also protects what the link leads to.
    pub(super) fn restricts(&self, path: &Path) -> bool {
        let covers = |path: &Path| {
            self.written.matches(path) || self.through_links.iter().any(|real| real.matches(path))
        };
        // As in `.gitignore`, no exception reaches into a folder that is covered as a whole.
        let is_excepted = |exception: &Self| {
            exception.written.matches(path) && !path.parent().is_some_and(covers)
        };
        covers(path) && !self.exceptions.iter().any(is_excepted)
    }

    /// The one file or folder that it covers, if that is neither in `root` nor around it.
    #[cfg(unix)]
    pub(super) fn only_place_outside(&self, root: &Path) -> Option<PathBuf> {
        let Anchored { start, rest, .. } = &self.written;
        let is_outside = !start.starts_with(root) && !root.starts_with(start);
        (rest.is_none() && is_outside).then(|| start.clone())
    }

    /// Whether it covers `path`, and ends in that file's own name.
    pub(super) fn names(&self, path: &Path) -> bool {
        let last = self.written.rest.as_ref().map(|glob| Path::new(glob.glob().glob()));
        self.allows(path) && last.unwrap_or(&self.written.start).file_name() == path.file_name()
    }

    /// Whether an allow rule covers `path`. A link in the project does not widen such a rule.
    pub(super) fn allows(&self, path: &Path) -> bool {
        if self.is_absolute { self.restricts(path) } else { self.written.matches(path) }
    }
}

impl Anchored {
    fn matches(&self, path: &Path) -> bool {
        // The sandbox asks this of every file, and most lack the name that a pattern such as
        // `secrets/**` must find.
        let bytes = path.as_os_str().as_encoded_bytes();
        if self
            .needed_name
            .as_ref()
            .is_some_and(|name| memmem::find(bytes, name.as_bytes()).is_none())
        {
            return false;
        }
        let Ok(below) = path.strip_prefix(&self.start) else { return false };
        self.rest.as_ref().is_none_or(|glob| {
            below.ancestors().any(|path| !path.as_os_str().is_empty() && glob.is_match(path))
        })
    }
}

fn glob(pattern: &str) -> Result<GlobMatcher, String> {
    let pattern = with_literal_brackets(&plain_name(pattern));
    let mut builder = GlobBuilder::new(&pattern);
    builder.literal_separator(true).backslash_escape(true).case_insensitive(IGNORES_CASE);
    Ok(builder.build().map_err(|error| error.kind().to_string())?.compile_matcher())
}

/// An absolute path without `.` and `..`, and without the differences that the tools look past.
pub(super) fn comparable(path: &Path) -> Cow<'_, Path> {
    // Searches and the sandbox ask this of every file, and most paths need no change.
    if !IGNORES_CASE && path.as_os_str().is_ascii() && !has_dot_name(path) {
        return path.into();
    }
    let mut result = PathBuf::with_capacity(path.as_os_str().len());
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(result.pop()),
            _ if component.as_os_str().is_ascii() => result.push(component),
            _ => result.push(plain_name(&component.as_os_str().to_string_lossy())),
        }
    }
    Cow::Owned(if IGNORES_CASE { result.to_string_lossy().to_lowercase().into() } else { result })
}

/// Whether a name in an absolute path begins with a dot.
pub(super) fn has_dot_name(path: &Path) -> bool {
    let bytes = path.as_os_str().as_encoded_bytes();
    memchr_iter(b'.', bytes).any(|at| matches!(bytes.get(at.wrapping_sub(1)), Some(b'/' | b'\\')))
}

/// The pattern for exactly this path, which is relative to the root.
pub(super) fn escape(path: &Path) -> String {
    let mut pattern = String::from("./");
    for character in path.to_string_lossy().chars() {
        pattern.extend("*?[]{}\\".contains(character).then_some('\\'));
        pattern.push(character);
    }
    pattern
}
