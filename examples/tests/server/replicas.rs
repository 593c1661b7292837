//! Two replicas on one PostgreSQL.

use agentkit_mock::{Mock, Reply, Usage};
use serde_json::json;

use crate::{
    client::{Events, find, refusal, text},
    postgres_server::Schema,
    replica::{Replica, until},
    turns::stalled,
};

pub async fn two(model: &Mock) -> (Replica, Replica) {
    let url = Schema::create().await.url;
    let arguments = ["--store", &url];
    tokio::join!(Replica::start(model, &arguments), Replica::start(model, &arguments))
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_approval_asked_on_one_is_given_on_the_other() {
    let save = Reply::new().thinking("Save it.").call("save_note", json!({"text": "Buy milk."}));
    let model = Mock::script([save, Reply::new().text("Noted.")]);
    let (one, other) = two(&model).await;

    let asked = Events::all(one.turn("s", "Note this.")).await;
    assert_eq!(asked.last().unwrap()["outcome"], "suspended");
    let question = find(&asked, "approval_request");
    assert_eq!(one.notes(), "");
    drop(one);

    let shown = other.show("s").await;
    assert_eq!(shown["state"], "suspended");
    let shown = find(shown["events"].as_array().unwrap(), "approval_request");
    assert_eq!(
        (&shown["approval_id"], &shown["tool_use"]),
        (&question["approval_id"], &question["tool_use"])
    );
    assert_eq!(refusal(other.turn("s", "Hello?")).await, (409, "turn_pending".into()));

    let path = format!("s/approvals/{}", question["approval_id"].as_str().unwrap());
    let allow = || other.post(&path, json!({"allow": true}));
    assert_eq!(text(&Events::all(allow()).await), "Noted.");
    assert_eq!(refusal(allow()).await, (400, "invalid_request".into()));
    assert_eq!(other.notes(), "Buy milk.\n");
    model.assert_valid();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_session_busy_on_one_answers_409_on_the_other() {
    let model = Mock::script([stalled(), Reply::new().text("The end.")]);
    let (one, other) = two(&model).await;
    let mut running = Events::open(one.turn("s", "A story."));
    while running.next().await.unwrap()["type"] != "text_delta" {}
    assert_eq!(refusal(other.turn("s", "Another.")).await, (409, "turn_in_progress".into()));
    assert_eq!(model.requests().len(), 1);

    drop(running);
    until("the lease end", async || other.show("s").await["state"] == "interrupted").await;
    assert_eq!(text(&Events::all(other.post("s/pending/resume", json!({}))).await), "The end.");
    assert_eq!(text(one.show("s").await["events"].as_array().unwrap()), "The end.");
}

#[tokio::test]
async fn a_cap_on_tokens_holds_for_all_replicas_together() {
    let usage = Usage { input: 100, output: 900, ..Usage::default() };
    let model = Mock::answer(move |_| Reply::new().text("Hello.").usage(usage));
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite:{}", folder.path().join("shared.db").display());
    let arguments = ["--store", &url, "--cap-tokens", "8000"];
    let replicas =
        [Replica::start(&model, &arguments).await, Replica::start(&model, &arguments).await];

    let mut answered = Vec::new();
    for (number, replica) in replicas.iter().cycle().take(10).enumerate() {
        let events = Events::all(replica.turn(&format!("s{number}"), "Hi.")).await;
        answered.push(text(&events) == "Hello.");
        if !answered[number] {
            assert_eq!(find(&events, "error")["kind"], "budget_exceeded", "{events:?}");
        }
    }
    let calls = model.requests().len();
    assert!((4..=8).contains(&calls), "{calls} calls of 1,000 tokens");
    assert_eq!(answered, (0..10).map(|number| number < calls).collect::<Vec<_>>());
}
