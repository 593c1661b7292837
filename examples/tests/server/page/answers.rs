//! How an answer arrives, stops and looks.

use std::time::Duration;

use agentkit_mock::{Mock, Reply};
use serde_json::json;

use crate::{LOG, open, replica::until, stalled};

#[tokio::test]
#[ignore = "needs Chromium"]
async fn an_answer_goes_on_through_a_reload_and_a_switch_of_chats() {
    let story: String = (0..150).map(|word| format!("w{word} ")).collect();
    let model =
        Mock::script([stalled(), Reply::new().text(&story).pace(Duration::from_millis(30))]);
    let (_server, page) = open(&model).await;
    page.enter("A story.").await;
    page.shows(LOG, &["A story.", "Once"]).await;
    page.reload("running").await;
    page.shows(LOG, &["A story.", "Once"]).await;

    page.click("New chat").await;
    page.reaches("idle").await;
    page.enter("A long one.").await;
    page.wait_for(".assistant").await;
    page.click("A story.").await;
    page.shows(LOG, &["A story.", "Once"]).await;
    page.click("A long one.").await;
    page.shows(LOG, &["A long one.", story.trim()]).await;
    assert_eq!((model.requests().len(), page.errors().await), (2, json!([])));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn stop_keeps_the_text_and_a_follow_up_is_sent() {
    let model = Mock::script([stalled(), Reply::new().text("Shorter, then.")]);
    let (_server, page) = open(&model).await;
    page.enter("A story.").await;
    page.wait_for(".assistant").await;
    page.click("Stop").await;
    page.reaches("idle").await;
    until("the model's request close", async || model.open_connections() == 0).await;
    page.send("Too long.", "idle").await;
    page.shows(
        LOG,
        &["A story.", "Once", "The answer was stopped.", "Too long.", "Shorter, then."],
    )
    .await;
    assert_eq!(model.last().messages().len(), 3);
    model.assert_valid();
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn markdown_is_rendered_and_loads_nothing() {
    let image_host = Mock::script([]);
    let image = format!("{}/pixel.png", image_host.url());
    let answer = format!(
        "## Plan\n\n- **one**\n- `two`\n\n```html\n<b>code</b>\n```\n\n| A | B |\n|---|--:|\n| 1 | 2 |\n\n\
         [safe](http://127.0.0.1/a?b=\"c\") [script](javascript:alert(1)) [own](/api/sessions) ![picture]({image})\n\n\
         <img src=\"{image}\" onerror=\"document.title='run'\">\n\nAnd <b>inline</b>."
    );
    let model = Mock::script([Reply::new().text(answer)]);
    let (_server, page) = open(&model).await;
    page.send("Plan it.", "idle").await;
    for _live_then_stored in 0..2 {
        let rendered =
            ".assistant :is(h2, li strong, li code, pre code, th, td.right, a[rel~=noopener])";
        page.shows(
            rendered,
            &["Plan", "one", "two", "<b>code</b>", "A", "B", "2", "safe", "picture"],
        )
        .await;
        let text = page.texts(".assistant").await.remove(0);
        assert!(
            text.contains("<img src=")
                && text.contains("<b>inline</b>")
                && text.contains("script own"),
            "{text}"
        );
        assert_eq!(page.texts("#log img, #log b").await, [""; 0]);
        page.reload("idle").await;
    }
    assert_eq!((image_host.connections(), page.errors().await), (0, json!([])));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn each_source_is_listed_once_and_only_a_web_address_is_a_link() {
    let page_url = "http://127.0.0.1/returns";
    let cited = [
        ("<b>Returns</b>", page_url),
        ("<b>Returns</b>", page_url),
        ("Trap", "javascript:alert(1)"),
    ];
    let model = Mock::script([Reply::new().text("Thirty days.").edit(move |events| {
        let end = events.iter().position(|event| event.contains("content_block_stop")).unwrap();
        let citations = cited.map(|(title, url)| {
            let citation = json!({"type": "web_search_result_location", "title": title, "url": url, "cited_text": "30"});
            let delta = json!({"type": "citations_delta", "citation": citation});
            let data = json!({"type": "content_block_delta", "index": 0, "delta": delta});
            format!("event: content_block_delta\ndata: {data}\n\n")
        });
        events.splice(end..end, citations);
    })]);
    let (_server, page) = open(&model).await;
    page.send("How long?", "idle").await;
    for _live_then_stored in 0..2 {
        page.shows(".sources > *", &["<b>Returns</b>", "Trap"]).await;
        let links =
            page.evaluate("[...document.querySelectorAll('#log a')].map((link) => link.href)");
        assert_eq!(links.await, json!([page_url]));
        page.reload("idle").await;
    }
    assert_eq!(page.errors().await, json!([]));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn sending_while_scrolled_up_moves_the_view_to_the_message() {
    let model = Mock::script([Reply::new().text("A line.\n\n".repeat(100)), stalled()]);
    let (_server, page) = open(&model).await;
    page.send("Many lines.", "idle").await;
    let is_at_end = async || {
        page.evaluate("scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 5")
            .await
            == true
    };
    until("the end of the answer", &is_at_end).await;
    page.evaluate(
        "new Promise(done => { scroller.onscrollend = () => done(); scroller.scrollTop = 0; })",
    )
    .await;
    assert!(!is_at_end().await);
    page.enter("More.").await;
    page.shows(".turn:last-child > *", &["More.", "Once"]).await;
    until("the new message", &is_at_end).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn markup_stays_text_and_a_phone_has_room_to_tap() {
    let markup =
        format!("<img src=x onerror=\"document.title='run'\"><b>bold</b>{}", "w".repeat(90));
    let model = Mock::script([
        Reply::new().thinking(&markup).call("save_note", json!({"text": markup})),
        Reply::new().call("read_notes", json!({})),
        Reply::new().text(&markup),
    ]);
    let (_server, page) = open(&model).await;
    let phone = json!({"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": false});
    page.devtools("Emulation.setDeviceMetricsOverride", phone).await;
    let dark = json!({"features": [{"name": "prefers-color-scheme", "value": "dark"}]});
    page.devtools("Emulation.setEmulatedMedia", dark).await;
    page.send(&markup, "suspended").await;
    let large_controls = "[...document.querySelectorAll('button, a')].filter(e => e.checkVisibility())\
        .map(e => Math.min(e.offsetWidth, e.offsetHeight) >= 44)";
    assert_eq!(page.evaluate(large_controls).await, json!(vec![true; 6]));
    page.control("Allow").await;
    page.screenshot("phone").await;
    page.click("Chats").await;
    assert_eq!(page.evaluate(large_controls).await, json!(vec![true; 5]));
    page.click("Chats").await;
    page.click("Allow").await;
    page.reaches("idle").await;
    for _live_then_stored in 0..2 {
        page.shows(".user, .thinking, .assistant", &[&*markup; 3]).await;
        assert_eq!(page.texts(".result").await[1].trim_end(), markup);
        assert_eq!(page.texts("body img, body b").await, [""; 0]);
        let overflow =
            "[scroller, document.documentElement].some(e => e.scrollWidth > e.clientWidth)";
        assert_eq!(page.evaluate(overflow).await, false);
        page.reload("idle").await;
    }
    assert_eq!(page.errors().await, json!([]));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_selection_and_a_scrolled_block_stay_while_the_answer_grows() {
    let rest: String = (0..100).map(|word| format!("w{word} ")).collect();
    let answer = format!("Select me.\n\n```\n{}\n```\n\nThen {rest}", "x".repeat(400));
    let model = Mock::script([Reply::new().text(answer).pace(Duration::from_millis(40))]);
    let (_server, page) = open(&model).await;
    page.enter("Go.").await;
    page.wait_for("[data-state=running] .assistant pre + p").await;
    page.evaluate("getSelection().selectAllChildren(log.querySelector('p'))").await;
    page.evaluate("log.querySelector('pre').scrollLeft = 200").await;
    page.reaches("idle").await;
    let kept =
        page.evaluate("[String(getSelection()).trim(), log.querySelector('pre').scrollLeft]");
    assert_eq!(kept.await, json!(["Select me.", 200]));
    page.shows("pre + p", &[format!("Then {rest}").trim()]).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_phone_takes_line_breaks_and_shows_arabic_and_footnotes() {
    let model = Mock::script([Reply::new().text("مرحبا[^text]\n\n[^text]: Source")]);
    let (_server, page) = open(&model).await;
    page.devtools("Emulation.setTouchEmulationEnabled", json!({"enabled": true})).await;
    page.enter("سلام").await;
    page.type_text("عليكم").await;
    page.click("Send").await;
    page.shows(".turn .user, .footnote p", &["سلام\nعليكم", "Source"]).await;
    assert_eq!(page.texts(".turn > :dir(rtl)").await.len(), 2);
    assert_eq!(page.texts("#log [id]").await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn stop_gets_through_with_many_tabs_and_a_hidden_one_holds_no_stream() {
    let model = Mock::script([stalled()]);
    let (_server, page) = open(&model).await;
    page.enter("A story.").await;
    page.shows(LOG, &["A story.", "Once"]).await;
    let streams = async |count| {
        let held = "navigator.locks.query().then(locks => locks.held.length)";
        until("the streams", async || page.evaluate(held).await == json!(count)).await;
    };
    streams(1).await;
    page.evaluate("void Object.defineProperty(document, 'hidden', {value: true})").await;
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))").await;
    streams(0).await;
    for _ in 0..7 {
        page.second_tab().await;
        page.reaches("running").await;
    }
    streams(4).await;
    page.click("Stop").await;
    page.shows(".assistant, .notice span", &["Once", "The answer was stopped."]).await;
}
