//! A product that serves HTTP on loopback, and its client.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::program::{Program, WAIT_LIMIT};

pub(super) struct Backend {
    pub(super) program: Program,
    address: String,
}

impl Backend {
    pub(super) fn start(mut command: Command, database_url: &str) -> Result<Self> {
        command.env("DATABASE_URL", database_url).env("ADDRESS", "127.0.0.1:0");
        let program = Program::start(command)?;
        Ok(Self { address: program.expect("listening on ")?, program })
    }

    pub(super) fn send(&self, token: &str, route: &str, body: &str) -> Result<Response> {
        self.open(token, route, body)?.finish()
    }

    /// Sends a request in HTTP/1.0, so that the response's body comes without chunks.
    pub(super) fn open(&self, token: &str, route: &str, body: &str) -> Result<Exchange> {
        let mut socket = TcpStream::connect(&self.address)?;
        socket.set_read_timeout(Some(WAIT_LIMIT))?;
        let head = format!(
            "{route} HTTP/1.0\r\nauthorization: Bearer {token}\r\n\
             content-type: application/json\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        socket.write_all((head + body).as_bytes())?;
        Ok(Exchange { socket, read: Vec::new() })
    }
}

/// A request whose response is on its way.
pub(super) struct Exchange {
    socket: TcpStream,
    read: Vec<u8>,
}

impl Exchange {
    pub(super) fn read_until(&mut self, wanted: &str) -> Result<()> {
        while !self.read.ends_with(wanted.as_bytes()) {
            let mut byte = [0];
            self.socket.read_exact(&mut byte).with_context(|| {
                format!("expected {wanted:?} in {:?}", String::from_utf8_lossy(&self.read))
            })?;
            self.read.extend(byte);
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<Response> {
        self.socket.read_to_end(&mut self.read)?;
        let text = String::from_utf8(self.read)?;
        let (head, body) = text.split_once("\r\n\r\n").context("the response has no body")?;
        let status = head.split(' ').nth(1).context("the response has no status")?.parse()?;
        Ok(Response { status, body: body.to_owned() })
    }
}

pub(super) struct Response {
    pub(super) status: u16,
    pub(super) body: String,
}

impl Response {
    #[track_caller]
    pub(super) fn require(self, status: u16) -> Result<Self> {
        let caller = std::panic::Location::caller();
        ensure!(self.status == status, "{caller}: got {} {}", self.status, self.body);
        Ok(self)
    }

    #[track_caller]
    pub(super) fn json(self) -> Result<Value> {
        Ok(serde_json::from_str(&self.require(200)?.body)?)
    }

    /// The text of an answer that is streamed to `useChat`.
    pub(super) fn answer(&self) -> String {
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        let chunks = data.filter_map(|data| serde_json::from_str::<Value>(data).ok());
        chunks.filter_map(|chunk| chunk["delta"].as_str().map(str::to_owned)).collect()
    }
}
