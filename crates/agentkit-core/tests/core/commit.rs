use std::time::Duration;

use futures::FutureExt;

use crate::support::*;

fn agent_on(store: impl SessionStore, provider: &ScriptedProvider, runs: &Counter) -> Agent {
    let agent = builder(provider).tools([runs.tool("a"), runs.tool("b")]);
    agent.session_manager(SessionManager::new(store)).build().unwrap()
}

#[tokio::test]
async fn a_turn_that_is_dropped_or_cancelled_commits_only_from_its_last_message_stop() {
    let agent = agent_on(MemoryStore::new(), &stepper(&["a", "b"]), &Counter::default());
    let all = events(agent.stream("go")).await;
    let last_stop = all.iter().rposition(|event| kind(event) == "message_stop").unwrap();
    for (read, cancel) in (0..=all.len()).flat_map(|read| [(read, false), (read, true)]) {
        let session = new_session(&agent).await;
        let mut stream = session.stream("go");
        for _ in 0..read {
            stream.next().await.unwrap().unwrap();
        }
        let committed = read > last_stop;
        if cancel {
            stream.cancel_handle().cancel();
            assert_eq!(
                stream.finish().await.err().map(|e| e.kind()),
                (!committed).then_some(ErrorKind::Cancelled)
            );
        } else {
            drop(stream);
        }
        let other = agent.resume_session(session.id()).await.unwrap();
        assert_eq!(other.history().await.unwrap().len(), if committed { 6 } else { 0 }, "{read}");
        assert_eq!(
            other.info().await.unwrap().total_usage.usage.input_tokens,
            committed.then_some(30)
        );
        assert!(other.pending().await.unwrap().is_none());
        other.stream("next").finish().await.unwrap();
    }
}

