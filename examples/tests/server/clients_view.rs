//! What the server's own routes keep from a client: causes, rejected replies and staff's decisions.

use agentkit_mock::{Fault, Mock, Reply};
use eventsource_reqwest::Method;
use serde_json::{Value, json};

use crate::{
    client::{Events, answer, find, text},
    replica::{Replica, until},
};

impl Replica {
    /// Runs a turn, and returns all that any route then shows of it.
    async fn all_views(&self, id: &str, detach: bool) -> String {
        let body = json!({"text": "Go.", "detach": detach});
        let mut views = Events::all(self.post(&format!("{id}/turns"), body)).await;
        if detach {
            let follow = self.request(Method::GET, &format!("/api/sessions/{id}/events"));
            views.extend(Events::all(follow).await);
        }
        for route in ["sessions", "page/chats", "chat"] {
            views.push(answer(self.request(Method::GET, &format!("/api/{route}/{id}"))).await.1);
        }
        Value::from(views).to_string()
    }
}

#[tokio::test]
async fn the_cause_of_a_failure_is_logged_once_and_reaches_no_client() {
    let model = Mock::script([]);
    // A folder cannot be read as a file.
    let server = Replica::start(&model, &["--notes", "."]).await;
    for (turns, detach) in [(1, false), (2, true)] {
        let failure = |status, message| {
            let body = json!({"type": "error", "error": {"type": "api_error", "message": message}});
            Reply::raw(status, body.to_string()).header("retry-after", "0")
        };
        model.push([
            failure(500, "db.internal is down"),
            Reply::new().call("read_notes", json!({})),
            failure(404, "no model test-model at gpu.internal"),
        ]);
        let seen = server.all_views(&turns.to_string(), detach).await;
        assert!(seen.contains("The model could not take this request."), "{seen}");
        until("the log's line", async || server.log().matches("a turn failed").count() == turns)
            .await;
        for cause in ["db.internal", "Is a directory", "gpu.internal"] {
            assert!(!seen.contains(cause), "{seen}");
            assert_eq!(server.log().matches(cause).count(), turns, "{}", server.log());
        }
    }
}

#[tokio::test]
async fn a_rejected_reply_is_on_no_route() {
    let model = Mock::script([]);
    let server = Replica::start(&model, &["--forbid", "guarantee"]).await;
    for detach in [false, true] {
        model.push(["We guarantee it.", "Perhaps."].map(|text| Reply::new().text(text)));
        let seen = server.all_views(&detach.to_string(), detach).await;
        assert!(seen.contains("Perhaps.") && !seen.contains("guarantee"), "{seen}");
    }
    model.assert_valid();
}

#[tokio::test]
async fn only_staff_decide_or_end_their_approval() {
    let save = Reply::new().call("save_note", json!({"text": "Milk."}));
    let model = Mock::script([save, Reply::error(Fault::Auth), Reply::new().text("Saved it.")]);
    let server = Replica::start(&model, &["--staff-approve"]).await;
    let staff = server.for_staff(&model).await;
    let asked = Events::all(server.turn("s", "Note this.")).await;
    let question = async |replica: &Replica| {
        let shown = replica.show("s").await;
        find(shown["events"].as_array().unwrap(), "approval_request")["approval_id"].clone()
    };
    assert_eq!(
        [&find(&asked, "approval_request")["approval_id"], &question(&server).await],
        [""; 2]
    );

    let decide = format!("s/approvals/{}", question(&staff).await.as_str().unwrap());
    let settlement = json!({"turn": server.show("s").await["turn"], "discard": true});
    let settle = server.request(Method::POST, "/api/page/chats/s/settle");
    for request in [
        server.post(&decide, json!({"allow": true})),
        server.post(&decide, json!({"allow": false})),
        server.post("s/cancel", json!({})),
        server.request(Method::DELETE, "/api/sessions/s/pending"),
        settle.header("content-type", "application/json").body(settlement.to_string()),
    ] {
        assert_eq!(answer(request).await.0, 403);
    }
    let again = Events::all(server.post("s/pending/resume", json!({}))).await;
    assert_eq!(
        (&again.last().unwrap()["outcome"], server.notes()),
        (&json!("suspended"), String::new())
    );

    Events::all(staff.post(&decide, json!({"allow": true}))).await;
    assert_eq!(text(&Events::all(server.post("s/pending/resume", json!({}))).await), "Saved it.");
    assert_eq!([server.notes(), staff.notes()], ["", "Milk.\n"]);
}
