//! A person at a real pseudo-terminal.

use agentkit_mock::{End, Fault, Reply};
use serde_json::json;

use crate::{
    fixture::{Desk, assert_ends, assert_has, bash, say, slow_command},
    terminal::{CTRL_C, CTRL_D, Terminal, UP, prompts},
};

fn edit(old: &str, new: &str) -> Reply {
    Reply::new().call("Edit", json!({"path": "a", "old_string": old, "new_string": new}))
}

#[test]
fn a_change_is_shown_as_a_diff_and_waits_for_yes_no_or_always() {
    let edits =
        [edit("one", "two"), edit("one", "2"), edit("nine", "ten"), edit("2", "3"), edit("3", "4")];
    let desk = Desk::new(edits.into_iter().chain([bash("echo a\r\necho b"), say("Done.")]));
    desk.put("a", "one\n");
    let mut terminal = Terminal::open(&desk, "--root .", "");
    let shown = terminal.type_in("Go\r");
    assert_has(&shown, "\x1b[31m  - one\x1b[0m\r\n\x1b[32m  + two\x1b[0m");
    assert_has(&terminal.type_in("yes but shorter\r"), "Type y, n or a");
    terminal.type_in("n use digits\r");
    assert_has(&desk.mock.last().results()[0], "the user said: use digits");
    assert_eq!(desk.get("a").unwrap(), "one\n");
    // The edit that cannot work is not asked about.
    assert_has(&terminal.type_in("y\r"), "`old_string` is not in a");
    assert_has(&terminal.type_in("a\r"), "$ echo a␍\r\n    echo b");
    assert_eq!(desk.get("a").unwrap(), "4\n");
    assert_has(&terminal.type_in("n\r"), "[tokens: ");
    terminal.press(CTRL_D);
    assert!(terminal.child.wait().unwrap().success());
}

#[test]
fn no_color_means_no_styles() {
    let desk = Desk::new([edit("one", "two").thinking("Hmm."), say("Done.")]);
    desk.put("a", "one\n");
    let mut terminal = Terminal::open(&desk, "--root .", "1");
    let shown = terminal.type_in("Go\r") + &terminal.type_in("y\r");
    assert!(
        shown.contains("  + two") && shown.contains("Hmm.") && !shown.contains("\x1b[0m"),
        "{shown:?}"
    );
}

#[test]
fn ctrl_c_stops_a_reply_a_question_or_a_command_and_keeps_the_conversation() {
    let stalled = say("Thinking hard").until("hard").end(End::Stall);
    let desk = Desk::new([say("Hello."), stalled, bash(": > made"), slow_command(), say("Fine.")]);
    let mut terminal = Terminal::open(&desk, "--root . --store sqlite:chat.db", "1");
    terminal.type_in("first\r");
    terminal.press("mistyped\r");
    terminal.until("hard");
    assert_has(&terminal.type_in(CTRL_C), "[stopped]");

    terminal.type_in("ask\r");
    assert_has(&terminal.type_in(CTRL_C), "[stopped]");
    assert_eq!(desk.get("made"), None);

    terminal.type_in("run\r");
    terminal.press("y\r");
    let command = desk.command_started();
    assert!(!terminal.type_in(CTRL_C).contains("unfinished"));
    assert_ends(&command);

    assert_has(&terminal.type_in(CTRL_C), "/quit");
    assert_has(&terminal.type_in("last\r"), "Fine.");
    assert_eq!(prompts(&desk), ["first", "ask", "run", "last"]);
    desk.mock.assert_valid();
}

#[test]
fn a_failed_turn_can_be_retried_or_left() {
    let failure = || Reply::error(Fault::Quota);
    let desk = Desk::new([failure(), say("Worked."), failure(), say("Fine.")]);
    let mut terminal = Terminal::open(&desk, "", "1");
    assert_has(&terminal.type_in("first\r"), "/retry continues it");
    assert_has(&terminal.type_in("/retry\r"), "Worked.");
    terminal.type_in("lost\r");
    terminal.type_in("/etc/hosts is what?\r");
    assert_eq!(prompts(&desk), ["first", "/etc/hosts is what?"]);
}

#[test]
fn sessions_are_listed_forked_and_resumed() {
    let desk = Desk::new(["1", "2", "3", "4", "5"].map(say));
    desk.run("--store sqlite:chat.db --session main first second").ok();
    let mut terminal = Terminal::open(&desk, "--store sqlite:chat.db --session main", "1");
    terminal.type_in("/fork 1\r");
    terminal.type_in("branch\r");
    assert_eq!(prompts(&desk), ["first", "branch"]);

    let list = terminal.type_in("/sessions\r");
    let row = |start: &str| list.lines().find(|line| line.starts_with(start)).unwrap();
    assert!(row("* 1").ends_with("branch") && row("  2  main").ends_with("second"), "{list}");
    assert_has(&terminal.type_in("/resume 2\r"), "Turn 2: second");
    terminal.type_in(&format!("{}!\r", UP.repeat(3)));
    assert_eq!(prompts(&desk), ["first", "second", "branch!"]);

    for wrong in ["/resume 9\r", "/fork 9\r", "/fork x\r", "/nope\r"] {
        assert_has(&terminal.type_in(wrong), "error: ");
    }
    terminal.type_in("/new\r");
    terminal.type_in("fresh\r");
    assert_eq!(prompts(&desk), ["fresh"]);
}

#[test]
fn a_model_that_is_trained_on_patches_can_send_one_and_the_user_sees_it() {
    let input = json!({"input": "*** Begin Patch\n*** Delete File: a\n*** End Patch"});
    let desk = Desk::new([Reply::new().call("apply_patch", input), say("Done.")]);
    desk.put("a", "last words\n");
    let mut terminal = Terminal::open(&desk, "--root . --model gpt-4.1", "1");
    let question = terminal.type_in("Go\r");
    assert_has(&question, "a (removed)");
    assert_has(&question, "- last words");
    assert_has(&terminal.type_in("y\r"), "Done.");
    assert_eq!(desk.get("a"), None);
}
