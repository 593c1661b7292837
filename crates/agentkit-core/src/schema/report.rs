//! The faults of a value, in words that let a model correct itself.

use std::fmt::Display;

use boon::{ErrorKind, ValidationError};

use super::index::child;
use crate::util::text;

pub(super) const MAX_FAULT_BYTES: usize = 2000;
/// More faults than fit into [`MAX_FAULT_BYTES`].
const MAX_FAULTS: usize = 128;

/// Collects faults while it is on. It is off where only a verdict is needed.
#[derive(Default)]
pub(super) struct Report {
    pub(super) is_on: bool,
    /// The lines so far, each with its depth below the headings.
    lines: Vec<(usize, String)>,
    faults: usize,
    /// The JSON pointer of the value that is being checked.
    pub(super) place: String,
}

impl Report {
    /// Whether a check should go on after a fault, to find more of them.
    pub(super) fn wants_more(&self) -> bool {
        self.is_on && self.faults < MAX_FAULTS
    }

    /// Moves to a member of the present value, and returns the length that `place` had.
    pub(super) fn enter(&mut self, member: &dyn Display) -> usize {
        let outer = self.place.len();
        if self.is_on {
            self.place += &child("", &member.to_string());
        }
        outer
    }

    /// Adds a fault of the present value. Returns false, which is the verdict on it.
    pub(super) fn fault(&mut self, fault: impl Display) -> bool {
        if self.wants_more() {
            self.faults += 1;
            self.lines.push(self.line("", &fault));
        }
        false
    }

    /// Adds the faults that boon found in the present value.
    pub(super) fn add_causes(&mut self, error: &ValidationError<'_, '_>) {
        for cause in &error.causes {
            if !self.wants_more() {
                return;
            }
            let (start, place) = (self.mark(), cause.instance_location.to_string());
            self.add_causes(cause);
            if cause.causes.len() != 1 {
                self.faults += 1;
                self.insert(start, self.line(&place, &cause.kind));
            }
        }
    }

    /// The position of the next line, for [`group`](Self::group) and [`head`](Self::head).
    pub(super) fn mark(&self) -> usize {
        self.lines.len()
    }

    /// Puts the faults since `start` under a heading, if there are several.
    pub(super) fn group(&mut self, start: usize, heading: ErrorKind<'_, '_>) {
        if self.lines[start..].iter().filter(|(depth, _)| *depth == 0).count() > 1 {
            self.head(start, heading);
        }
    }

    /// Puts the faults since `start` under a heading.
    pub(super) fn head(&mut self, start: usize, heading: ErrorKind<'_, '_>) {
        if self.mark() > start {
            self.insert(start, self.line("", &heading));
        }
    }

    fn insert(&mut self, start: usize, heading: (usize, String)) {
        self.lines[start..].iter_mut().for_each(|(depth, _)| *depth += 1);
        self.lines.insert(start, heading);
    }

    fn line(&self, below: &str, fault: &dyn Display) -> (usize, String) {
        let line = format!("at '{}{below}': {fault}", self.place);
        (0, text::head(&line, MAX_FAULT_BYTES).into_owned())
    }

    /// The faults as an indented list. `None` if there are none.
    pub(super) fn text(&self) -> Option<String> {
        let indent = |(depth, line): &(usize, String)| format!("{}- {line}", "  ".repeat(*depth));
        let all = self.lines.iter().map(indent).collect::<Vec<_>>().join("\n");
        Some(text::head(all.strip_prefix("- ")?, MAX_FAULT_BYTES).into_owned())
    }
}
