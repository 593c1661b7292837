use agentkit_core::testing::{RecordingProvider, ReplayProvider, ToolContextBuilder};

use crate::support::*;

fn agent(provider: impl Provider) -> Agent {
    Agent::builder().provider(provider).tool(Counter::default().tool("a")).build().unwrap()
}

#[tokio::test]
async fn a_recording_replays_the_same_events_and_errors_in_any_order() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("calls.jsonl");
    let limited = Error::new(ErrorKind::RateLimited, "slow down").with_status(429);
    let real =
        script([call("a"), Say::text("all done").usage(Usage::new(3, 4)), Say::error(limited)]);
    let recording = agent(RecordingProvider::create(real, &path).unwrap());
    let live = events(recording.stream("first")).await;
    recording.stream("second").finish().await.unwrap_err();

    let replaying = agent(ReplayProvider::open(&path).unwrap());
    let words = "request.messages[0].content[0].text is \"other\", but was recorded as \"first\"";
    fails(replaying.stream("other").finish().await, ErrorKind::Config, words);
    assert_eq!(
        fails(replaying.stream("second").finish().await, ErrorKind::RateLimited, "slow down")
            .status(),
        Some(429)
    );
    assert_eq!(json!(events(replaying.stream("first")).await), json!(live));
    fails(replaying.stream("first").finish().await, ErrorKind::Config, "no call left");

    let text = std::fs::read_to_string(&path).unwrap();
    std::fs::write(&path, &text[..text.len() - 9]).unwrap();
    fails(ReplayProvider::open(&path), ErrorKind::Config, "line 4");
    fails(ReplayProvider::open(folder.path().join("missing")), ErrorKind::Config, "missing");
}

#[tokio::test]
async fn a_recording_of_the_first_release_still_replays() {
    let replay = ReplayProvider::open("tests/core/fixtures/recording.jsonl").unwrap();
    // That release did not record vendor options, so its users' tests have them.
    let options = QueryOptions::new().vendor("scripted", json!({"seed": 1}));
    let agent = Agent::builder().provider(replay).options(options).build().unwrap();
    let turn = agent.stream("hi").finish().await.unwrap();
    assert_eq!((turn.text.as_str(), turn.usage.total_tokens), ("Hello", Some(7)));
}

/// Two sessions, which take turns only at the start. Returns the first one's history.
async fn two_chats(provider: impl Provider) -> Result<History> {
    let agent = agent(provider);
    for (id, prompt) in [("a", "At 9"), ("b", "Hi"), ("a", "2"), ("a", "3"), ("a", "4")] {
        let session = agent.open_session(id, QueryOptions::new()).await?;
        assert_eq!(session.stream(prompt).finish().await?.text, format!("re: {prompt}"));
    }
    agent.resume_session("a").await?.history().await
}

#[tokio::test]
async fn a_recording_does_not_repeat_the_messages_of_the_line_before() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let history = two_chats(RecordingProvider::create(echo(), &file).unwrap()).await.unwrap();
    let text = std::fs::read_to_string(&file).unwrap();
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(lines.iter().filter(|line| line.contains("At 9")).count(), 2);
    for path in [file.path(), "tests/core/fixtures/recording-2.jsonl".as_ref()] {
        two_chats(ReplayProvider::open(path).unwrap()).await.unwrap();
    }

    // The last line does not have the opening, and is still held to it.
    let last_call = async |opening: &str| {
        let rest = history.iter().take(6).skip(1).cloned();
        let history = History::from_iter([Message::user(opening).into()].into_iter().chain(rest));
        let query = Query::from("4").options(QueryOptions::new().history(history));
        agent(ReplayProvider::open(&file).unwrap()).stream(query).finish().await
    };
    assert_eq!(last_call("At 9").await.unwrap().text, "re: 4");
    fails(last_call("At 8").await, ErrorKind::Config, "\"At 8\", but was recorded as");

    std::fs::write(&file, [lines[0], lines[5]].join("\n")).unwrap();
    fails(ReplayProvider::open(&file), ErrorKind::Config, "line 2: it repeats a message");
}

