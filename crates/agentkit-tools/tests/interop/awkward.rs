//! A server on the official Python SDK that does what real servers do to their clients.

use std::{net::TcpListener, path::Path, process::Stdio, time::Duration};

use agentkit_core::{
    Agent, BlockKind, Event, json,
    testing::{ScriptedProvider, ScriptedReply},
};
use agentkit_tools::{Mcp, McpServer};
use tokio::{
    net::TcpStream,
    process::{Child, Command},
    time::{sleep, timeout},
};

use crate::{assert_has, blocks, call, connect};

const PATIENCE: Duration = Duration::from_secs(120);

pub async fn check(peers: &Path) {
    let (python, script) = (peers.join("venv/bin/python"), peers.join("awkward_server.py"));
    let script = script.to_str().unwrap();

    // The delay outlasts the wait for the answer to the first probe.
    let args = [script, "--banner", "--start-delay", "11"];
    let mcp = connect(McpServer::stdio("s", &python, args).env("GIVEN", "1")).await;
    for (name, expected) in [("GIVEN", "true"), ("PATH", "true"), ("CARGO", "false")] {
        assert_eq!(call(&mcp, "mcp__s__has_env", json!({"name": name})).await.unwrap(), expected);
    }
    check_tools(&mcp).await;
    let crashed = call(&mcp, "mcp__s__crash", json!({})).await.unwrap_err();
    assert_has(&crashed, "exit status: 3");
    assert_has(&crashed, "crashing on purpose");
    assert_eq!(call(&mcp, "mcp__s__files_read", json!({})).await.unwrap(), "files_read");
    mcp.close().await;
    println!("ok   the awkward server on stdio, with a banner and a slow start");

    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut server = serve(&python, script, port).await;
    let mcp = connect(McpServer::http("s", format!("http://127.0.0.1:{port}/mcp"))).await;
    check_tools(&mcp).await;
    assert_has(&call(&mcp, "mcp__s__crash", json!({})).await.unwrap_err(), "may have run");
    server.wait().await.unwrap();
    assert_has(&call(&mcp, "mcp__s__nothing", json!({})).await.unwrap_err(), "did not run");
    let _server = serve(&python, script, port).await;
    assert_eq!(call(&mcp, "mcp__s__files_read", json!({})).await.unwrap(), "files_read");
    mcp.close().await;
    println!("ok   the awkward server on HTTP, with a restart");
}

async fn serve(python: &Path, script: &str, port: u16) -> Child {
    let mut command = Command::new(python);
    command.args([script, "--http", &port.to_string()]).kill_on_drop(true);
    let server = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let listening = async {
        while TcpStream::connect(("127.0.0.1", port)).await.is_err() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(PATIENCE, listening).await.expect("the server does not listen");
    server
}

async fn check_tools(mcp: &Mcp) {
    let definitions: Vec<_> = mcp.tools().iter().map(|tool| tool.definition()).collect();
    assert_eq!(definitions.len(), 19 + 2);
    assert!(definitions.iter().all(|tool| !tool.read_only));
    let mut own_names = std::collections::BTreeSet::new();
    for tool in definitions.iter().filter(|tool| tool.description.contains("its own name")) {
        own_names.insert(call(mcp, &tool.name, json!({})).await.unwrap());
    }
    assert_eq!(own_names.len(), 6);

    let tree = json!({"tree": {"label": "a", "children": [{"label": "b"}]}});
    let cases = [
        ("count_nodes", tree, r#"{"nodes":2}"#),
        ("structured_only", json!({}), r#"{"answer":42}"#),
        ("nothing", json!({}), "[The tool gave no output.]"),
        ("noise", json!({}), "quiet now"),
    ];
    for (name, input, expected) in cases {
        assert_eq!(call(mcp, &format!("mcp__s__{name}"), input).await.unwrap(), expected);
    }
    assert_has(&call(mcp, "mcp__s__fail", json!({})).await.unwrap_err(), "the disk is full");
    let big = call(mcp, "mcp__s__big", json!({})).await.unwrap();
    assert!(big.len() <= 40_000 && big.contains("[Cut: "));
    let too_big = call(mcp, "mcp__s__big", json!({"size": 20_000_000})).await;
    let too_big = too_big.unwrap_err();
    assert!(too_big.contains("16 MiB") || too_big.contains("16777216 bytes"), "{too_big}");
    for name in ["mcp__s__image", "mcp__s__mixed"] {
        let content = blocks(mcp, name, json!({})).await.unwrap();
        assert_eq!(content.iter().filter(|b| matches!(b.kind, BlockKind::Image { .. })).count(), 1);
    }
    let mixed = call(mcp, "mcp__s__mixed", json!({})).await.unwrap();
    for part in ["image/svg+xml", "audio/wav", "memo://link", "embedded text"] {
        assert_has(&mixed, part);
    }

    let provider = ScriptedProvider::new([
        ScriptedReply::tool_call("mcp__s__grow", json!({})),
        ScriptedReply::tool_call("mcp__s__grown", json!({})),
        ScriptedReply::tool_call("mcp__s__slow", json!({"steps": 1000})),
    ]);
    let agent = Agent::builder().provider(provider).hook(mcp.clone()).build().unwrap();
    let mut events = agent.stream("Go");
    loop {
        match events.next().await.unwrap().unwrap() {
            Event::ToolResult { tool_result, .. } => {
                assert!(!tool_result.is_error, "{tool_result:?}")
            }
            Event::ToolProgress { text, .. } => break assert_eq!(text, "step 1 (1/1000)\n"),
            _ => {}
        }
    }
    drop(events);
    let cancelled = async {
        while !call(mcp, "mcp__s__slow_counts", json!({}))
            .await
            .unwrap()
            .contains("\"cancelled\":1")
        {
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(PATIENCE, cancelled).await.expect("the cancellation did not arrive");
}
