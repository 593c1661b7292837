//! A turn that succeeds commits all of itself. One that fails, is dropped or is cancelled commits
//! nothing, wherever that happens.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use agentkit::{
    Agent, ErrorKind, Event, FunctionTool, MemoryStore, Resume, Session, SessionManager, json,
};
use agentkit_mock::{End, Fault, Item, Mock, Protocol, Reply};

use crate::rig::{Rig, drain, echoes, eventually, finish, no_input, open, says, soon};

on_each_protocol!(
    stopping_at_any_event_commits_all_or_nothing,
    a_stream_that_breaks_at_any_event_commits_nothing,
    a_turn_stopped_between_two_tools_leaves_no_half_step,
    a_kept_half_step_has_one_result_for_each_call,
    a_resumed_turn_repeats_the_request_that_failed,
    stopping_a_turn_closes_its_request,
    a_busy_session_refuses_a_second_turn,
);

/// The messages of the long turn: its prompt, three replies, and two sets of results.
const TURN_MESSAGES: usize = 6;

fn long_turn() -> [Reply; 3] {
    [
        Reply::new().thinking("A plan.").text("First this.").call("echo", json!({"text": "a"})),
        echoes("b").call("echo", json!({"text": "c"})),
        says("All done."),
    ]
}

/// Plays the long turn to the prompt `Long`, and answers any other at once.
fn rig(protocol: Protocol) -> Rig {
    let mock = Mock::answer(|request| {
        let items = request.items();
        let turn = items.iter().rev().take_while(|item| !matches!(item, Item::User(_)));
        let results = turn.filter(|item| matches!(item, Item::Result { .. })).count();
        match request.prompt().as_str() {
            "Long" => long_turn()[results.min(2)].clone(),
            _ => says("Ok."),
        }
    });
    Rig::on(protocol, mock).http(|http| http.max_retries(0))
}

/// The messages, turns and output tokens that the store holds.
async fn stored(agent: &Agent, session: &Session) -> (usize, usize, u64) {
    let session = agent.resume_session(session.id()).await.unwrap();
    let output = session.info().await.unwrap().total_usage.usage.output_tokens;
    let turns = session.turns().await.unwrap().len();
    (session.history().await.unwrap().len(), turns, output.unwrap_or(0))
}

async fn stopping_at_any_event_commits_all_or_nothing(protocol: Protocol) {
    let rig = rig(protocol);
    let agent = rig.agent();
    let (events, _) = drain(agent.stream("Long")).await;
    let commit =
        events.iter().rposition(|event| matches!(event, Event::MessageStop { .. })).unwrap();

    for (read, cancels) in (0..=events.len()).flat_map(|read| [(read, false), (read, true)]) {
        let session = agent.create_session(Default::default()).await.unwrap();
        finish(session.stream("Short")).await;
        let (mut stream, runs_before) = (session.stream("Long"), rig.runs().len());
        for _ in 0..read {
            stream.next().await.unwrap().unwrap();
        }
        let committed = read > commit;
        if cancels {
            stream.cancel_handle().cancel();
            let failure = soon(stream.finish()).await.err().map(|error| error.kind());
            assert_eq!(failure, (!committed).then_some(ErrorKind::Cancelled), "after {read}");
        } else {
            drop(stream);
        }
        let runs = rig.runs().len();

        finish(session.stream("Short")).await;
        let note = usize::from(runs > runs_before);
        let expected = if committed { (4 + TURN_MESSAGES, 3, 50) } else { (4 + note, 2, 20) };
        assert_eq!(stored(&agent, &session).await, expected, "after {read} events");
        assert_eq!(rig.runs().len(), runs, "a tool ran after the turn was stopped");
    }
}

