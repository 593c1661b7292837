//! A message that was accepted is answered once, whatever becomes of the server.

use std::time::{Duration, Instant};

use agentkit_mock::{Fault, Mock, Reply};
use eventsource_reqwest::Method;
use serde_json::{Value, json};

use crate::{
    client::{Events, answer, find, refusal},
    replica::{Replica, until},
    replicas::two,
    turns::stalled,
};

impl Replica {
    async fn send(&self, session: &str, id: &str, text: &str) {
        let request = self.post(&format!("{session}/messages"), json!({"id": id, "text": text}));
        assert_eq!(answer(request).await.0, 202);
    }

    async fn unfinished(&self, query: &str) -> Vec<Value> {
        let rows = answer(self.request(Method::GET, &format!("/api/unfinished{query}"))).await.1;
        serde_json::from_value(rows).unwrap()
    }
}

#[tokio::test]
async fn a_repeat_on_any_replica_is_answered_once() {
    let model = Mock::answer(|_| Reply::new().text("Yes."));
    let one = Replica::start(&model, &[]).await;
    let other = Replica::start(&model, &["--store", &one.store()]).await;
    tokio::join!(one.send("s", "a", "First?"), other.send("s", "a", "First?"));
    one.says("s", &["First?", "Yes."]).await;
    other.send("s", "a", "First, again?").await;
    other.send("s", "b", "Second?").await;
    one.says("s", &["First?", "Yes.", "Second?", "Yes."]).await;
    assert_eq!(model.requests().len(), 2);
}

#[tokio::test]
async fn a_timer_outlasts_a_kill_and_waits_for_its_time() {
    let model = Mock::script([Reply::new().text("Awake.")]);
    let (mut server, began) = (Replica::start(&model, &[]).await, Instant::now());
    let timer = json!({"id": "a", "text": "Wake up.", "delay_seconds": 2.5});
    assert_eq!(answer(server.post("s/messages", timer)).await.0, 202);
    server.process.kill().await.unwrap();
    server.restart(&model).await.says("s", &["Wake up.", "Awake."]).await;
    assert!(began.elapsed() >= Duration::from_millis(2500));
}

/// Leaves a turn in the middle of its answer, after it has saved a note, and kills the replica.
async fn kill_during_a_turn(server: &mut Replica, model: &Mock) {
    let save = Reply::new().call("save_note", json!({"text": "Milk."}));
    model.push([save, stalled(), Reply::new().text("Saved it.")]);
    server.send("s", "a", "Note this.").await;
    until("the question", async || server.show("s").await["state"] == "suspended").await;
    let shown = server.show("s").await;
    let id = &find(shown["events"].as_array().unwrap(), "approval_request")["approval_id"];
    let path = format!("s/approvals/{}", id.as_str().unwrap());
    let mut events = Events::open(server.post(&path, json!({"allow": true, "detach": true})));
    while events.next().await.unwrap()["type"] != "text_delta" {}
    server.process.kill().await.unwrap();
}

async fn assert_finishes_once(killed: &Replica, next: &Replica, model: &Mock) {
    next.send("s", "a", "Note this.").await;
    next.says("s", &["Note this.", "Saved it."]).await;
    assert_eq!([killed.notes(), next.notes()], ["Milk.\n", ""]);
    assert_eq!((model.requests().len(), next.unfinished("").await), (3, vec![]));
    model.assert_valid();
}

#[tokio::test]
async fn a_restarted_server_finishes_a_killed_ones_turn() {
    let model = Mock::script([]);
    let mut server = Replica::start(&model, &[]).await;
    kill_during_a_turn(&mut server, &model).await;
    assert_finishes_once(&server, &server.restart(&model).await, &model).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_other_replica_finishes_a_killed_ones_turn() {
    let model = Mock::script([]);
    let (mut one, other) = two(&model).await;
    kill_during_a_turn(&mut one, &model).await;
    assert_finishes_once(&one, &other, &model).await;
}

#[tokio::test]
async fn unfinished_turns_are_listed_and_a_workers_failures_logged_once() {
    let model = Mock::script([]);
    // A folder cannot be read as a file.
    let server = Replica::start(&model, &["--notes", "."]).await;
    let missing = json!({"error": {"type": "not_found_error", "message": "none at gpu.internal"}});
    let scripts = [
        vec![Reply::new().call("save_note", json!({"text": "Milk."}))],
        vec![Reply::new().call("read_notes", json!({})), Reply::raw(404, missing.to_string())],
        vec![Reply::error(Fault::Auth)],
    ];
    for (id, replies) in ["a", "b", "c"].into_iter().zip(scripts) {
        model.push(replies);
        server.send(id, "1", "Go.").await;
        let has_stopped = async || {
            ["suspended", "interrupted"].map(Value::from).contains(&server.show(id).await["state"])
        };
        until("the turn's end", has_stopped).await;
    }
    let rows = server.unfinished("").await;
    let brief = |row: &Value| json!([row["session_id"], row["status"], row["error"]["kind"]]);
    assert_eq!(
        rows.iter().map(brief).collect::<Value>(),
        json!([
            ["a", "suspended", null],
            ["b", "failed", "invalid_request"],
            ["c", "failed", "auth"]
        ])
    );
    assert_eq!(server.unfinished("?after=b").await[0]["session_id"], "c");
    until("the log", async || server.log().matches("a failed turn is left").count() == 2).await;
    for cause in ["Is a directory", "gpu.internal"] {
        assert!(!json!(rows).to_string().contains(cause));
        assert_eq!(server.log().matches(cause).count(), 1, "{}", server.log());
    }
}

#[tokio::test]
async fn a_bad_message_or_a_full_inbox_is_refused_with_its_cause() {
    let model = Mock::script([]);
    let server = Replica::start(&model, &[]).await;
    for (body, status, cause) in [
        (json!({"id": "", "text": "Hi."}), 400, "`id`"),
        (json!({"id": "x".repeat(513), "text": "Hi."}), 400, "`id`"),
        (json!({"text": "Hi."}), 422, "`id`"),
        (json!({"id": "a", "text": " "}), 400, "`text`"),
        (json!({"id": "a", "text": "Hi.", "delay_seconds": -1}), 400, "`delay_seconds`"),
        (json!({"id": "a", "text": "Hi.", "delay_seconds": 4e8}), 400, "`delay_seconds`"),
        (json!({"id": "a", "text": "Hi.", "delay_seconds": 1e300}), 400, "`delay_seconds`"),
        (json!({"id": "a", "text": "Hi.", "delay_seconds": "soon"}), 422, "delay_seconds"),
    ] {
        let (got, error) = answer(server.post("s/messages", body)).await;
        assert!(got == status && error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    assert_eq!(server.show("s").await["kind"], "session_not_found");

    let timer = |id: u32| {
        server
            .post("s/messages", json!({"id": id.to_string(), "text": "Hi.", "delay_seconds": 9000}))
    };
    for id in 0..1024 {
        assert_eq!(answer(timer(id)).await.0, 202);
    }
    assert_eq!(refusal(timer(1024)).await, (429, "limit_exceeded".into()));
    assert_eq!(answer(timer(0)).await.0, 202);
}
