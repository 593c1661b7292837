//! The MCP client that `cargo xtask interop` runs against other people's servers. It uses only the
//! public API, and a failed check is a panic.
//!
//! - `mcp-interop conformance URL` plays the scenario that the official suite names.
//! - `mcp-interop servers FOLDER` tries the servers that are installed in that folder.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod awkward;
mod conformance;
mod real_servers;
mod sign_in;

use std::{path::Path, sync::Arc};

use agentkit_core::{Block, Tool, ToolContext, Value};
use agentkit_tools::{Mcp, McpServer, McpState};

#[tokio::main]
async fn main() {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [mode, url] if mode == "conformance" && scenario().starts_with("auth/") => {
            sign_in::play(url).await;
        }
        [mode, url] if mode == "conformance" => conformance::play(url).await,
        [mode, folder] if mode == "servers" => {
            real_servers::check(Path::new(folder)).await;
            awkward::check(Path::new(folder)).await;
        }
        _ => panic!("usage: mcp-interop conformance URL | servers FOLDER"),
    }
}

fn scenario() -> String {
    std::env::var("MCP_CONFORMANCE_SCENARIO").unwrap()
}

async fn connect(server: McpServer) -> Mcp {
    // A cold Python or Node program can be slow on a busy machine.
    let mcp = Mcp::new([server.start_timeout(std::time::Duration::from_secs(120))]);
    assert_eq!(mcp.start().await[0].state, McpState::Connected);
    mcp
}

fn tool(mcp: &Mcp, name: &str) -> Arc<dyn Tool> {
    let found = mcp.tools().into_iter().find(|tool| tool.definition().name == name);
    found.unwrap_or_else(|| panic!("no {name} in {mcp:?}"))
}

async fn blocks(mcp: &Mcp, name: &str, input: Value) -> Result<Vec<Block>, String> {
    let output = tool(mcp, name).call(input, ToolContext::default()).await;
    output.map(|output| output.content).map_err(|error| error.to_string())
}

async fn call(mcp: &Mcp, name: &str, input: Value) -> Result<String, String> {
    Ok(blocks(mcp, name, input).await?.iter().filter_map(Block::as_text).collect())
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
