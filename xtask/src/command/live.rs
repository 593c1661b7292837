//! `cargo xtask live`: the `live` example on a real model. Its exit status is the result.

use anyhow::{Context, Result, ensure};

use crate::hosted::Hosted;
use crate::local_model::{self, BACKENDS, Server};
use crate::process::{self, Interrupted, cargo};

const BUILD: &str = "build --example live";
const RUN: &str = "run --quiet --example live";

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
    process::run(&mut cargo(BUILD))?;
    hosted.run(&mut cargo(RUN))
}

fn run_local(model: &local_model::Options) -> Result<()> {
    process::run(&mut cargo(BUILD))?;
    let mut server = Server::start(model, 0)?;
    let mut failed = Vec::new();
    for backend in BACKENDS {
        match server.run(backend, &mut cargo(RUN)) {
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
