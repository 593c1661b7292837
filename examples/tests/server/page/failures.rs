//! Answers that fail.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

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
    let cases = [
        (
            vec![Reply::error(Fault::Auth)],
            "interrupted",
            "The model's provider refused this server's key.",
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
    let (_server, page) = open(&model).await;
    for (replies, state, sentence) in cases {
        model.push(replies.into_iter().chain([Reply::new().text("Hello.")]));
        page.send("Hi.", state).await;
        page.shows(".notice span", &[sentence]).await;
        page.reload(state).await;
        page.shows(".notice span", &[sentence]).await;
        page.click("Retry").await;
        page.shows(".turn:last-child > *", &["Hi.", "Hello."]).await;
        page.reaches("idle").await;
    }
    page.shows(LOG, &["Hi.", "Hello."].repeat(4)).await;
    model.assert_valid();
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_failure_that_may_pass_is_explained_and_tried_again() {
    let html =
        Reply::raw(500, "<html><h1>Gateway down</h1></html>").header("content-type", "text/html");
    let cases = [
        (
            Reply::error(Fault::RateLimited),
            "The model is getting too many requests. Try again shortly.",
        ),
        (html, "The model's server is overloaded or has failed."),
        (Reply::new().text("Half of").until("Half"), "The connection to the model failed."),
    ];
    let reply = Arc::new(Mutex::new(Reply::new()));
    let current = reply.clone();
    let model = Mock::answer(move |_| current.lock().unwrap().clone());
    let (server, page) = open(&model).await;
    for (failure, sentence) in cases {
        *reply.lock().unwrap() = failure.header("retry-after", "0");
        page.enter("Hi.").await;
        page.shows(".notice span", &[&format!("{sentence} It will go on by itself.")]).await;
        assert!(!page.texts("body").await[0].contains("Gateway"));
        *reply.lock().unwrap() = Reply::new().text("Hello.");
        page.shows("[data-state=idle] .turn:last-child > *", &["Hi.", "Hello."]).await;
    }
    page.shows(LOG, &["Hi.", "Hello."].repeat(3)).await;
    assert!(server.log().contains("Gateway down"));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn an_answer_stays_until_it_is_replaced() {
    let cut = Reply::new().text("Half of").until("Half").pace(Duration::from_millis(700));
    let model = Mock::script([cut, Reply::error(Fault::Auth), stalled()]);
    let (_server, page) = open(&model).await;
    let refused = "The model's provider refused this server's key.";
    page.enter("A story.").await;
    page.shows(".assistant, .notice span", &["Half", refused]).await;
    page.click("Retry").await;
    page.shows(LOG, &["A story.", "Once"]).await;

    page.click("Stop").await;
    page.reaches("idle").await;
    model.push([Reply::error(Fault::Auth), Reply::new().text("The end.")]);
    page.click("Retry").await;
    page.reaches("interrupted").await;
    page.reload("interrupted").await;
    page.shows(".assistant, .notice > *", &["Once", refused, "Retry"]).await;
    page.click("Retry").await;
    page.shows(LOG, &["A story.", "The end."]).await;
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
