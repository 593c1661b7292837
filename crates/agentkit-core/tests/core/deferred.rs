//! Calls that wait for a result from elsewhere.

use std::time::Duration;

use crate::support::*;

fn browser() -> FunctionTool {
    FunctionTool::client("browser", "Runs in the page.", json!({"type": "object"}))
}

/// Makes two waiting calls around one that runs, and then repeats the results.
fn three_calls() -> ScriptedProvider {
    ScriptedProvider::from_fn(|request| match results(&request.messages) {
        none if none.is_empty() => Say::tool_call("browser", json!({"n": 1}))
            .and_tool_call("local", json!({}))
            .and_tool_call("browser", json!({"n": 2})),
        all => Say::text(all.into_iter().map(|(text, _)| text).collect::<Vec<_>>().join(" ")),
    })
}

fn answer(call: &DeferredCall, text: &str) -> Resume {
    Resume::new().result(&call.id, Ok(text.into()))
}

#[tokio::test]
async fn results_arrive_apart_on_any_replica_and_only_once() {
    for resumable in [false, true] {
        let (store, runs, provider) = (MemoryStore::new(), Counter::default(), three_calls());
        let replica = || {
            let shout = hook::after_tool(|call, result| async move {
                assert_ne!(result.text(), "poison");
                Ok(ToolResult::new(&call.tool_use, [Block::text(result.text().to_uppercase())]))
            });
            let agent = builder(&provider).tools([browser(), runs.tool("local")]).hook(shout);
            agent
                .session_manager(SessionManager::new(store.clone()).resumable(resumable))
                .build()
                .unwrap()
                .default_session()
        };
        let first = replica();
        let seen = events(first.stream("go")).await;
        let pending = replica().pending().await.unwrap().unwrap();
        let [one, two] = &pending.deferred[..] else { panic!("{pending:?}") };
        assert_eq!(
            json!(seen[seen.len() - 3]),
            json!({"type": "tool_deferred", "turn_id": 1, "deferred_id": one.id, "tool_use": {"id": "call_1_1", "name": "browser", "input": {"n": 1}}, "user_may_answer": true, "payload": {"n": 1}})
        );
        assert!(pending.approval.is_none() && pending.unknown_outcomes.is_empty());
        fails(replica().stream("other").finish().await, ErrorKind::TurnPending, "unfinished");

        let turn = replica().resume_turn(answer(two, "b")).finish().await.unwrap();
        assert_eq!(
            (turn.outcome, &turn.deferred[..]),
            (Outcome::Suspended, std::slice::from_ref(one))
        );
        // The first handle remembers the turn as it was, and must notice that it has moved on.
        for bad in [
            answer(two, "late"),
            answer(one, "a").result("unknown", Ok(().into())),
            answer(one, "a").result(&one.id, Ok(().into())),
        ] {
            fails(
                first.resume_turn(bad).finish().await,
                ErrorKind::InvalidRequest,
                "no call waits for the result",
            );
        }
        fails(
            replica().resume_turn(answer(one, "poison")).finish().await,
            ErrorKind::Hook,
            "panicked",
        );
        let turn = first.resume_turn(answer(one, "a")).finish().await.unwrap();
        assert_eq!((turn.text.as_str(), runs.get(), provider.requests().len()), ("A {} B", 1, 2));
        assert_eq!(replica().history().await.unwrap(), turn.messages);
    }
}

