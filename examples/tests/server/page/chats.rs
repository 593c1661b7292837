//! The list of chats, and drafts.

use agentkit_mock::{Mock, Reply};
use eventsource_reqwest::Client;
use serde_json::json;

use crate::{open, stalled};

#[tokio::test]
#[ignore = "needs Chromium"]
async fn old_chats_have_titles_and_can_be_found_renamed_and_deleted() {
    let model = Mock::answer(|_| Reply::new().text("Yes."));
    let (server, page) = open(&model).await;
    let client = Client::builder().no_proxy().build().unwrap();
    for number in 0..65 {
        let request = client.post(format!("{}/api/sessions/a:{number}%26/turns", server.url));
        let body = json!({"text": format!(" Topic\n{number}")}).to_string();
        let response = request.header("content-type", "application/json").body(body).send().await;
        response.unwrap().text().await.unwrap();
    }
    page.reload("idle").await;
    let titles: Vec<_> = (0..65).rev().map(|number| format!("Topic {number}")).collect();
    let titles: Vec<_> = titles.iter().map(String::as_str).collect();
    for listed in [30, 60] {
        page.shows("nav a", &titles[..listed]).await;
        page.click("Older chats").await;
    }
    page.shows("nav a, #more:not([hidden])", &titles).await;

    page.click("Topic 0").await;
    page.shows(".user", &["Topic\n0"]).await;
    page.click("Topic 64").await;
    page.shows(".user", &["Topic\n64"]).await;
    page.click("Rename").await;
    page.type_text("<b>Plans</b>").await;
    page.click("Save").await;
    page.shows("#title", &["<b>Plans</b>"]).await;
    page.reload("idle").await;
    page.shows("nav a[aria-current]", &["<b>Plans</b>"]).await;

    page.click("Delete").await;
    page.click("Keep it").await;
    page.reload("idle").await;
    page.click("Delete").await;
    page.click("Delete chat").await;
    page.shows("nav a", &titles[1..31]).await;
    assert_eq!(page.errors().await, json!([]));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn each_chat_keeps_its_draft() {
    let model = Mock::script([Reply::new().text("Hello.")]);
    let (_server, page) = open(&model).await;
    page.send("First.", "idle").await;
    page.type_text("For the first").await;
    for (link, title, draft, more) in [
        ("New chat", "New chat", "", "For a new one"),
        ("First.", "First.", "For the first", ""),
        ("New chat", "New chat", "For a new one", ""),
    ] {
        page.click(link).await;
        page.shows("[data-state=idle] #title", &[title]).await;
        assert_eq!(page.evaluate("text.value").await, draft);
        page.type_text(more).await;
    }
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_rename_runs_beside_a_slow_action_and_other_tabs_lists_follow() {
    let model = Mock::script([stalled()]);
    let (_server, page) = open(&model).await;
    page.send("A story.", "running").await;
    let [first, second] = page.second_tab().await;
    page.click("New chat").await;
    page.shows("[data-state=idle] nav a", &["A story."]).await;

    page.switch_to(&first).await;
    let stall_stop = "void (window.fetch = (real => (url, options) => \
        url.includes('/cancel') ? new Promise(() => {}) : real(url, options))(fetch.bind(window)))";
    page.evaluate(stall_stop).await;
    page.click("Stop").await;
    page.click("Rename").await;
    page.type_text("Plans").await;
    page.click("Save").await;
    page.shows("#title", &["Plans"]).await;
    page.switch_to(&second).await;
    page.shows("nav a", &["Plans"]).await;

    page.switch_to(&first).await;
    page.click("Delete").await;
    page.click("Delete chat").await;
    page.switch_to(&second).await;
    page.shows("nav a", &[]).await;
}
