//! The fixture `0.2.0`: what a session stores of how it is shown, to the model and to people.

use agentkit_core::{CallKind, Change, Citation, Decision, Resume, Source, json};

use super::desk::{Desk, FORMS};

#[tokio::test]
async fn calls_that_were_cleared_after_a_pause_stay_so_and_can_be_fetched() {
    for form in FORMS {
        let desk = Desk::open(form).await;
        desk.go_on("cleared", "Fetch it.").await;
        let results = desk.model.last().results();
        assert_eq!(results[0], "It ran. [cleared: recall id 2.0]");
        assert!(results.last().unwrap().starts_with("charged item 0 "));
    }
}

#[tokio::test]
async fn a_requested_summary_is_sent_and_its_usage_counts() {
    for form in FORMS {
        let desk = Desk::open(form).await;
        let info = desk.agent.resume_session("compacted").await.unwrap().info().await.unwrap();
        let tokens = [info.direct_usage, info.total_usage].map(|sum| sum.usage.input_tokens);
        assert_eq!(tokens, [Some(100), Some(200)]);
        let (_, sent) = desk.go_on("compacted", "Go on.").await;
        assert!(sent.contains("A greeting.") && !sent.contains("Hello."), "{sent}");
    }
}

#[tokio::test]
async fn an_approval_keeps_its_preview() {
    for form in FORMS {
        let desk = Desk::open(form).await;
        let session = desk.agent.resume_session("previewed").await.unwrap();
        let approval = session.pending().await.unwrap().unwrap().approval.unwrap();
        let preview = approval.preview.unwrap();
        assert_eq!((preview.kind, &*preview.title), (CallKind::Edit, "Charge for ink"));
        assert_eq!(json!(preview.paths), json!(["/shop/bill"]));
        assert_eq!(preview.changes, [Change::new("bill", Some("pen".into()), "pen, ink")]);
        session
            .resume_turn(Resume::new().decide(approval.id, Decision::Allow))
            .finish()
            .await
            .unwrap();
        assert_eq!(desk.charges.take(), ["ink"]);
        desk.model.assert_valid();
    }
}

#[tokio::test]
async fn a_late_tool_is_declared_where_it_joined_so_that_earlier_thinking_stays_valid() {
    for form in FORMS {
        let desk = Desk::open(form).await;
        let (_, sent) = desk.go_on("offered", "Go on.").await;
        let places = ["First thought.", "Finds the user.", "Second thought."];
        assert!(places.map(|text| sent.find(text).expect(text)).is_sorted(), "{sent}");
    }
}

#[tokio::test]
async fn sources_and_citations_are_whole() {
    for form in FORMS {
        let desk = Desk::open(form).await;
        let (session, sent) = desk.go_on("cited", "Go on.").await;
        let history = session.history().await.unwrap();
        let source = Source::new("Returns").url("https://shop.example/returns").id("kb-17");
        let mut citation = Citation::new(source.clone(), 9..16);
        (citation.quote, citation.page) = (Some("within 30 days".into()), Some(3));
        assert_eq!(json!(history.get(0).unwrap().content[1])["cite_as"], json!(source));
        assert_eq!(history.get(1).unwrap().citations(), [citation]);
        assert!(sent.contains("shop.example/returns") && !sent.contains("kb-17"), "{sent}");
    }
}
