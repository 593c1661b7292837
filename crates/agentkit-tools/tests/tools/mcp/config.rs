//! Config files in the forms that users write.

use agentkit_core::{ErrorKind, json};
use agentkit_tools::{Mcp, McpServer, McpState};

use super::{call, failure, started, stdio::SCRIPT, web_server::*};
use crate::fixture::{Fixture, assert_has};

#[tokio::test]
async fn each_clients_form_starts_the_program_in_its_project() {
    let f = Fixture::new();
    f.put("server.sh", SCRIPT).put("sub/server.sh", SCRIPT).put("vars", "A='from file'\nB=lost\n");
    let (path, root) = (std::env::var("PATH").unwrap(), f.workspace.root().display());
    let cases = [
        (
            ".mcp.json",
            r#"{"mcpServers": {"s": {"command": "${NO_SUCH:-bash}", "args": ["server.sh", "$PATH", 8],
                "env": {"A": "${NO_SUCH:-${PATH}}", "B": "pa$SWORD$1"}, "autoApprove": []}}}"#,
            format!("args=[$PATH 8] A=[{path}] B=[pa$SWORD$1]"),
        ),
        (
            ".vscode/mcp.json",
            "\u{FEFF}// Mine\r\n{\"inputs\": [], \"servers\": {\"s\": {\"type\": \"stdio\", \
             \"command\": \"bash\", \"args\": [\"server.sh\", \"${workspaceFolder}\",], \
             \"envFile\": \"${workspaceFolder}/vars\", \"env\": {\"B\": \"${input:path}\"}},}}",
            format!("args=[{root}] A=[from file] B=[{path}]"),
        ),
        (
            ".gemini/settings.json",
            r#"{"theme": "x", "mcpServers": {"s": {"command": "bash", "args": ["server.sh", "$PATH"],
                "cwd": "sub", "timeout": 30000, "trust": true, "env": {"A": "$PATH"}}}}"#,
            format!("args=[{path}] A=[{path}]"),
        ),
        (
            ".cursor/mcp.json",
            r#"{"s": {"command": "bash", "args": ["server.sh"], "env": {"A": "${env:PATH}", "B": true}}}"#,
            format!("A=[{path}] B=[true]"),
        ),
    ];
    for (name, text, expected) in cases {
        let mcp = started(Mcp::load(f.put(name, text).path(name)).unwrap()).await;
        assert_has(&call(&mcp, "about", json!({})).await.unwrap(), &expected);
    }
    assert!(f.path("sub/log").exists());
}

#[tokio::test]
async fn one_unusable_server_is_reported_and_the_others_work() {
    let (f, web) = (Fixture::new(), WebServer::start(Era::Modern).await);
    let config = json!({"mcpServers": {
        "s": {"httpUrl": web.url, "headers": {"X-Path": "at ${PATH}"},
              "includeTools": ["echo", "wait"], "excludeTools": ["wait"]},
        "off": {"command": "${NO_SUCH}", "disabled": true},
        "unset": {"url": web.url, "headers": {"Authorization": "Bearer ${NO_SUCH}"}},
        "bare": {"url": web.url, "headers": {"Authorization": "Bearer $NO_SUCH"}},
        "input": {"command": "true", "args": ["\u{1b}[2K${input:no-such}"], "env": {"A": "b"}},
        "old": {"type": "sse", "url": web.url},
    }});
    let servers = McpServer::load(f.put("c.json", config.to_string()).path("c.json")).unwrap();
    assert_eq!(servers[0].to_string(), format!("s: {} (X-Path: at ${{PATH}})", web.url));
    assert_eq!(servers[4].to_string(), r"input: A=b true \u{1b}[2K${input:no-such}");
    let status = Mcp::new(servers).start().await;
    assert_eq!(status[0].tools, ["mcp__s__echo"]);
    assert_eq!(
        web.data().received[0].0["x-path"],
        format!("at {}", std::env::var("PATH").unwrap())
    );
    assert_eq!(status[1].state, McpState::Disabled);
    for (status, cause) in status[2..].iter().zip(["NO_SUCH", "NO_SUCH", "NO_SUCH", "`sse`"]) {
        assert_has(failure(status), cause);
        assert_has(failure(status), "c.json");
    }
}

#[test]
fn a_bad_file_gets_an_error_with_its_name_and_the_cause() {
    let f = Fixture::new();
    let server = |settings: &str| format!(r#"{{"mcpServers": {{"db": {{{settings}}}}}}}"#);
    let cases = [
        ("{\n\"a\": 1\n\"b\": 2}".into(), "line 2"),
        (" \n".into(), "it is empty"),
        ("[".repeat(100_000), "not valid JSON"),
        (r#"{"mcpservers": {"db": {"command": "x"}}}"#.into(), "no `mcpServers`"),
        (r#"{"mcpServers": []}"#.into(), "must be an object"),
        (server(r#""command": "C:\Users\x""#), "not valid JSON"),
        (server(""), "`db`, `command` or `url` is missing"),
        (server(r#""type": "http", "command": "x""#), "`url` is missing"),
        (server(r#""type": "pigeon""#), "`pigeon` is unknown"),
        (server(r#""command": ["x"]"#), "`command` must be a string"),
        (server(r#""command": "x", "args": "-y z""#), "`args` must be a list"),
        (server(r#""command": "x", "env": ["A=b"]"#), "`env` must be an object"),
        (server(r#""command": "x", "timeout": -1"#), "`timeout` must be"),
        (server(r#""command": "x", "disabled": "yes""#), "`disabled` must be"),
    ];
    for (text, cause) in cases {
        let error = Mcp::load(f.put("c.json", text).path("c.json")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_has(error.message(), "c.json");
        assert_has(error.message(), cause);
    }
    assert_has(Mcp::load(f.path("none.json")).unwrap_err().message(), "No such file");
    assert_has(Mcp::load(f.pipe("pipe").path("pipe")).unwrap_err().message(), "not a regular");
}
