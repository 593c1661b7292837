//! Steering with compaction, truncators, typed output and a drain.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use agentkit::hook::{self, Verdict};
use agentkit::{
    Compaction, ErrorKind, Event, OutputSchema, Query, QueryOptions, Resume,
    SlidingWindowTruncator, TokenTruncator, TurnHandle, json,
};
use agentkit_mock::{End, Mock, Protocol};

use super::{Site, asks_for_summary, follow, manager, rest, until};
use crate::rig::{echoes, finish, open, says, soon};

on_each_protocol!(
    a_message_steered_during_a_summary_passes_the_hooks_and_reaches_the_next_call,
    a_truncator_that_keeps_the_prompt_keeps_its_corrections,
);

async fn a_message_steered_during_a_summary_passes_the_hooks_and_reaches_the_next_call(
    protocol: Protocol,
) {
    let handle = Arc::new(OnceLock::<TurnHandle>::new());
    let user = handle.clone();
    let mock = Mock::answer(move |request| match request.prompt().as_str() {
        _ if asks_for_summary(request) => {
            user.get().unwrap().steer("Stop there.").unwrap();
            says("Much happened.")
        }
        "Stop there." => says("Stopped."),
        _ => echoes(&"word ".repeat(100)),
    });
    let site = Site::on(protocol, mock);
    let last_seen = Arc::new(Mutex::new(String::new()));
    let seen = last_seen.clone();
    let guard = hook::before_model(move |mut step, turn| {
        *seen.lock().unwrap() = turn.messages().last().unwrap().text();
        step.add_instructions("Mind the rules.");
        async { Ok(step) }
    });
    let compaction = Compaction::new().max_message_tokens(2000);
    let stream = open(site.replica().await.compaction(compaction).hook(guard)).await.stream("Go.");
    handle.set(stream.handle()).unwrap();
    let turn = finish(stream).await;

    let requests = site.rig.mock.requests();
    assert!(asks_for_summary(&requests[requests.len() - 2]), "a call missed the message");
    assert_eq!((&*turn.text, &**last_seen.lock().unwrap()), ("Stopped.", "Stop there."));
    let once = ["Much happened.", "Stop there.", "Mind the rules."];
    assert_eq!(once.map(|text| site.sent(text)), [1; 3]);
    assert_eq!(site.session().await.history().await.unwrap(), turn.messages);
}

async fn a_truncator_that_keeps_the_prompt_keeps_its_corrections(protocol: Protocol) {
    let by_tokens = TokenTruncator::new().max_message_tokens(1500);
    let policies = [
        QueryOptions::new().context_truncator(by_tokens),
        QueryOptions::new().context_truncator(SlidingWindowTruncator::new(5)),
    ];
    for options in policies {
        let steps = (0..12).map(|step| echoes(&format!("step {step}. {}", "word ".repeat(100))));
        let site = Site::new(protocol, steps.chain([says("Done."), says("Hello.")]));
        let session = open(site.replica().await.options(options)).await;
        let mut stream = session.stream("Delete the logs.");
        while !matches!(soon(stream.next()).await.unwrap().unwrap(), Event::ToolResult { .. }) {}
        stream.handle().steer("But not today's.").unwrap();
        finish(stream).await;

        assert_eq!(site.sent("step 1."), 0);
        for request in &site.rig.mock.requests()[1..] {
            assert_eq!(request.body.matches("But not today's.").count(), 1, "{}", request.index);
        }
        // A later turn needs the correction no more than the prompt that it corrected.
        let narrow = QueryOptions::new().context_truncator(SlidingWindowTruncator::new(1));
        finish(session.stream(Query::new("Hello?").options(narrow))).await;
        assert_eq!(site.sent("But not today's."), 0);
    }
}

#[tokio::test]
async fn typed_output_is_the_answer_to_the_last_message_after_feedback_and_steering() {
    let answers = [r#"{"n": 1}"#, r#"{"n": 2}"#, "Three.", r#"{"n": 3}"#];
    let site = Site::new(Protocol::Responses, answers.map(says));
    let no_ones = hook::after_model(|reply, _| async move {
        Ok(match reply.message.text().contains('1') {
            true => Verdict::Retry("Not one.".into()),
            false => Verdict::Accept,
        })
    });
    let session = open(site.replica().await.hook(no_ones)).await;
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}});
    let mut stream =
        session.stream("A number.").output_json_stream(&OutputSchema::new(schema).unwrap());
    soon(stream.next()).await;
    stream.handle().steer("A small one.").unwrap();
    stream.handle().queue("One more.").unwrap();
    let output = soon(stream.finish()).await.unwrap();

    assert_eq!(output.value, json!({"n": 3}));
    let texts: Vec<_> = session.history().await.unwrap().iter().map(|m| m.text()).collect();
    let before_the_retry =
        ["A number.", answers[0], "Not one.", "A small one.", answers[1], "One more.", answers[2]];
    assert_eq!(texts[..7], before_the_retry);
}

#[tokio::test]
async fn a_drain_keeps_a_waiting_message_and_one_that_was_taken() {
    let stalls = says("It beg").until("beg").end(End::Stall);
    let site = Site::new(Protocol::Chat, [stalls, says("Done.")]);
    let sessions = manager(site.folder.path()).await;
    let here = open(site.rig.builder().session_manager(sessions.clone())).await;
    let there = site.session().await;
    let stream = here.stream("Go.");
    stream.handle().steer("Taken.").unwrap();
    stream.detach().await.unwrap();
    let mut follower = follow(&there).await;
    until(&mut follower, |event| matches!(event, Event::TextDelta { .. })).await;
    there.steer("Waiting.").await.unwrap();
    sessions.drain(Duration::ZERO).await;

    let (events, error) = rest(follower).await;
    assert!(!events.iter().any(|event| matches!(event, Event::Unsent { .. })));
    assert_eq!(error.unwrap().kind(), ErrorKind::Cancelled);
    there.resume_turn(Resume::new()).detach().await.unwrap();
    assert!(rest(follow(&there).await).await.1.is_none());
    assert_eq!(there.history().await.unwrap().last().unwrap().text(), "Done.");
    assert_eq!(["Taken.", "Waiting."].map(|text| site.sent(text)), [1, 1]);
}
