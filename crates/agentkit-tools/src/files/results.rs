//! Collects what threads find in any order, and keeps only what a sorted result has room for.

use std::{
    collections::BTreeMap,
    fmt::Display,
    path::{Path, PathBuf},
};

use crate::util::text::{count, head};

/// Lines of output for one file.
#[derive(Default)]
pub(super) struct Found {
    pub(super) text: String,
    pub(super) matches: usize,
    /// Whether lines were left out of `text`.
    pub(super) cut: bool,
}

#[derive(Default)]
pub(super) struct Results {
    budget: usize,
    kept: BTreeMap<PathBuf, Found>,
    kept_bytes: usize,
    pub(super) files: usize,
    pub(super) matches: usize,
    failures: usize,
    first_failure: Option<String>,
}

impl Results {
    pub(super) fn new(budget: usize) -> Self {
        Self { budget, ..Self::default() }
    }

    /// Whether the files that sort before `path` leave any room for it.
    pub(super) fn has_room_for(&self, path: &Path) -> bool {
        self.kept_bytes <= self.budget
            || self.kept.last_key_value().is_none_or(|(last, _)| path < last)
    }

    pub(super) fn add(&mut self, path: &Path, found: Found) {
        self.files += 1;
        self.matches += found.matches;
        if !self.has_room_for(path) {
            return;
        }
        self.kept_bytes += found.text.len();
        self.kept.insert(path.to_owned(), found);
        while let Some(last) = self.kept.last_entry()
            && self.kept_bytes - last.get().text.len() > self.budget
        {
            self.kept_bytes -= last.remove().text.len();
        }
    }

    pub(super) fn fail(&mut self, what: impl Display) {
        self.failures += 1;
        let what = what.to_string();
        if self.first_failure.as_ref().is_none_or(|first| what < *first) {
            self.first_failure = Some(what);
        }
    }

    /// The sorted lines that fit, with `when_cut` if not all did, or `when_empty`.
    pub(super) fn render(&self, when_empty: &str, when_cut: &str) -> String {
        let mut output = String::new();
        let mut cut = self.kept.len() < self.files;
        for found in self.kept.values() {
            let room = head(&found.text, self.budget - output.len());
            let lines = room.get(..room.rfind('\n').map_or(0, |end| end + 1)).unwrap_or_default();
            output += lines;
            if found.cut || lines.len() < found.text.len() {
                cut = true;
                break;
            }
        }
        if self.files == 0 {
            output.extend([when_empty, "\n"]);
        } else if cut {
            output.extend([when_cut, "\n"]);
        }
        if let Some(first) = &self.first_failure {
            let paths = count(self.failures, "path");
            output += &format!("[{paths} could not be searched: {}]\n", head(first, 300));
        }
        output.pop();
        output
    }
}
