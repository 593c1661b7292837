use crate::support::*;

async fn say(session: &Session, prompts: &[&str]) {
    for prompt in prompts {
        session.stream(*prompt).finish().await.unwrap();
    }
}

#[tokio::test]
async fn a_session_keeps_history_turns_and_usage() {
    let mut cached = Usage::new(100, 5);
    cached.cache_read_input_tokens = Some(80);
    let provider = script([Say::text("a").usage(Usage::new(10, 2)), Say::text("b").usage(cached)]);
    let session = new_session(&builder(&provider).build().unwrap()).await;
    say(&session, &["one"]).await;
    assert_eq!(session.stream("two").finish().await.unwrap().turn_id, 2);

    let requests = provider.requests();
    assert_eq!(texts(&requests[1].messages), ["one", "a", "two"]);
    assert!(requests[0].cache_key.is_some() && requests[0].cache_key == requests[1].cache_key);
    let state = session.state().await.unwrap();
    assert_eq!((state.version, texts(&state.history).join(" ")), (2, "one a two b".into()));
    let turn = &session.turns().await.unwrap()[1];
    assert_eq!((turn.input.text(), turn.output[0].text()), ("two".into(), "b".into()));
    assert_eq!((turn.usage.total_tokens, &turn.stop_reason), (Some(105), &StopReason::END_TURN));
    let info = session.info().await.unwrap();
    let total = info.total_usage;
    assert_eq!(
        (total.turn_count, total.cache_read_turn_count, total.cache_creation_turn_count),
        (2, 1, 0)
    );
    assert_eq!((total.usage.input_tokens, total.usage.reasoning_tokens), (Some(110), None));
    assert_eq!((info.updated_at, info.direct_usage), (turn.committed_at, total));
    assert!(info.created_at <= info.updated_at);
}

#[tokio::test]
async fn close_ends_the_handle_and_not_the_session() {
    let agent = builder(&echo()).build().unwrap();
    let session = new_session(&agent).await;
    say(&session, &["one"]).await;
    session.clone().close().await;
    fails(session.stream("two").finish().await, ErrorKind::SessionClosed, "resume");
    fails(session.fork().await, ErrorKind::SessionClosed, "");
    let resumed = agent.resume_session(session.id()).await.unwrap();
    assert_eq!(texts(&resumed.history().await.unwrap()), ["one", "re: one"]);
    fails(agent.resume_session("nope").await, ErrorKind::SessionNotFound, "nope");
}

#[tokio::test]
async fn options_persist_and_layer() {
    let (provider, manager) = (echo(), SessionManager::default());
    let agent = |model: &str| {
        let defaults = QueryOptions::new().max_tokens(1).temperature(0.1).tag("app", "x");
        builder(&provider)
            .model(model)
            .options(defaults)
            .session_manager(manager.clone())
            .build()
            .unwrap()
    };
    let own =
        QueryOptions::new().max_tokens(2).effort(Effort::Low).history([Message::user("seed")]);
    let id = agent("zeroth").create_session(own.model("first")).await.unwrap().id().to_owned();
    let session = agent("second").resume_session(&id).await.unwrap().fork().await.unwrap();
    let once = QueryOptions::new().effort(Effort::Max).model("third").tag("user", "y");
    session.stream(Query::new("a").options(once)).finish().await.unwrap();
    say(&session, &["b"]).await;
    session.set_options(QueryOptions::new().max_tokens(3)).await.unwrap();
    say(&session, &["c"]).await;
    session.set_options(QueryOptions::new().model("fourth")).await.unwrap();
    say(&agent("second").resume_session(session.id()).await.unwrap(), &["d"]).await;

    let requests = provider.requests();
    let seen: Vec<_> = requests
        .iter()
        .map(|r| (r.model.as_str(), r.options.max_tokens, r.options.effort, r.options.tags.len()))
        .collect();
    let expected = [
        ("third", Some(2), Some(Effort::Max), 2),
        ("first", Some(2), Some(Effort::Low), 1),
        ("first", Some(3), None, 1),
        ("fourth", Some(1), None, 1),
    ];
    assert_eq!(seen, expected);
    assert_eq!(
        (requests[3].options.temperature, texts(&requests[0].messages)[0].as_str()),
        (Some(0.1), "seed")
    );
    assert_eq!(session.info().await.unwrap().model.as_deref(), Some("fourth"));
}