#[tokio::test]
async fn results_arrive_together_with_a_decision() {
    let agent = builder(&three_calls()).tools([browser(), Counter::default().tool("local")]);
    let agent = agent.approver(|call| async move {
        match call.input["n"].as_u64() {
            Some(1) => Decision::AllowWith(json!({"n": 7})),
            Some(_) => Decision::Allow,
            None => Decision::Suspend,
        }
    });
    let session = agent.build().unwrap().default_session();
    let turn = session.stream("go").finish().await.unwrap();
    assert_eq!(
        (turn.deferred.len(), turn.deferred[0].tool_use.arguments.as_str()),
        (1, r#"{"n":7}"#)
    );
    let resume = Resume::new()
        .result(&turn.deferred[0].id, Err("closed".into()))
        .decide(turn.approval.unwrap().id, Decision::Allow);
    let turn = session.resume_turn(resume).finish().await.unwrap();
    let turn = session.resume_turn(answer(&turn.deferred[0], "b")).finish().await.unwrap();
    assert_eq!(
        results(&turn.messages),
        [
            ("closed\n[The approver changed the input to {\"n\":7}]".into(), true),
            ("{}".into(), false),
            ("b".into(), false)
        ]
    );
}

#[tokio::test]
async fn the_mark_survives_a_wrapper_and_keeping_reports_an_unknown_outcome() {
    let wrapper = tool("browser", |input, context| async move {
        let failure = browser().call(input, context).await.unwrap_err();
        Err(ToolError::new(format!("wrapped: {failure}")))
    });
    let session = builder(&stepper(&["browser"]))
        .tool(wrapper.read_only())
        .build()
        .unwrap()
        .default_session();
    assert_eq!(session.stream("go").finish().await.unwrap().deferred.len(), 1);
    session.keep_pending().await.unwrap();
    assert!(results(&session.history().await.unwrap())[0].0.contains("outcome is unknown"));
}

#[tokio::test]
async fn a_stateless_turn_continues_from_its_history() {
    let (provider, runs) = (three_calls(), Counter::default());
    let agent = builder(&provider).tools([browser(), runs.tool("local")]);
    let agent =
        agent.options(QueryOptions::new().tool_choice(ToolChoice::Required)).build().unwrap();
    let turn = agent.stream("go").finish().await.unwrap();
    let mut history = turn.messages;
    for call in &turn.deferred {
        fails(
            agent.stream(Query::continuing(history.clone())).finish().await,
            ErrorKind::InvalidRequest,
            "lacks the result",
        );
        history.push_result(ToolResult::new(
            &call.tool_use,
            [Block::text(call.payload["n"].to_string())],
        ));
    }
    fails(
        agent.default_session().stream(Query::continuing(history.clone())).finish().await,
        ErrorKind::Config,
        "own history",
    );
    let turn = agent.stream(Query::continuing(history.clone())).finish().await.unwrap();
    assert_eq!((texts(&turn.messages), runs.get()), (vec!["{} 1 2".into()], 1));
    let sent = provider.requests().pop().unwrap();
    assert_eq!((&sent.messages, &sent.options.tool_choice), (&history, &None));
    for no_results in [History::new(), [Message::user("hi")].into()] {
        fails(
            agent.stream(Query::continuing(no_results)).finish().await,
            ErrorKind::InvalidRequest,
            "ends in tool results",
        );
    }
}

#[test]
fn a_result_joins_the_last_message_of_a_history_of_any_length() {
    let call = ToolUse::new("c", "t", "{}");
    for len in 0..70 {
        let mut history: History = (0..len).map(|n| Message::user(n.to_string())).collect();
        let before = texts(&history);
        (0..2).for_each(|_| history.push_result(ToolResult::new(&call, [])));
        assert_eq!(
            (&texts(&history)[..len], history.len(), results(&history).len()),
            (&before[..], len + 1, 2)
        );
    }
}

#[tokio::test]
async fn a_turn_that_is_not_resumable_leaves_only_its_side_effects_when_it_dies_after_a_result() {
    let (store, copy, lease) = (MemoryStore::new(), MemoryStore::new(), Duration::from_millis(90));
    let session_on = |store: &MemoryStore| {
        let agent = builder(&stepper(&["browser", "hang"]))
            .tools([browser(), Counter::default().hanging_tool("hang")]);
        agent
            .session_manager(SessionManager::new(store.clone()).lease(lease))
            .build()
            .unwrap()
            .default_session()
    };
    let session = session_on(&store);
    let turn = session.stream("go").finish().await.unwrap();
    let mut killed = session.resume_turn(answer(&turn.deferred[0], "a"));
    until(&mut killed, "tool_progress").await;
    // The copy is what a process that died at this moment would have left.
    let Snapshot { log, journal, .. } = store.read(&key(&session), None).await.unwrap();
    assert_eq!(
        journal
            .iter()
            .rfind(|entry| entry.kind() != "lease" && entry.kind() != "spend")
            .unwrap()
            .kind(),
        "tool_start"
    );
    let write = Write::new(Expect::Absent).log(Edit::Append(log)).journal(Edit::Append(journal));
    copy.write(&key(&session), write).await.unwrap();
    drop(killed);
    tokio::time::sleep(lease).await;
    for session in [session, session_on(&copy)] {
        assert!(session.pending().await.unwrap().is_none());
        assert!(session.export().await.unwrap().ends_with(r#""journal":[]}"#));
        let messages = texts(&session.stream("again").finish().await.unwrap().messages);
        assert!(messages[1].contains("- browser {} returned: a\n- hang {}"), "{messages:?}");
    }
}

#[tokio::test]
async fn each_resume_writes_only_its_own_steps() {
    let written = Counter::default();
    let counted = written.clone();
    let store = FaultyStore::new(move |write| {
        if let Edit::Append(entries) | Edit::Replace(entries) = &write.journal {
            entries.iter().filter(|entry| entry.kind() == "reply").for_each(|_| _ = counted.add());
        }
        Fault::None
    });
    let agent = builder(&stepper(&["pay"; 50]))
        .tool(Counter::default().tool("pay"))
        .approver(|_| async { Decision::Suspend });
    let session =
        agent.session_manager(SessionManager::new(store)).build().unwrap().default_session();
    let mut turn = session.stream("go").finish().await.unwrap();
    while let Some(approval) = turn.approval {
        turn = session
            .resume_turn(Resume::new().decide(approval.id, Decision::Allow))
            .finish()
            .await
            .unwrap();
    }
    assert_eq!((written.get(), turn.messages.len()), (50, 102));
}
