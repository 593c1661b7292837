//! Owners, metadata and rewinding.

use crate::support::*;

async fn with_turns(session: &Session, prompts: &[&str]) {
    for prompt in prompts {
        session.stream(*prompt).finish().await.unwrap();
    }
}

async fn prompts(session: &Session) -> Vec<String> {
    session
        .history()
        .await
        .unwrap()
        .iter()
        .filter(|message| message.is_prompt())
        .map(|message| message.text())
        .collect()
}

#[tokio::test]
async fn one_owner_never_reaches_anothers_session() {
    let agent = builder(&script([Say::text("private").then_stall()])).build().unwrap();
    let owner = agent.for_owner("a:b");
    let theirs = owner.open_session("chat", QueryOptions::new()).await.unwrap();
    theirs.set_metadata("title", "private").await.unwrap();
    let (cursor, _) = theirs
        .stream("go")
        .detach()
        .await
        .unwrap()
        .follow()
        .unwrap()
        .next()
        .await
        .unwrap()
        .unwrap();
    theirs.fork().await.unwrap();

    let nested = agent.for_owner("a").for_owner("b");
    for other in [
        agent.clone(),
        agent.for_owner("a"),
        agent.for_owner("A:b"),
        nested,
        owner.for_owner("a:b"),
    ] {
        assert!(other.list_sessions(None, 9).await.unwrap().is_empty());
        fails(other.resume_session("chat").await, ErrorKind::SessionNotFound, "chat");
        let same_id = other.open_session("chat", QueryOptions::new()).await.unwrap();
        assert!(
            same_id.follow(Some(cursor.clone())).await.unwrap().is_none()
                && same_id.metadata().await.unwrap().is_empty()
        );
        fails(same_id.cancel_turn().await, ErrorKind::InvalidRequest, "no detached turn");
        fails(same_id.steer("x").await, ErrorKind::InvalidRequest, "no detached turn");
        other.delete_session("chat").await.unwrap();
    }
    assert!(theirs.follow(None).await.unwrap().unwrap().is_running());
    assert_eq!(
        (owner.list_sessions(None, 9).await.unwrap().len(), theirs.info().await.unwrap().agent_id),
        (2, "default".into())
    );
}

#[tokio::test]
async fn an_empty_or_overlong_owner_can_use_no_session() {
    let agent = builder(&script([])).build().unwrap();
    for (owner, cause) in [
        (agent.for_owner(""), "name is empty"),
        (agent.for_owner("").for_owner("b"), "name is empty"),
        (agent.for_owner(&"x".repeat(500)), "1 to 512"),
    ] {
        fails(owner.open_session("chat", QueryOptions::new()).await, ErrorKind::Config, cause);
        fails(owner.list_sessions(None, 9).await, ErrorKind::Config, cause);
        fails(owner.delete_session("chat").await, ErrorKind::Config, cause);
        fails(owner.default_session().stream("go").finish().await, ErrorKind::Config, cause);
    }
}

#[tokio::test]
async fn an_owners_turns_are_tagged_with_the_first_owner() {
    let agent = builder(&script([Say::text("a"), Say::text("b"), Say::text("c")])).build().unwrap();
    let forged = QueryOptions::new().tag("owner", "another");
    let session = agent.for_owner("acme").for_owner("ada").create_session(forged).await.unwrap();
    let mut owners = Vec::new();
    for turn in [session.stream("go"), agent.for_owner("b").stream("go"), agent.stream("go")] {
        owners.push(turn.finish().await.unwrap().ledger[0].tags.get("owner").cloned());
    }
    assert_eq!(owners, [Some("acme".into()), Some("b".into()), None]);
}

