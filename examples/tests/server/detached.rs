//! Turns that outlive their request: following, steering and cancelling them.

use std::time::Duration;

use agentkit_mock::{Fault, Mock, Reply};
use eventsource_reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{
    client::{Events, answer, find, refusal, text},
    replica::{PATIENCE, Replica, until},
    replicas::two,
    turns::stalled,
};

impl Replica {
    fn detach(&self, text: &str) -> RequestBuilder {
        self.post("s/turns", json!({"text": text, "detach": true}))
    }

    fn follow(&self) -> RequestBuilder {
        self.request(Method::GET, "/api/sessions/s/events")
    }

    /// Starts a stalled turn, and hangs up once its text has come.
    async fn abandon(&self) {
        let mut events = Events::open(self.detach("A story."));
        while events.next().await.unwrap()["type"] != "text_delta" {}
    }
}

/// Each event of a whole stream, with its id.
async fn with_ids(request: RequestBuilder) -> Vec<(String, Value)> {
    let body = request.send().await.unwrap().text().await.unwrap();
    let field = |frame: &str, name| {
        frame.lines().find_map(|line| line.strip_prefix(name)).unwrap().to_owned()
    };
    let frames = body.split_terminator("\n\n").filter(|frame| !frame.starts_with(':'));
    frames
        .map(|frame| (field(frame, "id: "), serde_json::from_str(&field(frame, "data: ")).unwrap()))
        .collect()
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_other_replica_follows_steers_and_cancels() {
    let model = Mock::script([stalled(), Reply::new().text("Next.")]);
    let (one, other) = two(&model).await;
    one.abandon().await;
    let mut following = Events::open(other.follow());
    while following.next().await.unwrap()["type"] != "text_delta" {}

    assert_eq!(answer(other.post("s/steer", json!({"text": "Shorter."}))).await.0, 202);
    assert_eq!(refusal(other.post("s/cancel?turn=old", json!({}))).await, (409, "conflict".into()));
    assert_eq!(answer(other.post("s/cancel", json!({}))).await.0, 204);
    // The stopped turn had not taken the steered message, so a worker answers it.
    one.says("s", &["A story.", "Once", "Shorter.", "Next."]).await;

    for (route, text, status) in [("steer", "Late.", 409), ("cancel", "", 409), ("steer", " ", 400)]
    {
        assert_eq!(answer(one.post(&format!("s/{route}"), json!({"text": text}))).await.0, status);
    }
    model.assert_valid();
}

#[tokio::test]
async fn following_goes_on_after_any_event_and_then_answers_204() {
    let model = Mock::script([
        Reply::new().text("Plain."),
        Reply::new().text("Let me look.").call("read_notes", json!({})),
        Reply::new().text("There is nothing.").pace(Duration::from_millis(5)),
        Reply::error(Fault::Auth),
    ]);
    let server = Replica::start(&model, &[]).await;
    Events::all(server.turn("s", "Not detached.")).await;
    assert_eq!(answer(server.follow()).await.0, 204);

    let (ids, events): (Vec<_>, Vec<_>) =
        with_ids(server.detach("Notes?")).await.into_iter().unzip();
    for (seen, id) in ids.iter().enumerate().take(ids.len() - 1) {
        let rest = Events::all(server.follow().header("last-event-id", id)).await;
        assert_eq!(text(&events[..=seen]) + &text(&rest), "Let me look.There is nothing.");
        assert_eq!(rest.last(), events.last());
    }
    assert_eq!(answer(server.follow().header("last-event-id", ids.last().unwrap())).await.0, 204);
    assert_eq!(answer(server.follow().header("last-event-id", "7")).await.0, 400);

    let (id, failure) = with_ids(server.detach("Again?")).await.pop().unwrap();
    assert_eq!(failure["kind"], "auth");
    assert_eq!(answer(server.follow().header("last-event-id", id)).await.0, 204);
}

#[tokio::test]
async fn approvals_and_resumes_can_be_detached_and_name_their_turn() {
    let save = Reply::new().call("save_note", json!({"text": "Milk."}));
    let model = Mock::script([save, Reply::error(Fault::Auth), stalled()]);
    let server = Replica::start(&model, &[]).await;
    let asked = Events::all(server.detach("Note this.")).await;
    assert_eq!(model.last().tools(), ["read_notes", "save_note"]);
    let id = find(&asked, "approval_request")["approval_id"].as_str().unwrap();
    let allow = server.post(&format!("s/approvals/{id}"), json!({"allow": true, "detach": true}));
    assert_eq!(with_ids(allow).await.pop().unwrap().1["kind"], "auth");

    let discard = server.request(Method::DELETE, "/api/sessions/s/pending?turn=old");
    for outdated in [discard, server.post("s/pending/resume?turn=old", json!({}))] {
        assert_eq!(refusal(outdated).await, (409, "conflict".into()));
    }
    let key = server.show("s").await["turn"].as_str().unwrap().to_owned();
    let resume = server.post(&format!("s/pending/resume?turn={key}"), json!({"detach": true}));
    assert_eq!(resume.send().await.unwrap().headers()["x-turn-key"], key);
    assert_eq!(answer(server.post(&format!("s/cancel?turn={key}"), json!({}))).await.0, 204);
    assert_eq!(
        (server.show("s").await["state"].clone(), server.notes()),
        ("idle".into(), "Milk.\n".into())
    );
}

#[tokio::test]
async fn after_a_signal_a_detached_turn_is_finished_here_or_by_the_next_replica() {
    let end = || Reply::new().text("The end.");
    for (replies, grace) in
        [(vec![end().delay(Duration::from_secs(1))], "100"), (vec![stalled(), end()], "0")]
    {
        let (calls, model) = (replies.len(), Mock::script(replies));
        let mut server = Replica::start(&model, &["--grace", grace]).await;
        drop(timeout(PATIENCE, server.detach("A story.").send()).await.unwrap().unwrap());
        until("the model's request", async || model.requests().len() == 1).await;
        server.signal("TERM");
        server.successor(&model).await.says("s", &["A story.", "The end."]).await;
        assert_eq!(model.requests().len(), calls);
    }
}
