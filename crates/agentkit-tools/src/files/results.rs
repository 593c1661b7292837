//! Collects what threads find in any order, and keeps only what a sorted result has room for.

use std::{
    collections::BTreeMap,
    fmt::Display,
    path::{Path, PathBuf},
};

use crate::util::text::{count, head};

/// Room for a line that `offset` skips, with its path, and for all of them.
const SKIPPED_LINE_BYTES: usize = 1024;
const MAX_SKIPPED_BYTES: usize = 16 << 20;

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
    /// The bytes that are kept, which include the lines before `offset`.
    budget: usize,
    output_budget: usize,
    offset: usize,
    limit: Option<usize>,
    kept: BTreeMap<PathBuf, Found>,
    kept_bytes: usize,
    pub(super) files: usize,
    pub(super) matches: usize,
    failures: usize,
    first_failure: Option<String>,
}

impl Results {
    pub(super) fn new(budget: usize) -> Self {
        Self { budget, output_budget: budget, ..Self::default() }
    }

    /// Chooses the lines of the result to show, and returns how many bytes are worth collecting.
    pub(super) fn show_only(&mut self, offset: usize, limit: Option<usize>) -> usize {
        (self.offset, self.limit) = (offset, limit);
        let skipped = offset.saturating_mul(SKIPPED_LINE_BYTES).min(MAX_SKIPPED_BYTES);
        self.budget = self.output_budget.saturating_add(skipped);
        self.budget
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
        let whole = self.kept.values().position(|found| found.cut).map_or(usize::MAX, |at| at + 1);
        cut |= whole != usize::MAX;
        let lines =
            self.kept.values().take(whole).flat_map(|found| found.text.split_inclusive('\n'));
        for (shown, line) in lines.skip(self.offset).enumerate() {
            if Some(shown) == self.limit || output.len() + line.len() > self.output_budget {
                cut = true;
                break;
            }
            output += line;
        }
        if self.files == 0 {
            output.extend([when_empty, "\n"]);
        } else if cut {
            output.extend([when_cut, "\n"]);
        } else if output.is_empty() {
            output += "[`offset` is past the end of the result.]\n";
        }
        if let Some(first) = &self.first_failure {
            let paths = count(self.failures, "path");
            output += &format!("[{paths} could not be searched: {}]\n", head(first, 300));
        }
        output.pop();
        output
    }
}
