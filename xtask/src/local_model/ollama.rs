//! Running the local model on Ollama, apart from any Ollama that the user already runs.

use std::fs;
use std::num::NonZeroU16;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::install;
use crate::conda::Package;
use crate::{cache, process};

const PACKAGE: Package = Package {
    name: "ollama",
    spec: if cfg!(target_os = "macos") { "ollama" } else { "ollama=*=cpu*" },
    megabytes: 20,
};

pub(super) fn program() -> Result<PathBuf> {
    which::which("ollama").or_else(|_| {
        let programs =
            PACKAGE.install().context("ollama is not on PATH and could not be installed");
        Ok(programs?.join("ollama"))
    })
}

/// An `ollama` command for the server on `port`. Its models and keys stay in agentkit's cache.
pub(super) fn command(program: &Path, port: u16) -> Result<Command> {
    let home = cache::path("ollama-home")?;
    fs::create_dir_all(&home).with_context(|| format!("cannot create {}", home.display()))?;
    let mut command = Command::new(program);
    command.env("OLLAMA_MODELS", home.join("models")).env("HOME", home);
    command.env("OLLAMA_HOST", format!("127.0.0.1:{port}")).env("NO_PROXY", "127.0.0.1");
    command.env("OLLAMA_NO_CLOUD", "1").env("OLLAMA_CONTEXT_LENGTH", super::CONTEXT_TOKENS);
    Ok(command)
}

/// Imports `gguf` into the running server as `model`. `ollama` comes from [`command`].
pub(super) fn import(
    mut ollama: Command,
    model: &str,
    gguf: &Path,
    is_default_model: bool,
    threads: Option<NonZeroU16>,
) -> Result<()> {
    let mut text =
        format!("FROM \"{}\"\nPARAMETER temperature 0\n", path::absolute(gguf)?.display());
    if let Some(threads) = threads {
        text += &format!("PARAMETER num_thread {threads}\n");
    }
    if is_default_model {
        text += &fs::read_to_string(install::asset("Modelfile"))?;
    }
    let modelfile = tempfile::NamedTempFile::new()?;
    fs::write(&modelfile, text)?;
    ollama.args(["create", model, "--file"]).arg(modelfile.path());
    process::run(ollama.stdout(std::io::stderr()))
}
