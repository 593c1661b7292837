//! The MCP client against the official conformance suite, five real servers and an awkward one.
//! The checks are in `crates/agentkit-tools/tests/interop`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Peers;
use crate::process::{self, cargo};

/// The same selection as `cargo xtask test`, so that the two share what they compile.
const BUILD: &str = "build --workspace --all-features --example mcp-interop";

pub(super) fn run() -> Result<()> {
    let peers = Peers::install("mcp")?;
    process::run(&mut cargo(BUILD))?;
    let metadata = process::metadata(&process::root())?;
    let target = metadata["target_directory"].as_str().context("cargo names no target folder")?;
    let client = PathBuf::from(target).join("debug/examples/mcp-interop");

    // The suite gives its command to a shell, so the path goes through a variable.
    let mut suite = peers.command("node")?;
    suite.args(["conformance.mjs", "\"$MCP_CLIENT\" conformance"]).env("MCP_CLIENT", &client);
    process::run(&mut suite)?;
    process::run(peers.command(&client)?.arg("servers").arg(&peers.folder))
}
