//! `cargo xtask browser`: the `server` example's page in headless Chromium.

use anyhow::{Context, Result};

use crate::process::{self, cargo};

/// The same selection as `cargo xtask test`, so that the two share what they compile.
const SELECTION: &str = "--workspace --all-features";

pub(crate) fn run() -> Result<()> {
    which::which("chromedriver").context(
        "chromedriver is not on PATH; install it and Chromium (on Debian: chromium-driver)",
    )?;
    // `--all-targets` leaves out a test that does not run by default.
    process::run(&mut cargo(&format!("clippy {SELECTION} --test browser -- -D warnings")))?;
    process::run(&mut cargo(&format!(
        "test {SELECTION} --test browser -- --include-ignored --show-output"
    )))
}
