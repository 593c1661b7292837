//! `cargo xtask browser`: the `server` example's page in headless Chromium.

use anyhow::{Context, Result};

use crate::process::{self, cargo};

/// The same selection as `cargo xtask test`, so that the two share what they compile.
const SELECTION: &str = "--workspace --all-features";

pub(crate) fn run() -> Result<()> {
    which::which("chromedriver").context(
        "chromedriver is not on PATH; install it and Chromium (on Debian: chromium-driver)",
    )?;
    process::run(&mut cargo(&format!(
        "test {SELECTION} --test browser -- --include-ignored --show-output"
    )))
}
