//! A command's output in bounded memory: its start, its end, and what is new since the last look.

use crate::text::{head, tail};

/// The most that one progress event holds.
const MAX_PROGRESS_BYTES: usize = 4096;

pub(super) struct Output {
    budget: usize,
    start: Vec<u8>,
    end: Vec<u8>,
    total: u64,
    unreported: Vec<u8>,
}

impl Output {
    pub(super) fn new(budget: usize) -> Self {
        Self { budget, start: Vec::new(), end: Vec::new(), total: 0, unreported: Vec::new() }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        self.start.extend(bytes.iter().take(self.budget - self.start.len()));
        keep_last(&mut self.end, bytes, self.budget);
        keep_last(&mut self.unreported, bytes, MAX_PROGRESS_BYTES);
    }

    /// The newest output since the last call. A character that is still arriving waits.
    pub(super) fn take_progress(&mut self) -> Option<String> {
        let unfinished = self.unreported.utf8_chunks().last().map_or(0, |c| c.invalid().len());
        let whole = self.unreported.drain(..self.unreported.len() - unfinished);
        let text = String::from_utf8_lossy(whole.as_slice()).into_owned();
        (!text.is_empty()).then_some(text)
    }

    pub(super) fn into_text(self) -> String {
        // Replacement characters are longer than the bytes they stand for, so text is what is cut.
        let (start, end) =
            (String::from_utf8_lossy(&self.start), String::from_utf8_lossy(&self.end));
        if self.total == self.start.len() as u64 && start.len() <= self.budget {
            return start.into_owned();
        }
        format!(
            "{}\n[Cut: these are the start and the end of {} bytes. To see the rest, send the \
             output to a file.]\n{}",
            head(&start, self.budget / 2),
            self.total,
            tail(&end, self.budget / 2)
        )
    }
}

/// Appends `bytes`, then drops whole characters from the front until `limit` bytes are left.
fn keep_last(kept: &mut Vec<u8>, bytes: &[u8], limit: usize) {
    kept.extend_from_slice(bytes);
    if let Some(excess @ 1..) = kept.len().checked_sub(limit) {
        let rest_of_character =
            kept.iter().skip(excess).take(3).take_while(|&b| b & 0xC0 == 0x80).count();
        kept.drain(..excess + rest_of_character);
    }
}
