//! chat as a bot: piped input, the result line, patience and the cap on cost.

use std::{io::Write, time::Duration};

use agentkit_mock::{End, Fault, Reply, Usage};
use serde_json::json;

use crate::{
    fixture::{Desk, Run, assert_has, bash, say, task},
    terminal::prompts,
};

pub const USAGE: Usage = Usage { input: 1000, output: 100, cache_read: 0, cache_write: 0 };

#[test]
fn piped_input_joins_the_first_prompt_however_late_it_comes() {
    let desk = Desk::new(["1", "2", "3"].map(say));
    let mut child = desk.command(["Review this", "Thanks"]).spawn().unwrap();
    std::thread::sleep(Duration::from_secs(4));
    child.stdin.take().unwrap().write_all(b"-old\n+new\n").unwrap();
    Run::of(child).ok();
    assert_eq!(prompts(&desk), ["Review this\n\n-old\n+new\n", "Thanks"]);

    assert_has(&desk.pipe("Review", b"+caf\xe9").ok().err, "not all UTF-8");
    assert_eq!(prompts(&desk), ["Review\n\n+caf\u{FFFD}"]);
    desk.pipe("--json Review", b"\x7fELF\0").assert_fails("invalid_request", "binary");
}

#[test]
fn the_last_line_has_the_answer_the_totals_and_the_denied_calls() {
    let replies =
        [bash("touch a"), task("Try."), bash("touch b"), say("No."), say("Denied."), say("Bye.")];
    let desk = Desk::new(replies.map(|reply| reply.usage(USAGE)));
    let run = desk.run("--json --root . --session ci --price test-model=2,10 Go Thanks").ok();
    let result = run.events().pop().unwrap();
    assert_eq!([&result["type"], &result["session_id"], &result["text"]], ["result", "ci", "Bye."]);
    assert_eq!([&result["usage"]["input_tokens"], &result["usage"]["output_tokens"]], [6000, 600]);
    assert!((result["cost"].as_f64().unwrap() - 0.018).abs() < 1e-9, "{result}");
    let denied = result["denied_calls"].as_array().unwrap();
    let commands: Vec<_> = denied.iter().map(|call| &call["input"]["command"]).collect();
    assert_eq!(commands, ["touch a", "touch b"]);
    assert_has(denied[0]["reason"].as_str().unwrap(), "needs approval");
}

#[test]
fn the_cost_comes_from_a_table_and_is_null_or_absent_if_it_is_not_known() {
    let desk = Desk::new(["1", "2", "3"].map(|text| say(text).usage(USAGE)));
    let rates =
        json!({"mode": "chat", "input_cost_per_token": 1e-3, "output_cost_per_token": 1e-2});
    desk.put("prices.json", &json!({"test-model": rates}).to_string());
    let cost = |flags| {
        desk.run(&format!("--json {flags} Hi")).ok().events().pop().unwrap().get("cost").cloned()
    };
    assert_eq!(cost("--prices prices.json"), Some(json!(2.0)));
    assert_eq!(cost("--price other=1,1"), Some(json!(null)));
    assert_eq!(cost(""), None);
    for (flags, words) in
        [("--price m=1", "MODEL=INPUT"), ("--prices none", "none"), ("--max-cost 1", "--price")]
    {
        desk.run(&format!("--json {flags} Hi")).assert_fails("config", words);
    }
}

#[test]
fn the_cap_stops_a_run_and_its_tasks_before_it_is_passed() {
    let costly = |reply: Reply| reply.usage(Usage { input: 10, output: 1000, ..USAGE });
    let desk = Desk::new([task("Go on."), bash("true"), bash("true"), bash("true")].map(costly));
    let run = desk.run("--json --root . --price test-model=0,1000 --max-cost 2.5 Go");
    run.assert_fails("budget_exceeded", "");
    assert_eq!(desk.mock.requests().len(), 2);
}

#[test]
fn an_overloaded_server_is_waited_out_also_after_part_of_a_reply() {
    let busy = || Reply::error(Fault::Overloaded);
    let broken = say("Half of it").until("Half").end(End::Error(Fault::Overloaded));
    let desk = Desk::new([busy(), busy(), busy(), broken, say("Whole.")]);
    let events = desk.run("--json Hi").ok().events();
    let retries: Vec<_> = events.iter().filter(|event| event["type"] == "retry").collect();
    assert_eq!((retries.len(), &retries[3]["discard_partial"]), (4, &json!(true)));
    assert_eq!(events.last().unwrap()["text"], "Whole.");
}
