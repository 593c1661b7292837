//! Messages, timers and jobs, and the callback that hears of their turns.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use super::{Heard, MS, SOON, eventually, open, reads::Metered, replica};
use crate::support::*;

#[tokio::test]
async fn a_message_that_is_delivered_to_two_replicas_again_and_again_is_answered_once() {
    let (store, model, heard) = (MemoryStore::new(), echo(), Heard::default());
    let mut sessions = Vec::new();
    for _ in 0..2 {
        let agent = replica(&store, builder(&model));
        heard.on(agent.worker()).start().await.unwrap();
        sessions.push(open(&agent.for_owner("acme").for_owner("kim"), "chat").await);
    }
    for _ in 0..2 {
        let sends = sessions.iter().map(|session| session.send(Mail::new("event-1", "hi")));
        futures::future::try_join_all(sends).await.unwrap();
        assert_eq!(sessions[1].answer("event-1", SOON).await.unwrap().text, "re: hi");
    }
    sessions[0].send(Mail::new("event-2", "bye")).await.unwrap();
    sessions[0].answer("event-2", SOON).await.unwrap();
    assert_eq!(texts(&sessions[0].history().await.unwrap()), ["hi", "re: hi", "bye", "re: bye"]);
    eventually(async || heard.0.lock().unwrap().contains(&"event-2: re: bye".into()).then_some(()))
        .await;
    // Nothing stays due, and the inbox keeps no text.
    tokio::time::sleep(900 * MS).await;
    let far = SystemTime::now() + SOON;
    assert_eq!(store.claim_due(Claim::new("default", far, far, 9)).await.unwrap(), []);
    for key in store.find(Search::new("default", 9)).await.unwrap() {
        let log = store.read(&key, None).await.unwrap().log;
        assert!(log.iter().all(|entry| entry.kind() != "message"), "{key}");
    }
}

#[tokio::test]
async fn a_timer_fires_at_its_time_unless_it_is_withdrawn() {
    let agent = replica(&MemoryStore::new(), builder(&echo()));
    agent.worker().start().await.unwrap();
    let (session, started) = (open(&agent, "chat").await, Instant::now());
    for (key, delay) in [("late", 1500), ("never", 1000), ("early", 0)] {
        session.send(Mail::new(key, key).after(delay * MS)).await.unwrap();
    }
    assert!(session.withdraw("never").await.unwrap() && !session.withdraw("early").await.unwrap());
    fails(session.answer("late", Duration::ZERO).await, ErrorKind::Timeout, "no answer yet");
    fails(session.answer("never", SOON).await, ErrorKind::Cancelled, "withdrawn");
    fails(session.answer("other", SOON).await, ErrorKind::InvalidRequest, "no message");
    session.answer("late", SOON).await.unwrap();
    assert!(started.elapsed() >= 1500 * MS);
    assert_eq!(
        texts(&session.history().await.unwrap()),
        ["early", "re: early", "late", "re: late"]
    );
}

#[tokio::test]
async fn a_bad_key_or_time_and_a_full_inbox_are_refused_and_nothing_is_lost() {
    let session = builder(&echo()).build().unwrap().default_session();
    fails(session.send(Mail::new("", "hi")).await, ErrorKind::InvalidRequest, "0 bytes");
    fails(session.send(Mail::new("k", " ")).await, ErrorKind::InvalidRequest, "empty");
    fails(
        session.send(Mail::new("k", "hi").after(Duration::MAX)).await,
        ErrorKind::InvalidRequest,
        "ten years",
    );
    for key in 0..1024 {
        session.send(Mail::new(key.to_string(), "hi")).await.unwrap();
    }
    fails(session.send(Mail::new("more", "hi")).await, ErrorKind::LimitExceeded, "1024 messages");
    session.send(Mail::new("7", "a repeat")).await.unwrap();
    assert_eq!(session.unread().await.unwrap().len(), 1024);
}

#[tokio::test]
async fn a_store_that_cannot_find_work_keeps_its_inbox_and_refuses_a_worker() {
    let sessions = SessionManager::new(Metered::default());
    let agent = builder(&stepper(&["look"])).tool(Counter::default().tool("look"));
    let agent = agent.session_manager(sessions).build().unwrap();
    fails(agent.worker().start().await, ErrorKind::Unsupported, "claim_due");
    let session = agent.default_session();
    session.send(Mail::new("k", "and this")).await.unwrap();
    let turn = session.stream("go").finish().await.unwrap();
    assert_eq!(texts(&turn.messages), ["go", "", "", "and this", "all done"]);
    assert_eq!(session.answer("k", SOON).await.unwrap().turn_id, 1);
}