#[tokio::test]
async fn a_model_of_another_provider_gives_way() {
    struct Other(ScriptedProvider);
    impl Provider for Other {
        fn describe(&self, model: Option<&str>) -> provider::ProviderInfo {
            provider::ProviderInfo::new("other", model.or(Some("other-default")))
        }
        fn generate(&self, request: Request) -> provider::ProviderStream {
            self.0.generate(request)
        }
    }
    let (provider, manager) = (echo(), SessionManager::default());
    let first = builder(&provider).model("big").session_manager(manager.clone()).build().unwrap();
    let other = Agent::builder()
        .provider(Other(provider.clone()))
        .session_manager(manager)
        .build()
        .unwrap();
    for agent in [&first, &other, &first] {
        say(&agent.default_session(), &["hi"]).await;
    }
    assert_eq!(other.default_session().state().await.unwrap().options.model, None);
    assert_eq!(
        provider.requests().iter().map(|r| &r.model).collect::<Vec<_>>(),
        ["big", "other-default", "big"]
    );
}

#[tokio::test]
async fn a_fork_inherits_the_truncator_and_a_resumed_session_uses_the_agents() {
    let provider = echo();
    let window = |size| QueryOptions::new().context_truncator(SlidingWindowTruncator::new(size));
    let agent = builder(&provider).options(window(3)).build().unwrap();
    let session = agent.create_session(window(1)).await.unwrap();
    say(&session, &["a", "b"]).await;
    say(&session.fork().await.unwrap(), &["c"]).await;
    say(&agent.resume_session(session.id()).await.unwrap(), &["d"]).await;
    assert_eq!(
        provider.requests().iter().map(|r| r.messages.len()).collect::<Vec<_>>(),
        [1, 1, 1, 3]
    );
    assert_eq!(session.history().await.unwrap().len(), 6);
}

#[tokio::test]
async fn a_fork_freezes_its_base_and_outlives_its_parent() {
    let agent = builder(&echo()).build().unwrap();
    let parent = new_session(&agent).await;
    say(&parent, &["a", "b"]).await;
    let fork = parent.fork().await.unwrap();
    say(&parent, &["only parent"]).await;
    agent.delete_session(parent.id()).await.unwrap();
    fails(parent.history().await, ErrorKind::SessionNotFound, "");

    assert_eq!(fork.stream("c").finish().await.unwrap().turn_id, 3);
    let info = agent.resume_session(fork.id()).await.unwrap().info().await.unwrap();
    assert_eq!(info.parent_id.as_deref(), Some(parent.id()));
    assert_eq!(
        (info.direct_usage.usage.input_tokens, info.total_usage.usage.input_tokens),
        (Some(10), Some(30))
    );
    assert_eq!((fork.turns().await.unwrap().len(), fork.history().await.unwrap().len()), (1, 6));

    for turns in 0..=3 {
        let earlier = fork.fork_at(turns).await.unwrap();
        assert_eq!(earlier.history().await.unwrap().len() as u64, 2 * turns);
        let info = earlier.info().await.unwrap();
        assert_eq!((info.direct_usage.turn_count, info.total_usage.turn_count), (0, turns));
    }
    fails(fork.fork_at(4).await, ErrorKind::InvalidRequest, "its last is 3");
}

#[tokio::test]
async fn the_default_session_is_lazy_and_the_same_for_each_agent_id() {
    let manager = SessionManager::default();
    let agent = |id| builder(&echo()).id(id).session_manager(manager.clone()).build().unwrap();
    let session = agent("a").default_session();
    assert_eq!(agent("a").list_sessions(None, 9).await.unwrap(), []);
    say(&session, &["one"]).await;
    assert_eq!(agent("a").default_session().history().await.unwrap().len(), 2);
    assert_eq!(agent("b").default_session().history().await.unwrap().len(), 0);
    agent("a").delete_session("default").await.unwrap();
    assert_eq!(session.stream("again").finish().await.unwrap().turn_id, 1);
}

#[tokio::test]
async fn sessions_with_chosen_ids_list_newest_first_in_pages() {
    let agent = builder(&echo()).build().unwrap();
    for id in ["a/'b", "日本", "c", "d", "a/'b"] {
        std::thread::sleep(std::time::Duration::from_millis(2));
        say(&agent.open_session(id, QueryOptions::new()).await.unwrap(), &["hi"]).await;
    }
    let first = agent.list_sessions(None, 3).await.unwrap();
    let second = agent.list_sessions(first.last(), 3).await.unwrap();
    let ids: Vec<_> = first.iter().chain(&second).map(|row| &row.session_id).collect();
    assert_eq!(
        (first.len(), ids),
        (3, ["a/'b", "d", "c", "日本"].map(String::from).iter().collect())
    );
    assert_eq!(agent.resume_session("a/'b").await.unwrap().turns().await.unwrap().len(), 2);
}

