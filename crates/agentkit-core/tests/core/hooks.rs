//! Hooks: what each can change, in which order they run, and what a resume keeps of them.

use std::{sync::Arc, sync::Mutex, time::Duration};

use agentkit_core::hook::{ModelStep, Verdict};

use crate::support::*;

fn resumable(store: &MemoryStore) -> SessionManager {
    SessionManager::new(store.clone()).resumable(true)
}

fn busy() -> Error {
    Error::new(ErrorKind::Overloaded, "busy").with_status(529)
}

fn on_step(
    change: impl Fn(&mut ModelStep, &hook::TurnContext) + Send + Sync + 'static,
) -> impl Hook {
    hook::before_model(move |mut step, turn| {
        change(&mut step, &turn);
        async { Ok(step) }
    })
}

fn tool_names(request: &Request) -> Vec<&str> {
    request.tools.iter().map(|tool| tool.name.as_str()).collect()
}

#[tokio::test]
async fn an_added_message_is_stored_once_across_a_retry_and_a_resume() {
    let (store, asked) = (MemoryStore::new(), Counter::default());
    let (first, second) =
        (script([Say::error(busy())]), script([Say::error(busy()), Say::text("nine")]));
    let open = || {
        let asked = asked.clone();
        let retrieval = on_step(move |step, _| step.add_message(format!("fact {}", asked.add())));
        let sees_it = on_step(|_, turn| assert_eq!(texts(turn.messages()), ["when?", "fact 1"]));
        let agent = Agent::builder().provider(
            Fallback::new(first.clone())
                .or(second.clone(), "m")
                .on([ErrorKind::Overloaded, ErrorKind::Config]),
        );
        agent
            .hook(retrieval)
            .hook(sees_it)
            .session_manager(resumable(&store))
            .build()
            .unwrap()
            .default_session()
    };
    let mut stream = open().stream("when?");
    assert_eq!(json!(until(&mut stream, "input").await)["message"]["content"][0]["text"], "fact 1");
    stream.finish().await.unwrap_err();
    assert_eq!(asked.get(), 1);
    let turn = open().resume_turn(Resume::new()).finish().await.unwrap();
    assert_eq!(texts(&turn.messages), ["when?", "fact 1", "nine"]);
    assert!(turn.messages.get(1).is_some_and(|added| !added.is_prompt() && !added.is_steered()));
}

#[tokio::test]
async fn changes_to_a_request_hold_for_that_request_only() {
    let provider = stepper(&["a"]);
    let cheap = on_step(|step, turn| {
        if turn.step() == 0 {
            step.options_mut().model = Some("cheap".into());
            step.options_mut().max_tokens = Some(5);
            step.add_instructions("Be quick.");
            step.edit_view(|view| {
                [Message::user(view.last().unwrap().text().to_uppercase())].into()
            });
        }
    });
    let agent =
        builder(&provider).model("dear").instructions("Help.").tool(Counter::default().tool("a"));
    let turn = agent.hook(cheap).build().unwrap().stream("go").finish().await.unwrap();
    let sent = provider.requests().into_iter().map(|r| {
        (
            r.model,
            r.options.max_tokens,
            r.instructions.unwrap().to_string(),
            texts(&r.messages).remove(0),
        )
    });
    assert_eq!(
        sent.collect::<Vec<_>>(),
        [
            ("cheap".into(), Some(5), "Help.\n\nBe quick.".into(), "GO".into()),
            ("dear".into(), None, "Help.".into(), "go".into())
        ]
    );
    assert_eq!(texts(&turn.messages)[0], "go");
    assert_eq!(turn.ledger.iter().map(|call| &*call.model).collect::<Vec<_>>(), ["cheap", "dear"]);
}

#[tokio::test]
async fn a_stop_commits_what_was_done_and_the_session_goes_on() {
    let provider = stepper(&["a", "a"]);
    let stop = on_step(|step, turn| {
        if turn.step() == 1 && turn.prompt().text() == "go" {
            step.stop();
        }
    });
    let session = builder(&provider)
        .tool(Counter::default().tool("a"))
        .hook(stop)
        .build()
        .unwrap()
        .default_session();
    let turn = session.stream("go").finish().await.unwrap();
    assert_eq!(
        (turn.outcome, turn.messages.len(), provider.requests().len()),
        (Outcome::Completed, 3, 1)
    );
    assert_eq!(session.turns().await.unwrap()[0].stop_reason, StopReason::STOPPED);
    assert_eq!(session.stream("more").finish().await.unwrap().text, "all done");
}

