//! A reply that a hook will judge is held until the verdict, and a rejected one is never shown.

use std::time::Duration;

use agentkit::{
    AgentBuilder, Block, Error, ErrorKind, Event, FunctionTool, StopReason, SubAgent, Value,
    agent_tool,
    hook::{self, Verdict},
    json,
    testing::{ScriptedProvider, ScriptedReply},
    ui::{Filter, ai_sdk},
};
use futures::StreamExt;

use crate::{
    agent,
    client::{Views, chat, run, said, submit},
    events, of_type,
};

fn guarded(model: &ScriptedProvider) -> AgentBuilder {
    let look = FunctionTool::raw("look", "Looks.", json!({"type": "object"}), |_, _| async {
        Ok("Seen.")
    });
    agent(model).tool(look).hook(hook::after_model(|reply, _| async move {
        Ok(match reply.message.text().contains("guarantee") {
            true => Verdict::Retry("Never guarantee; see rule 7.".into()),
            false => Verdict::Accept,
        })
    }))
}

fn rejected() -> ScriptedReply {
    let blocks = [Block::thinking("I could guarantee it."), Block::text("We guarantee a refund")];
    ScriptedReply::blocks(blocks).and_tool_call("look", json!({"for": "guarantee"}))
}

fn accepted() -> ScriptedReply {
    ScriptedReply::blocks([Block::thinking("Carefully."), Block::text("Checking.")])
        .and_tool_call("look", json!({}))
}

fn paused(text: &str) -> ScriptedReply {
    ScriptedReply::text(text).stop_reason(StopReason::PAUSE_TURN)
}

