//! `cargo xtask demo`: a real model answers a question about a real file, through a tool.

use anyhow::Result;

use crate::hosted::Hosted;
use crate::local_model::{self, Server};
use crate::process::{self, cargo};

/// The file is small, because the local model reads only a few tokens a second.
const QUESTION: &str = "Read the file LICENSE and tell me the name of the license.";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Use the local model even if a key or a base URL is configured (--gguf and --ollama imply this)
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    model: local_model::Options,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut chat = cargo("run --quiet --example chat -- --root . --tools Read");
    // Piped input would join the question, and chat would wait for its end.
    chat.arg(QUESTION).stdin(std::process::Stdio::null());
    process::run(&mut cargo("build --example chat"))?;
    if !options.local && !options.model.ollama && options.model.gguf.is_none() {
        if let Some(hosted) = Hosted::detect()? {
            // This clone's code is running already, and its `.env` is the user's own.
            return hosted.run(chat.arg("--trust-project"));
        }
        eprintln!("No API key or base URL is configured, so the demo runs a local model.");
    }
    let mut server = Server::start(&options.model, 0)?;
    eprintln!("On a small CPU the answer can take a minute or two.");
    server.run("openai-chat", &mut chat)
}
