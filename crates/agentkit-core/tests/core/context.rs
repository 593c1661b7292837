use crate::support::*;

fn tokens(history: &History) -> u64 {
    history.iter().map(|message| ContextLimits::default().estimate(message)).sum()
}

/// Every state of a random conversation at which a request would be sent.
pub fn conversation(seed: u64) -> Vec<History> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut history, mut requests) = (History::new(), Vec::new());
    for turn in 0..6 {
        history.push(Message::user(format!("task {turn}")));
        requests.push(history.clone());
        for step in 0..rng.usize(..30) {
            let calls: Vec<_> = (0..rng.usize(1..3))
                .map(|n| ToolUse::new(format!("{turn}.{step}.{n}"), "t", "{}"))
                .collect();
            history.push(Message::new(Role::Assistant, calls.iter().cloned().map(Block::tool_use)));
            let answer = |call| {
                Block::tool_result(ToolResult::new(
                    call,
                    [Block::text("é".repeat(rng.usize(..100)))],
                ))
            };
            history.push(Message::new(Role::User, calls.iter().map(answer)));
            requests.push(history.clone());
        }
        history.push(Message::assistant("done"));
    }
    requests
}

#[track_caller]
fn assert_sendable(whole: &History, sent: &History) {
    assert!(sent.get(0).unwrap().is_prompt());
    let newest_prompt = whole.iter().rfind(|message| message.is_prompt()).unwrap();
    assert!(sent.iter().any(|message| message == newest_prompt) && sent.last() == whole.last());
    for (before, after) in sent.iter().zip(sent.iter().skip(1)) {
        assert!(
            before
                .tool_uses()
                .map(|call| &call.id)
                .eq(after.tool_results().map(|result| &result.tool_use_id))
        );
    }
}

#[test]
fn a_sliding_window_of_any_size_is_sendable() {
    for (whole, size) in
        conversation(1).iter().flat_map(|whole| (0..12).map(move |size| (whole, size)))
    {
        let sent = SlidingWindowTruncator::new(size).truncate(whole, &ContextLimits::default());
        assert_sendable(whole, &sent);
        assert!(sent.len() <= size.max(3) && (whole.len() > size || sent == *whole));
    }
}

#[test]
fn the_token_truncator_fits_keeps_the_task_and_cuts_rarely() {
    for seed in 0..5 {
        let (truncator, requests) =
            (TokenTruncator::new().max_message_tokens(3000), conversation(seed));
        let (mut earlier, mut cuts) = (History::new(), 0);
        for whole in &requests {
            let sent = truncator.truncate(whole, &ContextLimits::default());
            assert_sendable(whole, &sent);
            assert!(tokens(&sent) <= 3000 && sent.get(0) == whole.get(0));
            cuts += usize::from(!sent.iter().take(earlier.len()).eq(earlier.iter()));
            assert_eq!(TokenTruncator::new().truncate(whole, &ContextLimits::default()), *whole);
            earlier = sent;
        }
        assert!(cuts > 0 && cuts * 10 <= requests.len(), "{cuts} of {}", requests.len());
    }
}

pub fn is_summary(request: &Request) -> bool {
    last(request).text().contains("<conversation>")
}

/// Calls `big` this many times, on a server that overflows above 2,000 tokens.
fn small_model(steps: usize) -> (ScriptedProvider, FunctionTool) {
    let made = Counter::default();
    let provider = ScriptedProvider::from_fn(move |request| {
        let reply = match () {
            () if tokens(&request.messages) > 2000 => {
                return Say::error(Error::new(ErrorKind::ContextOverflow, "too long"));
            }
            () if is_summary(request) => Say::text("What happened."),
            () if made.add() <= steps => call("big"),
            () => Say::text("done"),
        };
        reply.usage(Usage::new(1, 1))
    });
    (provider, tool("big", |_, _| async { Ok("x".repeat(600)) }))
}

