//! A broken stream is an error of the right kind: never a hang, a panic or a partial success.

use agentkit::{ErrorKind, StopReason, json};
use agentkit_mock::{End, Fault, Protocol, Reply, Stop};

use crate::rig::{Rig, chat_stream, drain, echoes, finish, says, shown};

on_each_protocol!(
    a_stream_that_ends_early_is_a_transport_error,
    a_stream_that_ends_inside_a_line_is_a_transport_error,
    an_error_event_after_text_fails_with_the_servers_words,
    a_page_in_place_of_a_stream_is_a_protocol_error,
    a_line_that_is_not_json_is_a_protocol_error,
    bytes_that_are_not_utf8_are_a_protocol_error,
    unknown_events_and_fields_pass,
    each_vendor_error_has_its_kind,
    an_error_body_under_status_200_keeps_its_message,
    a_filtered_or_overlong_reply_runs_no_call,
);

async fn a_stream_that_ends_early_is_a_transport_error(protocol: Protocol) {
    for end in [End::Clean, End::Cut] {
        let text = says("Half a reply").until("Half");
        let call = Reply::new().call_text("echo", r#"{"text":"half of a call, and its end"}"#);
        for reply in [text, call.until("half")] {
            let rig = Rig::new(protocol, [reply.end(end)]);
            let error = rig.fails().await;
            assert_eq!(
                (error.kind(), error.is_retryable()),
                (ErrorKind::Transport, true),
                "{error}"
            );
            assert_eq!(error.request_id(), Some("req_0"));
            assert!(rig.runs().is_empty());
        }
    }
}

async fn a_stream_that_ends_inside_a_line_is_a_transport_error(protocol: Protocol) {
    let reply = echoes("the start, and the ending").until("ending").edit(|events| {
        let last = events.last_mut().unwrap();
        last.truncate(last.find("ending").unwrap());
    });
    let rig = Rig::new(protocol, [reply]);
    assert_eq!(rig.fails().await.kind(), ErrorKind::Transport);
    assert!(rig.runs().is_empty());
}

async fn an_error_event_after_text_fails_with_the_servers_words(protocol: Protocol) {
    let reply = says("Half a reply").until("Half").end(End::Error(Fault::Overloaded));
    let rig = Rig::new(protocol, [reply]);
    let (events, outcome) = drain(rig.agent().stream("Go")).await;
    let error = outcome.unwrap_err();
    assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::Overloaded, true));
    assert!(error.message().contains("Overloaded"), "{error}");
    assert_eq!((shown(&events).as_str(), rig.request_count()), ("Half ", 1));
}

async fn a_page_in_place_of_a_stream_is_a_protocol_error(protocol: Protocol) {
    let page = Reply::raw(200, "<html><body>Sign in to the hotel's network</body></html>");
    let rig = Rig::new(protocol, [page.header("content-type", "text/html")]);
    let error = rig.fails().await;
    assert_eq!(error.kind(), ErrorKind::Protocol);
    assert!(error.to_string().contains("text/html"), "{error}");
}

async fn a_line_that_is_not_json_is_a_protocol_error(protocol: Protocol) {
    let damaged = says("Some text").call("echo", json!({})).edit(|events| {
        let text = events.iter_mut().find(|event| event.contains("Some ")).unwrap();
        *text = text.replace("Some ", "Some\"");
    });
    let inserted = echoes("a").edit(|events| events.insert(2, "data: oops\n\n".into()));
    for reply in [damaged, inserted] {
        let rig = Rig::new(protocol, [reply]);
        assert_eq!(rig.fails().await.kind(), ErrorKind::Protocol);
        assert!(rig.runs().is_empty());
    }
}

async fn bytes_that_are_not_utf8_are_a_protocol_error(protocol: Protocol) {
    let rig = Rig::new(protocol, [Reply::raw(200, b"data: {\"a\":\"\xff\"}\n\n").end(End::Stall)]);
    assert_eq!(rig.fails().await.kind(), ErrorKind::Protocol);
}

