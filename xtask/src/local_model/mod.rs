//! A real model on loopback. llama.cpp's server and Ollama both speak all three protocols.

mod install;
mod ollama;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use crate::hosted;
use crate::process::{self, Running};

pub(crate) const BACKENDS: [&str; 3] = ["claude", "openai", "openai-chat"];

/// Long enough to read a very large model from a slow disk.
const START_LIMIT: Duration = Duration::from_secs(600);
const LOG_LINES_SHOWN: usize = 20;
const CONTEXT_TOKENS: &str = "8192";
/// Ollama restricts the characters in a name, so the file's own cannot serve.
const OLLAMA_MODEL: &str = "local";

#[derive(clap::Args)]
#[group(id = "local_model")]
#[command(after_help = "THREADS sets the server's thread count. Try 1 on a small, busy machine.")]
pub(crate) struct Options {
    /// Serve this GGUF file instead of downloading a model
    #[arg(long, value_name = "FILE")]
    pub(crate) gguf: Option<PathBuf>,
    /// A Jinja chat template, for a GGUF file whose own has no tool calls
    #[arg(long, value_name = "FILE", requires = "gguf")]
    chat_template: Option<PathBuf>,
    /// Serve the model with Ollama instead of llama.cpp
    #[arg(long, conflicts_with = "chat_template")]
    pub(crate) ollama: bool,
}

/// A running server, which stops when this value is dropped.
pub(crate) struct Server {
    name: &'static str,
    process: Running,
    log: NamedTempFile,
    port: u16,
    model: String,
}

impl Server {
    /// Installs what is missing and returns once the server answers. Port 0 means any free one.
    pub(crate) fn start(options: &Options, port: u16) -> Result<Self> {
        // The user's mistakes come out before any download.
        let threads = threads()?;
        for file in [&options.gguf, &options.chat_template].into_iter().flatten() {
            ensure!(file.is_file(), "{} is not a file", file.display());
        }
        let program = if options.ollama { ollama::program() } else { install::llama_server() }?;
        let (gguf, template) = match &options.gguf {
            Some(own) => (own.clone(), options.chat_template.clone()),
            None => (install::default_model()?, Some(install::asset("chat.jinja"))),
        };
        let port = free_port(port)?;
        eprintln!("Starting {} with {}.", program.display(), gguf.display());
        if options.ollama {
            let ollama = || ollama::command(&program, port);
            let server = Self::launch("ollama", ollama()?.arg("serve"), port, OLLAMA_MODEL, "/")?;
            ollama::import(ollama()?, OLLAMA_MODEL, &gguf, options.gguf.is_none(), threads)?;
            return Ok(server);
        }

        let model = gguf.file_stem().unwrap_or_default().to_string_lossy();
        let mut command = Command::new(program);
        command.arg("--model").arg(&gguf).args(["--alias", &model]);
        command.args(["--host", "127.0.0.1", "--port", &port.to_string(), "--offline"]);
        command.args(["--jinja", "--ctx-size", CONTEXT_TOKENS, "--parallel", "1", "--temp", "0"]);
        if let Some(template) = template {
            command.arg("--chat-template-file").arg(template);
        }
        if let Some(threads) = threads {
            command.args(["--threads", &threads.to_string()]);
        }
        Self::launch("llama-server", &mut command, port, &model, "/health")
    }

    /// Runs `command`, and waits until `health_path` answers 200.
    fn launch(
        name: &'static str,
        command: &mut Command,
        port: u16,
        model: &str,
        health_path: &str,
    ) -> Result<Self> {
        let log = NamedTempFile::with_prefix(format!("agentkit-{name}-"))?;
        command.stdin(Stdio::null());
        command.stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
        process::catch_interrupts()?;
        let process = Running::start(command)?;
        let mut server = Self { name, process, log, port, model: model.into() };
        server.wait_until_ready(health_path)?;
        Ok(server)
    }

    /// The variables that point agentkit at this server.
    pub(crate) fn variables(&self, backend: &str) -> [(&'static str, String); 3] {
        [
            (hosted::BACKEND_VARIABLE, backend.into()),
            ("AGENTKIT_BASE_URL", format!("http://127.0.0.1:{}", self.port)),
            ("AGENTKIT_MODEL", self.model.clone()),
        ]
    }

    pub(crate) fn log(&self) -> &Path {
        self.log.path()
    }

    /// Runs an example, already built, against this server.
    pub(crate) fn run(&mut self, backend: &str, example: &mut Command) -> Result<()> {
        // This keeps the user's own key, in the environment or in `.env`, from the server.
        example.env("AGENTKIT_API_KEY", "local");
        example.envs(self.variables(backend)).env("NO_PROXY", "127.0.0.1");
        eprintln!("$ {}={backend} {}", hosted::BACKEND_VARIABLE, process::describe(example));
        let mut client = Running::start(example)?;
        let status = process::wait_for(|| {
            self.require_alive()?;
            client.status()
        })?;
        process::require_success(example, status)
    }

    /// Fails, with the end of its log, if the server has stopped.
    pub(crate) fn require_alive(&mut self) -> Result<()> {
        match self.process.status()? {
            None => Ok(()),
            Some(status) => bail!("{} stopped ({status}):\n{}", self.name, self.log_tail()),
        }
    }

    fn wait_until_ready(&mut self, health_path: &str) -> Result<()> {
        let started = Instant::now();
        process::wait_for(|| {
            self.require_alive()?;
            ensure!(
                started.elapsed() < START_LIMIT,
                "{} was not ready after {START_LIMIT:?}:\n{}",
                self.name,
                self.log_tail()
            );
            Ok(self.is_healthy(health_path).unwrap_or(false).then_some(()))
        })
    }

    /// The server refuses connections at first, and answers 503 while it loads the model.
    fn is_healthy(&self, path: &str) -> io::Result<bool> {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        socket.set_read_timeout(Some(Duration::from_secs(2)))?;
        let request =
            format!("GET {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: close\r\n\r\n");
        socket.write_all(request.as_bytes())?;
        let mut status = [0; 12];
        socket.read_exact(&mut status)?;
        Ok(&status == b"HTTP/1.1 200")
    }

    fn log_tail(&self) -> String {
        let bytes = fs::read(self.log()).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let earlier = text.lines().count().saturating_sub(LOG_LINES_SHOWN);
        text.lines().skip(earlier).collect::<Vec<_>>().join("\n")
    }
}

fn threads() -> Result<Option<NonZeroU16>> {
    let text = env::var("THREADS").unwrap_or_default();
    let count = Some(text.trim()).filter(|text| !text.is_empty()).map(str::parse).transpose();
    count.with_context(|| format!("THREADS must be a number from 1 up, not {text:?}"))
}

fn free_port(wanted: u16) -> Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, wanted))
        .with_context(|| format!("cannot listen on port {wanted}; choose another with --port"))?;
    Ok(listener.local_addr()?.port())
}
