//! What the benchmarks on PostgreSQL share: a server, an agent, and workers in processes of their own.

#[path = "../../../../crates/agentkit-store/tests/support/postgres.rs"]
#[allow(clippy::expect_used, clippy::unwrap_used, reason = "it is shared with tests")]
pub mod postgres_server;
#[path = "../../../../crates/agentkit-store/tests/store/relay.rs"]
#[allow(clippy::unwrap_used, reason = "it is shared with tests")]
pub mod relay;
pub mod replica;

use agentkit::{Agent, AgentBuilder, Block, Message, Role, SessionManager, ToolUse};
use anyhow::Result;

pub const TOOL: &str = "act";

/// An agent on the store at `url`, with default settings.
pub async fn builder(url: &str) -> Result<AgentBuilder> {
    let sessions = SessionManager::new(agentkit_store::open(url).await?);
    Ok(Agent::builder().id("bench").session_manager(sessions))
}

/// A reply that calls [`TOOL`].
pub fn tool_call(step: usize) -> Message {
    let call = ToolUse::new(format!("call_{step}"), TOOL, r#"{"n":1}"#);
    Message::new(Role::Assistant, [Block::tool_use(call)])
}

pub fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
