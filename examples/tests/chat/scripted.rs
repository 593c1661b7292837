//! Prompts from arguments and pipes.

use std::time::Duration;

use agentkit_mock::{Fault, Mock, Options, Protocol, Reply, Stop, Usage};
use serde_json::json;

use crate::fixture::{Desk, Run, assert_has, bash, say};

#[test]
fn a_person_sees_the_call_its_result_the_answer_and_the_usage() {
    for protocol in Protocol::ALL {
        let usage = Usage { input: 100, output: 7, cache_read: 40, cache_write: 0 };
        let read = Reply::new().call("Read", json!({"path": "notes.txt"}));
        let mut desk = Desk::new([read.usage(usage), say("It is Heron.").usage(usage)]);
        desk.backend = protocol.backend();
        desk.put("notes.txt", "Code name: Heron\n");
        desk.put("AGENTS.md", "Answer in English.");
        assert_eq!(
            desk.run("--root . --tools Read Name?").ok().out,
            "● Read notes.txt\n  │ 1  Code name: Heron\nIt is Heron.\n\
             [tokens: 200 in, 80 of them from cache, 14 out]\n"
        );
        assert_eq!(desk.mock.last().tools(), ["Read"]);
        assert_has(&desk.mock.last().instructions(), "Answer in English.");
        desk.mock.assert_valid();
    }
}

#[test]
fn json_is_one_event_a_line_with_the_progress_of_commands() {
    let desk = Desk::new([bash("echo working; sleep 1"), say("Done.")]);
    let events = desk.run("--json --root . --yes Go").ok().events();
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.retain(|name| *name != "tool_input_delta");
    assert_eq!(
        types.join(" "),
        "message_start tool_use message_stop tool_start tool_progress tool_result message_start text_delta \
         message_stop turn_end result"
    );
    let of = |name: &str| events.iter().find(|event| event["type"] == name).unwrap();
    assert_eq!(of("tool_progress")["text"], "working\n");
    assert_eq!(of("tool_result")["tool_result"]["content"], "working\n[exit code 0]");
}

#[test]
fn each_argument_or_piped_line_is_a_turn_of_one_session() {
    let utf16: Vec<_> =
        "\u{FEFF}één\r\ntwo\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (arguments, input) in [("één two", &b""[..]), ("", "één\n \ntwo".as_bytes()), ("", &utf16)]
    {
        let desk = Desk::with(Mock::answer(|request| say(&format!("<{}>", request.prompt()))));
        let out = desk.pipe(arguments, input).ok().out;
        assert_eq!(out.lines().step_by(2).collect::<Vec<_>>(), ["<één>", "<two>"]);
        assert_eq!((desk.mock.last().messages().len(), desk.mock.last().tools().len()), (3, 0));
    }
}

#[test]
fn without_a_terminal_only_yes_allows_a_change() {
    let write = || Reply::new().call("Write", json!({"path": "a", "content": "text"}));
    let desk = Desk::new([write(), say("No."), write(), say("Done.")]);
    desk.pipe("--root . Go", b"").ok();
    assert_has(&desk.mock.last().results()[0], "--yes");
    assert_eq!(desk.get("a"), None);
    desk.run("--root . --yes Go").ok();
    assert_eq!(desk.get("a").unwrap(), "text");
}

#[test]
fn with_json_every_failure_is_the_last_line() {
    let desk = Desk::new([say("One."), Reply::error(Fault::Quota)]);
    for (arguments, words) in [
        ("--json --colour Hi", "--colour"),
        ("--json --tools Read Hi", "--root"),
        ("--json --resume", "--session"),
        ("--json --root nowhere Hi", "nowhere"),
        ("--json --root . --tools Reed Hi", "Reed"),
        ("--json --store mysql://x Hi", "sqlite:"),
    ] {
        desk.run(arguments).assert_fails("config", words);
    }
    desk.pipe("--json", b"caf\xe9\n").assert_fails("invalid_request", "UTF-8");
    assert!(desk.mock.requests().is_empty());
    desk.run("--json first second third").assert_fails("quota", "");
    assert_eq!(desk.mock.requests().len(), 2);
    desk.put(".env", "AGENTKIT_API_KEY=two words");
    desk.run("--json Hi").assert_fails("config", ".env");
}

#[test]
fn without_json_a_failure_or_a_cut_reply_is_told_in_words() {
    let desk = Desk::new([say("Half").stop(Stop::MaxTokens), Reply::error(Fault::Auth)]);
    let run = desk.run("first second");
    assert!(run.out.starts_with("Half\n[the reply stopped: max_tokens]\n"));
    assert!(run.code == Some(1) && run.err.starts_with("error: "), "{run:?}");
}

#[test]
fn after_a_cut_or_refused_answer_the_other_prompts_run_and_the_status_is_3() {
    for (first, flags) in
        [(say("Half").stop(Stop::MaxTokens), ""), (say("No.").stop(Stop::Refusal), "--json")]
    {
        let run = Desk::new([first, say("Whole.")]).run(&format!("{flags} first second"));
        assert_has(&run.out, "Whole.");
        assert_eq!(run.code, Some(3), "{run:?}");
    }
}

#[test]
fn no_text_can_command_the_terminal() {
    const NASTY: &str = "a\x1b]0;title\x07\u{9b}2J\r\x08\x7f\u{202e}z";
    for flag in ["", "--json"] {
        let calls = Reply::new().thinking(NASTY).text(NASTY).call("Read", json!({"path": "a"}));
        let failure = Reply::raw(400, json!({"error": {"message": NASTY}}).to_string());
        let desk = Desk::new([calls.call("Read", json!({"path": NASTY})), failure]);
        desk.put("a", &format!("{NASTY}\n"));
        let run = desk.run(&format!("{flag} --root . Go"));
        let all = format!("{}{}", run.out, run.err);
        assert!(all.matches("title").count() >= 5, "{all}");
        assert!(!all.contains(|c: char| c.is_control() && c != '\n' || c == '\u{202e}'), "{all:?}");
        assert!(flag.is_empty() || run.events().iter().any(|event| event["text"] == NASTY));
    }
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    for arguments in ["Hi", "--json Hi"] {
        let desk = Desk::new([say(&"word ".repeat(2000)).pace(Duration::from_millis(5))]);
        let mut child = desk.start(arguments);
        drop(child.stdout.take());
        let run = Run::of(child);
        assert_eq!((run.code, run.err.as_str()), (Some(1), ""));
    }
}

#[test]
fn a_long_conversation_is_compacted_within_the_given_window() {
    let desk = Desk::with(Options::default().context_limit(4000).answer(|_| say("Noted.")));
    let prompts = format!("{}\n", "word ".repeat(300)).repeat(20);
    let run = desk.pipe("--context-window 4000", prompts.as_bytes()).ok();
    assert_has(&run.out, "[summarised ");
    assert_eq!((run.out.matches("Noted.").count(), desk.mock.overflows()), (20, 0));
}

#[test]
fn neither_dot_env_nor_its_key_reaches_a_command() {
    let desk = Desk::new([bash(r#"echo "[$DATABASE_URL$AGENTKIT_API_KEY]""#), say("Done.")]);
    desk.put(".env", "DATABASE_URL=dev-db\nAGENTKIT_API_KEY=made-up\n");
    desk.run("--root . --yes Go").ok();
    assert_eq!(desk.mock.last().header("authorization"), Some("Bearer made-up"));
    assert_eq!(desk.mock.last().results(), ["[]\n[exit code 0]"]);
}
