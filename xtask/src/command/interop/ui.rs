//! The official clients of the AI SDK (6 and 7) and of AG-UI against the `server` example.
//! The checks are in `xtask/interop/ui`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Peers;
use crate::process::{self, cargo};

/// The same selection as `cargo xtask test`, so that the two share what they compile.
const BUILD: &str = "build --workspace --all-features --example server";
/// They are named, so that a missing one fails the run.
const TESTS: [&str; 2] = ["ai-sdk.test.mjs", "ag-ui.test.mjs"];

pub(super) fn run() -> Result<()> {
    let peers = Peers::install("ui")?;
    process::run(&mut cargo(BUILD))?;
    let metadata = process::metadata(&process::root())?;
    let target = metadata["target_directory"].as_str().context("cargo names no target folder")?;
    let server = PathBuf::from(target).join("debug/examples/server");

    let mut node = peers.command("node")?;
    node.args(["--test", "--test-reporter=spec", "--test-timeout=600000"]).args(TESTS);
    process::run(node.env("AGENTKIT_SERVER", server))
}

/// ESLint on the example's page, with the browser's globals in place of Node's.
pub(super) fn lint_page() -> Result<()> {
    let peers = Peers::install("lint")?;
    let mut eslint = peers.command(peers.folder.join("node_modules/.bin/eslint"))?;
    eslint.args(["--max-warnings", "0", "--config"]).arg(peers.folder.join("page.config.mjs"));
    process::run(eslint.current_dir(process::root().join("examples/server/page")))
}
