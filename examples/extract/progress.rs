//! The counts, and a bar that shows them when standard error is a terminal.

use std::{
    fmt,
    io::{self, IsTerminal},
    time::Duration,
};

use agentkit::Usage;
use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{input, results::Record};

pub(crate) struct Progress {
    bar: Option<ProgressBar>,
    results_on_terminal: bool,
    counts: Counts,
}

#[derive(Default)]
struct Counts {
    extracted: u64,
    failed: u64,
    skipped: u64,
    usage: Usage,
}

impl Progress {
    pub(crate) fn new(results_on_stdout: bool) -> Result<Self> {
        Ok(Self {
            bar: io::stderr().is_terminal().then(bar).transpose()?,
            results_on_terminal: results_on_stdout && io::stdout().is_terminal(),
            counts: Counts::default(),
        })
    }

    /// Runs `write` with the bar out of its way.
    pub(crate) fn aside<T>(&self, write: impl FnOnce() -> T) -> T {
        match &self.bar {
            Some(bar) if self.results_on_terminal => bar.suspend(write),
            _ => write(),
        }
    }

    /// Writes a line to standard error, above the bar.
    pub(crate) fn note(&self, line: &str) {
        match &self.bar {
            Some(bar) => bar.suspend(|| crate::say(line)),
            None => crate::say(line),
        }
    }

    pub(crate) fn count(&mut self, record: &Record) {
        match record.outcome {
            Ok(_) => self.counts.extracted += 1,
            Err(_) => self.counts.failed += 1,
        }
        self.counts.usage.accumulate(record.usage);
        if let Some(bar) = &self.bar {
            bar.set_message(self.counts.to_string());
            bar.inc(1);
        }
    }

    /// Shortens the bar, since a step that took no time would spoil the estimate.
    pub(crate) fn skip(&mut self) {
        self.counts.skipped += 1;
        if let Some(bar) = &self.bar {
            bar.set_message(self.counts.to_string());
            bar.dec_length(1);
        }
    }

    /// Clears the bar, and gives the summary and the number of error lines.
    pub(crate) fn finish(self) -> (String, u64) {
        (self.counts.to_string(), self.counts.failed)
    }
}

fn bar() -> Result<ProgressBar> {
    let (bar, template) = match input::count().context("cannot read standard input")? {
        Some(total) => (ProgressBar::new(total), "{bar:20} {pos}/{len}, {eta} left: {wide_msg}"),
        None => (ProgressBar::no_length(), "{spinner} {elapsed}: {wide_msg}"),
    };
    let bar = bar.with_style(ProgressStyle::with_template(template)?);
    bar.enable_steady_tick(Duration::from_millis(200));
    Ok(bar.with_finish(ProgressFinish::AndClear))
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { extracted, failed, skipped, usage } = self;
        write!(f, "{extracted} extracted, {failed} failed, {skipped} skipped")?;
        usage.total_tokens.map_or(Ok(()), |tokens| write!(f, ", {tokens} tokens"))
    }
}
