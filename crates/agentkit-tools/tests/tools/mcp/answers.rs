//! Answers that a strict parser refuses.

use agentkit_core::json;
use agentkit_tools::Mcp;

use super::{call, started, stdio, tool, web_server::*};
use crate::fixture::{Fixture, assert_has};

fn saying(text: &str) -> String {
    format!(
        r#"{{"jsonrpc":"2.0","id":ID,"result":{{"content":[{{"type":"text","text":"{text}"}}]}}}}"#
    )
}

/// What the server writes, and the result or a part of the error.
fn answers() -> Vec<(String, Result<&'static str, &'static str>)> {
    let with = |fields: &str| format!(r#"{{"jsonrpc":"2.0","id":ID,{fields}}}"#);
    vec![
        (saying(r"\udc00 \ud83d\ude42 \\ud83d \ud83d"), Ok("\u{FFFD} 🙂 \\ud83d \u{FFFD}")),
        (format!("working... {{1}} {}", saying("done")), Ok("done")),
        (format!("[{}] bye", saying("done")), Ok("done")),
        (saying("done").replace(r#""jsonrpc":"2.0","#, ""), Ok("done")),
        (with(r#""error":"no such note""#), Err("refused the call: no such note")),
        (with(r#""result":null,"error":{"message":"full"}"#), Err("refused the call: full")),
        (with(r#""error":{"code":-32602.0,"message":"bad"}"#), Err("bad (error -32602)")),
        (with(r#""output":1"#), Err("no `result` or `error`")),
        (with(r#""result":{"id":99,"n":NaN}"#), Err("cannot be read: expected value")),
        (r#"{"result":{"id":99,"n":NaN},"jsonrpc":"2.0","id":ID}"#.into(), Err("may have run")),
    ]
}

async fn check(mcp: &Mcp, name: &str, answer: &str, expected: Result<&str, &str>) {
    match (call(mcp, name, json!({})).await, expected) {
        (Err(error), Err(part)) => assert_has(&error, part),
        (result, _) => assert_eq!(result.as_deref().ok(), expected.ok(), "{answer} {result:?}"),
    }
}

#[tokio::test]
async fn a_programs_answer_is_read_or_fails_its_call_at_once() {
    let f = Fixture::new();
    let mcp = started(Mcp::new([stdio::server(&f)])).await;
    assert_eq!(tool(&mcp, "mcp__s__raw").definition().description, "Cut \u{FFFD}");
    let logs = r#"{"level":"error","id":ID,"error":"a log"}
got {"jsonrpc":"2.0","id":ID,"method":"tools/call"}
sending {"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"te
{"#;
    let indented = "{\n  \"id\": ID,\n  \"result\": {\"structuredContent\": 1}\n}";
    let mut cases = answers();
    cases.extend([
        (format!("{logs}\n{}", saying("done")), Ok("done")),
        (indented.into(), Ok("1")),
        (saying("two\nlines"), Err("cannot be read")),
        (saying(&"x".repeat(17 << 20)), Err("larger than 16 MiB")),
        (saying("still here"), Ok("still here")),
    ]);
    for (answer, expected) in &cases {
        f.put("answer", format!("{answer}\n"));
        check(&mcp, "raw", &format!("{answer:.200}"), *expected).await;
    }
    assert_eq!(f.text("log").matches("\"raw\"").count(), cases.len());
}

#[tokio::test]
async fn an_answer_over_http_is_read_or_fails_its_call_at_once() {
    for era in ERAS {
        let server = WebServer::start(era).await;
        let mcp = started(Mcp::new([server.config()])).await;
        let mut cases = answers();
        cases.push((saying(&"x".repeat(17 << 20)), Err("larger than 16 MiB")));
        for (answer, expected) in &cases {
            let events = format!("x-trace: 1\ndata: {answer}\n\n");
            for body in [("text/event-stream", events), ("application/json", answer.clone())] {
                server.data().next_answer = Some(body);
                check(&mcp, "echo", &format!("{answer:.200}"), *expected).await;
            }
        }
        server.data().next_answer = Some(("text/html", "<h1>Welcome</h1>".into()));
        check(&mcp, "echo", "a page", Err("not MCP (HTTP 200 OK: <h1>Welcome")).await;
        assert_eq!(server.count("tools/call"), 2 * cases.len() + 1);
    }
}