#[tokio::test]
async fn only_an_offered_tool_runs_and_a_resume_asks_for_the_same_offer() {
    let (store, runs, seen) =
        (MemoryStore::new(), Counter::default(), Arc::new(Mutex::new(Vec::new())));
    let provider =
        script([call("own"), call("extra").and_tool_call("own", json!({})), Say::text("done")]);
    let open = || {
        let (extra, seen) = ([runs.tool("extra"), runs.tool("barred")], seen.clone());
        let offer = hook::tools(move |offer, turn| {
            seen.lock().unwrap().push((turn.step(), turn.messages().len()));
            if turn.step() == 1 {
                offer.retain(|tool| tool.name != "own");
                extra.iter().for_each(|tool| offer.add(tool.clone()));
            }
        });
        let agent = builder(&provider)
            .tool(runs.tool("own"))
            .hook(offer)
            .session_manager(resumable(&store));
        let agent = agent.approver(|call| async move {
            if call.tool_use.name == "extra" { Decision::Suspend } else { Decision::Allow }
        });
        agent
            .options(QueryOptions::new().allowed_tools(["own", "extra"]))
            .build()
            .unwrap()
            .default_session()
    };
    let approval = open().stream("go").finish().await.unwrap().approval.unwrap();
    let turn = open()
        .resume_turn(Resume::new().decide(approval.id, Decision::Allow))
        .finish()
        .await
        .unwrap();
    let requests = provider.requests();
    assert_eq!(requests.iter().map(tool_names).collect::<Vec<_>>(), [["own"], ["extra"], ["own"]]);
    assert_eq!(*seen.lock().unwrap(), [(0, 1), (1, 3), (1, 3), (2, 5)]);
    assert_eq!(
        (runs.get(), results(&turn.messages)[2].0.contains("no tool named `own`")),
        (2, true)
    );
}

#[tokio::test]
async fn a_reply_that_is_sent_back_runs_no_call_and_the_retries_are_bounded() {
    let guardrail = || {
        hook::after_model(|reply, _| async move {
            let is_rude = reply.message.text().contains("rude");
            Ok(if is_rude { Verdict::Retry("Be polite.".into()) } else { Verdict::Accept })
        })
    };
    let runs = Counter::default();
    let provider = script([
        Say::text("rude").and_tool_call("a", json!({})),
        Say::text("rude"),
        Say::text("kind"),
    ]);
    let agent = builder(&provider).tool(runs.tool("a")).hook(guardrail()).build().unwrap();
    let kinds: Vec<_> = events(agent.stream("go"))
        .await
        .iter()
        .map(kind)
        .filter(|kind| !kind.ends_with("delta") && kind != "message_start")
        .collect();
    assert_eq!(
        kinds,
        [
            "tool_use",
            "message_stop",
            "tool_result",
            "input",
            "message_stop",
            "input",
            "message_stop",
            "turn_end"
        ]
    );
    assert_eq!(
        texts(&provider.requests()[2].messages),
        ["go", "rude", "", "Be polite.", "rude", "Be polite."]
    );
    assert_eq!(runs.get(), 0);

    let provider = ScriptedProvider::from_fn(|_| Say::text("rude"));
    let session = builder(&provider).hook(guardrail()).build().unwrap().default_session();
    fails(session.stream("go").finish().await, ErrorKind::InvalidOutput, "Be polite.");
    assert_eq!((provider.requests().len(), session.history().await.unwrap().len()), (3, 0));
}

#[tokio::test]
async fn a_paused_reply_is_judged_whole_and_is_not_interrupted() {
    let provider =
        script([Say::text("first ").stop_reason(StopReason::PAUSE_TURN), Say::text("second")]);
    let judge = hook::after_model(|reply, _| async move {
        assert_eq!(reply.message.text(), "first second");
        Ok(Verdict::Accept)
    });
    let agent = builder(&provider).hook(judge).hook(on_step(|step, _| step.add_message("note")));
    let turn = agent.build().unwrap().stream("go").finish().await.unwrap();
    assert_eq!(texts(&turn.messages), ["go", "note", "first ", "second"]);
}

#[tokio::test]
async fn every_approver_is_asked_and_the_strictest_wins() {
    use Decision::*;
    let deny = || Deny("no".into());
    for (first, second, asked, expected) in [
        (deny(), Allow, 0, Some("The call was denied: no")),
        (Allow, deny(), 1, Some("The call was denied: no")),
        (Suspend, deny(), 1, Some("The call was denied: no")),
        (Suspend, Allow, 1, None),
        (Allow, Allow, 1, Some("{}")),
    ] {
        let count = Counter::default();
        let agent = builder(&stepper(&["rm"])).tool(Counter::default().tool("rm"));
        let later = count.clone();
        let agent =
            agent.approver(move |_| std::future::ready(first.clone())).approver(move |_| {
                later.add();
                std::future::ready(second.clone())
            });
        let turn = agent.build().unwrap().default_session().stream("go").finish().await.unwrap();
        let result = results(&turn.messages).pop().map(|(text, _)| text);
        let denied = turn
            .messages
            .iter()
            .flat_map(|message| message.tool_results())
            .any(ToolResult::is_denied);
        assert_eq!(denied, expected.is_some_and(|text| text != "{}"));
        assert_eq!((count.get(), result.as_deref()), (asked, expected));
    }
}

