//! Typing at a real pseudo-terminal while a turn runs.

use agentkit_mock::Reply;

use crate::{
    fixture::{Desk, assert_has, bash, say, slow_command, task},
    terminal::{CTRL_C, READING, Terminal, prompts},
};

const ACCEPTED: &str = "before its next step]";

/// A command that runs until the test creates the file `go`.
fn gate() -> Reply {
    bash("echo $$ >> pid; until [ -e go ]; do sleep 0.05; done")
}

/// Starts a turn, and approves its first command.
fn running(desk: &Desk) -> Terminal {
    let mut terminal = Terminal::open(desk, "--root .", "1");
    terminal.type_in("Start\r");
    terminal.press("y\r");
    desk.command_started();
    terminal
}

#[test]
fn a_typed_line_reaches_the_model_before_its_next_call() {
    let desk = Desk::new([gate(), say("Done.")]);
    let mut terminal = running(&desk);
    for line in ["use tabz\x7fs\r", "één\rtwo\r"] {
        terminal.press(line);
        terminal.until(ACCEPTED);
    }
    terminal.press("/help\r");
    terminal.until("runs when the turn ends]");
    desk.put("go", "");
    let shown = terminal.until(READING);
    assert!(shown.contains("» use tabs") && shown.contains("/sessions"), "{shown}");
    assert_eq!(prompts(&desk).join("\n"), "Start\nuse tabs\néén\ntwo");
    assert_eq!(desk.mock.requests().len(), 2);
    desk.mock.assert_valid();
    // A steering line is no turn of its own.
    assert_has(&terminal.type_in("/fork\r"), "Turn 1: Start");
}

#[test]
fn nothing_typed_before_a_question_answers_it() {
    let desk = Desk::new([gate(), bash(": > made"), say("Done.")]);
    let mut terminal = running(&desk);
    terminal.press("y\r");
    terminal.until(ACCEPTED);
    terminal.press("be read");
    terminal.until("be read");
    desk.put("go", "");
    assert_has(&terminal.until(READING), "First finish your message");
    terminal.type_in("y\r");
    terminal.until("Allow Bash?");
    terminal.type_in("n\r");
    assert_eq!(desk.get("made"), None);
    assert_eq!(prompts(&desk), ["Start", "y", "be ready"]);
}

#[test]
fn a_line_that_the_turn_never_took_comes_back_at_the_prompt() {
    let desk = Desk::new([slow_command(), say("Fine.")]);
    let mut terminal = running(&desk);
    terminal.press("try make\r");
    terminal.until(ACCEPTED);
    assert_has(&terminal.type_in(CTRL_C), "Enter sends it");
    assert_eq!(desk.mock.requests().len(), 1);
    assert_has(&terminal.type_in(" first\r"), "Fine.");
    assert_eq!(prompts(&desk), ["Start", "try make first"]);
}

#[test]
fn a_half_typed_line_goes_on_at_the_prompt() {
    let desk = Desk::new([gate(), say("Done."), say("Fine.")]);
    let mut terminal = running(&desk);
    terminal.press("and th");
    terminal.until("and th");
    desk.put("go", "");
    terminal.until(READING);
    terminal.type_in("en?\r");
    assert_eq!(prompts(&desk), ["Start", "and then?"]);
}

#[test]
fn a_sub_agents_call_is_shown_before_its_question_and_shares_always() {
    let replies = [task("Do it."), bash(": > one"), say("Made."), bash(": > two"), say("Done.")];
    let desk = Desk::new(replies);
    let mut terminal = Terminal::open(&desk, "--root .", "1");
    let shown = terminal.type_in("Go\r");
    assert_has(shown.split_once("    ● Bash : > one").expect(&shown).1, "$ : > one");
    assert_has(&terminal.type_in("a\r"), "Done.");
    assert!(desk.get("one").is_some() && desk.get("two").is_some());
}
