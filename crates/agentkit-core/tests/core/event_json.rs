//! The JSON of events and messages is a promise: expectations here are never changed, only added.

use std::time::Duration;

use crate::support::*;

#[tokio::test]
async fn every_event_has_its_fixed_form() {
    let native = Native::new("vendor", "{\"signature\":\"s\"}");
    let mut usage = Usage::new(9, 2);
    usage.cache_read_input_tokens = Some(0);
    let busy = Error::new(ErrorKind::RateLimited, "slow").with_status(429).with_request_id("r1");
    let first =
        script([Say::error(busy.with_retry_after(Duration::from_secs(2))), Say::text("Short.")]);
    let second = script([Say::blocks([
        Block::thinking("Hm").with_native(native.clone()),
        Block::redacted_thinking(native.clone()),
        Block::server_tool_use(ToolUse::new("s1", "search", "{\"q\": 1}")),
        Block::opaque(native),
        Block::text("Hello"),
        Block::tool_use(ToolUse::new("c1", "Read", "{\"path\": \"a.txt\"}")),
        Block::tool_use(ToolUse::new("c2", "Read", "{\"pa")),
        Block::tool_use(ToolUse::new("c3", "Pay", "")),
    ])
    .usage(usage)]);
    let read = FunctionTool::raw("Read", "", json!({"type": "object"}), |_, context| async move {
        context.progress("50%");
        Ok(vec![Block::text("a"), Block::image_data("image/png", vec![1, 2, 3])])
    });
    let agent = Agent::builder()
        .provider(Fallback::new(first).or(second, "m"))
        .tools([read, Counter::default().tool("Pay")]);
    let agent = agent.approver(|r| async move {
        if r.tool_use.name == "Pay" { Decision::Suspend } else { Decision::Allow }
    });
    let session = agent.build().unwrap().default_session();
    let lines: Vec<String> = events(session.stream("go"))
        .await
        .iter()
        .map(|e| serde_json::to_string(e).unwrap())
        .collect();
    let (starts, lines): (Vec<_>, Vec<_>) =
        lines.into_iter().partition(|line| line.starts_with(r#"{"type":"tool_start""#));
    let call = r#"{"id":"c1","name":"Read","input":{"path":"a.txt"}}"#;
    assert_eq!(starts, [format!(r#"{{"type":"tool_start","turn_id":1,"tool_use":{call}}}"#)]);
    let approval = session.pending().await.unwrap().unwrap().approval.unwrap().id;
    let expected: Vec<&str> = include_str!("fixtures/events.jsonl").lines().collect();
    assert_eq!(
        lines.iter().map(|line| line.replace(&approval, "ID")).collect::<Vec<_>>(),
        expected
    );
}

#[tokio::test]
async fn compaction_and_completion_have_their_fixed_form() {
    let agent = builder(&ScriptedProvider::from_fn(|_| Say::text("Short.")))
        .compaction(Compaction::new().max_message_tokens(200));
    let earlier = [Message::user("x".repeat(500)), Message::assistant("y".repeat(200))];
    let seen = events(
        agent
            .build()
            .unwrap()
            .stream(Query::new("go").options(QueryOptions::new().history(earlier))),
    )
    .await;
    assert_eq!(
        json!(seen[0]),
        json!({"type": "compaction", "turn_id": 1, "summarized_messages": 2, "summary": "Short."})
    );
    assert_eq!(
        json!(seen.last()),
        json!({"type": "turn_end", "turn_id": 1, "outcome": "completed", "usage": {}})
    );
}

#[test]
fn a_message_round_trips_through_its_own_json_without_loss() {
    let call = ToolUse::new("c1", "Read", "{ \"n\": 1.10, ");
    let blocks = [
        Block::thinking("").with_native(Native::new("vendor", "{ \"signature\":\"s\"}")),
        Block::tool_use(call.clone()),
        Block::tool_result(ToolResult::new(
            &call,
            [Block::pdf_data(vec![0, 255]), Block::image_url("https://example.com/a")],
        )),
    ];
    let mut message = Message::new(Role::Assistant, blocks);
    message.origin = Some(Origin::new("p", "h:1", "m"));
    let expected = json!({
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "", "native": {"format": "vendor", "json": "{ \"signature\":\"s\"}"}},
            {"type": "tool_use", "tool_use": {"id": "c1", "name": "Read", "arguments": "{ \"n\": 1.10, "}},
            {"type": "tool_result", "tool_result": {"tool_use_id": "c1", "name": "Read", "is_error": false, "content": [
                {"type": "document", "source": {"type": "data", "media_type": "application/pdf", "data": "AP8="}},
                {"type": "image", "source": {"type": "url", "url": "https://example.com/a"}},
            ]}},
        ],
        "origin": {"provider": "p", "host": "h:1", "model": "m"},
    });
    assert_eq!(json!(message), expected);
    assert_eq!(serde_json::from_value::<Message>(expected).unwrap(), message);
}

#[test]
fn events_read_back_from_their_json() {
    let more = [
        r#"{"type":"compaction","turn_id":1,"summarized_messages":2,"summary":"Short."}"#,
        r#"{"type":"tool_use","turn_id":1,"tool_use":{"id":"c","name":"t","input":"12"}}"#,
    ];
    for line in include_str!("fixtures/events.jsonl").lines().chain(more) {
        let event: Event = serde_json::from_str(line).unwrap();
        assert!(!matches!(event, Event::Unknown { .. }), "{line}");
        assert_eq!(serde_json::to_string(&event).unwrap(), line);
        // A known type that lacks its fields is an error, and does not pass as an unknown one.
        serde_json::from_value::<Event>(json!({"type": kind(&event)})).unwrap_err();
    }
}

#[test]
fn what_a_later_release_adds_is_tolerated() {
    let json = json!({"type": "weather", "turn_id": 3, "sky": "grey"});
    let event: Event = serde_json::from_value(json.clone()).unwrap();
    assert!(matches!(&event, Event::Unknown { name, .. } if name == "weather"));
    assert_eq!((event.turn_id(), json!(event)), (3, json));

    let message = json!({"role": "assistant", "content": [{"type": "audio"}, {"type": "text", "text": "Hi"}]});
    let json = json!({"type": "message_stop", "turn_id": 1, "message": message, "usage": {}, "stop_reason": "new", "extra": 1});
    let event = serde_json::from_value(json).unwrap();
    assert!(matches!(event, Event::MessageStop { message, .. } if message.text() == "Hi"));
}
