use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::support::*;

#[tokio::test]
async fn runs_calls_until_a_final_reply() {
    let provider = stepper(&["a"]);
    let agent = builder(&provider)
        .instructions("Be brief.")
        .tool(Counter::default().tool("a"))
        .build()
        .unwrap();
    let seen = events(agent.stream("go")).await;
    let expected = "message_start tool_input_delta tool_use message_stop tool_start tool_result \
                    message_start text_delta text_delta message_stop turn_end";
    assert_eq!(seen.iter().map(kind).collect::<Vec<_>>().join(" "), expected);
    assert!(seen.iter().all(|event| event.turn_id() == 1));
    assert_eq!(provider.requests()[1].instructions.as_deref(), Some("Be brief."));

    let turn = agent.stream("go").finish().await.unwrap();
    assert_eq!((turn.text.as_str(), turn.messages.len()), ("all done", 4));
    assert_eq!((turn.usage.total_tokens, turn.stop_reason), (Some(24), StopReason::END_TURN));
}

#[tokio::test]
async fn a_stream_is_lazy_send_and_ends_after_its_error() {
    fn assert_traits<T: Send + Unpin + 'static>(_: &T) {}
    let provider = script([Say::error(Error::new(ErrorKind::Auth, "bad key"))]);
    let mut stream = builder(&provider).build().unwrap().stream("go");
    assert_traits(&stream);
    tokio::task::yield_now().await;
    assert!(provider.requests().is_empty());
    until(&mut stream, "message_start").await;
    fails(stream.next().await.unwrap(), ErrorKind::Auth, "bad key");
    assert!(stream.next().await.is_none());
    fails(stream.finish().await, ErrorKind::Auth, "bad key");
}