#[tokio::test]
async fn an_export_imports_whole_and_a_damaged_one_is_refused() {
    let source = builder(&echo()).instructions("Old.").build().unwrap().default_session();
    say(&source, &["nul \0 here", "two"]).await;
    let json = source.export().await.unwrap();

    let provider = echo();
    let agent = builder(&provider).id("elsewhere").pin_instructions(true).build().unwrap();
    let pretty = format!("\u{feff}{:#}", serde_json::from_str::<Value>(&json).unwrap())
        .replace('\n', "\r\n");
    for (text, id) in [(&json, None), (&pretty, Some("copy"))] {
        let copy = agent.import_session(text, id).await.unwrap();
        assert_eq!(
            (copy.id(), copy.turns().await.unwrap()),
            (id.unwrap_or("default"), source.turns().await.unwrap())
        );
        say(&copy, &["three"]).await;
    }
    assert_eq!(provider.requests()[0].instructions.as_deref(), Some("Old."));
    fails(agent.import_session(&json, None).await, ErrorKind::Conflict, "already exists");
    let import = async |text: &str| agent.import_session(text, Some("new")).await;
    fails(import(&json[..json.len() / 2]).await, ErrorKind::InvalidRequest, "not a whole");
    fails(
        import(&json.replace("turn_id", "x")).await,
        ErrorKind::InvalidRequest,
        "log entry 1 (`turn`) is damaged",
    );
    fails(
        import(&json.replacen("\"version\":1", "\"version\":2", 1)).await,
        ErrorKind::Unsupported,
        "upgrade",
    );
    fails(agent.resume_session("new").await, ErrorKind::SessionNotFound, "");
}

#[tokio::test]
async fn every_call_can_run_on_a_spawned_task() {
    let agent = builder(&script([Say::text("{\"value\":1}")])).build().unwrap();
    let task = tokio::spawn(async move {
        let session = agent.open_session("a", QueryOptions::new()).await?;
        session.set_options(QueryOptions::new()).await?;
        session.refresh_instructions().await?;
        let value = session.stream("go").output::<u8>().await?.value;
        session.keep_pending().await.unwrap_err();
        session.discard_pending().await?;
        let json = session.fork_at(1).await?.export().await?;
        agent.import_session(&json, Some("b")).await?.close().await;
        Result::<_>::Ok((value, agent.list_sessions(None, 9).await?.len()))
    });
    assert_eq!(task.await.unwrap().unwrap(), (1, 3));
}

#[tokio::test]
async fn a_session_follows_the_agents_instructions_and_model_unless_it_has_its_own() {
    let (store, model, root) = (MemoryStore::new(), echo(), tempfile::tempdir().unwrap());
    let deploy = |rule: &str, name: &str| {
        std::fs::write(root.path().join("AGENTS.md"), format!("Files of {name}.")).unwrap();
        let agent = builder(&model).instructions(rule).model(name).workspace(root.path());
        agent.session_manager(SessionManager::new(store.clone()))
    };
    let old = deploy("90 days.", "old").build().unwrap();
    old.open_session("plain", QueryOptions::new()).await.unwrap();
    old.open_session("named", QueryOptions::new().model("special")).await.unwrap();
    let mut written = SessionRecord::new("default", "written");
    written.instructions = Some("Its own.".into());
    store.create(&written).await.unwrap();

    for (id, pins, instructions, name) in [
        ("plain", false, "14 days.\n\nFiles of old.", "new"),
        ("named", false, "14 days.\n\nFiles of old.", "special"),
        ("plain", true, "90 days.\n\nFiles of old.", "new"),
        ("written", false, "Its own.", "new"),
    ] {
        let agent = deploy("14 days.", "new").pin_instructions(pins).build().unwrap();
        agent.resume_session(id).await.unwrap().stream("go").finish().await.unwrap();
        let request = model.requests().pop().unwrap();
        assert_eq!((request.instructions.as_deref(), &*request.model), (Some(instructions), name));
    }
}

#[tokio::test]
async fn a_new_handle_reads_only_what_is_new() {
    let store = FaultyStore::new(|_| Fault::None);
    // A lease that winds down in another test's store costs a whole read if it has the same key.
    let agent = builder(&echo()).id("counted");
    let agent = agent.session_manager(SessionManager::new(store.clone())).build().unwrap();
    let entries_read = async |id: &str| {
        let before = store.connection().entries_read;
        let session = agent.open_session(id, QueryOptions::new()).await.unwrap();
        session.stream("go").finish().await.unwrap();
        session.history().await.unwrap();
        store.connection().entries_read - before
    };
    for _ in 0..5 {
        assert_eq!(entries_read("one").await, 0);
    }
    for other in 0..32 {
        entries_read(&other.to_string()).await;
    }
    assert_eq!(entries_read("one").await, 6);
}

#[tokio::test]
async fn a_rewind_stores_no_copy_of_the_history() {
    let session = builder(&echo()).build().unwrap().default_session();
    say(&session, &[&"long ".repeat(2000), "again"]).await;
    let before = session.export().await.unwrap().len();
    session.rewind(1).await.unwrap();
    assert!(session.export().await.unwrap().len() < before + 100);
}
