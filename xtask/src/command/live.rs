//! `cargo xtask live`: the `live` example on a real model. Its exit status is the result.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cache;
use crate::hosted::Hosted;
use crate::local_model::{self, BACKENDS, Server};
use crate::process::{self, Interrupted, cargo};

const BUILD: &str = "build --example live";
const RUN: &str = "run --quiet --example live --";
const TIME_SERVER: &str = "mcp-server-time";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run once on the backend that the environment or .env configures, not on the local model
    #[arg(long, conflicts_with_all = ["gguf", "ollama"])]
    hosted: bool,
    #[command(flatten)]
    model: local_model::Options,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.hosted { run_hosted() } else { run_local(&options.model) }
}

fn run_hosted() -> Result<()> {
    let hosted = Hosted::detect()?.context(
        "--hosted needs a backend: set ANTHROPIC_API_KEY, OPENAI_API_KEY, AGENTKIT_API_KEY or \
         AGENTKIT_BASE_URL, in the environment or in .env",
    )?;
    let time_server = time_server()?;
    process::run(&mut cargo(BUILD))?;
    hosted.run(cargo(RUN).arg(time_server))
}

fn run_local(model: &local_model::Options) -> Result<()> {
    let time_server = time_server()?;
    process::run(&mut cargo(BUILD))?;
    let mut server = Server::start(model, 0)?;
    let mut failed = Vec::new();
    for backend in BACKENDS {
        // Ollama's OpenAI routes ignore the model's own temperature, and a small model then rambles.
        match server.run(backend, cargo(RUN).arg(&time_server).env("LIVE_TEMPERATURE", "0")) {
            Ok(()) => eprintln!("{backend}: passed\n"),
            Err(error) if error.is::<Interrupted>() => return Err(error),
            Err(error) => {
                server.require_alive()?;
                eprintln!("{backend}: {error:#}\n");
                failed.push(backend);
            }
        }
    }
    ensure!(failed.is_empty(), "the live check failed on {}", failed.join(", "));
    eprintln!("The live check passed on {}.", BACKENDS.join(", "));
    Ok(())
}

/// The program of a real MCP server, in the version that `cargo xtask interop` pins. Once it is in
/// the cache, this needs no network.
fn time_server() -> Result<PathBuf> {
    let _lock = cache::lock(TIME_SERVER)?;
    let folder = cache::path(TIME_SERVER)?;
    let pip = folder.join("bin/pip");
    if !pip.exists() {
        eprintln!("Installing {TIME_SERVER} into {}.", folder.display());
        process::run(Command::new("python3").args(["-m", "venv"]).arg(&folder))
            .context("the MCP check needs Python 3.11 or later with venv (Debian: python3-venv)")?;
    }
    let pins = process::root().join("xtask/interop/mcp/requirements.txt");
    let install =
        ["install", "--quiet", "--disable-pip-version-check", TIME_SERVER, "--constraint"];
    process::run(Command::new(pip).args(install).arg(pins))?;
    Ok(folder.join("bin").join(TIME_SERVER))
}