#[tokio::test]
async fn compaction_between_steps_is_paid_for_and_survives_resume_and_fork() {
    let (provider, big) = small_model(40);
    let provider = provider.context_window(2600);
    let agent =
        builder(&provider).tool(big).compaction(Compaction::new().model("cheap")).build().unwrap();
    let seen = events(agent.default_session().stream("the task")).await;
    let compactions = seen.iter().filter(|event| kind(event) == "compaction").count();
    assert!(compactions >= 3 && seen.iter().all(|event| kind(event) != "retry"));
    assert!(
        !json!(seen.iter().filter(|e| kind(e) == "text_delta").collect::<Vec<_>>())
            .to_string()
            .contains("happened")
    );

    let requests = provider.requests();
    let summaries: Vec<_> = requests.iter().filter(|request| is_summary(request)).collect();
    assert!(summaries.iter().all(|request| request.model == "cheap" && request.tools.is_empty()));
    assert!(last(summaries[1]).text().contains("<earlier_summary>\nWhat happened."));
    assert_eq!(
        texts(&requests.last().unwrap().messages)[0],
        "the taskSummary of the conversation so far:\n\nWhat happened."
    );

    let session = agent.default_session();
    let turn = &session.turns().await.unwrap()[0];
    assert_eq!(turn.ledger.iter().filter(|row| row.compaction).count(), summaries.len());
    assert_eq!(
        (turn.usage.input_tokens, session.history().await.unwrap().len()),
        (Some(requests.len() as u64), 82)
    );
    for session in [session.fork().await.unwrap(), session] {
        session.stream("more").finish().await.unwrap();
        let before = &requests.last().unwrap().messages;
        assert!(
            provider
                .requests()
                .last()
                .unwrap()
                .messages
                .iter()
                .take(before.len())
                .eq(before.iter())
        );
    }
}

fn policies(provider: &ScriptedProvider) -> [AgentBuilder; 2] {
    let truncating = QueryOptions::new().context_truncator(TokenTruncator::new());
    [builder(provider).options(truncating), builder(provider).compaction(Compaction::new())]
}

#[tokio::test]
async fn with_an_unknown_window_either_policy_shrinks_on_overflow_and_remembers() {
    for policy in 0..2 {
        let (provider, big) = small_model(40);
        let agent = policies(&provider).into_iter().nth(policy).unwrap().tool(big);
        let session = agent.build().unwrap().default_session();
        let seen = events(session.stream("the task")).await;
        events(session.stream("more")).await;
        let sizes: Vec<_> =
            provider.requests().iter().map(|request| tokens(&request.messages)).collect();
        let overflow = sizes.iter().position(|size| *size > 2000).unwrap();
        assert!(
            sizes[..=overflow].is_sorted()
                && sizes[overflow + 1..].iter().all(|size| *size <= 2000)
        );
        assert_eq!(seen.iter().filter(|event| kind(event) == "retry").count(), 1);
    }
}

#[tokio::test]
async fn a_history_or_a_result_many_times_the_window_is_recovered_from() {
    for policy in 0..2 {
        let (provider, _) = small_model(1);
        let huge = tool("big", |_, _| async { Ok("中".repeat(20_000)) });
        let agent =
            policies(&provider).into_iter().nth(policy).unwrap().tool(huge).build().unwrap();
        let long = conversation(3).pop().unwrap();
        assert!(tokens(&long) > 8000);
        let turn = agent
            .stream(Query::new("go").options(QueryOptions::new().history(long)))
            .finish()
            .await
            .unwrap();
        assert_eq!(results(&turn.messages)[0].0.len(), 60_000);
        assert!(
            results(&provider.requests().last().unwrap().messages)
                .last()
                .unwrap()
                .0
                .contains("bytes left out")
        );
    }
}

#[tokio::test]
async fn an_overflow_that_nothing_can_cure_is_the_turns_error() {
    let always = || {
        ScriptedProvider::from_fn(|_| {
            Say::error(Error::new(ErrorKind::ContextOverflow, "too long"))
        })
    };
    let long = QueryOptions::new().history(conversation(3).pop().unwrap());
    for (policy, most_requests) in [(None, 1), (Some(0), 7), (Some(1), 8)] {
        let provider = always();
        let agent = policy
            .map_or(builder(&provider), |at| policies(&provider).into_iter().nth(at).unwrap());
        let stream = agent.build().unwrap().stream(Query::new("go").options(long.clone()));
        fails(stream.finish().await, ErrorKind::ContextOverflow, "too long");
        assert!(provider.requests().len() <= most_requests, "{}", provider.requests().len());
    }
}

