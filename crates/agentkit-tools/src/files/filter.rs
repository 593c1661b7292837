//! The glob that chooses a search's files.

use std::path::Path;

use globset::{Glob, GlobBuilder, GlobMatcher};

use crate::{
    util::Result,
    workspace::names::{expand_home, plain_name},
};

/// One glob, or several with commas or spaces between them.
pub(super) struct Filter(Vec<Pattern>);

impl Filter {
    pub(super) fn new(given: &str, root: &Path) -> Result<Self> {
        let mut depth = 0;
        let is_separator = |character| {
            depth += i32::from("{[".contains(character)) - i32::from("}]".contains(character));
            depth == 0 && ", ".contains(character)
        };
        let mut parts: Vec<_> = given.split(is_separator).filter(|part| !part.is_empty()).collect();
        // A file's name can have a comma or a space too.
        if parts.is_empty() || !parts.iter().all(|part| part.contains('*')) {
            parts = vec![given];
        }
        parts.into_iter().map(|part| Pattern::new(part, root)).collect::<Result<_>>().map(Self)
    }

    pub(super) fn admits(&self, path: &Path, start: &Path) -> bool {
        let fits = |inverted| self.0.iter().any(|p| p.inverted == inverted && p.fits(path, start));
        (fits(false) || self.0.iter().all(|pattern| pattern.inverted)) && !fits(true)
    }
}

/// A glob as in ignore files: without a slash it fits a name at any depth, and `!` inverts it.
struct Pattern {
    glob: GlobMatcher,
    whole_path: bool,
    inverted: bool,
}

impl Pattern {
    fn new(given: &str, root: &Path) -> Result<Self> {
        let given = given.trim();
        let pattern = given.strip_prefix('!').unwrap_or(given);
        let whole_path = pattern.contains('/');
        let expanded = if whole_path { expand_home(Path::new(pattern))? } else { pattern.into() };
        let inside = expanded.strip_prefix(root).unwrap_or(&expanded).to_string_lossy();
        let names_directory = pattern.ends_with('/');
        let mut pattern = plain_name(inside.trim_start_matches("./"));
        if pattern.starts_with('/') || pattern.starts_with("../") {
            return Err(format!(
                "The glob {given} is outside the workspace. Give one such as src/**/*.rs."
            )
            .into());
        }
        if names_directory {
            pattern = Path::new(&pattern).join("**").to_string_lossy().into_owned();
        }
        let pattern = with_literal_brackets(&pattern);
        let glob = GlobBuilder::new(&pattern).literal_separator(true).build().map_err(|error| {
            format!(
                "The glob is not valid: {}. Give one such as *.rs or src/**/*.rs.",
                error.kind()
            )
        })?;
        Ok(Self { glob: glob.compile_matcher(), whole_path, inverted: given.starts_with('!') })
    }

    fn fits(&self, path: &Path, start: &Path) -> bool {
        let fits = |path: &Path| match path.to_str().filter(|text| !text.is_ascii()) {
            Some(text) => self.glob.is_match(plain_name(text)),
            None => self.glob.is_match(path),
        };
        // Models write a glob from the root as often as from the directory that they named.
        if self.whole_path {
            fits(path) || path.strip_prefix(start).is_ok_and(fits)
        } else {
            path.file_name().is_some_and(|name| fits(name.as_ref()))
        }
    }
}

/// Lets each word in brackets match itself as well as being a character class, because web
/// frameworks name directories `[id]` and `[[...slug]]`.
pub(crate) fn with_literal_brackets(mut pattern: &str) -> String {
    let mut result = String::new();
    while let Some(first) = pattern.chars().next() {
        let length = match first {
            '\\' => pattern.ceil_char_boundary(2),
            '[' => bracketed_word(pattern).map_or_else(|| class_length(pattern), str::len),
            _ => first.len_utf8(),
        };
        let (part, rest) = pattern.split_at(length);
        result += &match bracketed_word(part) {
            Some(word) if Glob::new(word).is_ok() => {
                format!("{{{word},{}}}", globset::escape(word))
            }
            // `[user-id]` is not a valid class, since the range `r-i` runs backwards.
            Some(word) => globset::escape(word),
            None => part.to_owned(),
        };
        pattern = rest;
    }
    result
}

/// The `[word]` or `[[word]]` with which `pattern` starts.
fn bracketed_word(pattern: &str) -> Option<&str> {
    let (open, close) = if pattern.starts_with("[[") { ("[[", "]]") } else { ("[", "]") };
    let inside = pattern.strip_prefix(open)?;
    let after = inside.trim_start_matches(|c: char| c.is_alphanumeric() || "._-= ".contains(c));
    let rest = after.strip_prefix(close).filter(|_| after.len() < inside.len())?;
    pattern.strip_suffix(rest)
}

/// The bytes of the class with which `pattern` starts. A `]` in first place belongs to the class.
fn class_length(pattern: &str) -> usize {
    let first = if pattern.starts_with("[!") || pattern.starts_with("[^") { 2 } else { 1 };
    let end = pattern.match_indices(']').find(|(at, _)| *at > first);
    end.map_or(pattern.len(), |(at, _)| at + 1)
}
