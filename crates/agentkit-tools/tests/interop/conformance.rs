//! What the official suite's scenarios expect a client to do.

use std::env;

use agentkit_core::{Value, json};
use agentkit_tools::{ElicitationAnswer, McpServer};

use crate::{call, connect, scenario, tool};

pub async fn play(url: &str) {
    let is_modern = env::var("MCP_CONFORMANCE_PROTOCOL_VERSION").unwrap().as_str() >= "2026-07-28";
    let values = if is_modern { json!({"confirmed": true}) } else { json!({}) };
    let answer = move |_| std::future::ready(ElicitationAnswer::Accept(values.clone()));
    let mcp = connect(McpServer::http("s", url).on_elicitation(answer)).await;
    let named = |name: &str| format!("mcp__s__{name}");
    let with_each_tool = |input: Value| {
        let tools = mcp.status().remove(0).tools.into_iter();
        let own = tools
            .filter(|name| *name != named("list_resources") && *name != named("read_resource"));
        own.map(|name| (name, input.clone())).collect()
    };
    let calls: Vec<(String, Value)> = match scenario().as_str() {
        "initialize" | "request-metadata" | "json-schema-ref-no-deref" => Vec::new(),
        "tools_call" => vec![(named("add_numbers"), json!({"a": 2, "b": 3}))],
        "http-custom-headers" => {
            let context: Value = env::var("MCP_CONFORMANCE_CONTEXT").unwrap().parse().unwrap();
            let wanted = context["toolCalls"].as_array().unwrap().iter();
            wanted.map(|c| (named(c["name"].as_str().unwrap()), c["arguments"].clone())).collect()
        }
        "json-schema-2020-12-preservation" => {
            let offered = tool(&mcp, &named("json_schema_2020_12_tool")).definition().input_schema;
            vec![(named("json_schema_echo"), json!({"schema": unnested(&offered)}))]
        }
        "http-invalid-tool-headers" => with_each_tool(json!({"region": "north"})),
        _ => with_each_tool(json!({})),
    };
    for (name, input) in calls {
        call(&mcp, &name, input).await.unwrap();
    }
    mcp.close().await;
}

/// The suite's schema has `allOf` at its root, so a model is offered it one level down. Lifting it
/// back shows whether any keyword was lost on the way.
fn unnested(offered: &Value) -> Value {
    let mut schema = offered["properties"]["input"].clone();
    for keyword in ["$schema", "$defs"] {
        schema[keyword] = offered[keyword].clone();
    }
    schema
}
