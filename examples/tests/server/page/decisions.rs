//! Approvals, double clicks, and several tabs on one chat.

use agentkit_mock::{Fault, Mock, Reply};
use serde_json::json;

use crate::{LOG, open, open_with, save, stalled};

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_decision_is_labelled_and_keeps_the_focus() {
    let note = "Dentist on Friday at 9:30. Bring the insurance card.";
    let plan = "## This week\n\n| Day | Plan |\n|---|---|\n| Tuesday | Team lunch at **12:30** |\n| Thursday | Send the report |\n\nFriday is still free.";
    let model = Mock::script([
        Reply::new().call("read_notes", json!({})),
        Reply::new().text(plan),
        Reply::new().text("I will add that.").call("save_note", json!({"text": note})),
        Reply::new().text("Saved."),
        save("Another."),
        Reply::new().text("Not saved."),
    ]);
    let (server, page) = open(&model).await;
    let earlier = "Team lunch on Tuesday, 12:30. Report due Thursday.\n";
    std::fs::write(server.folder.path().join("notes.txt"), earlier).unwrap();
    page.screenshot("empty").await;
    page.send("What do I have planned this week?", "idle").await;
    page.send("Remember the dentist on Friday at 9:30, and my insurance card.", "suspended").await;
    page.control("Allow").await;
    page.screenshot("approval").await;
    let live = page.texts(LOG).await;
    page.reload("suspended").await;
    assert_eq!(page.texts(LOG).await, live);
    assert!(page.texts(".tool.asking .input").await[0].contains(note));
    assert_eq!(server.notes(), earlier);
    page.click("Allow").await;
    page.reaches("idle").await;
    assert_eq!(page.evaluate("document.activeElement.id").await, "text");

    page.send("And another.", "suspended").await;
    page.click("Deny").await;
    page.reaches("idle").await;
    assert_eq!(page.evaluate("document.activeElement.id").await, "text");
    page.reload("idle").await;
    assert_eq!(page.texts(".tool .status").await, ["Done", "Done", "Denied"]);
    assert_eq!((server.notes(), page.errors().await), (format!("{earlier}{note}\n"), json!([])));
    model.assert_valid();
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_finished_side_effect_stays_visible() {
    let model = Mock::script([save("Milk."), stalled(), save("Eggs."), Reply::error(Fault::Auth)]);
    let (server, page) = open(&model).await;
    page.send("Note milk.", "suspended").await;
    page.click("Allow").await;
    page.wait_for(".assistant").await;
    page.click("Stop").await;
    page.reaches("idle").await;
    page.shows(".tool.done .result, .notice button", &["Saved.", "Retry"]).await;

    page.send("Note eggs.", "suspended").await;
    page.click("Allow").await;
    page.reaches("interrupted").await;
    page.shows(".notice button", &["Retry"]).await;
    // This is what the Discard of a tab that has not seen the call would send.
    let discard = "(async () => { const chat = '/api/page/chats/' + new URLSearchParams(location.search).get('session');\
        const body = JSON.stringify({turn: (await (await fetch(chat)).json()).unfinished.key, discard: true});\
        return (await fetch(chat + '/settle', {method: 'POST', headers: {'content-type': 'application/json'}, body})).status; })()";
    assert_eq!(page.evaluate(discard).await, 204);
    page.reload("idle").await;
    page.shows(".tool.done .result", &["Saved.", "Saved."]).await;
    assert_eq!(server.notes(), "Milk.\nEggs.\n");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn tabs_follow_each_other_and_an_outdated_one_does_no_harm() {
    let failure = || Reply::error(Fault::Auth);
    let model = Mock::script([save("Milk."), Reply::new().text("Saved it."), failure(), failure()]);
    let (server, page) = open(&model).await;
    page.send("Note milk.", "suspended").await;
    let [first, second] = page.second_tab().await;
    page.click("Allow").await;
    page.switch_to(&first).await;
    page.shows(".assistant, .notice", &["Saved it."]).await;
    page.reaches("idle").await;

    page.send("Old.", "interrupted").await;
    // A tab in the background does not look for changes.
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true}) && null").await;
    page.switch_to(&second).await;
    page.shows(".user", &["Note milk.", "Old."]).await;
    page.click("Discard").await;
    page.reaches("idle").await;
    page.send("New.", "interrupted").await;
    page.switch_to(&first).await;
    page.shows(".user", &["Note milk.", "Old."]).await;
    page.click("Discard").await;
    page.shows("#problem", &["This chat was changed somewhere else, so that was not done."]).await;
    page.shows(".user", &["Note milk.", "New."]).await;
    assert_eq!(server.notes(), "Milk.\n");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_double_click_is_one_action() {
    let model = Mock::script([save("One.").call("save_note", json!({"text": "Two."})), stalled()]);
    let (server, page) = open(&model).await;
    page.send("Note both.", "suspended").await;
    page.aim_at("Allow").await(1).await;
    page.shows(".tool .status", &["Done", "Needs approval"]).await;
    // At worst the second click comes late, and lands on the next question's button.
    page.aim_at("Allow").await(2).await;
    page.reload("suspended").await;
    assert_eq!(server.notes(), "One.\n");

    page.type_text("A story.").await;
    let click_send = page.aim_at("Send").await;
    click_send(1).await;
    click_send(2).await;
    page.wait_for(".assistant").await;
    click_send(1).await;
    page.reload("running").await;
    page.shows(".user, .assistant", &["Note both.", "A story.", "Once"]).await;
    page.shows(".tool .status", &["Done", "Skipped"]).await;
    assert_eq!((model.requests().len(), server.notes()), (2, "One.\n".into()));
    model.assert_valid();
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_waits_for_staff_and_shows_the_rest() {
    let model = Mock::script([save("Milk."), Reply::new().text("Saved it.")]);
    let (server, page) = open_with(&model, &["--staff-approve"]).await;
    let staff = server.for_staff(&model).await;
    page.send("Note milk.", "suspended").await;
    let waiting = ["Waits for staff", "Waiting for staff to decide on save_note."];
    page.shows(".tool .status, .notice > *", &waiting).await;
    page.enter("Any news?").await;
    page.shows("#waiting > *", &["Any news?", "Sent"]).await;

    let address = page.evaluate("location.search").await;
    let [customers, _] = page.second_tab().await;
    page.visit(&format!("{}/{}", staff.url, address.as_str().unwrap())).await;
    page.shows("#waiting > *", &["Any news?", "Sent"]).await;
    page.click("Allow").await;
    page.switch_to(&customers).await;
    page.shows(".tool .status, .assistant, .notice", &["Done", "Saved it."]).await;
    page.shows(".turn .user, #waiting > *", &["Note milk.", "Any news?"]).await;
    assert_eq!((staff.notes(), page.errors().await), ("Milk.\n".into(), json!([])));
}
