//! `--mcp-config` and `/mcp`, with a server that is a real process.

use agentkit_mock::Reply;
use serde_json::{Value, json};

use crate::{
    fixture::{Desk, assert_ends, assert_has, say, task},
    terminal::Terminal,
};

pub const NOTE: &str = "mcp__pad__note";

pub fn note() -> Reply {
    Reply::new().call(NOTE, json!({}))
}

/// The settings of a server that has `note` and this many other tools.
pub fn server(spare_tools: u32) -> Value {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/chat/mcp_server.sh");
    json!({"command": "bash", "args": [script, spare_tools.to_string()]})
}

fn desk_with(servers: Value, replies: impl IntoIterator<Item = Reply>) -> Desk {
    let desk = Desk::new(replies);
    desk.put("servers.json", &json!({"mcpServers": servers}).to_string());
    desk
}

#[test]
fn a_call_needs_approval_and_the_server_ends_with_chat() {
    for (flags, runs) in [
        ("", false),
        ("--yes", true),
        ("--allow mcp__pad", true),
        ("--root . --allow mcp__pad__note", true),
        ("--root . --allow mcp__other", false),
        ("--yes --deny mcp__pad", false),
    ] {
        let desk = desk_with(json!({"pad": server(0)}), [note(), say("Done.")]);
        desk.run(&format!("--mcp-config servers.json {flags} Go")).ok();
        // The brackets are empty because chat's own variables do not reach the server.
        assert_eq!(desk.get("notes").as_deref(), runs.then_some("[]\n"), "{flags}");
        assert_eq!(desk.mock.last().results() == ["Noted."], runs, "{flags}");
        assert_eq!(desk.get("server-network"), Some(format!("company.pem {}\n", desk.mock.url())));
        assert_ends(desk.get("server-pid").unwrap().trim());
    }
}

#[test]
fn a_server_that_fails_is_reported_and_the_others_work() {
    let servers = json!({"gone": {"command": "./no-such-program"}, "pad": server(0)});
    let desk = desk_with(servers, [note(), say("Done."), note(), say("Done.")]);
    let run = desk.run("--json --mcp-config servers.json --yes Go").ok();
    assert_has(&run.err, "the MCP server `gone` failed");
    assert_eq!(run.events().last().unwrap()["type"], "result");

    let mut terminal = Terminal::open(&desk, "--mcp-config servers.json", "1");
    let list = terminal.type_in("/mcp\r");
    assert_has(&list, "gone (0 tools): failed: ");
    assert_has(&list, "pad (1 tool): connected");
    terminal.type_in("Go\r");
    terminal.until("Allow mcp__pad__note?");
    terminal.type_in("y\r");
    assert_eq!(desk.get("notes").unwrap(), "[]\n[]\n");
}

#[test]
fn a_task_has_the_servers_tools_too() {
    let replies = [task("Note it."), note(), say("Noted."), say("Done.")];
    let desk = desk_with(json!({"pad": server(1)}), replies);
    desk.run(&format!("--root . --mcp-config servers.json --tools Task,{NOTE} --yes Go")).ok();
    assert_eq!(desk.mock.requests()[1].tools(), [NOTE]);
    assert_eq!(desk.get("notes").unwrap(), "[]\n");
}

#[test]
fn many_tools_are_found_by_search() {
    let search = Reply::new().call("ToolSearch", json!({"query": "note"}));
    let desk = desk_with(json!({"pad": server(200)}), [search, note(), say("Done.")]);
    desk.run("--mcp-config servers.json --yes Go").ok();
    assert_eq!(desk.mock.requests()[0].tools(), ["ToolSearch"]);
    assert_eq!(desk.get("notes").unwrap(), "[]\n");
    desk.mock.assert_valid();
}

#[test]
fn a_bad_file_or_tool_name_is_an_error_before_any_request() {
    let desk = desk_with(json!({"pad": server(0)}), []);
    desk.put("broken.json", "{\"mcpServers\": ");
    for (arguments, words) in [
        ("--mcp-config missing.json", "missing.json"),
        ("--mcp-config servers.json --mcp-config broken.json", "broken.json"),
        ("--mcp-config servers.json --tools mcp__pad__nope", NOTE),
        ("--mcp-config servers.json --tools Read", "`Read`"),
    ] {
        desk.run(&format!("--json {arguments} Go")).assert_fails("config", words);
    }
    assert!(desk.mock.requests().is_empty());
}
