use std::time::Duration;

use crate::support::*;

fn resumable(store: &MemoryStore, provider: &ScriptedProvider) -> AgentBuilder {
    builder(provider).session_manager(SessionManager::new(store.clone()).resumable(true))
}

#[tokio::test]
async fn a_turn_dropped_at_any_event_resumes_with_each_tool_run_once() {
    let provider = stepper(&["a", "b"]);
    let count = events(builder(&provider).build().unwrap().stream("go")).await.len();
    for read in 1..count - 1 {
        let (store, runs) = (MemoryStore::new(), Counter::default());
        let earlier_requests = provider.requests().len();
        let open = || {
            resumable(&store, &provider)
                .tools([runs.tool("a"), runs.tool("b")])
                .build()
                .unwrap()
                .default_session()
        };
        let mut stream = open().stream(Query::new("go").options(QueryOptions::new().max_tokens(9)));
        for _ in 0..read {
            stream.next().await.unwrap().unwrap();
        }
        drop(stream);

        let session = open();
        assert!(session.history().await.unwrap().is_empty());
        let pending = session.pending().await.unwrap().unwrap();
        assert_eq!(
            (pending.turn_id, pending.leased_for, texts(&pending.messages)[0].as_str()),
            (1, None, "go")
        );
        fails(
            session.stream("new").finish().await,
            ErrorKind::TurnPending,
            "resume, keep or discard",
        );
        let turn = session.resume_turn(Resume::new()).finish().await.unwrap();
        // A reply that was dropped halfway is asked for again, and both calls count.
        let calls = (provider.requests().len() - earlier_requests) as u64;
        assert!((3..=4).contains(&calls));
        assert_eq!(
            (turn.text.as_str(), turn.usage.input_tokens, runs.get()),
            ("all done", Some(10 * calls), 2)
        );
        assert_eq!(session.history().await.unwrap(), turn.messages);
        assert_eq!(provider.requests().last().unwrap().options.max_tokens, Some(9));
        fails(
            session.resume_turn(Resume::new()).finish().await,
            ErrorKind::InvalidRequest,
            "no pending turn",
        );
    }
}

/// A session whose pending turn has finished `a`, hung in `b`, and not started `c`.
async fn interrupted(b_is_read_only: bool) -> (Session, Counter, Counter) {
    let (others, hung) = (Counter::default(), Counter::default());
    let b =
        if b_is_read_only { hung.hanging_tool("b").read_only() } else { hung.hanging_tool("b") };
    let provider = script([
        call("a")
            .and_tool_call("b", json!({}))
            .and_tool_call("c", json!({}))
            .usage(Usage::new(5, 1)),
        Say::text("ok"),
    ]);
    let agent =
        resumable(&MemoryStore::new(), &provider).tools([others.tool("a"), b, others.tool("c")]);
    let session = agent.build().unwrap().default_session();
    until(&mut session.stream("go"), "tool_progress").await;
    (session, others, hung)
}

#[tokio::test]
async fn an_unfinished_call_runs_again_only_if_it_is_read_only() {
    for (read_only, runs, words) in [(true, 2, "second run"), (false, 1, "outcome is unknown")] {
        let (session, others, hung) = interrupted(read_only).await;
        assert_eq!(
            session.pending().await.unwrap().unwrap().unknown_outcomes.len(),
            usize::from(!read_only)
        );
        let answers = results(&session.resume_turn(Resume::new()).finish().await.unwrap().messages);
        assert!(answers[1].0.contains(words));
        assert_eq!((others.get(), hung.get(), answers.len()), (2, runs, 3));
    }
}

#[tokio::test]
async fn keeping_commits_the_finished_steps_and_answers_the_rest() {
    let (session, others, hung) = interrupted(false).await;
    session.keep_pending().await.unwrap();
    let answers = results(&session.history().await.unwrap());
    assert_eq!(answers[0], ("{}".into(), false));
    assert!(
        answers[1].0.contains("outcome is unknown")
            && answers[2].0.contains("before it had any effect")
    );
    let turn = &session.turns().await.unwrap()[0];
    assert_eq!((&turn.stop_reason, turn.usage.input_tokens), (&StopReason::INTERRUPTED, Some(5)));
    assert_eq!(session.stream("next").finish().await.unwrap().turn_id, 2);
    assert_eq!((others.get(), hung.get()), (1, 1));
}

