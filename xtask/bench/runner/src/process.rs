//! The server and the clients, as processes.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use common::Traffic;
use tempfile::NamedTempFile;

const TIME_LIMIT: Duration = Duration::from_secs(1800);
/// The exit code of a benchmark whose results are right, but miss a target.
const MISSED: i32 = 2;

/// A binary that was built with this one.
pub fn sibling(name: &str) -> Result<Command> {
    Ok(Command::new(env::current_exe()?.with_file_name(name)))
}

/// The standard output of a command that succeeds in time.
pub fn output(command: &mut Command) -> Result<String> {
    let mut running = Running::start(command.stdin(Stdio::null()))?;
    let stdout = running.0.stdout.take().context("no standard output")?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(io::read_to_string(stdout)));
    let program = command.get_program().display();
    let text = receiver
        .recv_timeout(TIME_LIMIT)
        .with_context(|| format!("{program} did not end in {TIME_LIMIT:?}"))??;
    let status = running.0.wait()?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(text)
}

/// Runs a benchmark of the main workspace, which writes to our own output. False if it missed a
/// target.
pub fn cargo_bench(bench: &str) -> Result<bool> {
    let root =
        env::var_os("AGENTKIT_REPOSITORY").context("run this through `cargo xtask bench`")?;
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // The whole workspace, so that all its benchmarks share one build of the dependencies.
    cargo.args(["bench", "--quiet", "--workspace", "--all-features", "--bench", bench]);
    let status = cargo.current_dir(root).status().context("cannot start cargo")?;
    ensure!(status.success() || status.code() == Some(MISSED), "{bench} failed ({status})");
    Ok(status.success())
}

/// A child process that is killed when this value is dropped.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdout(Stdio::piped()).spawn();
        child.map(Self).with_context(|| format!("cannot start {}", command.get_program().display()))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Failure means that it has ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Server {
    _process: Running,
    address: SocketAddr,
    tls_address: SocketAddr,
    root_certificate: NamedTempFile,
}

impl Server {
    pub fn start() -> Result<Self> {
        let root_certificate = NamedTempFile::new()?;
        let mut command = sibling("server")?;
        // The server ends when this pipe closes, however the runner dies.
        let mut process =
            Running::start(command.arg(root_certificate.path()).stdin(Stdio::piped()))?;
        let stdout = process.0.stdout.take().context("no standard output")?;
        let line = BufReader::new(stdout).lines().next().context("the server did not start")??;
        let (plain, tls) = line.split_once(' ').context("the server named no TLS address")?;
        Ok(Self {
            _process: process,
            address: plain.parse()?,
            tls_address: tls.parse()?,
            root_certificate,
        })
    }

    /// A `common::Route` after this makes a base URL.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn tls_url(&self) -> String {
        format!("https://{}", self.tls_address)
    }

    pub fn root_certificate(&self) -> &Path {
        self.root_certificate.path()
    }

    pub fn traffic(&self, run: u64) -> Result<Traffic> {
        let mut socket = TcpStream::connect(self.address)?;
        socket.set_read_timeout(Some(TIME_LIMIT))?;
        socket.write_all(format!("GET /traffic/{run} HTTP/1.1\r\n\r\n").as_bytes())?;
        let reply = io::read_to_string(socket)?;
        let (_, body) = reply.split_once("\r\n\r\n").context("the server's reply has no body")?;
        Ok(serde_json::from_str(body)?)
    }
}
