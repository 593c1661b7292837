//! Servers on Streamable HTTP, in both eras.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::{Duration, Instant},
};

use agentkit_core::{Error, ErrorKind, Event, Value, json};
use agentkit_tools::{ElicitationAnswer, Mcp, McpServer};
use axum::http::StatusCode;

use super::{call, failure, started, web_server::*};
use crate::{
    fixture::{assert_has, eventually},
    turns::{builder, calls, obedient, offers, results, run, session},
};

#[tokio::test]
async fn every_request_has_the_headers_and_a_fresh_token() {
    for era in ERAS {
        let (server, issued) = (WebServer::start(era).await, AtomicU32::new(0));
        let token =
            move || std::future::ready(Ok(issued.fetch_add(1, Ordering::SeqCst).to_string()));
        let config = server.config().header("X-Team", "red").header("Authorization", "old");
        let mcp = started(Mcp::new([config.header("Accept", "*/*").token(token)])).await;
        assert_eq!(call(&mcp, "echo", text("hi")).await.unwrap(), "hi");
        assert_eq!(server.count("initialize"), usize::from(era == Era::Legacy));
        let mut tokens = std::collections::BTreeSet::new();
        for (headers, _) in &server.data().received {
            assert_eq!(headers["x-team"], "red");
            let token = headers["authorization"].to_str().unwrap().strip_prefix("Bearer ").unwrap();
            assert!(tokens.insert(token.to_owned()));
        }
    }
}

#[tokio::test]
async fn a_server_that_cannot_be_reached_is_explained_without_its_secrets() {
    let server = WebServer::start(Era::Modern).await;
    // A socket that is bound and does not listen refuses connections, and keeps its port ours.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let no_token = || async { Err(Error::new(ErrorKind::Config, "the vault is sealed")) };
    let cases = [
        (
            McpServer::http("a", format!("http://{}/?k=SECRET", closed.local_addr().unwrap())),
            "refused",
        ),
        (McpServer::http("b", format!("{}/SECRET", server.url)), "404"),
        (McpServer::http("c", "SECRET"), "URL is not valid"),
        (
            McpServer::http("d", &server.url).header("key", "SEC\nRET"),
            "header \"key\" is not valid",
        ),
        (McpServer::http("f", &server.url).header("key", "SEC\u{A0}RET"), "plain ASCII"),
        (McpServer::http("e", &server.url).token(no_token), "the vault is sealed"),
    ];
    let statuses = Mcp::new(cases.iter().map(|(server, _)| server.clone())).start().await;
    for (status, (_, cause)) in statuses.iter().zip(cases) {
        assert_has(failure(status), cause);
        assert!(!failure(status).contains("SEC") && !failure(status).contains("rmcp"));
    }
}

#[tokio::test]
async fn an_outage_or_a_restart_costs_at_most_one_error() {
    for era in ERAS {
        let server = WebServer::start(era).await;
        let mcp = started(Mcp::new([server.config()])).await;
        eventually("listening", || era == Era::Legacy || !server.data().streams.is_empty()).await;
        for status in [StatusCode::SERVICE_UNAVAILABLE, StatusCode::UNAUTHORIZED] {
            server.data().next_refusal = Some((status, Value::Null));
            assert_has(&call(&mcp, "echo", text("hi")).await.unwrap_err(), status.as_str());
            assert_eq!(call(&mcp, "echo", text("hi")).await.unwrap(), "hi");
        }
        assert_eq!(server.count("tools/call"), 4);
    }
    let server = WebServer::start(Era::Legacy).await;
    let mcp = started(Mcp::new([server.config()])).await;
    server.data().session = (1, StatusCode::NOT_FOUND);
    assert_eq!(call(&mcp, "echo", text("hi")).await.unwrap(), "hi");
    server.data().session = (2, StatusCode::BAD_REQUEST);
    assert_has(&call(&mcp, "echo", text("hi")).await.unwrap_err(), "refused the call: No.");
    assert_eq!(call(&mcp, "echo", text("hi")).await.unwrap(), "hi");
}

#[tokio::test]
async fn progress_arrives_in_order_and_a_call_ends_with_its_turn_or_its_stream() {
    for era in ERAS {
        let server = WebServer::start(era).await;
        let agent = builder(&obedient()).hook(Mcp::new([server.config()])).build().unwrap();
        let waiting = async || {
            let mut events = agent.stream(calls(&[("mcp__s__wait", json!({}))]));
            let mut notes = String::new();
            while !notes.contains("3/3") {
                if let Event::ToolProgress { text, .. } = events.next().await.unwrap().unwrap() {
                    notes += &text;
                }
            }
            assert_eq!(notes, "Step (1/3)\nStep (2/3)\nStep (3/3)\n");
            let streams = &mut server.data().streams;
            let at = streams.iter().position(|(request, _)| request["method"] == "tools/call");
            (events, streams.remove(at.unwrap()).1)
        };
        let (events, stream) = waiting().await;
        drop(events);
        eventually("cancelled", || match era {
            Era::Legacy => server.count("notifications/cancelled") == 1,
            Era::Modern => stream.is_closed(),
        })
        .await;

        let (events, stream) = waiting().await;
        drop(stream);
        assert_has(&results(&events.finish().await.unwrap().messages)[0], "may have run");
        assert_eq!(server.count("tools/call"), 2);
    }
}

