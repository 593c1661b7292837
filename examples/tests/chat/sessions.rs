//! `--store`, `--session` and `--resume`, and runs that end early.

use agentkit_mock::{Fault, Item, Reply};

use crate::fixture::{Desk, Run, assert_ends, assert_has, bash, say, signal, slow_command};

const STORED: &str = "--json --root . --yes --store sqlite:chat.db --session work";

#[test]
fn a_session_outlives_its_process_and_can_change_its_model() {
    let desk = Desk::new(["1", "2", "3"].map(say));
    let first = desk.run("--store sqlite:chat.db first").ok();
    let session = first.err.split_once("--session ").unwrap().1.trim();
    desk.run(&format!("--store sqlite:chat.db --session {session} --model other second")).ok();
    desk.run(&format!("--store sqlite:chat.db --session {session} third")).ok();
    assert_eq!((desk.mock.last().messages().len(), desk.mock.last().model()), (5, "other"));
}

#[test]
fn resume_with_nothing_pending_is_no_error() {
    let desk = Desk::new([say("Hello.")]);
    let lines = desk.run(&format!("{STORED} --resume")).ok().events();
    assert_eq!((lines.len(), &lines[0]["text"]), (1, &"".into()));
    assert_has(&desk.run(&format!("{STORED} --resume Hi")).ok().out, "Hello.");
}

#[test]
fn a_failed_turn_resumes_without_running_its_tools_again() {
    let desk = Desk::new([bash("echo once >> log"), Reply::error(Fault::Quota), say("Done.")]);
    desk.run(&format!("{STORED} Go")).assert_fails("quota", "");
    desk.run(&format!("{STORED} Next")).assert_fails("turn_pending", "--resume");
    assert_has(&desk.run(&format!("{STORED} --resume")).ok().out, "Done.");
    assert_eq!(desk.get("log").unwrap(), "once\n");
    desk.mock.assert_valid();
}

#[test]
fn resume_waits_out_the_lease_of_a_killed_process() {
    let desk = Desk::new([slow_command(), say("Done.")]);
    let mut child = desk.start(&format!("{STORED} Go"));
    let command = desk.command_started();
    desk.run(&format!("{STORED} Next")).assert_fails("turn_in_progress", "--resume");
    child.kill().unwrap();
    child.wait().unwrap();
    signal("KILL", &command);

    let run = desk.run(&format!("{STORED} --resume")).ok();
    assert_has(&run.err, "Waiting");
    assert_has(&desk.mock.last().results()[0], "unknown");
    assert_eq!(desk.get("pid").unwrap().trim(), command);
}

#[test]
fn ctrl_c_ends_the_turn_and_sigterm_leaves_it_to_resume() {
    for (name, next, prompts) in [("INT", "Next", 2), ("TERM", "--resume", 1)] {
        let desk = Desk::new([slow_command(), say("Done.")]);
        let child = desk.start(&format!("{STORED} Go"));
        let command = desk.command_started();
        signal(name, child.id());
        Run::of(child).assert_fails("cancelled", "");
        assert_ends(&command);

        let run = desk.run(&format!("{STORED} {next}")).ok();
        assert!(run.out.contains("Done.") && !run.err.contains("Waiting"));
        let items = desk.mock.last().items();
        assert_eq!(items.iter().filter(|item| matches!(item, Item::User(_))).count(), prompts);
        desk.mock.assert_valid();
    }
}
