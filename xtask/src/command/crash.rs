//! `cargo xtask crash`: the store's SIGKILL tests, with many more kills than the default suite has.

use anyhow::Result;

use crate::{postgres, process};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many processes to kill at random moments on each database
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Chooses the moments of the kills
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut tests = process::cargo("test --workspace --all-features --test store");
    tests.args(["--", "crash::", "--include-ignored", "--show-output"]);
    tests.env("AGENTKIT_CRASH_RUNS", options.runs.to_string());
    // With a seed, the tests that kill at chosen writes take every write of their turn or job.
    tests.env("AGENTKIT_CRASH_SEED", options.seed.to_string());
    match postgres::find_or_install() {
        Ok(programs) => {
            tests.env(postgres::BIN_VARIABLE, programs);
        }
        Err(_) if std::env::var_os(postgres::URL_VARIABLE).is_some_and(|url| !url.is_empty()) => {}
        Err(error) => return Err(error.context("PostgreSQL is missing and could not be installed")),
    }
    process::run(&mut tests)
}
