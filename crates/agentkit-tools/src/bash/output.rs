//! A command's output in bounded memory: its start, its end, and what is new since the last look.

use std::sync::Arc;

use super::{log::Log, progress::Progress, terminal::Terminal};
use crate::util::text::{character_start, head, tail};

pub(super) struct Output {
    terminal: Terminal,
    /// Gets the text after the terminal has drawn it, so that redraws take none of its room.
    excerpt: Excerpt,
    pub(super) progress: Progress,
    log: Arc<Log>,
}

impl Output {
    pub(super) fn new(budget: usize, log: Arc<Log>) -> Self {
        let excerpt = Excerpt { budget, start: Vec::new(), end: Vec::new(), total: 0 };
        Self { terminal: Terminal::default(), excerpt, progress: Progress::default(), log }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.log.push(bytes);
        self.terminal.push(bytes, |text| self.progress.push(text));
        self.terminal.scroll(|settled| self.excerpt.push(settled));
    }

    pub(super) fn into_text(mut self) -> String {
        self.excerpt.push(&self.terminal.into_text());
        self.excerpt.into_text(&self.log)
    }
}

/// The start and the end of a text of any length.
struct Excerpt {
    budget: usize,
    start: Vec<u8>,
    end: Vec<u8>,
    total: u64,
}

impl Excerpt {
    fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        self.start.extend(bytes.iter().take(self.budget - self.start.len()));
        keep_last(&mut self.end, bytes, self.budget);
    }

    fn into_text(self, log: &Log) -> String {
        // Replacement characters are longer than the bytes they stand for, so text is what is cut.
        let (start, end) =
            (String::from_utf8_lossy(&self.start), String::from_utf8_lossy(&self.end));
        if self.total == self.start.len() as u64 && start.len() <= self.budget {
            return start.into_owned();
        }
        format!(
            "{}\n[Cut: these are the start and the end of {} bytes. {}]\n{}",
            head(&start, self.budget / 2),
            self.total,
            log.keep(),
            tail(&end, self.budget / 2)
        )
    }
}

/// Appends `bytes`, then drops whole characters from the front until `limit` bytes are left.
fn keep_last(kept: &mut Vec<u8>, bytes: &[u8], limit: usize) {
    kept.extend_from_slice(bytes);
    if let Some(excess @ 1..) = kept.len().checked_sub(limit) {
        kept.drain(..character_start(kept, excess));
    }
}
