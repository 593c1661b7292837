//! Getting llama.cpp and the default model.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow};

use crate::conda::Package;
use crate::{cache, process};

/// The smallest of its family that calls tools.
const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";
const FILE: &str = "smollm2-1.7b-q8.gguf";

const LLAMA_CPP: Package = Package {
    name: "llama.cpp",
    // Left to choose, the installer may take a CUDA build, which is gigabytes.
    spec: if cfg!(target_os = "macos") { "llama.cpp" } else { "llama.cpp=*=cpu*" },
    megabytes: 200,
};

const WAYS_ON: &str = "Do one of these, then run the command again:
  - install llama.cpp: `brew install llama.cpp`, or unpack a build from
    https://github.com/ggml-org/llama.cpp/releases and put its llama-server on PATH
  - install micromamba, mamba or conda, and this command installs llama.cpp with it
  - for `demo` and `live --hosted`, set ANTHROPIC_API_KEY or OPENAI_API_KEY, or put it in .env";

/// A file of `xtask/local-model`.
pub(super) fn asset(name: &str) -> PathBuf {
    process::root().join("xtask/local-model").join(name)
}

pub(super) fn llama_server() -> Result<PathBuf> {
    which::which("llama-server").or_else(|_| match LLAMA_CPP.install() {
        Ok(programs) => Ok(programs.join("llama-server")),
        Err(error) => Err(anyhow!(
            "llama-server is not on PATH and could not be installed: {error:#}.\n{WAYS_ON}"
        )),
    })
}

/// The default model's GGUF file, made from the publisher's weights on first use.
pub(super) fn default_model() -> Result<PathBuf> {
    let _lock = cache::lock(FILE)?;
    let gguf = cache::path(FILE)?;
    if gguf.exists() {
        return Ok(gguf);
    }
    eprintln!(
        "Downloading {REPOSITORY} from Hugging Face (3.4 GB), and Python packages to convert it \
         (about 30 MB).\nThe 1.8 GB result is kept as {}.\nTo use a model that you already have, \
         press Ctrl-C and pass --gguf FILE.",
        gguf.display()
    );
    // Kept after a failure, so that the next try need not fetch finished files again.
    let scratch = gguf.with_extension("download");
    let python = converter_environment(&scratch.join("python")).context(
        "converting the model needs Python 3.10 or later with venv and pip (Debian: python3-venv); \
         install them, or pass --gguf FILE",
    )?;
    process::run(
        Command::new(python).arg(asset("model.py")).arg(REPOSITORY).args([&scratch, &gguf]),
    )
    .context("could not prepare the model; check the network and that 5.5 GB of disk are free")?;
    fs::remove_dir_all(&scratch).with_context(|| format!("cannot remove {}", scratch.display()))?;
    Ok(gguf)
}

/// Makes a virtual environment for `model.py` and returns its interpreter.
fn converter_environment(folder: &Path) -> Result<PathBuf> {
    process::run(Command::new("python3").args(["-m", "venv"]).arg(folder))?;
    let python = folder.join("bin/python");
    process::run(
        Command::new(&python)
            .args(["-m", "pip", "install", "--quiet", "--requirement"])
            .arg(asset("requirements.txt")),
    )?;
    Ok(python)
}
