//! Answers that fail, and a server that is gone.

use agentkit_mock::{Fault, Mock, Reply, Stop};
use serde_json::json;

use crate::{LOG, open, open_with, stalled};

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_wait_for_a_rate_limit_is_shown() {
    let model = Mock::script([Reply::error(Fault::RateLimited).header("retry-after", "100")]);
    let (_server, page) = open(&model).await;
    page.enter("Hi.").await;
    let waiting = ["The model is getting too many requests. Trying again in 100 s…"];
    page.shows("#status", &waiting).await;
    page.reload("running").await;
    page.shows("#status", &waiting).await;
    page.click("Stop").await;
    page.shows(".notice span, #status", &["The answer was stopped.", ""]).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn each_failure_has_a_sentence_that_lasts_and_a_retry() {
    let thrice = |reply: Reply| vec![reply.header("retry-after", "0"); 3];
    let html =
        Reply::raw(500, "<html><h1>Gateway down</h1></html>").header("content-type", "text/html");
    let cases = [
        (
            thrice(Reply::error(Fault::RateLimited)),
            "interrupted",
            "The model is getting too many requests. Try again shortly.",
        ),
        (thrice(html), "interrupted", "The model's server is overloaded or has failed."),
        (
            vec![Reply::new().text("Half of").until("Half")],
            "interrupted",
            "The connection to the model failed.",
        ),
        (
            vec![Reply::new().stop(Stop::Refusal)],
            "idle",
            "The model declined to answer, or a content filter stopped it.",
        ),
        (vec![Reply::new()], "idle", "The model gave an empty answer."),
        (
            vec![Reply::new().text("Half").stop(Stop::MaxTokens)],
            "idle",
            "The answer was cut off at its length limit.",
        ),
    ];
    let model = Mock::script([]);
    let (server, page) = open(&model).await;
    for (replies, state, sentence) in cases {
        model.push(replies.into_iter().chain([Reply::new().text("Hello.")]));
        page.send("Hi.", state).await;
        page.shows(".notice span", &[sentence]).await;
        page.reload(state).await;
        page.shows(".notice span", &[sentence]).await;
        assert!(!page.texts("body").await[0].contains("Gateway"));
        page.click("Retry").await;
        page.shows(".turn:last-child > *", &["Hi.", "Hello."]).await;
        page.reaches("idle").await;
    }
    page.shows(LOG, &["Hi.", "Hello."].repeat(6)).await;
    assert!(server.log().contains("Gateway down"));
    model.assert_valid();
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_server_that_is_gone_loses_no_typing() {
    let model = Mock::script([Reply::new().text("Hello.")]);
    let (server, page) = open(&model).await;
    page.send("Hi.", "idle").await;
    drop(server);
    page.send("Still there?", "idle").await;
    page.shows("#problem", &["The server cannot be reached."]).await;
    assert_eq!(page.evaluate("text.value").await, "Still there?");
    page.shows(LOG, &["Hi.", "Hello."]).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_rejected_reply_and_a_tools_error_are_not_shown() {
    let model = Mock::script([
        Reply::new().text("We guarantee it."),
        Reply::new().text("Looking.").call("read_notes", json!({})),
        stalled(),
    ]);
    let (_server, page) = open_with(&model, &["--forbid", "guarantee", "--notes", "."]).await;
    page.send("Hi.", "running").await;
    let (selector, shown) =
        (".user, .assistant, .result", ["Hi.", "Looking.", "The call failed or did not finish."]);
    page.shows(selector, &shown).await;
    page.click("Stop").await;
    page.reaches("idle").await;
    page.reload("idle").await;
    page.shows(selector, &shown).await;
}