#[tokio::test]
async fn discarding_leaves_only_a_note_of_the_side_effects() {
    let (session, ..) = interrupted(false).await;
    assert!(session.fork().await.unwrap().pending().await.unwrap().is_none());
    session.discard_pending().await.unwrap();
    session.stream("next").finish().await.unwrap();
    let mut history = texts(&session.history().await.unwrap());
    assert!(history.remove(1).contains("\n- a {} returned: {}\n- b {} failed"));
    assert_eq!(history, ["next", "ok"]);
}

#[tokio::test]
async fn a_failed_turn_is_pending_and_travels_in_an_export() {
    let overloaded = Say::text("half").then_fail(Error::new(ErrorKind::Overloaded, "busy"));
    let runs = Counter::default();
    let agent =
        |provider| resumable(&MemoryStore::new(), &provider).tool(runs.tool("a")).build().unwrap();
    let session = agent(script([call("a"), overloaded])).default_session();
    fails(session.stream("go").finish().await, ErrorKind::Overloaded, "");
    let copy = agent(stepper(&["a"]))
        .import_session(&session.export().await.unwrap(), None)
        .await
        .unwrap();
    assert_eq!(copy.resume_turn(Resume::new()).finish().await.unwrap().text, "all done");
    assert_eq!(runs.get(), 1);
}

#[tokio::test]
async fn a_resume_can_wait_for_the_lease() {
    let session = resumable(&MemoryStore::new(), &echo()).build().unwrap().default_session();
    let mut first = session.stream("go");
    until(&mut first, "message_start").await;
    assert!(session.pending().await.unwrap().unwrap().leased_for.is_some());
    fails(session.discard_pending().await, ErrorKind::TurnInProgress, "");
    let wait = |wait| session.resume_turn(Resume::new().wait_for_lease(wait)).finish();
    fails(wait(Duration::from_millis(20)).await, ErrorKind::TurnInProgress, "");
    let waiting = tokio::spawn(wait(Duration::MAX));
    tokio::time::sleep(Duration::from_millis(20)).await;
    drop(first);
    assert_eq!(waiting.await.unwrap().unwrap().text, "re: go");
}

#[tokio::test]
async fn an_idempotent_call_is_made_again_with_its_key_and_its_approval() {
    let keys = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let seen = keys.clone();
    let pay = tool("pay", move |_, context| {
        let mut keys = seen.lock().unwrap();
        keys.push(context.idempotency_key());
        let is_first = keys.len() == 1;
        async move {
            if is_first {
                context.progress("paying");
                std::future::pending::<()>().await;
            }
            Ok("paid".into())
        }
    });
    let agent =
        builder(&stepper(&["pay", "pay"])).tool(pay.idempotent()).approver(|call| async move {
            if call.read_only { Decision::Allow } else { Decision::Suspend }
        });
    let session = agent
        .session_manager(SessionManager::default().resumable(true))
        .build()
        .unwrap()
        .default_session();
    let allow =
        |turn: TurnSummary| Resume::new().decide(turn.approval.unwrap().id, Decision::Allow);
    let asked = session.stream("go").finish().await.unwrap();
    until(&mut session.resume_turn(allow(asked)), "tool_progress").await;
    let asked = session.resume_turn(Resume::new()).finish().await.unwrap();
    let turn = session.resume_turn(allow(asked)).finish().await.unwrap();
    assert_eq!(results(&turn.messages), vec![("paid".into(), false); 2]);
    let keys = keys.lock().unwrap();
    assert!(keys.len() == 3 && keys[0] == keys[1] && keys[1] != keys[2], "{keys:?}");
}

#[tokio::test]
async fn a_person_can_supply_the_real_result_of_an_unknown_outcome() {
    let runs = Counter::default();
    let agent = builder(&stepper(&["pay"])).tool(runs.hanging_tool("pay"));
    let session = agent
        .session_manager(SessionManager::default().resumable(true))
        .build()
        .unwrap()
        .default_session();
    until(&mut session.stream("go"), "tool_progress").await;
    let call = session.pending().await.unwrap().unwrap().unknown_outcomes.remove(0);
    let turn = session
        .resume_turn(Resume::new().result(call.id, Ok("It was paid.".into())))
        .finish()
        .await;
    assert_eq!(
        (results(&turn.unwrap().messages), runs.get()),
        (vec![("It was paid.".into(), false)], 1)
    );
}
