//! The output that has not yet been reported as progress.
//!
//! A note holds only whole lines, so a hook that redacts a key never sees half of one.

use memchr::{memchr2, memrchr2};

/// The most that one progress note holds.
const MAX_NOTE_BYTES: usize = 4096;

#[derive(Default)]
pub(super) struct Progress {
    unreported: Vec<u8>,
    /// Whether the start of the current line was dropped, so that its rest must be dropped too.
    in_dropped_line: bool,
}

impl Progress {
    pub(super) fn push(&mut self, mut text: &[u8]) {
        if self.in_dropped_line {
            let Some(end) = memchr2(b'\n', b'\r', text) else { return };
            text = text.get(end + 1..).unwrap_or_default();
            self.in_dropped_line = false;
        }
        self.unreported.extend_from_slice(text);
        if self.unreported.len() > 2 * MAX_NOTE_BYTES {
            self.drop_old_lines();
        }
    }

    /// The newest lines since the last call. A line ends at LF, or at the CR of a redraw.
    pub(super) fn take_note(&mut self) -> Option<String> {
        self.drop_old_lines();
        let end = memrchr2(b'\n', b'\r', &self.unreported)?;
        Some(String::from_utf8_lossy(self.unreported.drain(..=end).as_slice()).into_owned())
    }

    fn drop_old_lines(&mut self) {
        let Some(last_excess) = self.unreported.len().checked_sub(MAX_NOTE_BYTES + 1) else {
            return;
        };
        match memchr2(b'\n', b'\r', self.unreported.get(last_excess..).unwrap_or_default()) {
            Some(end) => drop(self.unreported.drain(..=last_excess + end)),
            None => *self = Self { unreported: Vec::new(), in_dropped_line: true },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_never_holds_part_of_a_line() {
        let line = "key=sk-made-up\n";
        let text = [line.repeat(700), "x".repeat(9000), line.repeat(700)].concat();
        for size in [1, 7, 4096, 5000, 10_000] {
            let (mut progress, mut notes) = (Progress::default(), 0);
            for piece in text.as_bytes().chunks(size) {
                progress.push(piece);
                let Some(note) = progress.take_note() else { continue };
                assert_eq!(note, line.repeat(note.len() / line.len()));
                assert!(note.len() <= MAX_NOTE_BYTES);
                notes += 1;
            }
            assert!(notes > 0);
        }
    }
}