#[tokio::test(start_paused = true)]
async fn a_rejected_reply_its_calls_and_the_feedback_are_never_shown() {
    let script = || vec![rejected(), accepted(), ScriptedReply::text("Perhaps.")];
    let views = Views::of(script, guarded).await;
    views.assert_hides("guarantee");
    views.assert_hides("The call failed");
    for text in ["Carefully.", "Checking.", "Seen.", "Perhaps."] {
        assert!(views.all().all(|view| view.matches(text).count() == 1), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_fails_the_turn_or_is_never_judged_is_not_shown() {
    let views = Views::of(|| vec![rejected(); 3], guarded).await;
    views.assert_hides("guarantee");
    views.assert_streams("could not be used");

    let broken = || Error::new(ErrorKind::Transport, "reset");
    let script = || vec![paused("We guarantee"), rejected().then_fail(broken())];
    Views::of(script, guarded).await.assert_hides("guarantee");
}

#[tokio::test(start_paused = true)]
async fn a_paused_reply_waits_for_the_verdict_on_its_last_part() {
    let script = || {
        let [rest, last] = [" it.", "Second part."].map(ScriptedReply::text);
        vec![paused("We guarantee"), rest, paused("First part."), last]
    };
    let views = Views::of(script, guarded).await;
    views.assert_hides("guarantee");
    views.assert_shows("First part.");
    views.assert_shows("Second part.");
}

#[tokio::test]
async fn a_resumed_turn_shows_the_paused_part_from_before_its_failure() {
    let failure = ScriptedReply::error(Error::new(ErrorKind::Auth, "no"));
    let model = ScriptedProvider::new([paused("One"), failure, ScriptedReply::text(" two")]);
    let sessions = agentkit::SessionManager::default().resumable(true);
    let session = guarded(&model).session_manager(sessions).build().unwrap().default_session();
    events(submit(&session, said("1", "Go.")).await.unwrap()).await;
    let again = chat(said("1", "Go."), "regenerate-message").respond(&session).await.unwrap();
    assert_eq!(text_of(&events(again).await), "One two");
}

#[tokio::test(start_paused = true)]
async fn a_sub_agents_reply_waits_for_its_own_verdict() {
    let script = || {
        let [report, answer] = ["Report.", "Done."].map(ScriptedReply::text);
        let delegate = ScriptedReply::tool_call("clerk", json!({"prompt": "Go."}));
        vec![delegate, rejected(), accepted(), report, answer]
    };
    let clerk = |model: &_| guarded(model).name("clerk").build().unwrap();
    let views = Views::of(script, |model| agent(model).tool(SubAgent::new(clerk(model), "Helps.")));
    let views = views.await;
    views.assert_hides("guarantee");
    views.assert_streams("Checking.");
    views.assert_streams("Seen.");

    let views = Views::of(script, |model| agent(model).tool(agent_tool(clerk(model), "Helps.")));
    views.await.assert_hides("guarantee");
}

#[tokio::test]
async fn an_answer_that_typed_output_sent_back_is_not_in_the_history() {
    #[derive(serde::Deserialize, schemars::JsonSchema)]
    struct Count {
        count: u32,
    }
    let model =
        ScriptedProvider::new([r#"{"wrong": 1}"#, r#"{"count": 777}"#].map(ScriptedReply::text));
    let session = agent(&model).build().unwrap().default_session();
    assert_eq!(session.stream("Count.").output::<Count>().await.unwrap().value.count, 777);
    let history = Value::from(ai_sdk::messages(&session).await.unwrap()).to_string();
    assert!(history.contains("777") && !history.contains("wrong"), "{history}");
}

#[tokio::test(start_paused = true)]
async fn a_held_reply_keeps_the_connection_alive_and_a_stop_shows_none_of_it() {
    let model = ScriptedProvider::new([ScriptedReply::text("We guarantee").then_stall()]);
    let session = guarded(&model).build().unwrap().default_session();
    let mut stream = submit(&session, said("1", "Go.")).await.unwrap();
    let mut sent = String::new();
    while !sent.ends_with("\n:\n\n") {
        sent += &stream.next().await.unwrap().unwrap();
    }
    session.cancel_turn().await.unwrap();
    let rest = (events(stream).await, ai_sdk::messages(&session).await.unwrap());
    assert!(!json!([sent, rest]).to_string().contains("guarantee"));
}

#[tokio::test(start_paused = true)]
async fn a_follower_from_any_cursor_gets_no_rejected_text_and_all_unjudged_text() {
    for is_guarded in [true, false] {
        let model = ScriptedProvider::new([rejected(), ScriptedReply::text("Perhaps so.")]);
        let builder = if is_guarded { guarded(&model) } else { agent(&model) };
        let session = builder.build().unwrap().default_session();
        let all = session.stream("Go.").detach().await.unwrap().follow().unwrap();
        let all: Vec<_> = all.map(Result::unwrap).collect().await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        for (seen, (cursor, _)) in all.iter().enumerate().take(all.len() - 1) {
            let (rest, mut filter) =
                Filter::follow(&session, Some(cursor.clone())).await.unwrap().unwrap();
            let rest: Vec<_> = rest.map(|item| item.unwrap().1).collect().await;
            let passed: Vec<_> = rest.into_iter().filter_map(|event| filter.event(event)).collect();
            if is_guarded {
                assert!(!json!(passed).to_string().contains("guarantee"), "after {seen}");
            } else {
                let unseen = all[seen + 1..].iter().map(|(_, event)| event);
                assert_eq!(deltas(passed.iter()), deltas(unseen));
            }
        }
    }
}

fn deltas<'a>(events: impl Iterator<Item = &'a Event>) -> String {
    let texts = events.filter_map(|event| match event {
        Event::TextDelta { text, .. } => Some(text.as_str()),
        _ => None,
    });
    texts.collect()
}

fn text_of(chunks: &[Value]) -> String {
    of_type(chunks, "text-delta").iter().map(|chunk| chunk["delta"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn streaming_ahead_shows_a_rejected_reply_and_takes_it_back() {
    let session = || {
        let model = ScriptedProvider::new([rejected(), ScriptedReply::text("Perhaps.")]);
        guarded(&model).build().unwrap().default_session()
    };
    let request = chat(said("1", "Go."), "submit-message").stream_ahead();
    let chunks = events(request.respond(&session()).await.unwrap()).await;
    assert_eq!(text_of(&chunks), "We guarantee a refundPerhaps.");
    let is_discarded = |end: &&Value| end["providerMetadata"]["agentkit"]["discarded"] == true;
    assert!(of_type(&chunks, "text-end").iter().map(is_discarded).eq([true, false]));

    let request = run(Some("Go."), Value::Null).stream_ahead();
    let thread = events(request.respond(&session()).await.unwrap()).await;
    assert!(json!(of_type(&thread, "TEXT_MESSAGE_CONTENT")).to_string().contains("guarantee"));
    assert!(!of_type(&thread, "MESSAGES_SNAPSHOT")[0].to_string().contains("guarantee"));
    assert!(!json!([chunks, thread]).to_string().contains("rule 7"));
}
