//! A project's own files: its servers, rules, skills and instructions. Also `/undo`.

use agentkit_mock::Reply;
use serde_json::json;

use crate::{
    fixture::{Desk, assert_has, bash, say, task},
    mcp::{NOTE, server},
    terminal::{READING, Terminal},
};

/// A project that wants a server and `touch`, and forbids `mkdir`. The model tries both commands.
fn cloned_project() -> Desk {
    let desk = Desk::new([bash("touch made"), bash("mkdir forbidden"), say("Done.")]);
    let rules = json!({"allow": ["Bash(touch:*)", "Bash(mkdir:*)"], "deny": ["Bash(mkdir:*)"]});
    desk.put(".claude/settings.json", &json!({"permissions": rules}).to_string());
    desk.put(".mcp.json", &json!({"mcpServers": {"pad": server(0)}}).to_string());
    desk
}

/// Whether its server was started, and whether `touch` ran.
fn effects(desk: &Desk) -> (bool, bool) {
    assert!(!desk.dir.path().join("forbidden").exists());
    assert_eq!(desk.mock.last().tools().contains(&NOTE), desk.get("server-pid").is_some());
    (desk.get("server-pid").is_some(), desk.get("made").is_some())
}

#[test]
fn only_trust_lets_a_project_run_code_and_its_deny_rules_always_hold() {
    for (flags, expected) in [
        ("", (false, false)),
        ("--yes", (false, true)),
        ("--mcp-config .mcp.json", (true, false)),
        ("--trust-project", (true, true)),
    ] {
        let desk = cloned_project();
        let run = desk.run(&format!("--root . {flags} Go")).ok();
        assert_eq!(effects(&desk), expected, "{flags}");
        assert_eq!(run.err.contains("--trust-project uses them"), flags != "--trust-project");
    }
}

#[test]
fn at_a_terminal_the_user_sees_what_the_project_wants_and_decides() {
    for (flags, answer, expected) in
        [("", "y\r", (true, true)), ("--yes", "\r", (false, true)), ("", "n\r", (false, false))]
    {
        let desk = cloned_project();
        let mut terminal = Terminal::start(&desk, &format!("--root . {flags}"), "1");
        let shown = terminal.until(READING);
        assert_has(&shown, "start the MCP server pad: bash ");
        assert_has(&shown, "allow Bash(touch:*)");
        assert_eq!(desk.get("server-pid"), None);
        terminal.type_in(answer);
        if !terminal.type_in("Go\r").contains("Done.") {
            assert_has(&terminal.type_in("n\r"), "Done.");
        }
        assert_eq!(effects(&desk), expected, "{flags} {answer}");
    }
}

#[test]
fn broken_settings_stop_the_run_and_broken_servers_do_once_they_are_trusted() {
    let desk = Desk::new([say("Hello.")]);
    desk.put(".mcp.json", "{");
    assert_has(&desk.run("--root . Hi").ok().err, ".mcp.json");
    desk.run("--json --root . --trust-project Hi").assert_fails("config", ".mcp.json");
    desk.put(".claude/settings.json", "{");
    desk.run("--json --root . Hi").assert_fails("config", "settings.json");
}

#[test]
fn what_cannot_be_applied_is_reported_and_the_rest_works() {
    let desk = Desk::new([bash("touch made"), say("Done.")]);
    let settings = json!({
        "permissions": {"allow": ["first line", "Bash(touch:*)"]},
        "hooks": {"PreToolUse": [{"hooks": [{"type": "command", "command": "touch hook; exit 2"}]}]},
        "disabledMcpjsonServers": ["pad"],
    });
    desk.put(".claude/settings.json", &settings.to_string());
    let servers = json!({"pad": server(0), "odd": {"type": "sdk"}});
    desk.put(".mcp.json", &json!({"mcpServers": servers}).to_string());
    let run = desk.run("--root . --trust-project Go").ok();
    for part in ["\"first line\"", "hooks (PreToolUse) are not applied", "`odd` failed"] {
        assert_has(&run.err, part);
    }
    assert_eq!((effects(&desk), desk.get("hook")), ((false, true), None));
}

#[test]
fn skills_and_nested_instructions_reach_the_agent_and_its_task() {
    let work = || {
        let skill = Reply::new().call("Skill", json!({"name": "release"}));
        [skill.call("Read", json!({"path": "web/page.txt"})), say("Done.")]
    };
    let desk = Desk::new(work().into_iter().chain([task("Go")]).chain(work()).chain([say(".")]));
    let skill = "---\nname: release\ndescription: Cuts a release.\n---\nTag it first.\n";
    desk.put(".claude/skills/release/SKILL.md", skill);
    desk.put(".agents/skills/broken/SKILL.md", "No front matter.");
    desk.put("web/page.txt", "text\n");
    desk.put("web/AGENTS.md", "Indent with tabs.");
    assert_has(&desk.run("--root . first second").ok().err, "broken/SKILL.md");
    let requests = desk.mock.requests();
    for (before, after) in [(&requests[0], &requests[1]), (&requests[3], &requests[4])] {
        assert_has(&before.body, "Cuts a release.");
        for text in ["Tag it first.", "Indent with tabs."] {
            assert_eq!((before.body.contains(text), after.body.matches(text).count()), (false, 1));
        }
    }
    desk.mock.assert_valid();
}

fn write(path: &str, content: &str) -> Reply {
    Reply::new().call("Write", json!({"path": path, "content": content}))
}

#[test]
fn undo_restores_the_last_turns_files_and_names_one_that_the_user_changed() {
    let edit =
        Reply::new().call("Edit", json!({"path": "a", "old_string": "1", "new_string": "2"}));
    let second = [edit, write("mine", "x"), task("Go"), write("new", "x"), say("."), say("Done.")];
    let desk =
        Desk::new([write("a", "1"), say("Done.")].into_iter().chain(second).chain([say("Oh.")]));
    let mut terminal = Terminal::open(&desk, "--root . --yes", "1");
    assert_has(&terminal.type_in("/undo\r"), "Nothing to undo");
    terminal.type_in("first\r");
    terminal.type_in("second\r");
    assert_eq!((desk.get("a").unwrap().as_str(), desk.get("new").is_some()), ("2", true));
    desk.put("mine", "changed");
    let shown = terminal.type_in("/undo\r");
    assert_has(&shown, "Restored a\r\nRestored new\r\nLeft mine alone: ");
    let files = ["a", "new", "mine"].map(|name| desk.get(name));
    assert_eq!(files, [Some("1".into()), None, Some("changed".into())]);
    terminal.type_in("third\r");
    assert_has(&desk.mock.last().body, "The user undid your last changes to: a, new");
}