async fn a_stream_that_breaks_at_any_event_commits_nothing(protocol: Protocol) {
    let rig = rig(protocol);
    let agent = rig.agent();
    let session = agent.create_session(Default::default()).await.unwrap();
    finish(session.stream("Short")).await;

    for (step, runs_before) in [(0, 0), (1, 1), (2, 3)] {
        for end in [End::Clean, End::Cut, End::Error(Fault::Server)] {
            for sent in 0.. {
                let total = Arc::new(AtomicUsize::new(0));
                let counted = Arc::clone(&total);
                let broken = long_turn()[step].clone().end(end).edit(move |events| {
                    // Chat's reply is whole at its finish reason, ahead of usage and `[DONE]`.
                    let whole =
                        events.iter().position(|event| event.contains(r#""finish_reason":""#));
                    counted.store(whole.unwrap_or(events.len() - 1), SeqCst);
                    events.truncate(sent);
                });
                rig.mock.push(long_turn().into_iter().take(step).chain([broken]));
                let runs = rig.runs().len();

                let place = format!("{end:?} after {sent} events of reply {step}");
                let error = drain(session.stream("Long")).await.1.expect_err(&place);
                assert!(error.is_retryable(), "{place}: {error}");
                assert_eq!(rig.runs().len() - runs, runs_before, "{place}");
                assert_eq!(stored(&agent, &session).await, (2, 1, 10), "{place}");
                let spent = error.usage().and_then(|usage| usage.output_tokens).unwrap_or(0);
                assert!(spent >= 10 * step as u64, "{place}: the error has the spend so far");
                if sent == total.load(SeqCst) {
                    break;
                }
            }
        }
    }
    finish(session.stream("Long")).await;
    assert_eq!(
        stored(&agent, &session).await,
        (2 + TURN_MESSAGES + 1, 2, 40),
        "with a note of the failed turns' calls"
    );
}

/// Runs `echo`, then drops the turn while a second tool hangs. Counts that tool's starts.
async fn stop_during_second_tool(rig: &Rig) -> (Session, Arc<AtomicUsize>) {
    rig.mock.push([echoes("first").call("hang", json!({})), says("Ok.")]);
    let starts = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&starts);
    let hang = FunctionTool::raw("hang", "", no_input(), move |_, _| {
        counted.fetch_add(1, SeqCst);
        std::future::pending::<Result<String, _>>()
    });
    let session = open(rig.builder().tool(hang)).await;
    tokio::select! {
        _ = session.stream("Go").finish() => panic!("the turn should hang"),
        () = eventually(|| starts.load(SeqCst) == 1) => {}
    }
    (session, starts)
}

async fn a_turn_stopped_between_two_tools_leaves_no_half_step(protocol: Protocol) {
    let rig = Rig::new(protocol, []);
    let (session, starts) = stop_during_second_tool(&rig).await;
    finish(session.stream("Next")).await;
    let items = rig.mock.last().items();
    let [Item::User(prompt), Item::User(note)] = &items[1..] else { panic!("{items:?}") };
    assert!(prompt == "Next" && note.contains("returned: first\n- hang {} failed"), "{note}");
    assert_eq!((rig.runs().len(), starts.load(SeqCst)), (1, 1));
}

async fn a_kept_half_step_has_one_result_for_each_call(protocol: Protocol) {
    let mut rig = Rig::new(protocol, []);
    rig.sessions = SessionManager::new(MemoryStore::new()).resumable(true);
    let (session, starts) = stop_during_second_tool(&rig).await;
    session.keep_pending().await.unwrap();
    finish(session.stream("Next")).await;
    let results = rig.mock.last().results();
    assert_eq!((results.len(), results[0].as_str()), (2, "first"));
    assert!(results[1].contains("interrupted"), "{results:?}");
    assert_eq!((rig.runs().len(), starts.load(SeqCst)), (1, 1));
}

async fn a_resumed_turn_repeats_the_request_that_failed(protocol: Protocol) {
    let [first, second, last] = long_turn();
    let mut rig = Rig::new(protocol, [first, second, Reply::error(Fault::Quota), last]);
    rig.sessions = SessionManager::new(MemoryStore::new()).resumable(true);
    rig.fails().await;
    let turn = finish(rig.session().await.resume_turn(Resume::new())).await;
    assert_eq!((turn.messages.len(), rig.runs().len()), (TURN_MESSAGES, 3));
    assert_eq!(rig.mock.last().body, rig.mock.requests()[2].body);
}

async fn stopping_a_turn_closes_its_request(protocol: Protocol) {
    for cancels in [false, true] {
        let rig = Rig::new(protocol, [says("Half a reply").until("Half").end(End::Stall)]);
        let agent = rig.agent();
        let mut stream = agent.stream("Go");
        while !matches!(stream.next().await.unwrap().unwrap(), Event::TextDelta { .. }) {}
        assert_eq!(rig.mock.open_connections(), 1);
        if cancels {
            stream.cancel_handle().cancel();
        } else {
            drop(stream);
        }
        eventually(|| rig.mock.open_connections() == 0).await;
    }
}

async fn a_busy_session_refuses_a_second_turn(protocol: Protocol) {
    let rig = rig(protocol);
    let session = rig.session().await;
    let mut first = session.stream("Long");
    first.next().await.unwrap().unwrap();
    for handle in [session.clone(), rig.session().await] {
        let error = soon(handle.stream("Short").finish()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TurnInProgress);
    }
    finish(first).await;
    assert_eq!(session.history().await.unwrap().len(), TURN_MESSAGES);
}