async fn unknown_events_and_fields_pass(protocol: Protocol) {
    let reply = says("Still here").edit(move |events| {
        for event in events.iter_mut() {
            *event = event.replace("data: {", r#"data: {"novel":[{"a":null}],"#);
            *event = event.replace(r#""delta":{""#, r#""delta":{"novel":1,""#);
        }
        // Its fields have the names of known ones, and other types.
        let novel = json!({"type": "novel", "index": "x", "delta": [1], "item": 2, "message": 3});
        let name = if protocol == Protocol::Chat { "" } else { "event: novel\n" };
        events.insert(2, format!("{name}data: {novel}\n\n"));
    });
    assert_eq!(Rig::new(protocol, [reply]).succeeds().await.text, "Still here");
}

#[tokio::test]
async fn an_unknown_block_passes_and_returns_as_it_came() {
    for protocol in [Protocol::Claude, Protocol::Responses] {
        let first = Reply::new().server_search("cats").call("echo", json!({})).edit(|events| {
            events.iter_mut().for_each(|event| *event = event.replace("web_search", "novel"));
        });
        let rig = Rig::new(protocol, [first, says("Done.")]);
        rig.succeeds().await;
        let novel = if protocol == Protocol::Claude { "novel_tool_result" } else { "novel_call" };
        let body = &rig.mock.last().body;
        assert!(body.contains(novel) && body.contains(r#""query":"cats""#), "{body}");
    }
}

async fn each_vendor_error_has_its_kind(protocol: Protocol) {
    for (fault, kind, retryable) in [
        (Fault::Auth, ErrorKind::Auth, false),
        (Fault::Quota, ErrorKind::Quota, false),
        (Fault::Overflow, ErrorKind::ContextOverflow, false),
        (Fault::RateLimited, ErrorKind::RateLimited, true),
        (Fault::Overloaded, ErrorKind::Overloaded, true),
    ] {
        let replies = [Reply::error(fault), Reply::new().take(1).end(End::Error(fault))];
        let rig = Rig::new(protocol, replies).http(|http| http.max_retries(0));
        let (as_status, in_stream) = (rig.fails().await, rig.fails().await);
        assert!(as_status.status() >= Some(400));
        assert_eq!(as_status.request_id(), Some("req_0"));
        for error in [as_status, in_stream] {
            assert_eq!((error.kind(), error.is_retryable()), (kind, retryable), "{error}");
        }
    }
}

#[tokio::test]
async fn chat_text_that_ends_with_done_needs_no_finish_reason() {
    let rig = Rig::new(Protocol::Chat, [chat_stream(&[json!({"content": "Hi"})], None)]);
    let turn = rig.succeeds().await;
    assert_eq!((turn.text.as_str(), turn.stop_reason), ("Hi", StopReason::END_TURN));
    assert_eq!(turn.usage, agentkit::Usage::default(), "nothing was reported");
}

#[tokio::test]
async fn a_broken_stream_reports_the_usage_so_far() {
    let rig = Rig::new(Protocol::Claude, [echoes("a"), says("Half a reply").until("Half")]);
    let error = rig.fails().await;
    let sent: u64 = rig.mock.requests().iter().map(|request| request.tokens()).sum();
    assert_eq!(error.usage().unwrap().input_tokens, Some(sent));
    assert_eq!(error.ledger().iter().map(|call| call.partial).collect::<Vec<_>>(), [false, true]);
}

async fn an_error_body_under_status_200_keeps_its_message(protocol: Protocol) {
    let body = json!({"error": {"message": "No such route", "type": "invalid_request_error"}});
    let reply = Reply::raw(200, body.to_string()).header("content-type", "application/json");
    let error = Rig::new(protocol, [reply]).fails().await;
    assert!(error.message().contains("No such route"), "{error}");
}

/// `reply`, which stops at the output limit, with another reason of the vendor's in its place.
fn stopped_for(reason: &'static str, reply: Reply) -> Reply {
    reply.stop(Stop::MaxTokens).edit(move |events| {
        for limit in ["\"max_tokens\"", "\"max_output_tokens\"", "\"length\""] {
            events
                .iter_mut()
                .for_each(|event| *event = event.replace(limit, &format!("{reason:?}")));
        }
    })
}

async fn a_filtered_or_overlong_reply_runs_no_call(protocol: Protocol) {
    let (filtered, overlong) = match protocol {
        Protocol::Claude => ("refusal", "model_context_window_exceeded"),
        Protocol::Responses => ("content_filter", "max_output_tokens"),
        Protocol::Chat => ("content_filter", "model_length"),
    };
    let full = match protocol {
        Protocol::Responses => StopReason::MAX_TOKENS,
        _ => StopReason::CONTEXT_WINDOW_EXCEEDED,
    };
    for (reason, ours) in [
        (filtered, StopReason::REFUSAL),
        (overlong, full),
        ("reason_of_next_year", StopReason::new("reason_of_next_year")),
    ] {
        let rig = Rig::new(protocol, [stopped_for(reason, echoes("a")), says("Ok.")]);
        assert_eq!(finish(rig.session().await.stream("Go")).await.stop_reason, ours);
        finish(rig.session().await.stream("Again")).await;
        assert!(rig.runs().is_empty());
    }
}

#[tokio::test]
async fn a_reply_that_claude_could_not_hold_to_its_schema_is_discarded() {
    let failed = stopped_for("schema_enforcement_failed", echoes("a"));
    let rig = Rig::new(Protocol::Claude, [failed.clone(), failed.clone(), failed]);
    assert!(rig.fails().await.is_retryable());
    assert!(rig.runs().is_empty());
}
