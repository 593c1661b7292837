//! `--allow`, `--deny`, and the rules that an approval adds.

use agentkit_mock::Reply;
use serde_json::json;

use crate::{
    fixture::{Desk, Run, assert_has, bash, say, task},
    terminal::Terminal,
};

#[test]
fn an_allow_works_without_a_terminal_and_a_deny_outranks_yes() {
    let (touch, mkdir) = ("Bash(touch:*)", "Bash(mkdir:*)");
    for (flags, runs) in [
        (&["--allow", touch][..], false),
        (&["--allow", touch, "--allow", mkdir], true),
        (&["--yes", "--deny", "Bash(rm:*)"], true),
        (&["--yes", "--deny", "Bash(rm:*)", "--deny", touch], false),
        (&["--allow", "Bash", "--deny", touch], false),
    ] {
        let command = || bash("mkdir d && touch d/made");
        let direct = vec![command(), say("Done.")];
        for replies in [direct, vec![task("Do it."), command(), say("Tried."), say("Done.")]] {
            let desk = Desk::new(replies);
            Run::of(desk.start_with([&["--root", ".", "Go"], flags].concat())).ok();
            assert_eq!(desk.get("d/made").is_some(), runs, "{flags:?}");
        }
    }
}

#[test]
fn a_denied_file_or_tool_is_out_of_sight_for_a_task_too() {
    let read = Reply::new().call("Read", json!({"path": "secret.txt"}));
    let looks = read.call("Grep", json!({"pattern": "Heron"}));
    let desk = Desk::new([task("Look."), looks, say("Nothing."), say("Done.")]);
    desk.put("secret.txt", "Heron 4711\n");
    desk.put("open.txt", "Heron\n");
    desk.run("--root . --yes --deny Read(secret.txt) --deny Bash Go").ok();
    let requests = desk.mock.requests();
    assert_has(&requests[2].results()[0], "Read(secret.txt)");
    assert_has(&requests[2].results()[1], "open.txt");
    assert!(requests.iter().all(|r| !r.body.contains("4711") && !r.tools().contains(&"Bash")));
}

#[test]
fn a_denial_names_the_part_that_no_rule_allows() {
    let desk = Desk::new([bash("cd . && touch a | head -1 && mkdir b"), say("Done.")]);
    desk.run("--root . --allow Bash(touch:*) Go").ok();
    assert_has(&desk.mock.last().results()[0], ": `mkdir b` needs approval");
}

#[test]
fn a_malformed_rule_is_an_error() {
    let desk = Desk::new([]);
    for flag in ["--allow", "--deny"] {
        desk.run(&format!("--json --root . {flag} Bash(rm Go")).assert_fails("config", "Bash(rm");
    }
}

#[test]
fn always_for_this_command_allows_that_command_alone() {
    let append = || bash("echo x >> log");
    let desk = Desk::new([append(), append(), bash("echo x >> log; : > other"), say("Done.")]);
    let mut terminal = Terminal::open(&desk, "--root .", "1");
    terminal.type_in("Go\r");
    terminal.until("always for this [c]ommand");
    assert_has(&terminal.type_in("c\r"), "Allowed until chat exits: Bash(echo x >> log)");
    assert_has(&terminal.type_in("n\r"), "Done.");
    assert_eq!((desk.get("log").unwrap().as_str(), desk.get("other")), ("x\nx\n", None));
}

#[test]
fn an_ask_rule_outranks_yes_and_always() {
    let settings = json!({"permissions": {"ask": ["Bash(touch:*)"]}}).to_string();
    let desk = Desk::new([bash("touch made"), say("Done.")]);
    desk.put(".claude/settings.json", &settings);
    desk.run("--root . --yes Go").ok();
    assert_has(&desk.mock.last().results()[0], "A permission rule asks");
    assert_eq!(desk.get("made"), None);

    let desk =
        Desk::new([bash("sleep 0"), task("Do it."), bash("touch made"), say("."), say("Done.")]);
    desk.put(".claude/settings.json", &settings);
    let mut terminal = Terminal::open(&desk, "--root .", "1");
    terminal.type_in("Go\r");
    terminal.type_in("a\r");
    terminal.until("Allow Bash? [y]es, [n]o: ");
    assert_has(&terminal.type_in("a\r"), "Type y or n.");
    assert_eq!(desk.get("made"), None);
    // One answer is enough, although both agents have the rules.
    assert_has(&terminal.type_in("y\r"), "Done.");
    assert!(desk.get("made").is_some());
}