#[tokio::test]
async fn metadata_is_set_during_a_turn_and_travels_with_forks_and_exports() {
    let store = FaultyStore::new(|_| Fault::None);
    let agent =
        builder(&echo()).session_manager(SessionManager::new(store.clone())).build().unwrap();
    let session = agent.default_session();
    let mut running = session.stream("go");
    until(&mut running, "text_delta").await;
    let racing = (0..8).map(|n| {
        let session = session.clone();
        async move { session.set_metadata(&format!("k{n}"), n).await.unwrap() }
    });
    futures::future::join_all(racing).await;
    running.finish().await.unwrap();
    session.set_metadata("k0", Value::Null).await.unwrap();
    fails(
        session.set_metadata("big", "x".repeat(70_000)).await,
        ErrorKind::LimitExceeded,
        "64 KiB",
    );

    let values = session.metadata().await.unwrap();
    assert_eq!((values.len(), &values["k7"]), (7, &json!(7)));
    assert_eq!(agent.session_metadata("default").await.unwrap(), values);
    let imported =
        agent.import_session(&session.export().await.unwrap(), Some("copy")).await.unwrap();
    for copy in [session.fork().await.unwrap(), imported] {
        assert_eq!(copy.metadata().await.unwrap(), values);
    }

    // Release 0.1.0 deletes a session without its side records.
    store.delete(&key(&session)).await.unwrap();
    assert!(agent.default_session().metadata().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_rewind_drops_messages_and_keeps_their_spend() {
    let (provider, store) = (echo(), MemoryStore::new());
    let open = || {
        builder(&provider)
            .session_manager(SessionManager::new(store.clone()))
            .build()
            .unwrap()
            .default_session()
    };
    let session = open();
    with_turns(&session, &["a", "b", "c"]).await;
    session.rewind(1).await.unwrap();
    with_turns(&session, &["d", "e"]).await;
    assert_eq!(texts(&provider.requests()[3].messages), ["a", "re: a", "d"]);
    open().rewind(4).await.unwrap();
    assert_eq!(prompts(&session).await, ["a", "d"]);
    let turns = open().turns().await.unwrap();
    assert_eq!(
        turns.iter().map(|turn| turn.rewound).collect::<Vec<_>>(),
        [false, true, true, false, true]
    );
    assert_eq!(session.info().await.unwrap().total_usage.usage.input_tokens, Some(50));
    fails(session.rewind(6).await, ErrorKind::InvalidRequest, "its last is 5");

    // Turn 3 is gone, so going back to it goes back to the turn before it that is left.
    let fork = session.fork().await.unwrap();
    fork.rewind(3).await.unwrap();
    assert_eq!(
        (prompts(&fork).await, prompts(&session.fork_at(1).await.unwrap()).await),
        (vec!["a".into()], vec!["a".into()])
    );
    assert_eq!(prompts(&session).await, ["a", "d"]);

    store.atomic_update(&key(&session), |_| Ok(())).await.unwrap();
    assert_eq!((prompts(&session).await.len(), session.turns().await.unwrap()), (2, turns));
    fork.rewind(0).await.unwrap();
    assert!(fork.history().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_rewind_keeps_only_a_summary_of_what_is_left() {
    let provider = ScriptedProvider::from_fn(|request| match last(request).text() {
        text if text.contains("<conversation>") => {
            Say::text(format!("seen {}", text.contains("secret")))
        }
        _ => Say::text("y".repeat(300)),
    });
    let agent = builder(&provider).compaction(Compaction::new().max_message_tokens(600));
    let session = agent.build().unwrap().default_session();
    with_turns(&session, &["a", "secret", "c", "d", "e"]).await;
    let first_sent = || texts(&provider.requests().pop().unwrap().messages).concat();
    assert!(first_sent().contains("seen true"));
    let summaries = || {
        provider
            .requests()
            .iter()
            .filter(|request| last(request).text().contains("<conversation>"))
            .count()
    };
    let before = summaries();
    session.rewind(4).await.unwrap();
    with_turns(&session, &["e again"]).await;
    assert_eq!(summaries(), before);
    session.rewind(1).await.unwrap();
    with_turns(&session, &["b"]).await;
    assert!(!first_sent().contains("seen") && !first_sent().contains("secret"));
}

#[tokio::test]
async fn a_rewind_waits_for_an_unfinished_turn() {
    let agent = builder(&stepper(&["browser"])).tool(FunctionTool::client(
        "browser",
        "",
        json!({"type": "object"}),
    ));
    let session = agent.build().unwrap().default_session();
    with_turns(&session, &["go"]).await;
    fails(session.rewind(0).await, ErrorKind::TurnPending, "unfinished");
}
