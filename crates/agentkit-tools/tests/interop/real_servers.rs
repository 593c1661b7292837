//! The five reference servers, from one config file, in an agent's turn on the strict mock.

use std::{fs, path::Path, process::Command, time::Duration};

use agentkit_core::{Agent, BlockKind, Environment, Event, json};
use agentkit_mock::{Mock, Reply};
use agentkit_tools::{Mcp, McpServer, McpState};

use crate::{assert_has, blocks, call};

pub async fn check(peers: &Path) {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path().canonicalize().unwrap();
    assert!(Command::new("git").args(["init", "--quiet"]).arg(&folder).status().unwrap().success());
    let node = |name: &str| peers.join("node_modules/.bin").join(name);
    let python = |name: &str| peers.join("venv/bin").join(name);
    let config = json!({"mcpServers": {
        "everything": {"command": node("mcp-server-everything"), "args": ["stdio"]},
        "files": {"command": node("mcp-server-filesystem"), "args": ["${workspaceFolder}"]},
        "memory": {"command": node("mcp-server-memory"),
                   "env": {"MEMORY_FILE_PATH": "${workspaceFolder}/memory.jsonl"}},
        "git": {"command": python("mcp-server-git"), "args": ["--repository", folder]},
        "time": {"command": python("mcp-server-time"), "args": ["--local-timezone", "UTC"]},
    }});
    fs::write(folder.join(".mcp.json"), config.to_string()).unwrap();
    let servers = McpServer::load(folder.join(".mcp.json")).unwrap().into_iter();
    let mcp = Mcp::new(servers.map(|server| server.start_timeout(Duration::from_secs(120))));
    for (status, expected) in mcp.start().await.iter().zip([13, 14, 9, 12, 2]) {
        assert_eq!(status.state, McpState::Connected, "{}", status.name);
        let is_ours = |name: &&String| {
            name.ends_with("__list_resources") || name.ends_with("__read_resource")
        };
        assert_eq!(
            status.tools.iter().filter(|name| !is_ours(name)).count(),
            expected,
            "{status:?}"
        );
    }

    let note = folder.join("note.txt");
    let entity = json!({"name": "Oslo", "entityType": "city", "observations": ["cold"]});
    let noon = json!({"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"});
    let calls = [
        ("everything__get-sum", json!({"a": 2, "b": 3}), "5"),
        ("everything__get-tiny-image", json!({}), "image"),
        (
            "everything__trigger-long-running-operation",
            json!({"duration": 1, "steps": 2}),
            "completed",
        ),
        ("everything__list_resources", json!({}), "demo://"),
        (
            "everything__read_resource",
            json!({"uri": "demo://resource/dynamic/text/1"}),
            "Resource 1",
        ),
        ("files__write_file", json!({"path": note, "content": "héllo"}), "note.txt"),
        ("files__read_text_file", json!({"path": note}), "héllo"),
        ("memory__create_entities", json!({"entities": [entity]}), "Oslo"),
        ("memory__read_graph", json!({}), "cold"),
        ("git__git_status", json!({"repo_path": folder}), "note.txt"),
        ("time__convert_time", noon, "T21:00"),
    ];
    let replies = calls
        .iter()
        .map(|(name, input, _)| Reply::new().call(&format!("mcp__{name}"), input.clone()));
    let mock = Mock::script(replies.chain([Reply::new().text("Done.")]));
    let environment =
        Environment::new().with("AGENTKIT_BASE_URL", mock.url()).with("AGENTKIT_API_KEY", "dummy");
    let provider = agentkit_claude::Claude::builder().environment(environment).build().unwrap();
    let mut events =
        Agent::builder().provider(provider).hook(mcp.clone()).build().unwrap().stream("Go");
    let (mut expected, mut progress) = (calls.iter(), String::new());
    while let Some(event) = events.next().await {
        match event.unwrap() {
            Event::ToolProgress { text, .. } => progress += &text,
            Event::ToolResult { tool_result, .. } => {
                assert!(!tool_result.is_error, "{tool_result:?}");
                assert_has(&tool_result.text(), expected.next().unwrap().2);
            }
            _ => {}
        }
    }
    assert_eq!((expected.len(), &*progress), (0, "1/2\n2/2\n"));
    mock.assert_valid();
    let image = blocks(&mcp, "mcp__everything__get-tiny-image", json!({})).await.unwrap();
    assert!(image.iter().any(|block| matches!(block.kind, BlockKind::Image { .. })));
    let refused = call(&mcp, "mcp__time__get_current_time", json!({"timezone": "Nowhere"})).await;
    assert_has(&refused.unwrap_err(), "Nowhere");
    mcp.close().await;
    println!("ok   five real servers: 50 tools, {} calls in one turn", calls.len());
}
