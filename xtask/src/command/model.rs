//! `cargo xtask model`: serve the local model until Ctrl-C.

use anyhow::Result;

use crate::local_model::{self, BACKENDS, Server};
use crate::process;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The loopback port; 0 takes any free one
    #[arg(long, default_value_t = 0)]
    port: u16,
    #[command(flatten)]
    model: local_model::Options,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut server = Server::start(&options.model, options.port)?;
    eprintln!("Ready. To use it from another shell:\n");
    for (name, value) in server.variables("openai-chat") {
        println!("export {name}='{}'", value.replace('\'', r"'\''"));
    }
    eprintln!("\nThe backend may be any of {}.", BACKENDS.join(", "));
    eprintln!("The server's log is {}. Ctrl-C stops it.", server.log().display());
    process::wait_for(|| server.require_alive().map(|()| None))
}
