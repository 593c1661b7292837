//! `cargo xtask bench`: build the workspace in `xtask/bench` and hand over to its runner.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::postgres;
use crate::process::{self, cargo};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// For the runner: --list, --json, --only WORKLOAD,.., --clients CLIENT,.., --runs N, --svg FILE
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let workspace = process::root().join("xtask/bench");
    process::run(cargo("build --release --workspace").current_dir(&workspace))?;

    // Not `cargo run`: one package alone resolves other features, and would be built again.
    let metadata = process::metadata(&workspace)?;
    let target = metadata["target_directory"].as_str().context("cargo names no target folder")?;
    let mut runner = Command::new(Path::new(target).join("release/runner"));
    runner.args(&options.arguments).env("AGENTKIT_REPOSITORY", process::root());
    runner.envs(postgres::find().map(|programs| (postgres::BIN_VARIABLE, programs)));
    process::run(&mut runner)
}
