//! Turns that fail, lose their process, or are parked by a deploy.

use std::time::Duration;

use futures::FutureExt;

use super::{Heard, MS, SOON, eventually, kill_when, open, replica, with_status};
use crate::support::*;

#[tokio::test]
async fn a_passing_failure_is_retried_and_any_other_is_left_until_a_new_message_comes() {
    let failure = |kind| Say::error(Error::new(kind, "the cause"));
    let overloaded = || failure(ErrorKind::Overloaded);
    let replies = [
        overloaded(),
        overloaded(),
        Say::text("one"),
        failure(ErrorKind::Auth),
        overloaded(),
        overloaded(),
        overloaded(),
    ];
    let (model, heard) = (script(replies), Heard::default());
    let agent = replica(&MemoryStore::new(), builder(&model));
    heard.on(agent.worker()).retries(3, 20 * MS).start().await.unwrap();
    let session = open(&agent, "chat").await;
    session.send(Mail::new("a", "a")).await.unwrap();
    assert_eq!(session.answer("a", SOON).await.unwrap().text, "one");

    session.send(Mail::new("b", "b")).await.unwrap();
    fails(session.answer("b", SOON).await, ErrorKind::Auth, "the cause");
    heard.expect(&["a: one", "b: auth"]).await;
    session.send(Mail::new("c", "c")).await.unwrap();
    fails(session.answer("c", SOON).await, ErrorKind::Overloaded, "the cause");
    heard.expect(&["a: one", "b: auth", "b: auth", "c: overloaded"]).await;
    let left = with_status(&session, TurnStatus::Failed).await;
    assert_eq!((left.keys, left.attempts, model.requests().len()), (vec!["c".to_owned()], 3, 7));

    session.discard_pending().await.unwrap();
    fails(session.answer("c", SOON).await, ErrorKind::Cancelled, "discarded");
}

#[tokio::test]
async fn another_replica_finishes_a_killed_turn_and_repeats_only_an_idempotent_call() {
    for is_idempotent in [false, true] {
        let (store, runs) = (MemoryStore::new(), Counter::default());
        let agent = || {
            let pay = runs.hanging_tool("pay");
            replica(
                &store,
                builder(&stepper(&["pay"])).tool(if is_idempotent {
                    pay.idempotent()
                } else {
                    pay
                }),
            )
        };
        let (survivor, started) = (agent(), runs.clone());
        let session = open(&survivor, "chat").await;
        session.send(Mail::new("a", "Pay.")).await.unwrap();
        kill_when(agent(), move || started.get() == 1).await;
        survivor.worker().start().await.unwrap();
        let (result, _) = results(&session.answer("a", SOON).await.unwrap().messages).remove(0);
        let (expected, count) =
            if is_idempotent { ("second run", 2) } else { ("outcome is unknown", 1) };
        assert!(result.contains(expected) && runs.get() == count, "{result}");
    }
}

#[tokio::test]
async fn a_turn_that_kills_its_process_each_time_is_left_and_stop_clears_it() {
    let (store, model) =
        (MemoryStore::new(), ScriptedProvider::from_fn(|_| Say::text("").then_stall()));
    let survivor = replica(&store, builder(&model));
    let session = open(&survivor, "chat").await;
    session.send(Mail::new("a", "Poison.")).await.unwrap();
    for calls in 1..=5 {
        let seen = model.clone();
        kill_when(replica(&store, builder(&model)), move || seen.requests().len() == calls).await;
    }
    survivor.worker().start().await.unwrap();
    fails(session.answer("a", SOON).await, ErrorKind::Cancelled, "died 5 times");
    session.cancel_turn().await.unwrap();
    assert!(session.pending().await.unwrap().is_none() && model.requests().len() == 5);
}

#[tokio::test]
async fn a_deploy_parks_turns_between_steps_and_leaves_no_unknown_outcome() {
    let (store, runs) = (MemoryStore::new(), Counter::default());
    let agent = || {
        let runs = runs.clone();
        let slow = tool("slow", move |_, _| {
            runs.add();
            async {
                tokio::time::sleep(200 * MS).await;
                Ok("done".into())
            }
        });
        replica(&store, builder(&stepper(&["slow"; 4])).tool(slow))
    };
    let (old, new, mut sessions) = (agent(), agent(), Vec::new());
    for id in 0..20 {
        sessions.push(open(&new, &id.to_string()).await);
        sessions[id].send(Mail::new("a", "Go.")).await.unwrap();
    }
    old.worker().start().await.unwrap();
    eventually(async || (runs.get() >= 20).then_some(())).await;
    old.drain(SOON).await;
    let parked = new.unfinished_turns(None, 99).await.unwrap();
    assert!(
        parked.iter().all(|(_, turn)| (turn.status, turn.attempts) == (TurnStatus::Interrupted, 0))
    );
    assert!(!parked.is_empty() && runs.get() < 80);
    new.worker().start().await.unwrap();
    for session in sessions {
        let turn = session.answer("a", SOON).await.unwrap();
        assert_eq!(results(&turn.messages), vec![("done".into(), false); 4]);
    }
    assert_eq!(runs.get(), 80);
}

#[tokio::test]
async fn stop_ends_a_killed_turn_without_waiting_for_its_lease() {
    let store = MemoryStore::new();
    let model = ScriptedProvider::from_fn(|_| Say::text("Half").then_stall());
    let agent = || {
        let sessions = SessionManager::new(store.clone()).lease(Duration::from_secs(3600));
        builder(&model).session_manager(sessions).build().unwrap()
    };
    let session = open(&agent(), "chat").await;
    session.send(Mail::new("a", "Go.")).await.unwrap();
    let events = SessionKey::new("agentkit:events:default", "chat");
    let seen = store.clone();
    kill_when(agent(), move || seen.read(&events, None).now_or_never().unwrap().is_ok()).await;
    session.cancel_turn().await.unwrap();
    assert!(session.pending().await.unwrap().is_none());
    assert_eq!(session.turns().await.unwrap()[0].keys, ["a"]);
}

#[tokio::test]
async fn a_failed_turn_keeps_its_error_and_request_id_when_it_is_kept_and_exported() {
    let revoked = Error::new(ErrorKind::Auth, "the key was revoked").with_request_id("req_7");
    let agent = builder(&script([Say::error(revoked)]));
    let agent = agent.session_manager(SessionManager::default().resumable(true)).build().unwrap();
    let session = open(&agent, "chat").await;
    session.stream("Go.").finish().await.unwrap_err();
    session.keep_pending().await.unwrap();
    let copy = agent.import_session(&session.export().await.unwrap(), Some("copy")).await.unwrap();
    let turns = copy.turns().await.unwrap();
    let error = turns[0].error().unwrap();
    assert_eq!((error.kind(), error.request_id()), (ErrorKind::Auth, Some("req_7")));
}
