//! HTTP/1.1 on one connection.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread::sleep;

use crate::reply::{End, Reply};

pub(crate) struct Incoming {
    pub(crate) method: String,
    pub(crate) target: String,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: String,
}

/// Reads the next request. Fails when the client has left.
pub(crate) fn read(socket: &mut BufReader<&TcpStream>) -> io::Result<Incoming> {
    let mut lines = socket.by_ref().lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let method = first.split(' ').next().unwrap_or_default().to_owned();
    let target = first.split(' ').nth(1).unwrap_or_default().to_owned();
    let mut headers = Vec::new();
    while let Some((name, value)) = lines.next().transpose()?.unwrap_or_default().split_once(':') {
        headers.push((name.to_ascii_lowercase(), value.trim().to_owned()));
    }
    let length = headers.iter().find(|(name, _)| name == "content-length");
    let mut body = vec![0; length.and_then(|(_, value)| value.parse().ok()).unwrap_or(0)];
    socket.read_exact(&mut body)?;
    Ok(Incoming {
        method,
        target,
        headers,
        body: String::from_utf8(body).map_err(io::Error::other)?,
    })
}

/// Sends a response in the manner that `reply` asks for. Fails if the connection is then over.
pub(crate) fn write(
    mut socket: &TcpStream,
    status: u16,
    pieces: &[Vec<u8>],
    reply: &Reply,
) -> io::Result<()> {
    sleep(reply.delay);
    let mut pending = head(status, reply).into_bytes();
    for piece in reply.splits.as_ref().map_or_else(|| pieces.to_vec(), |at| split(pieces, at)) {
        pending.extend(chunk(&piece));
        if !reply.pace.is_zero() {
            socket.write_all(&std::mem::take(&mut pending))?;
            sleep(reply.pace);
        }
    }
    if matches!(reply.end, End::Clean | End::Error(_)) {
        pending.extend(TERMINATOR);
    }
    socket.write_all(&pending)?;
    match reply.end {
        End::Clean | End::Error(_) => Ok(()),
        End::Late(delay) => {
            sleep(delay);
            socket.write_all(TERMINATOR)
        }
        End::Cut => Err(io::ErrorKind::ConnectionAborted.into()),
        End::Stall => io::copy(&mut socket, &mut io::sink()).map(drop),
        End::Repeat(bytes, interval) => loop {
            socket.write_all(&chunk(bytes))?;
            sleep(interval);
        },
    }
}

const TERMINATOR: &[u8] = b"0\r\n\r\n";

fn head(status: u16, reply: &Reply) -> String {
    let mut head = format!("HTTP/1.1 {status} \r\ntransfer-encoding: chunked\r\n");
    if !reply.headers.iter().any(|(name, _)| name == "content-type") {
        let kind = if status == 200 { "text/event-stream" } else { "application/json" };
        head += &format!("content-type: {kind}\r\n");
    }
    for (name, value) in &reply.headers {
        head += &format!("{name}: {value}\r\n");
    }
    head + "\r\n"
}

fn chunk(bytes: &[u8]) -> Vec<u8> {
    // An empty chunk would end the body.
    if bytes.is_empty() {
        return Vec::new();
    }
    [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

fn split(pieces: &[Vec<u8>], offsets: &[usize]) -> Vec<Vec<u8>> {
    let body = pieces.concat();
    let mut bounds: Vec<_> = offsets.iter().copied().filter(|&at| at < body.len()).collect();
    bounds.extend([0, body.len()]);
    bounds.sort_unstable();
    bounds.windows(2).map(|pair| body[pair[0]..pair[1]].to_vec()).collect()
}