#[tokio::test]
async fn a_changed_list_is_offered_from_the_next_step() {
    for era in ERAS {
        let (server, provider) = (WebServer::start(era).await, obedient());
        let session = session(builder(&provider).hook(Mcp::new([server.config()]))).await;
        let turn = [("mcp__s__grow", json!({})), ("mcp__s__grown", json!({}))];
        assert_eq!(run(&session, &turn).await, ["added", "grown {}"]);
        let lists = server.count("tools/list");
        run(&session, &[]).await;
        assert_eq!(server.count("tools/list"), lists);
        if era == Era::Modern {
            server.data().tools.push(listed("announced"));
            let (request, stream) = server.data().streams[0].clone();
            let meta = json!({"io.modelcontextprotocol/subscriptionId": request["id"]});
            stream.send(notification("tools/list_changed", json!({"_meta": meta}))).unwrap();
            let has_arrived = async {
                while !offers(&provider).pop().unwrap().contains(&"mcp__s__announced".into()) {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                    run(&session, &[]).await;
                }
            };
            tokio::time::timeout(Duration::from_secs(30), has_arrived).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_form_goes_to_the_handler_and_its_time_does_not_count() {
    for era in ERAS {
        let server = WebServer::start(era).await;
        let config =
            server.config().timeout(Duration::from_secs(2)).on_elicitation(|form| async move {
                assert_eq!((&*form.server, &*form.message), ("s", "Who?"));
                assert!(form.context.is_some() && form.schema["properties"]["name"].is_object());
                tokio::time::sleep(Duration::from_millis(2200)).await;
                ElicitationAnswer::Accept(json!({"name": "Ada"}))
            });
        let answer = call(&started(Mcp::new([config])).await, "ask", json!({})).await.unwrap();
        assert_eq!(answer, r#"{"action":"accept","content":{"name":"Ada","age":30}}"#);
        let without_handler = started(Mcp::new([server.config()])).await;
        // A legacy server's request gets an error, since the client did not offer forms.
        let expected = if era == Era::Modern { r#"{"action":"decline"}"# } else { "null" };
        assert_eq!(call(&without_handler, "ask", json!({})).await.unwrap(), expected);
    }
}

#[tokio::test]
async fn resources_are_listed_and_read_through_tools() {
    for era in ERAS {
        let server = WebServer::start(era).await;
        let mcp = started(Mcp::new([server.config()])).await;
        assert_eq!(call(&mcp, "list_resources", json!({})).await.unwrap(), "memo://a | A memo");
        let read = call(&mcp, "read_resource", json!({"uri": "memo://a"})).await;
        assert_eq!(read.unwrap(), "[memo://a]\nMilk");
    }
}

#[tokio::test]
async fn an_empty_cursor_is_followed_once() {
    for cursors in [vec![""], vec!["2", ""]] {
        let server = WebServer::start(Era::Modern).await;
        server.data().cursors = cursors;
        let mcp = started(Mcp::new([server.config()])).await;
        assert_eq!(call(&mcp, "echo", text("hi")).await.unwrap(), "hi");
        assert!(mcp.status()[0].tools.contains(&"mcp__s__wait".into()));
        assert!(server.count("tools/list") <= 3);
    }
}

#[tokio::test]
async fn a_server_that_is_too_busy_to_list_its_tools_delays_only_one_step() {
    let limit = Duration::from_secs(4);
    let (server, provider) = (WebServer::start(Era::Legacy).await, obedient());
    let mcp = started(Mcp::new([server.config().start_timeout(limit)])).await;
    let session = session(builder(&provider).hook(mcp.clone())).await;
    let working = tokio::spawn({
        let mcp = mcp.clone();
        async move { call(&mcp, "wait", json!({})).await }
    });
    eventually("working", || !server.data().streams.is_empty()).await;
    let (request, stream) = server.data().streams.remove(0);
    call(&mcp, "grow", json!({})).await.unwrap();
    server.data().is_busy = true;

    let start = Instant::now();
    run(&session, &[]).await;
    assert!((limit..2 * limit).contains(&start.elapsed()), "{:?}", start.elapsed());
    let start = Instant::now();
    for _ in 0..3 {
        run(&session, &[]).await;
    }
    assert!(start.elapsed() < limit, "{:?}", start.elapsed());
    assert!(offers(&provider).iter().all(|offer| *offer == offers(&provider)[0]));

    // Once the server is free, a step waits for the new list again.
    server.data().is_busy = false;
    stream.send(response(&request, text("done"))).unwrap();
    assert_eq!(working.await.unwrap().unwrap(), "done");
    assert_eq!(run(&session, &[("mcp__s__grown", json!({}))]).await, ["grown {}"]);
}
