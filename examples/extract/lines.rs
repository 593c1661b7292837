//! Numbered lines of bounded length, in any common encoding and with any line end.

use std::io::{self, BufRead, Read};

use agentkit_examples::decoded;

/// Files that were joined with `cat` have one at the start of each.
const BOM: &[u8] = "\u{feff}".as_bytes();

pub(crate) struct Line {
    /// From 1.
    pub(crate) number: u64,
    /// Only the start, if it is `too_long`.
    pub(crate) bytes: Vec<u8>,
    pub(crate) too_long: bool,
    /// Whether a line end follows it.
    pub(crate) ended: bool,
}

/// Leaves out blank lines, but counts them.
pub(crate) fn lines(input: impl Read, limit: usize) -> impl Iterator<Item = io::Result<Line>> {
    let mut splitter = Splitter { input: decoded(input), limit, number: 0, after_cr: false };
    let blank = |line: &Line| !line.too_long && line.bytes.trim_ascii().is_empty();
    std::iter::from_fn(move || splitter.next().transpose())
        .filter(move |line| !line.as_ref().is_ok_and(blank))
}

struct Splitter<R> {
    input: R,
    limit: usize,
    number: u64,
    after_cr: bool,
}

impl<R: BufRead> Splitter<R> {
    fn next(&mut self) -> io::Result<Option<Line>> {
        self.number += 1;
        let mut line =
            Line { number: self.number, bytes: Vec::new(), too_long: false, ended: false };
        while !line.ended {
            let buffer = match self.input.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Ok([]) if line.bytes.is_empty() => return Ok(None),
                Ok([]) => break,
                filled => filled?,
            };
            if std::mem::take(&mut self.after_cr) && buffer.starts_with(b"\n") {
                self.input.consume(1);
                continue;
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let length = end.unwrap_or(buffer.len());
            let room = self.limit - line.bytes.len();
            line.bytes.extend_from_slice(&buffer[..length.min(room)]);
            line.too_long |= length > room;
            line.ended = end.is_some();
            self.after_cr = buffer.get(length) == Some(&b'\r');
            self.input.consume(length + usize::from(line.ended));
        }
        if line.bytes.starts_with(BOM) {
            line.bytes.drain(..BOM.len());
        }
        Ok(Some(line))
    }
}
