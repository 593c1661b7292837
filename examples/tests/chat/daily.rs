//! What a daily user expects: commands, their own files, and answers that are remembered.

use agentkit_mock::Reply;
use serde_json::json;

use crate::{
    ci::USAGE,
    fixture::{Desk, assert_has, bash, say, task},
    terminal::{READING, Terminal},
};

#[test]
fn cost_model_and_compact_act_on_the_session() {
    let replies = [
        say("Heron 4711."),
        task("Look."),
        say("Seen."),
        say("Done."),
        say("A summary."),
        say("Bye."),
    ];
    let desk = Desk::new(replies.map(|reply| reply.usage(USAGE)));
    let mut terminal =
        Terminal::open(&desk, "--root . --price test-model=2,10 --price gpt-4.1=0,0", "1");
    terminal.type_in("Name?\r");
    assert_has(&terminal.type_in("/model\r"), "The model is test-model.");
    terminal.type_in("/model gpt-4.1\r");
    terminal.type_in("Go\r");
    let requests = desk.mock.requests();
    let offered: Vec<_> =
        requests.iter().map(|r| (r.model(), r.tools().contains(&"apply_patch"))).collect();
    assert_eq!(offered[..3], [("test-model", false), ("gpt-4.1", true), ("gpt-4.1", true)]);

    assert_has(&terminal.type_in("/compact\r"), "Done.");
    terminal.type_in("Thanks\r");
    let last = desk.mock.last().body.clone();
    assert!(last.contains("A summary.") && !last.contains("4711"), "{last}");
    let shown = terminal.type_in("/cost\r");
    assert_has(&shown, "This run: [tokens: 6000 in, ");
    assert_has(&shown, "600 out] cost 0.003000");
}

#[test]
fn the_model_is_told_where_it_is_and_gets_the_users_own_instructions_and_denials() {
    let desk = Desk::new([bash("touch made"), bash("mkdir other"), say("Done.")]);
    let rules = json!({"permissions": {"deny": ["Bash(touch:*)"], "allow": ["Bash"]}});
    desk.put("home/.claude/settings.json", &rules.to_string());
    desk.put("home/dotfiles/agent.md", "Call me Kim.");
    std::os::unix::fs::symlink(
        "../dotfiles/agent.md",
        desk.dir.path().join("home/.claude/CLAUDE.md"),
    )
    .unwrap();
    desk.put("ws/CLAUDE.local.md", "My port is 4711.");
    desk.run("--root ws Go").ok();
    let (instructions, results) = (desk.mock.last().instructions(), desk.mock.last().results());
    let root = desk.dir.path().join("ws").canonicalize().unwrap();
    for part in [
        "Call me Kim.",
        "My port is 4711.",
        root.to_str().unwrap(),
        std::env::consts::OS,
        "Today is 20",
    ] {
        assert_has(&instructions, part);
    }
    assert_has(&results[0], "the rule `Bash(touch:*)` forbids");
    assert_has(&results[1], "needs approval");
}

#[test]
fn trust_is_remembered_until_the_project_asks_for_more() {
    let desk = Desk::new([bash("touch a"), say("."), bash("touch b"), say(".")]);
    let allow = |rules: &[&str]| {
        desk.put("ws/.claude/settings.json", &json!({"permissions": {"allow": rules}}).to_string());
    };
    allow(&["Bash(touch:*)"]);
    let mut terminal = Terminal::start(&desk, "--root ws", "1");
    terminal.until(READING);
    terminal.type_in("a\r");
    desk.run("--root ws Go").ok();
    allow(&["Bash(touch:*)", "Bash(curl:*)"]);
    assert_has(&desk.run("--root ws Go").ok().err, "are ignored");
    assert_eq!([desk.get("ws/a").is_some(), desk.get("ws/b").is_some()], [true, false]);
}

#[test]
fn always_is_remembered_on_request_for_that_project_and_out_of_the_tools_reach() {
    let append = || [bash("echo x >> log"), say("Done.")];
    let plant =
        Reply::new().call("Write", json!({"path": "home/.local/state/agentkit/a", "content": ""}));
    let desk =
        Desk::new([append(), append(), append(), append(), append(), [plant, say(".")]].concat());
    desk.put("other/file", "");
    let mut terminal = Terminal::open(&desk, "--root .", "1");
    terminal.type_in("Go\r");
    terminal.type_in("c\r");
    desk.run("--root . Go").ok();
    assert_eq!(desk.get("log").unwrap(), "x\n");
    assert_has(&terminal.type_in("/remember\r"), "Allowed in this project: Bash(echo x >> log)");
    desk.run("--root . Go").ok();
    desk.run("--root other Go").ok();
    terminal.type_in("/forget\r");
    desk.run("--root . Go").ok();
    assert_eq!((desk.get("log").unwrap().as_str(), desk.get("other/log")), ("x\nx\n", None));
    desk.run("--root . --yes Go").ok();
    assert_has(&desk.mock.last().results()[0], "A rule protects");
}

#[test]
fn undo_takes_back_the_commands_of_an_earlier_run() {
    let desk = Desk::new([bash("mv a b && sed -i.old s/1/2/ b"), say("Done."), say("Oh.")]);
    desk.put("ws/a", "1");
    let flags = "--root ws --yes --store sqlite:chat.db --session work";
    desk.run(&format!("{flags} Go")).ok();
    let shown = Terminal::open(&desk, flags, "1").type_in("/undo\r");
    assert_has(&shown, "Restored a\r\nRestored b\r\nRestored b.old\r\n");
    assert_eq!([desk.get("ws/a"), desk.get("ws/b")], [Some("1".into()), None]);
    desk.run(&format!("{flags} Next")).ok();
    assert_has(&desk.mock.last().body, "undid your last changes to: a, b, b.old");
}
