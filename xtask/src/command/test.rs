//! `cargo xtask test`: the lints and then the tests. No key or model is needed.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use anyhow::Result;

use crate::inputs::{Ignored, Inputs};
use crate::process::{self, cargo};
use crate::{hosted, postgres};

/// Workspaces of their own, with heavy dependencies. Only their format is checked here.
const SIDE_WORKSPACES: [&str; 2] = ["xtask/bench", "xtask/fuzz"];
const MIN_TEST_THREADS: usize = 4;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only the test binaries: no lint and no doc test
    #[arg(long)]
    only_tests: bool,
    /// Fail if a test lacks its input, such as PostgreSQL or the recordings
    #[arg(long)]
    all_inputs: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let programs = postgres::find_or_install();
    let inputs = Inputs::find(&programs);
    if options.all_inputs {
        inputs.require_all()?;
    }
    if !options.only_tests {
        check_sources()?;
    }
    let lacking = run_tests(&inputs, programs.ok().as_deref(), options.only_tests)?;
    eprintln!("All checks that ran have passed.");
    for (input, count) in lacking {
        eprintln!("NOT RUN: {count} test(s), for lack of {input}.");
    }
    Ok(())
}

fn check_sources() -> Result<()> {
    crate::layers::check()?;
    check_format()?;
    process::run(&mut cargo("clippy --workspace --all-targets --all-features -- -D warnings"))
}

/// Runs the ordinary tests, and then the ignored ones whose input is here. Returns how many tests
/// lack each of the other inputs.
fn run_tests(
    inputs: &Inputs,
    postgres: Option<&Path>,
    skip_docs: bool,
) -> Result<BTreeMap<String, usize>> {
    let tests = |arguments: &str| {
        let mut tests =
            cargo(&format!("test --workspace --all-features --no-fail-fast {arguments}"));
        for (name, _) in hosted::VARIABLES {
            tests.env_remove(name);
        }
        tests.envs(postgres.map(|programs| (postgres::BIN_VARIABLE, programs)));
        tests
    };
    let mut ordinary = tests(if skip_docs { "--tests" } else { "" });
    // The names of the ignored tests are read from this format.
    ordinary.args(["--", "--format=pretty", "--color=never"]);
    // Many tests wait for a timer or a process, which would leave a small machine half idle.
    if env::var_os("RUST_TEST_THREADS").is_none() {
        let cores = thread::available_parallelism()?.get();
        ordinary.env("RUST_TEST_THREADS", cores.max(MIN_TEST_THREADS).to_string());
    }
    let mut output = String::new();
    let first_run = process::run_and_read(&mut ordinary, &mut output);
    let Ignored { runnable, lacking } = inputs.sort_ignored(&output)?;
    if !runnable.is_empty() {
        process::run(tests("--tests -- --ignored --exact").args(runnable))?;
    }
    first_run.map(|()| lacking)
}

fn check_format() -> Result<()> {
    process::run(&mut cargo("fmt --all --check"))?;
    for folder in SIDE_WORKSPACES {
        let manifest = format!("{folder}/Cargo.toml");
        if process::root().join(&manifest).exists() {
            process::run(&mut cargo(&format!("fmt --all --check --manifest-path {manifest}")))?;
        }
    }
    let mut rustfmt = Command::new("rustfmt");
    rustfmt.args(["--check", "--edition", "2024"]);
    for program in fs::read_dir(process::root().join("xtask/outside"))? {
        rustfmt.arg(program?.path());
    }
    process::run(&mut rustfmt)
}
