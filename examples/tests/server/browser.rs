//! The `server` example's page in headless Chromium: `cargo xtask browser`.
#![cfg(unix)]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, missing_docs, unreachable_pub)]

#[path = "../support/program.rs"]
mod program;
mod replica;
mod webdriver;

use agentkit_mock::{End, Fault, Mock, Reply};
use eventsource_reqwest::Method;
use serde_json::{Value, json};

use self::{
    replica::{Replica, until},
    webdriver::Browser,
};

async fn open(model: &Mock) -> (Replica, Browser) {
    let (server, page) = tokio::join!(Replica::start(model, &[]), Browser::start());
    page.visit(&server.url).await;
    page.reaches("idle").await;
    (server, page)
}

impl Browser {
    async fn reaches(&self, state: &str) {
        self.wait_for(&format!("body[data-state={state}]")).await;
    }

    async fn reload(&self, state: &str) {
        self.post("/refresh", json!({})).await;
        self.reaches(state).await;
    }
}

fn stalled() -> Reply {
    Reply::new().text("Once upon a time").until("Once").end(End::Stall)
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn tools_approval_and_history_work() {
    let note = "Dentist on Friday at 9:30. Bring the insurance card.";
    let model = Mock::script([
        Reply::new().thinking("The notes will tell.").call("read_notes", json!({})),
        Reply::new().text("Your notes are empty, so I know of no plans this week."),
        Reply::new().text("I will save that.").call("save_note", json!({"text": note})),
        Reply::new().text("Saved."),
        Reply::new().call("save_note", json!({"text": "Another."})),
        Reply::new().text("Not saved."),
    ]);
    let (server, page) = open(&model).await;
    page.screenshot("empty").await;
    page.enter("What do I have planned this week?").await;
    page.reaches("idle").await;
    assert_eq!(page.texts(".tool.done .result").await, ["No notes yet."]);

    page.enter("Remember the dentist on Friday at 9:30, and to bring my insurance card.").await;
    page.reaches("suspended").await;
    page.wait_for("nav a[aria-current]").await;
    page.screenshot("approval").await;
    let live = page.texts("#log > *").await;
    page.reload("suspended").await;
    assert_eq!(page.texts("#log > *").await, live);
    assert!(page.texts(".tool.asking .input").await[0].contains(note));
    assert_eq!(server.notes(), "");
    page.click("Allow").await;
    page.reaches("idle").await;

    page.enter("And another.").await;
    page.reaches("suspended").await;
    page.click("Deny").await;
    page.reaches("idle").await;
    assert_eq!(page.texts(".tool .status").await, ["Done", "Done", "Failed"]);
    assert_eq!(server.notes(), format!("{note}\n"));

    let live = page.texts("#log > *").await;
    page.click("New chat").await;
    page.wait_for("nav a:not([aria-current])").await;
    assert_eq!(page.texts("#log > *").await, [""; 0]);
    page.click(&page.texts("nav a").await[0]).await;
    page.wait_for(".tool.failed").await;
    assert_eq!(page.texts("#log > *").await, live);
    assert_eq!(page.errors().await, json!([]));
    model.assert_valid();
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn markup_stays_text_and_fits_a_phone() {
    let markup =
        format!("<img src=x onerror=\"document.title='run'\"><b>&amp;</b>{}", "w".repeat(90));
    let model = Mock::script([
        Reply::new().thinking(&markup).call("save_note", json!({"text": markup})),
        Reply::new().call("read_notes", json!({})),
        Reply::new().text(&markup),
    ]);
    let (_server, page) = open(&model).await;
    let emulate = async |command: &str, parameters: Value| {
        let command = format!("Emulation.{command}");
        page.post("/goog/cdp/execute", json!({"cmd": command, "params": parameters})).await
    };
    let phone = json!({"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": false});
    emulate("setDeviceMetricsOverride", phone).await;
    emulate(
        "setEmulatedMedia",
        json!({"features": [{"name": "prefers-color-scheme", "value": "dark"}]}),
    )
    .await;
    page.enter(&markup).await;
    page.reaches("suspended").await;
    page.click("Allow").await;
    page.reaches("idle").await;
    for _live_then_stored in 0..2 {
        assert_eq!(page.texts(".user, .thinking, .assistant").await, [&*markup; 3]);
        assert_eq!(page.texts(".result").await[1].trim_end(), markup);
        assert_eq!(page.texts("#log img, #log b").await, [""; 0]);
        let overflow =
            "[scroller, document.documentElement].some(e => e.scrollWidth > e.clientWidth)";
        assert_eq!(page.evaluate(overflow).await, false);
        page.reload("idle").await;
    }
    page.screenshot("phone").await;
    assert_eq!(page.errors().await, json!([]));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn closing_the_tab_or_pressing_stop_cancels_the_turn() {
    let model = Mock::script([stalled(), stalled()]);
    let (_server, page) = open(&model).await;
    page.enter("A story.").await;
    page.wait_for(".assistant").await;
    assert_eq!(page.texts(".assistant").await[0].trim_end(), "Once");

    let address = page.evaluate("location.href").await;
    let other_tab = page.post("/window/new", json!({"type": "tab"})).await;
    page.command(Method::DELETE, "/window", Value::Null).await;
    until("the model's request close", async || model.open_connections() == 0).await;
    page.post("/window", json!({"handle": other_tab["handle"]})).await;
    page.visit(address.as_str().unwrap()).await;
    page.reaches("interrupted").await;
    assert_eq!(page.texts(".user, .assistant").await, ["A story."]);

    page.click("Continue").await;
    page.wait_for(".assistant").await;
    page.click("Stop").await;
    page.reaches("interrupted").await;
    until("the model's request close", async || model.open_connections() == 0).await;
    page.click("Discard").await;
    page.reaches("idle").await;
    assert_eq!(page.texts("#log > *").await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn failures_are_shown_and_lose_no_typing() {
    let model = Mock::script([Reply::error(Fault::Auth), Reply::new().text("Hello.")]);
    let (server, page) = open(&model).await;
    page.enter("Hi.").await;
    page.reaches("interrupted").await;
    assert!(page.texts(".error").await[0].contains("401"));
    page.screenshot("failure").await;
    page.click("Continue").await;
    page.reaches("idle").await;
    assert_eq!(page.texts("#log > *").await, ["Hi.", "Hello."]);

    drop(server);
    page.enter("Still there?").await;
    page.reaches("offline").await;
    assert_eq!(page.evaluate("text.value").await, "Still there?");
    assert_eq!(page.texts("#log > :not(.error)").await, ["Hi.", "Hello."]);
}