#[tokio::test]
async fn a_truncator_that_parts_a_call_from_its_result_is_caught() {
    struct LastOnly;
    impl ContextTruncator for LastOnly {
        fn truncate(&self, messages: &History, _: &ContextLimits) -> History {
            messages.last().cloned().into_iter().collect()
        }
    }
    let agent = builder(&stepper(&["a"])).options(QueryOptions::new().context_truncator(LastOnly));
    fails(agent.build().unwrap().stream("go").finish().await, ErrorKind::Config, "truncator");
}

#[tokio::test]
async fn a_truncator_after_compaction_keeps_the_task_and_the_summary() {
    let (provider, big) = small_model(20);
    let window = QueryOptions::new().context_truncator(SlidingWindowTruncator::new(3));
    let agent = builder(&provider)
        .tool(big)
        .options(window)
        .compaction(Compaction::new().max_message_tokens(1500));
    agent.build().unwrap().stream("the task").finish().await.unwrap();
    let first = texts(&provider.requests().last().unwrap().messages).remove(0);
    assert!(first.starts_with("the task") && first.ends_with("What happened."));
}

#[tokio::test]
async fn a_summary_has_room_of_its_own_and_is_refused_if_it_breaks_off() {
    let provider = script([Say::text("It began").stop_reason(StopReason::MAX_TOKENS)]);
    let agent =
        builder(&provider).compaction(Compaction::new().max_message_tokens(3000)).build().unwrap();
    let long = QueryOptions::new().history(conversation(3).pop().unwrap()).max_tokens(20);
    fails(
        agent.stream(Query::new("go").options(long)).finish().await,
        ErrorKind::InvalidOutput,
        "no whole summary",
    );
    assert_eq!(provider.requests()[0].options.max_tokens, Some(675));
}

/// A query whose history has about this many tokens.
fn after_history(tokens: usize) -> Query {
    let pair = [Message::user("q".repeat(126)), Message::assistant("a".repeat(78))];
    let history: Vec<_> = std::iter::repeat_n(pair, tokens / 100).flatten().collect();
    Query::new("go").options(QueryOptions::new().history(history))
}

fn compacting(provider: &ScriptedProvider) -> AgentBuilder {
    builder(provider).compaction(Compaction::new().max_message_tokens(3000))
}

#[tokio::test]
async fn an_empty_summary_is_asked_for_again() {
    let only_thought = Say::blocks([Block::thinking("Hm.")]).stop_reason(StopReason::MAX_TOKENS);
    let provider = script([Say::text(" "), only_thought, Say::text("Gist."), Say::text("done")]);
    let turn = compacting(&provider).build().unwrap().stream(after_history(3100)).finish().await;
    assert_eq!(turn.unwrap().ledger.iter().filter(|row| row.compaction).count(), 3);
    assert!(texts(&provider.requests()[3].messages)[0].ends_with("Gist."));
}

#[tokio::test]
async fn without_a_summary_a_turn_goes_on_only_while_its_messages_fit() {
    let steps = Counter::default();
    let provider = ScriptedProvider::from_fn(move |request| match () {
        () if is_summary(request) => Say::blocks([]),
        () if steps.add() < 3 => call("a"),
        () => Say::text("done"),
    });
    let agent = compacting(&provider).tool(steps_tool()).build().unwrap();
    let seen = events(agent.stream(after_history(2600))).await;
    assert!(seen.iter().all(|event| kind(event) != "compaction"));
    let requests = provider.requests();
    assert_eq!(
        requests.iter().map(is_summary).collect::<Vec<_>>(),
        [true, true, true, false, false, false]
    );

    fails(
        agent.stream(after_history(3100)).finish().await,
        ErrorKind::InvalidOutput,
        "no whole summary",
    );
    assert_eq!(provider.requests().len(), requests.len() + 3);
}

