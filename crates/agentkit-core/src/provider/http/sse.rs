//! Splits a body into server-sent events, which borrow their text.
//!
//! An event that lies within one chunk is not copied, and the others share one buffer.

use std::{borrow::Cow, str::Utf8Error};

use bytes::{Buf, Bytes};
use memchr::memchr2_iter;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Default)]
pub(super) struct Splitter {
    /// What is left of the latest chunk.
    unread: Bytes,
    /// The start of an event that earlier chunks left unfinished.
    unfinished: Vec<u8>,
    has_had_event: bool,
}

/// The fields of an event that a decoder needs. `data` is empty if the event has none.
pub(super) struct Event<'a> {
    pub(super) name: Option<&'a str>,
    pub(super) data: Cow<'a, str>,
}

impl Splitter {
    /// Takes the next chunk. Call it only after [`next`](Self::next) has returned `None`.
    pub(super) fn push(&mut self, chunk: Bytes) {
        self.unread = chunk;
    }

    pub(super) fn unfinished_bytes(&self) -> usize {
        self.unfinished.len()
    }

    /// Shows `read` the next event, or returns `None` if that needs another chunk.
    pub(super) fn next<T>(
        &mut self,
        read: impl FnOnce(Result<Event<'_>, Utf8Error>) -> T,
    ) -> Option<T> {
        let Some(end) = end_of_event(self.unfinished.last().copied(), &self.unread) else {
            // Dropping the chunk lets the connection use its buffer again.
            self.unfinished.extend_from_slice(&std::mem::take(&mut self.unread));
            return None;
        };
        let mut lines = &self.unread[..end];
        if !self.unfinished.is_empty() {
            self.unfinished.extend_from_slice(lines);
            lines = &self.unfinished;
        }
        if !std::mem::replace(&mut self.has_had_event, true) {
            lines = lines.strip_prefix(BYTE_ORDER_MARK).unwrap_or(lines);
        }
        let outcome = read(parse(lines));
        self.unfinished.clear();
        self.unread.advance(end);
        Some(outcome)
    }
}

/// The position after the first blank line. `before` is the byte that precedes `chunk`.
fn end_of_event(before: Option<u8>, chunk: &[u8]) -> Option<usize> {
    let is_blank_line = |&at: &usize| {
        let previous = at.checked_sub(1).map(|at| chunk[at]).or(before);
        // Two line breaks in a row enclose a blank line, unless they are the halves of one CRLF.
        matches!((previous, chunk[at]), (Some(b'\n'), _) | (Some(b'\r'), b'\r'))
    };
    memchr2_iter(b'\n', b'\r', chunk).find(is_blank_line).map(|at| at + 1)
}

fn parse(lines: &[u8]) -> Result<Event<'_>, Utf8Error> {
    let (mut name, mut data, mut start) = (None, None::<Cow<'_, str>>, 0);
    for end in memchr2_iter(b'\n', b'\r', lines) {
        let line = &lines[std::mem::replace(&mut start, end + 1)..end];
        if let Some(value) = value_of(line, b"data") {
            let value = str::from_utf8(value)?;
            match &mut data {
                Some(earlier) => earlier.to_mut().extend(["\n", value]),
                None => data = Some(value.into()),
            }
        } else if let Some(value) = value_of(line, b"event") {
            name = Some(str::from_utf8(value)?);
        }
    }
    Ok(Event { name, data: data.unwrap_or_default() })
}

/// The value of `line`, if it is this field.
fn value_of<'a>(line: &'a [u8], field: &[u8]) -> Option<&'a [u8]> {
    match line.strip_prefix(field)? {
        [b':', b' ', value @ ..] | [b':', value @ ..] | value @ [] => Some(value),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt, stream};
    use sse_stream::SseByteStream;

    use super::*;

    /// Each event's name and data. `None` is the fault that ends the stream.
    type Events = Vec<Option<(Option<String>, String)>>;

    fn ours(chunks: &[Bytes]) -> Events {
        let (mut splitter, mut events) = (Splitter::default(), Vec::new());
        let owned = |event: Event<'_>| (event.name.map(str::to_owned), event.data.into_owned());
        for chunk in chunks {
            splitter.push(chunk.clone());
            while let Some(event) = splitter.next(|event| event.ok().map(owned)) {
                if events.push_mut(event).is_none() {
                    return events;
                }
            }
        }
        events
    }

    fn of_another_parser(body: Bytes) -> Events {
        let events = SseByteStream::new(stream::iter([Ok::<_, Utf8Error>(body)]));
        let events = events.map(|event| event.ok().map(|e| (e.event, e.data.unwrap_or_default())));
        events.collect().now_or_never().unwrap()
    }

    #[test]
    fn any_body_in_any_chunks_is_read_as_another_parser_reads_it() {
        let fields: [&[u8]; 9] =
            [b"data:", b"data: ", b"data", b"event: ", b"event", b":", b"datum: ", b"", b" "];
        let values: [&[u8]; 7] =
            [b"", b"x", b" {\"a\": 1} ", "é€".as_bytes(), b":", b"data: y", BYTE_ORDER_MARK];
        let breaks: [&[u8]; 7] = [b"\n", b"\r", b"\r\n", b"\n\n", b"\r\r", b"\r\n\r\n", b""];
        let (mut random, mut faults, mut read) = (fastrand::Rng::with_seed(1), 0, 0);
        for _ in 0..5000 {
            let mut body = if random.u8(..4) == 0 { BYTE_ORDER_MARK.to_vec() } else { Vec::new() };
            for _ in 0..random.usize(..12) {
                body.extend(random.choice(fields).unwrap());
                body.extend(random.choice(values).unwrap());
                body.extend((random.u8(..40) == 0).then_some(0xff));
                body.extend(random.choice(breaks).unwrap());
            }
            let body = Bytes::from([&body[..], b"\n\n"].concat());
            let (mut rest, mut chunks, most) = (body.clone(), Vec::new(), random.usize(1..60));
            while !rest.is_empty() {
                chunks.push(rest.split_to(random.usize(..=most.min(rest.len()))));
            }
            let [ours, theirs] = [ours(&chunks), of_another_parser(body.clone())].map(|mut all| {
                all.retain(|event| event.as_ref().is_none_or(|(_, data)| !data.is_empty()));
                all
            });
            assert_eq!(ours, theirs, "{chunks:?}");
            faults += usize::from(ours.contains(&None));
            read += ours.len();
        }
        assert!(faults > 100 && read > 3000, "{faults} faults in {read} events");
    }
}
