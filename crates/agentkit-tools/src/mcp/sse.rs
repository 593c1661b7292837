//! Splits a response into server-sent events.
//!
//! sse-stream refuses unknown fields and has no size limit. Core's reader keeps no `id` or `retry`,
//! by which an older server's stream is resumed.

use std::mem::take;

use sse_stream::Sse;

pub(super) const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub(super) struct TooLarge;

#[derive(Default)]
pub(super) struct Splitter {
    line: Vec<u8>,
    event: Sse,
    is_after_return: bool,
    /// The rest of an event that is too large is dropped, but for its id.
    is_oversized: bool,
}

impl Splitter {
    /// The events that `chunk` completes.
    pub(super) fn push(&mut self, chunk: &[u8]) -> Vec<Result<Sse, TooLarge>> {
        let mut events = Vec::new();
        for part in chunk.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')) {
            if take(&mut self.is_after_return) && part == b"\n" {
                continue;
            }
            let size = self.line.len() + self.event.data.as_ref().map_or(0, String::len);
            if size <= MAX_MESSAGE_BYTES || self.line.is_empty() {
                self.line.extend_from_slice(part);
            }
            if size + part.len() > MAX_MESSAGE_BYTES && !self.is_oversized {
                (self.is_oversized, self.event.data) = (true, None);
                events.push(Err(TooLarge));
            }
            self.is_after_return = part.ends_with(b"\r");
            if self.is_after_return || part.ends_with(b"\n") {
                events.extend(self.end_line().map(Ok));
            }
        }
        events
    }

    fn end_line(&mut self) -> Option<Sse> {
        let line = take(&mut self.line);
        let line = String::from_utf8_lossy(&line);
        let line = line.trim_start_matches('\u{FEFF}').trim_end_matches(['\r', '\n']);
        if line.is_empty() {
            self.is_oversized = false;
            return Some(take(&mut self.event)).filter(|event| *event != Sse::default());
        }
        let (name, value) = line.split_once(':').unwrap_or((line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match (name, &mut self.event.data) {
            ("data", _) if self.is_oversized => {}
            ("data", Some(data)) => data.extend(["\n", value]),
            ("data", data) => *data = Some(value.into()),
            ("event", _) => self.event.event = Some(value.into()),
            ("id", _) if !value.contains('\0') => self.event.id = Some(value.into()),
            ("retry", _) => self.event.retry = value.parse().ok().or(self.event.retry),
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(text: &str, chunk: usize) -> Vec<Option<Sse>> {
        let mut splitter = Splitter::default();
        text.as_bytes().chunks(chunk).flat_map(|part| splitter.push(part)).map(Result::ok).collect()
    }

    #[test]
    fn events_are_the_same_wherever_the_chunks_end() {
        let text = "\u{FEFF}id: 1\r\nretry: 5\r\ndata\r\n\r\n: ping\n\nx: y\revent: e\rdata:é\rdata:  b\r\rdata: cut";
        let first = Sse::default().id("1").retry(5).data("");
        let expected = [Some(first), Some(Sse::default().event("e").data("é\n b"))];
        for chunk in 1..text.len() {
            assert_eq!(split(text, chunk), expected, "{chunk}");
        }
    }

    #[test]
    fn an_event_that_is_too_large_costs_only_itself() {
        let line = format!("data: {}\n", "x".repeat(1 << 20));
        for data in [line.repeat(17), line.replace('x', &"x".repeat(17))] {
            let expected = [None, Some(Sse::default().id("7")), Some(Sse::default().data("next"))];
            assert!(split(&format!("{data}id: 7\n\ndata: next\n\n"), 1 << 16) == expected);
        }
    }
}
