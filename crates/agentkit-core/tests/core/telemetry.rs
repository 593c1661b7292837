use std::sync::{Arc, Mutex};

use agentkit_core::telemetry::*;

use crate::support::*;

#[derive(Default)]
struct Lines(Mutex<Vec<String>>);

impl Lines {
    fn add(&self, turn: TurnInfo, what: String, error: Option<&Error>) {
        assert_eq!((turn.session_id, turn.tags["tenant"].as_str()), (Some("default"), "acme"));
        let error = error.map_or("ok", |error| error.kind().as_str());
        self.0.lock().unwrap().push(format!("{} {what} {error}", turn.turn_id));
    }
}

fn tokens(usage: Usage, stop_reason: Option<&StopReason>) -> String {
    format!("{} {}", usage.total_tokens.unwrap_or(0), stop_reason.map_or("-", StopReason::as_str))
}

impl Telemetry for Lines {
    fn on_provider_call(&self, r: &ProviderCallReport) {
        let what =
            format!("{}({}) {}", r.model, r.request.messages.len(), tokens(r.usage, r.stop_reason));
        self.add(r.turn, what, r.error);
    }

    fn on_provider_retry(&self, r: &ProviderCallReport) {
        self.add(r.turn, format!("retry {}", r.model), r.error);
    }

    fn on_tool_execution(&self, r: &ToolExecutionReport) {
        assert_eq!(r.is_error, r.error.is_some());
        self.add(r.turn, format!("tool {}", r.call.name), r.error);
    }

    fn on_turn_complete(&self, r: &TurnReport) {
        self.add(r.turn, format!("turn {}", tokens(r.usage, r.stop_reason)), r.error);
    }
}

#[tokio::test]
async fn each_call_and_turn_is_reported_once_however_it_ends() {
    let billed = |reply: Say| reply.usage(Usage::new(10, 2));
    let provider = script([
        billed(call("fine").and_tool_call("ghost", json!({}))),
        billed(Say::text("done")),
        billed(Say::text("half")).then_fail(Error::new(ErrorKind::Transport, "cut")),
        billed(Say::text("half")).then_stall(),
        billed(call("hangs")),
    ]);
    let lines = Arc::new(Lines::default());
    let tools = [Counter::default().tool("fine"), Counter::default().hanging_tool("hangs")];
    let agent = builder(&provider).model("m").tools(tools).telemetry(lines.clone());
    let session =
        agent.options(QueryOptions::new().tag("tenant", "acme")).build().unwrap().default_session();

    session.stream("works").finish().await.unwrap();
    session.stream("breaks").finish().await.unwrap_err();
    until(&mut session.stream("dropped in the stream"), "text_delta").await;
    until(&mut session.stream("dropped in a tool"), "tool_progress").await;
    session.stream("").finish().await.unwrap_err();
    let expected = [
        "1 m(1) 12 tool_use ok",
        "1 tool fine ok",
        "1 tool ghost tool",
        "1 m(3) 12 end_turn ok",
        "1 turn 24 end_turn ok",
        "2 m(5) 12 - transport",
        "2 turn 12 - transport",
        "2 m(5) 12 - cancelled",
        "2 turn 12 - cancelled",
        "2 m(5) 12 tool_use ok",
        "2 tool hangs cancelled",
        "2 turn 12 - cancelled",
        "0 turn 0 - invalid_request",
    ];
    assert_eq!(*lines.0.lock().unwrap(), expected);
}

#[tokio::test]
async fn an_attempt_that_is_retried_is_reported_with_its_error() {
    let limited = script([Say::error(Error::new(ErrorKind::RateLimited, "slow down"))]);
    let (provider, lines) =
        (Fallback::new(limited).or(echo(), "second"), Arc::new(Lines::default()));
    let agent = Agent::builder().provider(provider).model("first").telemetry(lines.clone());
    let agent = agent.options(QueryOptions::new().tag("tenant", "acme")).build().unwrap();
    agent.default_session().stream("hi").finish().await.unwrap();
    let lines = lines.0.lock().unwrap();
    assert_eq!((lines[0].as_str(), lines.len()), ("1 retry first rate_limited", 3));
}