#[tokio::test]
async fn the_input_that_was_shown_is_the_one_that_runs() {
    let (store, provider) = (MemoryStore::new(), stepper(&["pay", "pay"]));
    let agent = || {
        builder(&provider)
            .tool(Counter::default().tool("pay"))
            .session_manager(SessionManager::new(store.clone()))
    };
    let capped = agent()
        .approver(|_| async { Decision::AllowWith(json!({"amount": 5})) })
        .approver(|call| async move {
            assert_eq!(
                (call.input["amount"].as_u64(), call.tool_use.arguments.as_str()),
                (Some(5), r#"{"amount":5}"#)
            );
            Decision::Suspend
        });
    let session = capped.build().unwrap().default_session();
    let shown = session.stream("go").finish().await.unwrap().approval.unwrap();
    let versions = async || {
        let journal = store.read(&key(&session), None).await.unwrap().journal;
        journal
            .iter()
            .filter(|entry| entry.kind() == "approval_request")
            .map(Entry::version)
            .collect::<Vec<_>>()
    };
    assert_eq!((shown.tool_use.arguments.as_str(), versions().await), (r#"{"amount":5}"#, vec![2]));

    // An agent without hooks runs what was shown, and asks about the next call itself.
    let plain = agent().build().unwrap().default_session();
    let turn =
        plain.resume_turn(Resume::new().decide(shown.id, Decision::Allow)).finish().await.unwrap();
    assert!(results(&turn.messages)[0].0.starts_with("{\"amount\":5}\n[The approver changed"));
    assert_eq!((turn.outcome, versions().await), (Outcome::Suspended, vec![2, 2]));
}

#[tokio::test]
async fn a_secret_is_removed_before_it_is_stored_reported_or_emitted() {
    struct Redact;

    #[async_trait]
    impl Hook for Redact {
        async fn after_tool(&self, _: &ApprovalRequest, result: &mut ToolResult) -> Result<()> {
            result.edit_text(|text| *text = text.replace("sk-123", "***"));
            Ok(())
        }

        fn edit_progress(&self, text: &mut String, _: &ToolContext) {
            *text = text.replace("sk-123", "");
        }
    }

    struct Errors(Mutex<String>);

    impl Telemetry for Errors {
        fn on_tool_execution(&self, report: &telemetry::ToolExecutionReport) {
            *self.0.lock().unwrap() += report.error.map_or("", Error::message);
        }
    }

    let leak = tool("leak", |_, context| async move {
        context.progress("sk-123");
        context.progress("key sk-123");
        Err("bad sk-123".into())
    });
    let fatal = tool("fatal", |_, _| async { Err(ToolError::fatal("worse sk-123")) });
    let errors = Arc::new(Errors(Mutex::default()));
    let agent = builder(&stepper(&["leak", "fatal"]))
        .tools([leak, fatal])
        .hook(Redact)
        .telemetry(errors.clone());
    let session =
        agent.session_manager(resumable(&MemoryStore::new())).build().unwrap().default_session();
    let (mut stream, mut shown) = (session.stream("go"), String::new());
    while let Some(event) = stream.next().await {
        shown += &event.map_or_else(|error| json!(error), |event| json!(event)).to_string();
    }
    let stored = session.export().await.unwrap();
    assert_eq!(
        (shown.matches("tool_progress").count(), &**errors.0.lock().unwrap()),
        (1, "bad ***worse ***")
    );
    assert!(shown.contains("worse ***") && stored.contains("bad ***"));
    assert!(!(shown + &stored).contains("sk-123"));
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_misbehaves_fails_the_turn_clearly_and_loses_nothing() {
    use ErrorKind::{Config, InvalidRequest};
    let later = |change: fn(&mut ModelStep)| {
        on_step(move |step, turn| {
            if turn.step() == 1 {
                change(step)
            }
        })
    };
    let twin = Counter::default().tool("a");
    let hooks: [(Arc<dyn Hook>, _, _); 10] = [
        (Arc::new(later(|_| panic!("boom"))), ErrorKind::Hook, "`before_model` panicked: boom"),
        (
            Arc::new(hook::after_model(|_, _| std::future::pending())),
            ErrorKind::Hook,
            "`after_model` outlasted `hook_timeout` (5s)",
        ),
        (
            Arc::new(hook::before_tool(|_| async {
                "x".parse::<u8>().map(|_| Decision::Allow).map_err(Error::hook)
            })),
            ErrorKind::Hook,
            "invalid digit",
        ),
        (
            Arc::new(hook::edit_progress(|_, _| panic!("boom"))),
            ErrorKind::Hook,
            "`edit_progress` panicked",
        ),
        (
            Arc::new(later(|step| step.edit_view(|_| panic!("boom")))),
            ErrorKind::Hook,
            "`edit_view` panicked",
        ),
        (
            Arc::new(later(|step| step.edit_view(|view| view.iter().take(2).cloned().collect()))),
            Config,
            "`edit_view` are not valid: the last call",
        ),
        (
            Arc::new(later(|step| step.options_mut().max_turns = Some(1))),
            Config,
            "fixed for a turn",
        ),
        (
            Arc::new(later(|step| step.add_message(Message::assistant("x")))),
            InvalidRequest,
            "must be a user message",
        ),
        (
            Arc::new(hook::tools(move |offer, _| offer.add(twin.clone()))),
            Config,
            "two tools are named `a`",
        ),
        (
            Arc::new(hook::after_tool(|_, mut result| async {
                result.tool_use_id.clear();
                Ok(result)
            })),
            Config,
            "changed a result's id",
        ),
    ];
    for (hook, kind, words) in hooks {
        let (store, runs, provider) = (MemoryStore::new(), Counter::default(), stepper(&["a"]));
        let agent = || {
            let runs = runs.clone();
            let noisy = tool("a", move |_, context| {
                context.progress(runs.add().to_string());
                async { Ok(String::new()) }
            });
            builder(&provider)
                .tool(noisy)
                .session_manager(resumable(&store))
                .hook_timeout(Duration::from_secs(5))
        };
        fails(
            agent().hook(hook).build().unwrap().default_session().stream("go").finish().await,
            kind,
            words,
        );
        let mended =
            agent().approver(|_| async { Decision::Allow }).build().unwrap().default_session();
        let turn = mended.resume_turn(Resume::new()).finish().await.unwrap();
        assert_eq!((turn.text.as_str(), runs.get()), ("all done", 1), "{words}");
    }
}

#[tokio::test]
async fn summary_calls_run_no_hooks_and_the_view_is_edited_after_compaction() {
    let (provider, steps) =
        (ScriptedProvider::from_fn(|_| Say::text("Short.")), Counter::default());
    let counted = steps.clone();
    let hook = on_step(move |step, _| {
        counted.add();
        step.edit_view(|view| [Message::user(format!("edited: {}", texts(&view).concat()))].into());
    });
    let agent = builder(&provider).compaction(Compaction::new().max_message_tokens(200)).hook(hook);
    let earlier = [Message::user("x".repeat(500)), Message::assistant("y".repeat(200))];
    let query = Query::new("go").options(QueryOptions::new().history(earlier));
    agent.build().unwrap().stream(query).finish().await.unwrap();
    let sent: Vec<_> = provider.requests().iter().map(|request| last(request).text()).collect();
    assert_eq!(
        (steps.get(), sent.iter().filter(|text| text.starts_with("edited")).count()),
        (1, 1)
    );
    assert!(sent.last().unwrap().starts_with("edited: Summary of"), "{sent:?}");
}

#[tokio::test]
async fn tools_that_a_hook_switched_off_stay_off_after_a_resume() {
    let runs = Counter::default();
    let switch_off = hook::before_model(|mut step, _| async {
        step.options_mut().tool_choice = Some(ToolChoice::None);
        Ok(step)
    });
    let agent = builder(&stepper(&["pay"])).tool(runs.tool("pay")).hook(switch_off);
    let sessions = SessionManager::new(MemoryStore::new()).resumable(true);
    let session = agent.session_manager(sessions).build().unwrap().default_session();
    until(&mut session.stream("go"), "tool_use").await;
    let turn = session.resume_turn(Resume::new()).finish().await.unwrap();
    assert_eq!(runs.get(), 0);
    assert!(results(&turn.messages)[0].0.contains("switched off"));
}

#[tokio::test]
async fn a_reply_that_was_sent_back_is_not_the_text_of_a_stopped_turn() {
    let judge = hook::after_model(|_, _| async { Ok(hook::Verdict::Retry("No secrets.".into())) });
    let one_call = hook::before_model(|mut step, turn| async move {
        if turn.step() == 1 {
            step.stop();
        }
        Ok(step)
    });
    let agent = builder(&script([Say::text("The secret is 42.")])).hook(judge).hook(one_call);
    let turn = agent.build().unwrap().stream("go").finish().await.unwrap();
    assert_eq!((turn.stop_reason, turn.text.as_str()), (StopReason::STOPPED, ""));
}