#[tokio::test]
async fn a_stateless_call_sends_its_history_and_keeps_nothing() {
    let provider = echo();
    let agent = builder(&provider).build().unwrap();
    let first = agent.stream("one").finish().await.unwrap();
    let picture = Message::user("two").with(Block::image_data("image/png", vec![1, 2]));
    let query = Query::new(picture.clone()).options(QueryOptions::new().history(first.messages));
    let expected = query.messages();
    agent.stream(query).finish().await.unwrap();
    agent.stream("three").finish().await.unwrap();
    let requests = provider.requests();
    assert_eq!(texts(&expected), ["one", "re: one", "two"]);
    assert_eq!((&requests[1].messages, last(&requests[1])), (&expected, &picture));
    assert_eq!(texts(&requests[2].messages), ["three"]);
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Count {
    #[schemars(range(max = 10))]
    count: u32,
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_bad_call_is_answered_in_order() {
    let raw = |id: &str, name: &str, input: &str| Block::tool_use(ToolUse::new(id, name, input));
    let provider = script([
        Say::blocks([
            raw("1", "nope", "{}"),
            raw("2", "typed", "{\"count\":"),
            raw("3", "typed", "[1]"),
            raw("4", "typed", r#"{"count":"x"}"#),
            raw("5", "typed", r#"{"count":11}"#),
            raw("6", "fails", ""),
            raw("7", "panics", "null"),
            raw("8", "hangs", "{}"),
            raw("9", "typed", r#"{"count":3}"#),
        ]),
        Say::text("sorry"),
    ]);
    let agent = builder(&provider)
        .tool(FunctionTool::typed("typed", "", |input: Count, _| async move {
            Ok(input.count.to_string())
        }))
        .tool(tool("fails", |_, _| async { Err(anyhow::anyhow!("no disk").context("saving"))? }))
        .tool(tool("panics", |_, _| async { panic!("boom") }))
        .tool(tool("hangs", |_, _| std::future::pending()).timeout(Duration::from_secs(5)))
        .build()
        .unwrap();
    let answers = results(&agent.stream("go").finish().await.unwrap().messages);
    let expected = [
        "no tool named `nope`. The tools are: typed, fails, panics, hangs",
        "not valid JSON",
        "must be a JSON object",
        "count: invalid type",
        "<=10",
        "saving: no disk",
        "panicked: boom",
        "stopped after 5s",
    ];
    for ((text, is_error), words) in answers.iter().zip(expected) {
        assert!(*is_error && text.contains(words), "{text}");
    }
    assert_eq!(answers[8..], [("3".to_owned(), false)]);
}

#[tokio::test(start_paused = true)]
async fn the_agents_tool_timeout_applies_where_a_tool_has_none() {
    let agent = builder(&stepper(&["a"])).tool(Counter::default().hanging_tool("a"));
    let turn = agent.tool_timeout(Duration::from_secs(7)).build().unwrap().stream("go").finish();
    assert!(results(&turn.await.unwrap().messages)[0].0.contains("stopped after 7s"));
}

#[tokio::test]
async fn a_call_is_answered_even_with_no_tools() {
    let turn = builder(&stepper(&["ghost"])).build().unwrap().stream("go").finish().await.unwrap();
    assert_eq!(
        results(&turn.messages),
        [("There is no tool named `ghost`. The tools are: none.".into(), true)]
    );
}

#[tokio::test]
async fn a_fatal_tool_error_ends_the_turn_with_its_spend() {
    let fatal = tool("a", |_, _| async { Err(ToolError::fatal("database gone")) });
    let agent = builder(&stepper(&["a"])).tool(fatal).build().unwrap();
    let error = fails(agent.stream("go").finish().await, ErrorKind::Tool, "database gone");
    assert_eq!(error.usage().unwrap().total_tokens, Some(12));
}

#[tokio::test]
async fn allowed_tools_limits_what_is_seen_and_what_runs() {
    let (provider, runs) = (stepper(&["b"]), Counter::default());
    let agent = builder(&provider).tools([runs.tool("a"), runs.tool("b")]).build().unwrap();
    for options in [
        QueryOptions::new().allowed_tools(["a"]),
        QueryOptions::new().tool_choice(ToolChoice::None),
    ] {
        let turn = agent.stream(Query::new("go").options(options)).finish().await.unwrap();
        assert!(results(&turn.messages)[0].1);
    }
    assert_eq!(runs.get(), 0);
    assert_eq!(provider.requests()[0].tools.iter().map(|t| &t.name).collect::<Vec<_>>(), ["a"]);
}

#[tokio::test]
async fn max_turns_bounds_round_trips_and_is_finite_by_default() {
    for (options, limit) in [(QueryOptions::new().max_turns(3), 3), (QueryOptions::new(), 500)] {
        let (provider, runs) = (ScriptedProvider::from_fn(|_| call("a")), Counter::default());
        let agent = builder(&provider).tool(runs.tool("a")).options(options).build().unwrap();
        fails(agent.stream("go").finish().await, ErrorKind::MaxTurnsExceeded, "max_turns");
        assert_eq!((provider.requests().len(), runs.get()), (limit, limit - 1));
    }
}

#[tokio::test]
async fn a_cut_or_refused_reply_completes_the_turn_and_runs_nothing() {
    for reason in [StopReason::MAX_TOKENS, StopReason::REFUSAL] {
        let (provider, runs) =
            (script([call("a").stop_reason(reason.clone())]), Counter::default());
        let session = builder(&provider).tool(runs.tool("a")).build().unwrap().default_session();
        assert_eq!(session.stream("go").finish_partial().await.unwrap().stop_reason, reason);
        let answers = results(&session.history().await.unwrap());
        assert!(answers[0].1 && answers[0].0.contains("was not run"));
        assert_eq!(runs.get(), 0);
    }
}

#[tokio::test]
async fn a_paused_reply_continues_and_its_server_tool_never_runs_here() {
    let search = Block::server_tool_use(ToolUse::new("s1", "search", "{}"));
    let paused = Say::blocks([Block::text("First, "), search]).stop_reason(StopReason::PAUSE_TURN);
    let (provider, runs) = (script([paused, Say::text("second.")]), Counter::default());
    let agent = builder(&provider).tool(runs.tool("search")).build().unwrap();
    assert_eq!(agent.stream("go").finish().await.unwrap().text, "First, second.");
    assert_eq!((last(&provider.requests()[1]).role, runs.get()), (Role::Assistant, 0));
}

#[tokio::test(start_paused = true)]
async fn read_only_neighbours_overlap_up_to_the_limit_and_others_run_alone() {
    let log = Arc::new(Mutex::new(Vec::new()));
    let timed = |name: &str| {
        let log = log.clone();
        tool(name, move |input, _| {
            let log = log.clone();
            async move {
                log.lock().unwrap().push(format!("+{}", input["ms"]));
                tokio::time::sleep(Duration::from_millis(input["ms"].as_u64().unwrap())).await;
                log.lock().unwrap().push(format!("-{}", input["ms"]));
                Ok(input["ms"].to_string())
            }
        })
    };
    let calls = [("read", 90), ("read", 10), ("read", 20), ("write", 5), ("write", 1), ("read", 2)];
    let reply = calls
        .iter()
        .fold(Say::blocks([]), |reply, (name, ms)| reply.and_tool_call(*name, json!({"ms": ms})));
    let agent = builder(&script([reply, Say::text("ok")])).max_parallel_tools(2);
    let agent = agent.tools([timed("read").read_only(), timed("write")]).build().unwrap();
    let turn = agent.stream("go").finish().await.unwrap();
    assert_eq!(log.lock().unwrap().join(" "), "+90 +10 -10 +20 -20 -90 +5 -5 +1 -1 +2 -2");
    let stored: Vec<_> = results(&turn.messages).into_iter().map(|(text, _)| text).collect();
    assert_eq!(stored, ["90", "10", "20", "5", "1", "2"]);
}

struct Tenant(&'static str);

#[tokio::test]
async fn tools_get_ids_tags_and_context_and_report_progress_and_usage() {
    let probe = tool("a", |_, context| async move {
        context.progress("half");
        context.report_usage(ModelCall::new("other", "embedder", Usage::new(100, 0)));
        let (session, tenant) = (context.session_id().unwrap(), context.get::<Tenant>().unwrap().0);
        let ids = (context.agent_id(), session, context.turn_id(), context.tool_use_id());
        Ok(format!("{ids:?} {tenant} {}", context.tags()["plan"]))
    });
    let session =
        builder(&stepper(&["a"])).id("bot").tool(probe).build().unwrap().default_session();
    let mut stream = session.stream(
        Query::new("go").context(Tenant("acme")).options(QueryOptions::new().tag("plan", "pro")),
    );
    assert_eq!(json!(until(&mut stream, "tool_progress").await)["text"], "half");
    let turn = stream.finish().await.unwrap();
    assert_eq!(results(&turn.messages)[0].0, r#"("bot", "default", 1, "call_1_1") acme pro"#);
    assert_eq!((turn.usage.input_tokens, turn.ledger[1].model.as_str()), (Some(120), "embedder"));
}

#[tokio::test]
async fn a_cancel_handle_stops_a_tool_without_the_stream_being_polled() {
    let kept = Arc::new(Mutex::new(None));
    let keep = kept.clone();
    let hangs = tool("a", move |_, context| {
        context.progress("started");
        *keep.lock().unwrap() = Some(context);
        std::future::pending()
    });
    let mut stream = builder(&stepper(&["a"])).tool(hangs).build().unwrap().stream("go");
    until(&mut stream, "tool_progress").await;
    let context: ToolContext = kept.lock().unwrap().take().unwrap();
    assert!(!context.is_cancelled());
    let handle = stream.cancel_handle();
    std::thread::spawn(move || handle.cancel()).join().unwrap();
    context.cancelled().await;
    let error = fails(stream.next().await.unwrap(), ErrorKind::Cancelled, "cancelled");
    assert_eq!(error.usage().unwrap().total_tokens, Some(12));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_handle_wakes_a_waiting_reader_and_marks_the_spend_partial() {
    let stalls = Say::text("so far").usage(Usage::new(7, 1)).then_stall();
    let stream = builder(&script([stalls])).build().unwrap().stream("go");
    let handle = stream.cancel_handle();
    let reader = tokio::spawn(stream.finish());
    tokio::time::sleep(Duration::from_secs(1)).await;
    handle.cancel();
    let error = fails(reader.await.unwrap(), ErrorKind::Cancelled, "");
    assert!(error.ledger()[0].partial && error.usage().unwrap().input_tokens == Some(7));
}

#[tokio::test]
async fn a_sub_agent_answers_as_a_tool_and_is_in_the_ledger() {
    let probe =
        tool("a", |_, context| async move { Ok(context.get::<Tenant>().unwrap().0.into()) });
    let inner = stepper(&["a"]);
    let helper = builder(&inner).name("Night Owl").tool(probe.read_only()).build().unwrap();
    let helper = agent_tool(helper, "Helps.");
    assert!(helper.definition().read_only);
    let outer = script([Say::tool_call("Night_Owl", json!({"prompt": "look"})), Say::text("ok")]);
    let agent = builder(&outer).name("lead").tool(helper).build().unwrap();
    let query =
        Query::new("go").context(Tenant("acme")).options(QueryOptions::new().tag("team", "x"));
    let turn = agent.stream(query).finish().await.unwrap();
    assert_eq!(results(&turn.messages), [("all done".to_owned(), false)]);
    assert_eq!(results(&inner.requests()[1].messages)[0].0, "acme");
    let paths: Vec<_> = turn.ledger.iter().map(|row| row.agent_path.join("/")).collect();
    assert_eq!(paths, ["lead", "lead/Night Owl", "lead/Night Owl", "lead"]);
    assert!(turn.ledger.iter().all(|row| row.tags["team"] == "x"));
    assert_eq!(turn.usage.total_tokens, Some(24));
}

#[tokio::test]
async fn a_sub_agent_that_is_cut_short_is_an_error_result() {
    let inner = script([Say::text("half an ans").stop_reason(StopReason::MAX_TOKENS)]);
    let helper = agent_tool(builder(&inner).name("h").build().unwrap(), "");
    let outer = script([Say::tool_call("h", json!({"prompt": "x"})), Say::text("ok")]);
    let turn = builder(&outer).tool(helper).build().unwrap().stream("go").finish().await.unwrap();
    assert_eq!(
        results(&turn.messages),
        [("The agent stopped early (max_tokens). It had written: half an ans".into(), true)]
    );
}

#[tokio::test]
async fn an_answer_that_is_cut_off_or_refused_is_an_error_that_carries_it() {
    for (stop_reason, kind, words) in [
        (StopReason::MAX_TOKENS, ErrorKind::InvalidOutput, "output limit"),
        (StopReason::CONTEXT_WINDOW_EXCEEDED, ErrorKind::InvalidOutput, "context window"),
        (StopReason::REFUSAL, ErrorKind::Refused, "refused"),
    ] {
        let half =
            Say::text("The total is 1").stop_reason(stop_reason.clone()).usage(Usage::new(9, 4));
        let agent =
            builder(&script([half.clone(), half])).compaction(Compaction::off()).build().unwrap();
        let session = agent.default_session();
        let error = fails(session.stream("go").finish().await, kind, words);
        assert_eq!((error.raw_output(), error.ledger().len()), (Some("The total is 1"), 1));
        assert_eq!(error.summary().unwrap().stop_reason, stop_reason);
        assert_eq!(texts(&session.history().await.unwrap()), ["go", "The total is 1"]);
        assert_eq!(agent.stream("go").finish_partial().await.unwrap().text, "The total is 1");
    }
}