#[tokio::test]
async fn a_job_has_a_typed_answer_and_context_values() {
    #[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
    struct Total(u32);

    let whose =
        tool("whose", |_, context| async move { Ok(context.get::<String>().unwrap().clone()) });
    let model = script([call("whose"), Say::text("twelve"), Say::text(r#"{"value": 12}"#)]);
    let agent = replica(&MemoryStore::new(), builder(&model).tool(whose));
    let owner = |session: Session| async move { Ok(session.owners()[0].clone()) };
    agent.worker().context(owner).start().await.unwrap();
    let job = open(&agent.for_owner("acme"), "job-1").await;
    job.send(Mail::new("job", "Add.").output::<Total>()).await.unwrap();
    let output = job.output::<Total>("job", SOON).await.unwrap();
    assert_eq!((output.value, &*results(&output.turn.messages)[0].0), (Total(12), "acme"));
}

#[tokio::test]
async fn a_message_waits_behind_an_approval_where_staff_see_it_and_then_reaches_the_model() {
    let (model, heard, runs) = (stepper(&["refund"]), Heard::default(), Counter::default());
    let agent = builder(&model).tool(runs.tool("refund")).approver(|_| async { Decision::Suspend });
    let agent = replica(&MemoryStore::new(), agent);
    heard.on(agent.worker()).start().await.unwrap();
    let session = open(&agent.for_owner("acme"), "chat").await;
    session.send(Mail::new("a", "Refund it.")).await.unwrap();
    heard.expect(&["a: Suspended"]).await;
    session.send(Mail::new("b", "No, wrong order.")).await.unwrap();

    let (queued, turn) = agent.unfinished_turns(None, 9).await.unwrap().remove(0);
    assert_eq!((queued.owners(), turn.status), (&["acme".to_owned()][..], TurnStatus::Suspended));
    assert_eq!(queued.unread().await.unwrap()[0].message.text(), "No, wrong order.");
    assert!(agent.unfinished_turns(Some(&queued), 9).await.unwrap().is_empty());
    assert!(agent.for_owner("other").unfinished_turns(None, 9).await.unwrap().is_empty());
    let denial = Resume::new().decide(turn.approval.unwrap().id, Decision::Deny("wrong".into()));
    queued.resume_turn(denial).finish().await.unwrap();
    heard.expect(&["a: Suspended", "a+b: all done"]).await;
    assert_eq!((last(&model.requests()[1]).text().as_str(), runs.get()), ("No, wrong order.", 0));
}

#[tokio::test]
async fn an_approval_and_a_deferred_call_expire() {
    let page = FunctionTool::client("page", "", json!({"type": "object"})).read_only();
    let agent =
        builder(&stepper(&["refund", "page"])).tools([Counter::default().tool("refund"), page]);
    let agent = agent.approver(|call| async move {
        if call.read_only { Decision::Allow } else { Decision::Suspend }
    });
    let agent = replica(&MemoryStore::new(), agent);
    agent.worker().approval_timeout(300 * MS).result_timeout(200 * MS).start().await.unwrap();
    let (session, started) = (open(&agent, "chat").await, Instant::now());
    session.stream("go").finish().await.unwrap();
    let turn = eventually(async || session.turns().await.unwrap().pop()).await;
    let results = results(&turn.output.into_iter().collect());
    assert!(
        results[0].0.contains("no one decided within 300ms")
            && results[1].0.contains("No result came")
    );
    assert!(started.elapsed() >= 500 * MS && turn.decisions[0].by.as_deref() == Some("timeout"));
}

#[tokio::test]
async fn a_callback_that_fails_is_called_again_and_holds_up_no_answer() {
    let (agent, calls, posted) =
        (replica(&MemoryStore::new(), builder(&echo())), Counter::default(), Heard::default());
    let (is_up, heard) = (Counter::default(), posted.clone());
    let (up, counted) = (is_up.clone(), calls.clone());
    let post = move |_, turn: EndedTurn| {
        let is_up = (counted.add(), up.get() > 0).1;
        let heard = heard.clone();
        async move {
            assert!(is_up, "a panic is a failure too");
            heard.0.lock().unwrap().push(turn.result?.text);
            Ok(())
        }
    };
    agent.worker().retries(3, 20 * MS).on_end(post).start().await.unwrap();
    let session = open(&agent, "chat").await;
    for key in ["a", "b"] {
        session.send(Mail::new(key, key)).await.unwrap();
        session.answer(key, SOON).await.unwrap();
    }
    eventually(async || (calls.get() > 2).then_some(())).await;
    is_up.add();
    posted.expect(&["re: a", "re: b"]).await;
}

#[tokio::test]
async fn one_owners_backlog_does_not_starve_another_and_concurrency_is_bounded() {
    let (running, most) = (Arc::new(()), Arc::new(Mutex::new(0)));
    let (held, seen) = (Arc::downgrade(&running), most.clone());
    let slow = tool("slow", move |_, _| {
        let held = held.upgrade().unwrap();
        let mut most = seen.lock().unwrap();
        *most = (Arc::strong_count(&held) - 1).max(*most);
        async move {
            tokio::time::sleep(50 * MS).await;
            drop(held);
            Ok(String::new())
        }
    });
    let model = stepper(&["slow"]);
    let agent = replica(&MemoryStore::new(), builder(&model).tool(slow));
    for job in 0..1000 {
        open(&agent.for_owner("big"), &job.to_string())
            .await
            .send(Mail::new("job", "Go."))
            .await
            .unwrap();
    }
    let small = open(&agent.for_owner("small"), "only").await;
    small.send(Mail::new("job", "Go.")).await.unwrap();
    agent.worker().concurrency(4).start().await.unwrap();
    small.answer("job", SOON).await.unwrap();
    assert!(model.requests().len() < 500, "{}", model.requests().len());
    assert_eq!(*most.lock().unwrap(), 4);
    agent.drain(SOON).await;
}