#[tokio::test]
async fn an_error_shows_a_late_difference_from_the_closest_recording() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let prompt =
        |end: &str| format!("{}Déjà {end} of {}", "Ünchanged.\n".repeat(500), "x".repeat(900));
    let recording = agent(RecordingProvider::create(echo(), &file).unwrap());
    for prompt in ["Another chat".into(), prompt("é ten")] {
        recording.stream(prompt).finish().await.unwrap();
    }
    let replaying = agent(ReplayProvider::open(&file).unwrap());
    let place = "messages[0].content[0].text at line 501, column 6 is ...";
    let error = fails(replaying.stream(prompt("è two")).finish().await, ErrorKind::Config, place);
    let (asked, recorded) = error.message().split_once("but was recorded as").unwrap();
    assert!(asked.contains("Déjà è two of") && recorded.contains("Déjà é ten of"), "{error}");
    assert!(error.message().len() < 800, "{error}");
}

#[tokio::test]
async fn a_mask_hides_a_changing_value_and_nothing_else() {
    async fn turn(provider: impl Provider, result: &'static str) -> Result<String> {
        let now = move |_, _| async move { Ok(result) };
        let now = FunctionTool::raw("now", "The time.", json!({"type": "object"}), now);
        let agent = Agent::builder().provider(provider).tool(now).build()?;
        Ok(agent.stream("When?").finish().await?.text)
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    turn(RecordingProvider::create(stepper(&["now"]), &file).unwrap(), "12:00 UTC").await.unwrap();
    let open = || ReplayProvider::open(&file).unwrap();
    let masked = || open().mask(|text| text.replace(|c: char| c.is_ascii_digit(), "#"));
    fails(turn(open(), "13:45 UTC").await, ErrorKind::Config, "13:45");
    assert_eq!(turn(masked(), "13:45 UTC").await.unwrap(), "all done");
    fails(turn(masked(), "13:45 CET").await, ErrorKind::Config, "##:## CET");
}

#[tokio::test]
async fn a_changed_vendor_option_fails_and_no_value_is_recorded() {
    async fn turn(provider: impl Provider, fields: Value) -> Result<String> {
        let options = QueryOptions::new().vendor("scripted", fields);
        let agent = Agent::builder().provider(provider).options(options).build()?;
        Ok(agent.stream("hi").finish().await?.text)
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let fields = json!({"key": "SECRET", "search": {"a": 1, "b": 2}});
    turn(RecordingProvider::create(echo(), &file).unwrap(), fields).await.unwrap();
    assert!(!std::fs::read_to_string(&file).unwrap().contains("SECRET"));
    let open = || ReplayProvider::open(&file).unwrap();
    for (fields, name) in [
        (json!({"key": "SECRET", "search": {"a": 1, "b": 3}}), "`scripted.search`"),
        (json!({"key": "SECRET", "search": {"a": 1, "b": 2}, "seed": 1}), "`scripted.seed`"),
        (json!({"search": {"a": 1, "b": 2}}), "`scripted.key`"),
    ] {
        fails(turn(open(), fields).await, ErrorKind::Config, name);
    }
    let reordered = json!({"search": {"b": 2, "a": 1}, "key": "OTHER"});
    let replay = open().ignore_vendor_option("scripted", "key");
    assert_eq!(turn(replay, reordered).await.unwrap(), "re: hi");
}

#[tokio::test]
async fn a_built_context_shows_a_tool_what_a_turn_would() {
    let show = |_, context: ToolContext| async move {
        let seen = (context.get::<u32>(), context.owners(), context.tags(), context.session_id());
        Ok(json!(seen).to_string())
    };
    let tool = || FunctionTool::raw("show", "Shows.", json!({"type": "object"}), show);
    let context = ToolContextBuilder::new().context(7_u32).tag("plan", "pro").session_id("s1");
    let context = context.for_owner("acme").for_owner("ada").build();
    let alone = tool().call(json!({}), context).await.unwrap();
    let expected = r#"[7,["acme","ada"],{"owner":"acme","plan":"pro"},"s1"]"#;
    assert_eq!(alone.content[0].as_text(), Some(expected));

    let provider = stepper(&["show"]);
    let options = QueryOptions::new().tag("plan", "pro");
    let agent = builder(&provider).tool(tool()).options(options).build().unwrap();
    let agent = agent.for_owner("acme").for_owner("ada");
    let session = agent.open_session("s1", QueryOptions::new()).await.unwrap();
    session.stream(Query::from("Go").context(7_u32)).finish().await.unwrap();
    assert_eq!(last(&provider.requests()[1]).tool_results().next().unwrap().text(), expected);
}
