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
    let cases = [
        ("{\n\"a\": 1\n\"b\": 2}".into(), "line 2"),
        (" \n".into(), "it is empty"),
        ("[".repeat(100_000), "not valid JSON"),
        (r#"{"mcpservers": {"db": {"command": "x"}}}"#.into(), "no `mcpServers`"),
        (r#"{"mcpServers": []}"#.into(), "must be an object"),
        (r#"{"mcpServers": {"db": {"command": "C:\Users\x"}}}"#.into(), "not valid JSON"),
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

#[tokio::test]
async fn a_malformed_entry_fails_alone() {
    let (f, web) = (Fixture::new(), WebServer::start(Era::Modern).await);
    let cases = [
        (json!({}), "`command` or `url` is missing"),
        (json!("x"), "must be an object"),
        (json!({"mcpServers": {"a": {"command": "x"}}}), "another `mcpServers`"),
        (json!({"type": "http", "url": ""}), "`url` is missing"),
        (json!({"type": "sdk"}), "`sdk` is unknown"),
        (json!({"command": ["x"]}), "`command` must be a string"),
        (json!({"command": "x", "args": "-y z"}), "`args` must be a list"),
        (json!({"command": "x", "env": ["A=b"]}), "`env` must be an object"),
        (json!({"command": "x", "timeout": -1}), "`timeout` must be"),
        (json!({"url": web.url, "disabled": "yes"}), "`disabled` must be"),
        (json!({"url": web.url, "excludeTools": "echo"}), "`excludeTools` must be"),
    ];
    for (entry, cause) in cases {
        let usable = json!({"url": web.url, "headersHelper": "x", "oauth": {"clientId": "a"}});
        let config = json!({"mcpServers": {"s": usable, "db": entry}});
        let mcp = Mcp::load(f.put("c.json", config.to_string()).path("c.json")).unwrap();
        let status = started(mcp).await.status();
        assert_has(&status[0].warnings[0], "`headersHelper` is not run");
        assert_has(&status[0].warnings[1], "`oauth` settings are not applied");
        assert_has(failure(&status[1]), cause);
        assert_has(failure(&status[1]), "c.json");
    }
}

#[tokio::test]
async fn a_server_that_the_user_turned_down_stays_off() {
    let f = Fixture::new();
    let server = json!({"command": "bash", "args": ["server.sh"]});
    let config = json!({"mcpServers": {"s": server, "db": server, "mail": server}});
    f.put("server.sh", SCRIPT).put(".mcp.json", config.to_string());
    f.put(".claude/settings.json", r#"{"disabledMcpjsonServers": ["db", "unknown"]}"#);
    f.put(".claude/settings.local.json", r#"{"disabledMcpjsonServers": ["mail"]}"#);
    let mcp = started(Mcp::load(f.path(".mcp.json")).unwrap()).await;
    assert!(mcp.status()[1..].iter().all(|status| status.state == McpState::Disabled));
    let project = format!("project=[{}]", f.workspace.root().display());
    assert_has(&call(&mcp, "about", json!({})).await.unwrap(), &project);

    f.put(".claude/settings.json", r#"{"disabledMcpjsonServers": "db"}"#);
    assert_has(Mcp::load(f.path(".mcp.json")).unwrap_err().message(), "settings.json");
}
