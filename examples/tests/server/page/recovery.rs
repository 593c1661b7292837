//! A server that dies, and a network that stalls.

use agentkit_mock::{Mock, Reply};
use serde_json::json;

use crate::{LOG, open, replica::until, stalled};

const RECOVERING: &str =
    "The server was interrupted. The answer will go on by itself in a few seconds…";

#[tokio::test]
#[ignore = "needs Chromium"]
async fn after_a_kill_the_page_says_so_and_the_answer_goes_on() {
    let model = Mock::script([stalled(), Reply::new().text("The end.")]);
    let (mut server, page) = open(&model).await;
    page.enter("A story.").await;
    page.shows(LOG, &["A story.", "Once"]).await;
    server.process.kill().await.unwrap();
    let away = ["Once", "The answer will go on when the server is back…"];
    page.shows(".assistant, #status", &away).await;
    let _next = server.restart(&model).await;
    page.shows(".assistant, #status, #problem", &["Once", RECOVERING, ""]).await;
    page.shows(LOG, &["A story.", "The end."]).await;
    assert_eq!(model.requests().len(), 2);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn stop_ends_the_turn_of_a_killed_server() {
    let model = Mock::answer(|_| stalled());
    let (mut server, page) = open(&model).await;
    page.enter("A story.").await;
    page.shows(LOG, &["A story.", "Once"]).await;
    server.process.kill().await.unwrap();
    let _next = server.restart(&model).await;
    page.shows("#status", &[RECOVERING]).await;
    page.click("Stop").await;
    page.reaches("idle").await;
    page.shows(".user, .notice button, #problem", &["A story.", "Retry", ""]).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_first_message_to_a_server_that_is_down_is_sent_later() {
    let model = Mock::script([Reply::new().text("Hello.")]);
    let (mut server, page) = open(&model).await;
    server.process.kill().await.unwrap();
    page.enter("Hi.").await;
    page.shows("#waiting > *, #problem", &["Hi.", "Sending…", "The server cannot be reached."])
        .await;
    page.visit("about:blank").await;

    let next = server.restart(&model).await;
    page.visit(&next.url).await;
    until("the model's request", async || model.requests().len() == 1).await;
    page.click("Hi.").await;
    page.shows(".user, .assistant", &["Hi.", "Hello."]).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_message_on_a_stalled_network_survives_a_reload_and_is_sent_once() {
    // The request stalls on its way to the server, or its answer on the way back.
    for (text, arrives) in [("There.", false), ("Back.", true)] {
        let model = Mock::answer(|_| Reply::new().text("Hello."));
        let (_server, page) = open(&model).await;
        let stall = format!(
            "void (window.fetch = (real => (...request) => \
             ({arrives} && real(...request), new Promise(() => {{}})))(fetch.bind(window)))"
        );
        page.evaluate(&stall).await;
        page.enter(text).await;
        page.shows("#waiting > *", &[text, "Sending…"]).await;
        until("the request", async || model.requests().len() == usize::from(arrives)).await;
        page.reload("idle").await;
        page.shows(".user, .assistant", &[text, "Hello."]).await;
        assert_eq!(
            (model.requests().len(), page.evaluate("localStorage.length").await),
            (1, json!(0))
        );
    }
}
