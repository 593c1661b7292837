use crate::support::*;

#[tokio::test]
async fn an_approver_allows_denies_and_changes_calls() {
    let runs = Counter::default();
    let reply = [1, 2, 3]
        .iter()
        .fold(Say::blocks([]), |reply, n| reply.and_tool_call("a", json!({"n": n})));
    let seen = runs.clone();
    let agent =
        builder(&script([reply, Say::text("ok")])).tool(runs.tool("a")).approver(move |request| {
            // Each is asked about only after the one before it has run.
            let decision = match (request.input["n"].as_u64(), seen.get(), request.read_only) {
                (Some(1), 0, false) => Decision::Allow,
                (Some(2), 1, false) => Decision::Deny("too risky".into()),
                (Some(3), 1, false) => Decision::AllowWith(json!({"n": 30})),
                other => panic!("{other:?}"),
            };
            async { decision }
        });
    let turn = agent.build().unwrap().stream("go").finish().await.unwrap();
    let changed = "{\"n\":30}\n[The approver changed the input to {\"n\":30}]";
    let expected =
        [("{\"n\":1}", false), ("The call was denied: too risky", true), (changed, false)];
    assert_eq!(
        results(&turn.messages),
        expected.map(|(text, is_error)| (text.to_owned(), is_error))
    );
    assert_eq!(turn.messages.get(1).unwrap().tool_uses().last().unwrap().arguments, "{\"n\":3}");
}

fn asking(manager: &SessionManager, provider: &ScriptedProvider, runs: &Counter) -> Agent {
    let agent = builder(provider).tools([runs.tool("look").read_only(), runs.tool("pay")]);
    let agent = agent.approver(|request| async move {
        if request.read_only { Decision::Allow } else { Decision::Suspend }
    });
    agent.session_manager(manager.clone()).build().unwrap()
}

#[tokio::test]
async fn a_suspended_turn_is_decided_and_resumed_elsewhere() {
    for resumable in [false, true] {
        let (manager, runs) = (SessionManager::default().resumable(resumable), Counter::default());
        let provider = stepper(&["look", "pay", "pay"]);
        let open = || asking(&manager, &provider, &runs).default_session();
        let seen = events(open().stream("go")).await;
        let [.., question, end] = &seen[..] else { panic!() };
        assert_eq!(
            (json!(question)["tool_use"]["name"].clone(), json!(end)["outcome"].clone()),
            (json!("pay"), json!("suspended"))
        );
        let first = open().pending().await.unwrap().unwrap().approval.unwrap();
        assert_eq!(json!(question)["approval_id"], first.id);
        assert!(open().history().await.unwrap().is_empty());
        fails(open().stream("new").finish().await, ErrorKind::TurnPending, "");

        // With no decision nothing runs, even where no approver would object.
        let trusting = builder(&provider)
            .tool(runs.tool("pay"))
            .session_manager(manager.clone())
            .build()
            .unwrap();
        let again = trusting.default_session().resume_turn(Resume::new()).finish().await.unwrap();
        assert_eq!((again.approval.as_ref(), runs.get()), (Some(&first), 1));

        let decide =
            |id: &str, decision| open().resume_turn(Resume::new().decide(id, decision)).finish();
        let second = decide(&first.id, Decision::Allow).await.unwrap().approval.unwrap();
        fails(decide(&first.id, Decision::Allow).await, ErrorKind::InvalidRequest, "is not open");
        let turn = decide(&second.id, Decision::Deny("enough".into())).await.unwrap();
        assert_eq!(
            (turn.outcome, turn.usage.input_tokens, runs.get()),
            (Outcome::Completed, Some(40), 2)
        );
        let errors: Vec<_> = results(&open().history().await.unwrap())
            .into_iter()
            .map(|(_, is_error)| is_error)
            .collect();
        assert_eq!(errors, [false, false, true]);
    }
}

#[tokio::test]
async fn a_failure_after_approval_is_pending_only_if_turns_are_resumable() {
    for resumable in [false, true] {
        let provider = script([call("pay"), Say::error(Error::new(ErrorKind::Overloaded, "busy"))]);
        let manager = SessionManager::default().resumable(resumable);
        let session = asking(&manager, &provider, &Counter::default()).default_session();
        let approval = session.stream("go").finish().await.unwrap().approval.unwrap();
        let resumed = session.resume_turn(Resume::new().decide(approval.id, Decision::Allow));
        fails(resumed.finish().await, ErrorKind::Overloaded, "");
        assert_eq!(
            session.pending().await.unwrap().map(|turn| turn.approval),
            resumable.then_some(None)
        );
    }
}

#[tokio::test]
async fn a_stateless_turn_cannot_be_suspended() {
    let runs = Counter::default();
    let agent = asking(&SessionManager::default(), &stepper(&["pay"]), &runs);
    fails(agent.stream("go").finish().await, ErrorKind::Unsupported, "use a session");
    assert_eq!(runs.get(), 0);
}

#[tokio::test]
async fn an_agent_with_no_approver_runs_only_what_is_decided_and_max_turns_still_holds() {
    let (manager, runs) = (SessionManager::default(), Counter::default());
    let provider = ScriptedProvider::from_fn(|_| call("pay").and_tool_call("pay", json!({})));
    let query = Query::new("go").options(QueryOptions::new().max_turns(3));
    let mut outcome =
        asking(&manager, &provider, &runs).default_session().stream(query).finish().await;
    let worker =
        builder(&provider).tool(runs.tool("pay")).session_manager(manager).build().unwrap();
    for _ in 0..4 {
        let denial = Resume::new()
            .decide(outcome.unwrap().approval.unwrap().id, Decision::Deny("no".into()));
        outcome = worker.default_session().resume_turn(denial).finish().await;
    }
    fails(outcome, ErrorKind::MaxTurnsExceeded, "3 round trips");
    assert_eq!((runs.get(), provider.requests().len()), (0, 3));
}
