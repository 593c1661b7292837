//! The MCP client, against real processes and HTTP on loopback.
#![cfg(feature = "mcp")]

mod answers;
#[cfg(feature = "mcp-oauth")]
mod authority;
mod config;
mod http;
mod results;
mod schemas;
#[cfg(feature = "mcp-oauth")]
mod sign_in;
mod stdio;
mod web_server;

use std::sync::Arc;

use agentkit_core::{Tool, Value};
use agentkit_tools::{Mcp, McpState, McpStatus};

use crate::fixture;

fn tool(mcp: &Mcp, name: &str) -> Arc<dyn Tool> {
    let found = mcp.tools().into_iter().find(|tool| tool.definition().name == name);
    found.unwrap_or_else(|| panic!("no {name} in {mcp:?}"))
}

/// Calls a tool of the server `s`.
async fn call(mcp: &Mcp, name: &str, input: Value) -> Result<String, String> {
    fixture::call(&tool(mcp, &format!("mcp__s__{name}")), input).await
}

async fn started(mcp: Mcp) -> Mcp {
    assert_eq!(mcp.start().await[0].state, McpState::Connected);
    mcp
}

#[track_caller]
fn failure(status: &McpStatus) -> &str {
    let McpState::Failed(reason) = &status.state else { panic!("{status:?}") };
    reason
}
