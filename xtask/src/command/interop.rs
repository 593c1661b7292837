//! `cargo xtask interop`: agentkit against other people's implementations of its protocols.
//!
//! A folder of `xtask/interop` has some peers' pinned versions and scripts, and a module here runs
//! them, as one [`Group`] or several.

mod mcp;
mod peers;
mod ui;

use anyhow::Result;
use clap::ValueEnum;

use self::peers::Peers;
use crate::process;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The groups to run. Default: all
    groups: Vec<Group>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Group {
    /// ESLint on the scripts of all groups, and on the `server` example's page
    Lint,
    /// The MCP client against the official conformance suite and six servers
    Mcp,
    /// The official clients of the AI SDK and AG-UI against the `server` example
    Ui,
    /// The docs' `useChat` component in Chromium against the `server` example
    React,
    /// The official clients of the Agent Client Protocol against `chat --acp`
    Acp,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let groups = if options.groups.is_empty() { Group::value_variants() } else { &options.groups };
    groups.iter().try_for_each(|group| match group {
        Group::Lint => lint().and_then(|()| ui::lint_page()),
        Group::Mcp => mcp::run(),
        Group::Ui => ui::run(),
        Group::React => ui::run_react(),
        Group::Acp => ui::run_acp(),
    })
}

fn lint() -> Result<()> {
    let peers = Peers::install("lint")?;
    let mut eslint = peers.command(peers.folder.join("node_modules/.bin/eslint"))?;
    eslint.args(["--max-warnings", "0", "--config"]).arg(peers.folder.join("eslint.config.mjs"));
    process::run(eslint.current_dir(peers::sources()))
}