fn steps_tool() -> FunctionTool {
    Counter::default().tool("a")
}

#[tokio::test]
async fn a_summary_that_fills_the_window_is_asked_for_in_smaller_pieces() {
    let provider = ScriptedProvider::from_fn(|request| match last(request).text().len() {
        4000.. => Say::text("It beg").stop_reason(StopReason::CONTEXT_WINDOW_EXCEEDED),
        _ => Say::text("Gist."),
    });
    compacting(&provider).build().unwrap().stream(after_history(3100)).finish().await.unwrap();
    assert!(texts(&provider.requests().last().unwrap().messages)[0].ends_with("Gist."));
}

#[tokio::test]
async fn a_learned_window_is_stored_for_its_model_and_for_a_day() {
    let (provider, big) = small_model(40);
    let [truncating, _] = policies(&provider);
    let agent = truncating.tool(big).build().unwrap();
    let session = new_session(&agent).await;
    session.stream("the task").finish().await.unwrap();
    session.stream("more").finish().await.unwrap();
    let mut export: Value = serde_json::from_str(&session.export().await.unwrap()).unwrap();
    let is_limits = |entry: &Value| entry["kind"] == "limits";
    let entries: Vec<_> =
        export["log"].as_array().unwrap().iter().filter(|e| is_limits(e)).collect();
    assert_eq!((entries.len(), &entries[0]["required"]), (1, &json!(false)));

    let overflows = async |session: Session, options: QueryOptions| {
        let seen = events(session.stream(Query::new("again").options(options))).await;
        seen.iter().any(|event| kind(event) == "retry")
    };
    let resumed = || agent.resume_session(session.id());
    assert!(!overflows(resumed().await.unwrap(), QueryOptions::new()).await);
    assert!(!overflows(resumed().await.unwrap().fork().await.unwrap(), QueryOptions::new()).await);
    assert!(overflows(resumed().await.unwrap(), QueryOptions::new().model("other")).await);

    let entry = export["log"].as_array_mut().unwrap().iter_mut().find(|e| is_limits(e)).unwrap();
    let fields: Vec<_> = entry["data"].as_object().unwrap().keys().collect();
    for stored in ["provider", "model", "learned_at", "message_tokens"] {
        assert!(fields.iter().any(|field| *field == stored), "{stored} is not in {fields:?}");
    }
    entry["data"]["learned_at"] = json!("2020-01-01T00:00:00Z");
    let aged = agent.import_session(&export.to_string(), Some("aged")).await.unwrap();
    assert!(overflows(aged, QueryOptions::new()).await);
}

#[tokio::test]
async fn an_input_cap_below_the_window_bounds_the_messages() {
    struct Capped(ScriptedProvider);
    impl Provider for Capped {
        fn describe(&self, model: Option<&str>) -> provider::ProviderInfo {
            let mut info = self.0.describe(model);
            info.max_input_tokens = Some(1000);
            info
        }

        fn generate(&self, request: Request) -> provider::ProviderStream {
            self.0.generate(request)
        }
    }
    let provider = echo().context_window(100_000);
    let [truncating, _] = policies(&provider);
    let agent = truncating.provider(Capped(provider.clone())).build().unwrap();
    agent.stream(after_history(3000)).finish().await.unwrap();
    assert!((400..1000).contains(&tokens(&provider.requests()[0].messages)));
}

#[tokio::test]
async fn a_session_compacts_by_default_when_the_server_reports_an_overflow() {
    let model =
        ScriptedProvider::from_fn(|request| match texts(&request.messages).concat().len() {
            ..=8000 => Say::text("Noted."),
            _ => Say::error(Error::new(ErrorKind::ContextOverflow, "too long")),
        });
    for (agent, completed) in
        [(builder(&model), 40), (builder(&model).compaction(Compaction::off()), 19)]
    {
        let session = agent.build().unwrap().default_session();
        for _ in 0..40 {
            let _ = session.stream("word ".repeat(80)).finish().await;
        }
        assert_eq!(session.history().await.unwrap().len(), 2 * completed);
    }
}
