//! Just enough HTTP/1.1, with full control over what goes into each write.

use std::io::{self, BufRead, Write};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};

pub const HEAD: &[u8] =
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nrequest-id: req_1\r\n\
    x-ratelimit-remaining-requests: 9\r\ntransfer-encoding: chunked\r\n\r\n";
pub const TERMINATOR: &[u8] = b"0\r\n\r\n";

pub struct Request {
    pub path: String,
    pub body: Vec<u8>,
}

impl Request {
    /// The next request, or `None` once the client has closed the connection.
    pub fn read(reader: &mut impl BufRead) -> Result<Option<Self>> {
        let mut lines = reader.lines();
        let Some(first) = lines.next().transpose()? else { return Ok(None) };
        let path = first.split(' ').nth(1).context("the request has no path")?.to_owned();
        let mut length = 0;
        for line in lines {
            let line = line?.to_ascii_lowercase();
            if line.is_empty() {
                break;
            }
            anyhow::ensure!(!line.starts_with("transfer-encoding:"), "send a content-length");
            if let Some(value) = line.strip_prefix("content-length:") {
                length = value.trim().parse()?;
            }
        }
        let mut body = vec![0; length];
        reader.read_exact(&mut body)?;
        Ok(Some(Self { path, body }))
    }
}

pub fn json(body: &str) -> Vec<u8> {
    format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into_bytes()
}

pub fn push_chunk(wire: &mut Vec<u8>, chunk: &[u8]) {
    wire.extend_from_slice(format!("{:x}\r\n", chunk.len()).as_bytes());
    wire.extend_from_slice(chunk);
    wire.extend_from_slice(b"\r\n");
}

/// A streamed reply as it goes on the wire: head, chunks and terminator.
pub struct Body {
    wire: Vec<u8>,
    chunk_ends: Vec<usize>,
    size: usize,
}

impl Body {
    pub fn new(chunks: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let mut body = Self { wire: HEAD.to_vec(), chunk_ends: Vec::new(), size: 0 };
        for chunk in chunks {
            let chunk = chunk.as_ref();
            push_chunk(&mut body.wire, chunk);
            body.chunk_ends.push(body.wire.len());
            body.size += chunk.len();
        }
        body.wire.extend_from_slice(TERMINATOR);
        body
    }

    /// Without the framing.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn send(&self, mut socket: impl Write) -> io::Result<()> {
        socket.write_all(&self.wire)
    }

    /// Holds the terminator back for `delay`.
    pub fn send_late(&self, socket: impl Write, delay: Duration) -> io::Result<()> {
        self.send_with_pauses(socket, [self.wire.len() - TERMINATOR.len()], delay)
    }

    /// Sends `at_once` chunks, then one a second.
    pub fn send_paced(&self, socket: impl Write, at_once: usize) -> io::Result<()> {
        let ends = self.chunk_ends.iter().copied().skip(at_once - 1);
        self.send_with_pauses(socket, ends, Duration::from_secs(1))
    }

    fn send_with_pauses(
        &self,
        mut socket: impl Write,
        offsets: impl IntoIterator<Item = usize>,
        pause: Duration,
    ) -> io::Result<()> {
        let mut sent = 0;
        for offset in offsets {
            socket.write_all(&self.wire[sent..offset])?;
            sent = offset;
            sleep(pause);
        }
        socket.write_all(&self.wire[sent..])
    }
}
