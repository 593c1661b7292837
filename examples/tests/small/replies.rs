//! Each example does its job on each backend.

use std::process::Command;

use agentkit_mock::{End, Fault, Item, Mock, Protocol, Reply};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    EXAMPLES,
    process::{Running, assert_has, command, run},
};

/// A server, and a folder with no `.env`.
struct Desk(Mock, Protocol, TempDir);

impl Desk {
    fn new(protocol: Protocol, replies: impl IntoIterator<Item = Reply>) -> Self {
        Self(Mock::script(replies), protocol, TempDir::new().unwrap())
    }

    fn command(&self, example: &str) -> Command {
        let mut command = command(example);
        command.env("AGENTKIT_BACKEND", self.1.backend()).env("AGENTKIT_BASE_URL", self.0.url());
        command.env("AGENTKIT_MODEL", "test-model").current_dir(&self.2);
        command
    }
}

fn say(text: &str) -> Reply {
    Reply::new().text(text)
}

#[test]
fn words_are_printed_while_the_reply_is_still_open() {
    for (example, protocol) in EXAMPLES.into_iter().flat_map(|e| Protocol::ALL.map(|p| (e, p))) {
        let desk = Desk::new(protocol, [say("Early words, late").until("words").end(End::Stall)]);
        let mut running = Running::start(&mut desk.command(example));
        running.send("Hello\n");
        running.until_printed("Early words");
        assert!(running.child.try_wait().unwrap().is_none());
        desk.0.assert_valid();
    }
}

#[test]
fn basic_answers_its_argument() {
    for protocol in Protocol::ALL {
        let desk = Desk::new(protocol, [say("Light \u{1b}scatters.")]);
        let ended = run(desk.command("basic").arg("Why blue?"), "").with_status(0);
        assert_eq!(ended.stdout, "Light scatters.\n");
        assert_eq!(ended.stderr, format!("{} tokens in, 10 out\n", desk.0.last().tokens()));
        assert_eq!(
            (desk.0.last().protocol, desk.0.last().prompt()),
            (protocol, "Why blue?".into())
        );
    }
}

#[test]
fn tools_runs_the_typed_tool_and_the_raw_one() {
    for protocol in Protocol::ALL {
        let calls = Reply::new()
            .call("multiply", json!({"a": 1234, "b": 5678}))
            .call("count_words", json!({"text": "one two three"}));
        let desk = Desk::new(protocol, [calls, say("Done.")]);
        let stdout = run(&mut desk.command("tools"), "").with_status(0).stdout;
        assert_eq!(desk.0.last().results(), ["7006652", "3"]);
        for part in ["> multiply {\"a\":1234,\"b\":5678}\n", "< 7006652\n", "< 3\n", "\nDone.\n"] {
            assert_has(&stdout, part);
        }
    }
}

#[test]
fn streaming_input_answers_each_line_before_the_next_and_remembers() {
    for protocol in Protocol::ALL {
        let desk = Desk::new(protocol, [say("One."), say("Two.")]);
        let mut running = Running::start(&mut desk.command("streaming_input"));
        running.send("\u{feff}First\r\n");
        running.until_printed("One.\n");
        running.send("\r\nSecond");
        drop(running.child.stdin.take());
        let ended = running.wait().with_status(0);
        assert_eq!((&*ended.stdout, &*ended.stderr), ("One.\nTwo.\n", "2 turns\n"));
        let [first, one, second] = ["First", "One.", "Second"].map(String::from);
        let expected = [Item::User(first), Item::Assistant(one), Item::User(second)];
        assert_eq!(desk.0.last().items(), expected);
    }
}

#[test]
fn multi_agent_asks_the_poet_and_shows_both_ledgers() {
    for protocol in Protocol::ALL {
        let ask = Reply::new().call("poet", json!({"prompt": "Rain."}));
        let desk = Desk::new(protocol, [ask, say("Soft rain falls."), say("Title: Drops")]);
        let ended = run(&mut desk.command("multi_agent"), "").with_status(0);
        assert_has(&ended.stdout, "\nSoft rain falls.\n< Soft rain falls.\nTitle: Drops\n");
        assert_eq!(desk.0.requests()[1].prompt(), "Rain.");
        assert_eq!(desk.0.last().results(), ["Soft rain falls."]);
        let agents = ended.stderr.lines().map(|line| line.split_once(':').unwrap().0);
        assert_eq!(Vec::from_iter(agents), ["editor", "editor > poet", "editor"]);
    }
}

#[test]
fn a_refused_key_is_an_error_in_the_servers_words() {
    for example in EXAMPLES {
        let desk = Desk::new(Protocol::Claude, [Reply::error(Fault::Auth)]);
        let ended = run(&mut desk.command(example), "Hello\n").with_status(1);
        assert_has(&ended.stderr, "The key is not valid.");
    }
}
