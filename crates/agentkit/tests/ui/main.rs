//! The protocols for front ends, without a client. `cargo xtask interop ui` runs the official ones.
#![cfg(all(feature = "ag-ui", feature = "ai-sdk", feature = "schemars", feature = "testing"))]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

mod ag_ui;
mod ai_sdk;
mod citations;
mod client;
mod inbox;
mod jobs;
mod large;
mod refunds;
#[cfg(feature = "axum")]
mod routes;
mod secrets;
mod verdicts;

use agentkit::{Agent, AgentBuilder, Value, testing::ScriptedProvider, ui::Sse};
use futures::StreamExt;

fn agent(model: &ScriptedProvider) -> AgentBuilder {
    Agent::builder().provider(model.clone())
}

/// The JSON events of a whole stream.
async fn events(stream: Sse) -> Vec<Value> {
    let body: String = stream.map(Result::unwrap).collect().await;
    let data = body.lines().filter_map(|line| line.strip_prefix("data: "));
    data.filter(|data| *data != "[DONE]").map(|data| serde_json::from_str(data).unwrap()).collect()
}

fn of_type<'a>(events: &'a [Value], kind: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["type"] == kind).collect()
}
