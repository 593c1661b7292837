//! The official clients of the AI SDK (6 and 7), AG-UI and the Agent Client Protocol against the
//! examples, and the docs' React page in Chromium. The checks are in `xtask/interop/ui`.

use std::{env, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use super::Peers;
use crate::process::{self, cargo};

pub(super) fn run() -> Result<()> {
    let peers = Peers::install("ui")?;
    let mut node = test(&peers, &["ai-sdk.test.mjs", "ag-ui.test.mjs"])?;
    process::run(node.env("AGENTKIT_SERVER", example("server")?))
}

pub(super) fn run_react() -> Result<()> {
    let browser = env::var_os("AGENTKIT_TEST_CHROMIUM").unwrap_or_else(|| "chromium".into());
    let browser = which::which(browser)
        .context("install Chromium, or name its binary in AGENTKIT_TEST_CHROMIUM")?;
    let peers = Peers::install("ui")?;
    let mut node = test(&peers, &["react.test.mjs"])?;
    node.env("AGENTKIT_PAGE_DOC", process::root().join("docs/front-ends.md"));
    process::run(node.env("AGENTKIT_CHROMIUM", browser).env("AGENTKIT_SERVER", example("server")?))
}

pub(super) fn run_acp() -> Result<()> {
    let peers = Peers::install("ui")?;
    process::run(test(&peers, &["acp.test.mjs"])?.env("AGENTKIT_CHAT", example("chat")?))
}

/// The files are named, so that a missing one fails the run.
fn test(peers: &Peers, files: &[&str]) -> Result<Command> {
    let mut node = peers.command("node")?;
    node.args(["--test", "--test-reporter=spec", "--test-timeout=600000"]).args(files);
    Ok(node)
}

/// Builds an example with the same selection as `cargo xtask test`, so that the two share what they
/// compile, and returns its path.
fn example(name: &str) -> Result<PathBuf> {
    process::run(&mut cargo(&format!("build --workspace --all-features --example {name}")))?;
    let metadata = process::metadata(&process::root())?;
    let target = metadata["target_directory"].as_str().context("cargo names no target folder")?;
    Ok(PathBuf::from(target).join("debug/examples").join(name))
}

/// ESLint on the example's page, with the browser's globals in place of Node's.
pub(super) fn lint_page() -> Result<()> {
    let peers = Peers::install("lint")?;
    let mut eslint = peers.command(peers.folder.join("node_modules/.bin/eslint"))?;
    eslint.args(["--max-warnings", "0", "--config"]).arg(peers.folder.join("page.config.mjs"));
    process::run(eslint.current_dir(process::root().join("examples/server/page")))
}