#[tokio::test]
async fn a_busy_session_refuses_a_second_turn_through_any_handle() {
    let (store, provider) = (MemoryStore::new(), stepper(&["a"]));
    let session = agent_on(store.clone(), &provider, &Counter::default()).default_session();
    let other = agent_on(store, &provider, &Counter::default()).default_session();
    let mut first = session.stream("first");
    until(&mut first, "tool_result").await;
    for handle in [&session, &other, &session] {
        let error = fails(
            handle.stream("second").finish().await,
            ErrorKind::TurnInProgress,
            "another turn",
        );
        assert!(error.retry_after().is_some() && error.usage().is_none());
    }
    fails(other.set_options(QueryOptions::new()).await, ErrorKind::TurnInProgress, "");
    assert_eq!(provider.requests().len(), 1);
    first.finish().await.unwrap();
    assert_eq!(other.stream("second").finish().await.unwrap().turn_id, 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn racing_turns_leave_exactly_those_that_succeeded() {
    let agent = builder(&echo()).build().unwrap();
    let racers = (0..8).map(|racer| {
        let session = agent.default_session();
        tokio::spawn(async move {
            let mut won = Vec::new();
            for prompt in (0..50).map(|round| format!("{racer}.{round}")) {
                match session.stream(&prompt).finish().await {
                    Ok(turn) => won.push((turn.turn_id, prompt)),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::TurnInProgress, "{error}"),
                }
            }
            won
        })
    });
    let mut won: Vec<_> = futures::future::try_join_all(racers).await.unwrap().concat();
    won.sort();
    let turns = agent.default_session().turns().await.unwrap();
    assert!(!won.is_empty());
    assert_eq!(turns.iter().map(|turn| (turn.turn_id, turn.input.text())).collect::<Vec<_>>(), won);
}

#[tokio::test]
async fn a_lease_is_renewed_while_the_reader_is_away() {
    let store = MemoryStore::new();
    let manager = SessionManager::new(store.clone()).lease(Duration::from_millis(60));
    let session = builder(&echo()).session_manager(manager).build().unwrap().default_session();
    let mut stream = session.stream("go");
    until(&mut stream, "message_start").await;
    let first = store.read(&key(&session), None).await.unwrap();
    tokio::time::sleep(Duration::from_millis(200)).await;
    let later = store.read(&key(&session), None).await.unwrap();
    assert!(later.journal.len() == 1 && later.journal != first.journal);
    stream.finish().await.unwrap();
}

#[tokio::test]
async fn an_owner_that_was_replaced_runs_no_tool_and_commits_nothing() {
    for (tools, stop_at) in [(&["a"][..], "tool_use"), (&[], "text_delta")] {
        let (store, runs) = (MemoryStore::new(), Counter::default());
        let session = agent_on(store.clone(), &stepper(tools), &runs).default_session();
        let mut stale = session.stream("stale");
        until(&mut stale, stop_at).await;
        // As if its lease had run out.
        store
            .write(&key(&session), Write::new(Expect::Any).journal(Edit::Replace(vec![])))
            .await
            .unwrap();
        let mut winner = agent_on(store.clone(), &echo(), &runs).default_session().stream("winner");
        until(&mut winner, "message_start").await;

        fails(stale.finish().await, ErrorKind::Conflict, "taken over");
        fails(session.stream("third").finish().await, ErrorKind::TurnInProgress, "");
        winner.finish().await.unwrap();
        assert_eq!(
            (texts(&session.history().await.unwrap()).join(" "), runs.get()),
            ("winner re: winner".into(), 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_doubtful_commit_is_settled_by_looking() {
    let once = |fault| {
        let mut first = true;
        FaultyStore::new(move |write| {
            if is_commit(write) && std::mem::take(&mut first) { fault } else { Fault::None }
        })
    };
    let never =
        FaultyStore::new(|write| if is_commit(write) { Fault::Before } else { Fault::None });
    for (store, error, turns) in [
        (once(Fault::After), None, 1),
        (once(Fault::Before), None, 1),
        (never, Some(ErrorKind::Store), 0),
        (once(Fault::AfterAndDown), Some(ErrorKind::CommitUnknown), 1),
    ] {
        let session = agent_on(store.clone(), &echo(), &Counter::default()).default_session();
        let failure = session.stream("go").finish().await.err();
        assert_eq!(failure.as_ref().map(Error::kind), error);
        assert!(failure.is_none_or(|error| error.usage().is_some()));
        assert_eq!(store.inner.get(&key(&session)).await.unwrap().turns.len(), turns);
        assert_eq!(store.inner.read(&key(&session), None).await.unwrap().journal, []);
    }
}

#[tokio::test(start_paused = true)]
async fn any_one_lost_write_leaves_the_session_whole_and_free() {
    for (nth, fault) in (1..=5).flat_map(|nth| [(nth, Fault::Before), (nth, Fault::After)]) {
        let writes = Counter::default();
        let store =
            FaultyStore::new(move |_| if writes.add() == nth { fault } else { Fault::None });
        let session = agent_on(store, &stepper(&["a", "b"]), &Counter::default()).default_session();
        let succeeded = session.stream("go").finish().await.is_ok();
        // Creating the session and taking its lease are not retried, since nothing is paid yet.
        assert_eq!(succeeded, nth > 2);
        assert_eq!(
            session.stream("next").finish().await.unwrap().turn_id,
            1 + u64::from(succeeded)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_turn_waits_for_a_dropped_turns_commit_or_release() {
    let store = FaultyStore::new(|_| Fault::Slow);
    let agent = agent_on(store, &echo(), &Counter::default());
    let session = new_session(&agent).await;

    let mut in_lease = session.stream("dropped while taking the lease");
    tokio::time::timeout(Duration::from_millis(1), in_lease.next()).await.unwrap_err();
    drop(in_lease);
    let mut in_commit = session.stream("a");
    until(&mut in_commit, "text_delta").await;
    until(&mut in_commit, "text_delta").await;
    assert!(in_commit.next().now_or_never().is_none());
    drop(in_commit);

    session.stream("b").finish().await.unwrap();
    assert_eq!(texts(&session.history().await.unwrap()), ["a", "re: a", "b", "re: b"]);
}

#[tokio::test]
async fn a_stream_left_in_mid_read_neither_blocks_its_handle_nor_confuses_it() {
    let store = FaultyStore::new(|_| Fault::None);
    let replica = || agent_on(store.clone(), &echo(), &Counter::default());
    let session = new_session(&replica()).await;
    let other = replica().resume_session(session.id()).await.unwrap();
    other.stream("a").finish().await.unwrap();
    let mut parked = session.stream("c");
    assert!(parked.next().now_or_never().is_none());
    session.stream("b").finish().await.unwrap();
    assert_eq!(parked.finish().await.unwrap().turn_id, 3);
    assert_eq!(texts(&session.history().await.unwrap()).join(" "), "a re: a b re: b c re: c");
}
