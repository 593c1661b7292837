//! `cargo xtask fuzz`: run the targets of `xtask/fuzz` under cargo-fuzz, one after another.

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::process::{self, cargo};

const TARGETS: [&str; 3] = ["claude", "openai", "openai-chat"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The decoders to fuzz
    #[arg(value_parser = TARGETS, default_values = TARGETS)]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    which::which("cargo-fuzz")
        .context("cargo-fuzz is missing; run `cargo install --locked cargo-fuzz`")?;
    let folder = process::root().join("xtask/fuzz");
    for target in &options.targets {
        let corpus = folder.join("corpus").join(target);
        fs::create_dir_all(&corpus)?;
        if let Some(recordings) = env::var_os("AGENTKIT_STREAMS") {
            add_recordings(&Path::new(&recordings).join(target), &corpus)
                .context("cannot read the recordings in AGENTKIT_STREAMS")?;
        }
        // Sanitizers need a nightly compiler, and the decoders have no unsafe code to check.
        let mut fuzz = cargo("fuzz run --fuzz-dir xtask/fuzz --sanitizer none");
        fuzz.arg(target).arg(corpus).arg(folder.join("seeds").join(target));
        fuzz.args(["--", "-max_len=8192", "-timeout=30", "-print_final_stats=1"]);
        process::run(fuzz.arg(format!("-max_total_time={}", options.seconds)))?;
    }
    Ok(())
}

/// Copies each recorded stream into the corpus, which git ignores.
fn add_recordings(cases: &Path, corpus: &Path) -> Result<()> {
    for case in fs::read_dir(cases)? {
        let case = case?;
        fs::write(corpus.join(case.file_name()), fs::read(case.path().join("response.sse"))?)?;
    }
    Ok(())
}
