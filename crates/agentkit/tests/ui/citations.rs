//! A reply's sources reach every view of it, and only a safe address is a link.

use agentkit::{
    Block, Citation, Source, SubAgent, Value,
    hook::{self, Verdict},
    json,
    testing::{ScriptedProvider, ScriptedReply},
    ui::Filter,
};

use crate::{agent, client::Views};

const SAFE: &str = "https://example.com/returns?for=a@b";
const UNSAFE: [&str; 7] = [
    "javascript:UNSAFE()",
    "javascript://example.com/%0AUNSAFE()",
    " https://UNSAFE.example",
    "data:text/html,UNSAFE",
    "//UNSAFE.example",
    "https://app:UNSAFE@example.com/",
    "https://example.com\\.UNSAFE.example",
];

/// It cites one page twice, behind characters of several bytes, and then each unsafe address.
fn cited() -> ScriptedReply {
    let page = Source::new("Returns").url(SAFE).id("kb-17");
    let mut quoted = Citation::new(page.clone(), 0..3);
    quoted.quote = Some("UNSAFE: a passage of the handbook".into());
    let others = UNSAFE.map(|url| Citation::new(Source::new("Notes").url(url), 0..2));
    ScriptedReply::blocks([
        Block::text("🦀é ").with_citations([Citation::new(page, 4..6)]),
        Block::text("Yes.").with_citations([quoted].into_iter().chain(others)),
    ])
}

#[tokio::test(start_paused = true)]
async fn every_view_has_each_source_once_with_its_spans() {
    let accept = || hook::after_model(|_, _| async { Ok(Verdict::Accept) });
    for views in [
        Views::of(|| vec![cited()], agent).await,
        Views::of(|| vec![cited()], |model| agent(model).hook(accept())).await,
    ] {
        views.assert_hides("UNSAFE");
        views.assert_shows(r#""id":"kb-17","spans":[{"start":2,"end":3},{"start":4,"end":7}]"#);
        for view in views.all() {
            assert_eq!([SAFE, "Notes"].map(|name| view.matches(name).count()), [1, 1], "{view}");
        }
        let history: Value = serde_json::from_str(&views.histories[0]).unwrap();
        let kinds = history[1]["parts"].as_array().unwrap().iter().map(|part| &part["type"]);
        assert_eq!(
            kinds.collect::<Vec<_>>(),
            ["step-start", "text", "source-url", "source-document"]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_sub_agents_sources_are_filtered_too() {
    let delegate = || ScriptedReply::tool_call("clerk", json!({"prompt": "Look."}));
    let views = Views::of(
        || vec![delegate(), cited(), ScriptedReply::text("Done.")],
        |model| {
            agent(model).tool(SubAgent::new(agent(model).name("clerk").build().unwrap(), "Looks."))
        },
    );
    let views = views.await;
    views.assert_hides("UNSAFE");
    views.assert_streams(SAFE);
}

#[tokio::test]
async fn a_rejected_replys_sources_do_not_pass_the_filter() {
    let model = ScriptedProvider::new([cited(), ScriptedReply::text("No.")]);
    let guard = hook::after_model(|reply, _| {
        let is_cited = !reply.message.citations().is_empty();
        std::future::ready(Ok(if is_cited {
            Verdict::Retry("No.".into())
        } else {
            Verdict::Accept
        }))
    });
    let mut turn = agent(&model).hook(guard).build().unwrap().stream("May I?");
    let (mut filter, mut passed) = (Filter::new(), String::new());
    while let Some(event) = turn.next().await.transpose().unwrap() {
        passed += &json!(filter.event(event)).to_string();
    }
    assert!(passed.contains("No.") && !passed.contains(SAFE), "{passed}");
}
