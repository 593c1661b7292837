use agentkit_mock::{End, Fault, Mock, Reply};
use eventsource_reqwest::Method;
use serde_json::json;

use crate::{
    client::{Events, answer, find, refusal, text},
    replica::{Replica, until},
};

/// A reply that begins and never ends.
pub fn stalled() -> Reply {
    Reply::new().text("Once upon a time").until("Once").end(End::Stall)
}

#[tokio::test]
async fn a_turn_streams_and_is_there_after_a_restart() {
    let awkward = "One.\n\ndata: two\r\nevent: three \0 é 🦀";
    let model = Mock::script([
        Reply::new().thinking("Look first.").call("read_notes", json!({})),
        Reply::new().text(awkward),
    ]);
    let server = Replica::start(&model, &[]).await;
    let id = "a%2Fb%20%C3%A9";
    let events = Events::all(server.turn(id, awkward)).await;
    assert_eq!(events[0], json!({"type": "message_start", "turn_id": 1}));
    assert_eq!(find(&events, "tool_result")["tool_result"]["content"], "No notes yet.");
    assert_eq!((text(&events), model.last().prompt()), (awkward.into(), awkward.into()));
    assert_eq!(events.last().unwrap()["outcome"], "completed");

    let store = server.store();
    let server = Replica::start(&model, &["--store", &store]).await;
    let (tool_use, tool_result) = (find(&events, "tool_use"), find(&events, "tool_result"));
    let stored = json!([
        {"type": "prompt", "text": awkward},
        {"type": "thinking_delta", "text": "Look first."},
        {"type": "tool_use", "tool_use": tool_use["tool_use"]},
        {"type": "tool_result", "tool_result": tool_result["tool_result"]},
        {"type": "text_delta", "text": awkward},
    ]);
    assert_eq!(server.show(id).await, json!({"state": "idle", "events": stored}));
    assert_eq!(
        answer(server.request(Method::GET, "/api/sessions")).await.1[0]["session_id"],
        "a/b é"
    );

    assert_eq!(answer(server.request(Method::DELETE, &format!("/api/sessions/{id}"))).await.0, 204);
    assert_eq!(server.show(id).await["kind"], "session_not_found");
    model.assert_valid();
}

#[tokio::test]
async fn a_busy_session_answers_409_until_its_client_goes_away() {
    let model = Mock::script([stalled(), Reply::new().text("The end.")]);
    let server = Replica::start(&model, &[]).await;
    let mut first = Events::open(server.turn("s", "A story."));
    while first.next().await.unwrap()["type"] != "text_delta" {}
    assert_eq!(refusal(server.turn("s", "Another.")).await, (409, "turn_in_progress".into()));
    assert_eq!(server.show("s").await["state"], "running");

    drop(first);
    until("the model's request close", async || model.open_connections() == 0).await;
    until("the lease end", async || server.show("s").await["state"] == "interrupted").await;
    assert_eq!(refusal(server.turn("s", "Another.")).await, (409, "turn_pending".into()));
    assert_eq!(text(&Events::all(server.post("s/pending/resume", json!({}))).await), "The end.");
    assert_eq!(model.requests().len(), 2);
}

#[tokio::test]
async fn a_failure_is_the_last_event_and_its_turn_can_be_discarded() {
    let model = Mock::script([Reply::error(Fault::Auth), Reply::new().text("Hello.")]);
    let server = Replica::start(&model, &[]).await;
    let events = Events::all(server.turn("s", "Lost.")).await;
    assert_eq!(
        (&events.last().unwrap()["type"], &events.last().unwrap()["kind"]),
        (&json!("error"), &json!("auth"))
    );
    assert_eq!(answer(server.request(Method::DELETE, "/api/sessions/s/pending")).await.0, 204);
    assert_eq!(text(&Events::all(server.turn("s", "Hi.")).await), "Hello.");
    assert_eq!(model.last().messages().len(), 1);
}

#[tokio::test]
async fn a_denied_call_does_not_run() {
    let save = Reply::new().call("save_note", json!({"text": "Buy milk."}));
    let model = Mock::script([save, Reply::new().text("As you wish.")]);
    let server = Replica::start(&model, &[]).await;
    let asked = Events::all(server.turn("s", "Note this.")).await;
    let id = find(&asked, "approval_request")["approval_id"].as_str().unwrap();
    let events =
        Events::all(server.post(&format!("s/approvals/{id}"), json!({"allow": false}))).await;
    assert_eq!((text(&events), server.notes()), ("As you wish.".into(), String::new()));
    assert!(model.last().results()[0].contains("the user said no"));
}

#[tokio::test]
async fn a_cached_session_follows_what_another_replica_does() {
    let model = Mock::answer(|_| Reply::new().text("Yes."));
    let one = Replica::start(&model, &[]).await;
    let store = one.store();
    let other = Replica::start(&model, &["--store", &store]).await;
    let messages_sent_by = async |server: &Replica| {
        assert_eq!(text(&Events::all(server.turn("s", "Well?")).await), "Yes.");
        model.last().messages().len()
    };
    let delete = async || answer(other.request(Method::DELETE, "/api/sessions/s")).await.0;

    assert_eq!(messages_sent_by(&one).await, 1);
    assert_eq!(messages_sent_by(&other).await, 3);
    assert_eq!(messages_sent_by(&one).await, 5);
    assert_eq!(delete().await, 204);
    assert_eq!(messages_sent_by(&one).await, 1);
    assert_eq!(messages_sent_by(&one).await, 3);
    assert_eq!(delete().await, 204);
    assert_eq!(messages_sent_by(&other).await, 1);
    assert_eq!(messages_sent_by(&one).await, 3);
}
