//! The `Task` tool.

use agentkit_mock::{Item, Mock, Reply};
use serde_json::json;

use crate::{
    fixture::{Desk, assert_has, bash, say, task},
    terminal::Terminal,
};

fn read() -> Reply {
    Reply::new().call("Read", json!({"path": "notes.txt"}))
}

#[test]
fn a_task_has_a_fresh_context_and_every_tool_but_task() {
    let desk = Desk::new([task("Find the name."), read(), say("Heron."), say("It is Heron.")]);
    desk.put("notes.txt", "Heron\n");
    desk.put("AGENTS.md", "Answer in English.");
    let events = desk.run("--json --root . Name?").ok().events();

    let requests = desk.mock.requests();
    let (parent, child) = (&requests[0], &requests[1]);
    assert_eq!(child.items()[1..], [Item::User("Find the name.".into())]);
    assert_has(&child.instructions(), "Answer in English.");
    assert_eq!([child.tools(), vec!["Task"]].concat(), parent.tools());
    assert_eq!(desk.mock.last().results(), ["Heron."]);

    let call = events.iter().find(|event| event["type"] == "tool_use").unwrap();
    let nested: Vec<_> = events.iter().filter(|event| event["type"] == "nested").collect();
    for event in &nested {
        assert_eq!(event["tool_use_id"], call["tool_use"]["id"]);
        assert_eq!(event["agent_path"], json!(["default", "Task"]));
    }
    let result = nested.iter().find(|event| event["event"]["type"] == "tool_result").unwrap();
    assert_has(result["event"]["tool_result"]["content"].as_str().unwrap(), "Heron");
    desk.mock.assert_valid();
}

#[test]
fn a_person_sees_its_work_indented() {
    let desk = Desk::new([task("Look."), read(), say("One line.\nAnd two."), say("Done.")]);
    desk.put("notes.txt", "Heron\n");
    let out = desk.run("--root . Go").ok().out;
    assert_eq!(
        out.split_once("[tokens").unwrap().0,
        "● Task Look.\n    ● Read notes.txt\n      │ 1  Heron\n    One line.\n    And two.\n  \
         │ One line.\n  │ And two.\nDone.\n"
    );
}

#[test]
fn its_calls_need_the_same_approval() {
    for (flag, made) in [("", None), ("--yes", Some(String::new()))] {
        let desk = Desk::new([task("Make it."), bash(": > made"), say("Tried."), say("Done.")]);
        desk.run(&format!("--root . {flag} Go")).ok();
        assert_eq!(desk.mock.requests()[2].results()[0].contains("--yes"), made.is_none());
        assert_eq!(desk.get("made"), made);
    }
}

#[test]
fn the_tools_option_governs_it_and_its_tools() {
    let desk = Desk::new([task("Make it."), bash(": > made"), say("I cannot."), say("Done.")]);
    desk.run("--root . --yes --tools Read,Task Go").ok();
    assert_eq!(desk.mock.requests()[0].tools(), ["Read", "Task"]);
    assert_eq!(desk.mock.requests()[1].tools(), ["Read"]);
    assert_eq!(desk.get("made"), None);
}

/// Each task's command ends only once all three have begun.
#[test]
fn the_tasks_of_one_reply_run_side_by_side_and_are_shown_apart() {
    let desk =
        Desk::with(Mock::answer(|request| match (request.prompt(), request.results().len()) {
            (prompt, 0) if prompt == "Go" => ["a", "b", "c"]
                .iter()
                .fold(Reply::new(), |reply, name| reply.call("Task", json!({"prompt": name}))),
            (name, 0) => {
                let wait =
                    format!(": > {name}; until [ -e a -a -e b -a -e c ]; do sleep 0.05; done");
                Reply::new().call("Bash", json!({"command": wait, "timeout_secs": 30}))
            }
            (prompt, _) => say(&format!("{prompt} got {}", request.results().join(" "))),
        }));
    let out = desk.run("--root . --yes Go").ok().out;
    for name in ["a", "b", "c"] {
        assert_has(&out, &format!("  Task {name}\n"));
        assert_has(&out, &format!("\n    {name} got [exit code 0]\n"));
    }
}

#[test]
fn tasks_that_ask_at_once_are_asked_about_one_at_a_time() {
    let desk =
        Desk::with(Mock::answer(|request| match (request.prompt(), request.results().len()) {
            (prompt, 0) if prompt == "Go" => task("a").call("Task", json!({"prompt": "b"})),
            (name, 0) => bash(&format!("touch {name}")),
            _ => say("Done."),
        }));
    let mut terminal = Terminal::open(&desk, "--root .", "1");
    let first = terminal.type_in("Go\r");
    assert_eq!(first.matches("$ touch").count(), 1, "{first}");
    assert_eq!(terminal.type_in("y\r").matches("$ touch").count(), 1);
    assert_has(&terminal.type_in("n\r"), "[tokens");
    let a_was_first = first.contains("$ touch a");
    assert_eq!([desk.get("a").is_some(), desk.get("b").is_some()], [a_was_first, !a_was_first]);
}

#[test]
fn a_parameter_that_it_lacks_is_an_error() {
    let call = |more: &str| Reply::new().call("Task", json!({"prompt": "Look.", more: "other"}));
    let desk = Desk::new([call("model"), call("description"), say("Found."), say("Done.")]);
    desk.run("--root . Go").ok();
    assert_has(&desk.mock.requests()[1].results()[0], "There is no parameter `model`");
    assert_eq!(desk.mock.last().results().last().unwrap(), "Found.");
}
