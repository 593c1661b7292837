//! Agents as tools: their events, their caller's guards, and their suspensions.

use crate::support::*;

/// Calls `name` with a prompt, and then repeats the results.
fn delegating(name: &'static str) -> ScriptedProvider {
    ScriptedProvider::from_fn(move |request| match results(&request.messages).pop() {
        None => Say::tool_call(name, json!({"prompt": "work"})).usage(Usage::new(10, 2)),
        Some((text, _)) => Say::text(format!("<{text}>")).usage(Usage::new(10, 2)),
    })
}

/// A lead that calls `middle`, which calls `worker`.
fn three_levels(worker: AgentBuilder) -> AgentBuilder {
    let worker = SubAgent::new(worker.name("worker").build().unwrap(), "");
    let middle = builder(&delegating("worker")).name("middle").tool(worker).build().unwrap();
    builder(&delegating("middle")).name("lead").tool(SubAgent::new(middle, ""))
}

async fn ask_about_pay(call: ApprovalRequest) -> Decision {
    if call.tool_use.name == "pay" { Decision::Suspend } else { Decision::Allow }
}

#[tokio::test]
async fn a_burst_of_events_arrives_whole_and_in_order_from_any_depth() {
    let words: String = (0..2000).map(|n| format!("{n} ")).collect();
    let seen =
        events(three_levels(builder(&script([Say::text(&words)]))).build().unwrap().stream("go"))
            .await;
    let of_worker = seen.iter().filter_map(|event| match event {
        Event::Nested { agent_path, event, .. } if agent_path.len() == 3 => Some(json!(event)),
        _ => None,
    });
    assert_eq!(
        of_worker.filter_map(|event| Some(event["text"].as_str()?.to_owned())).collect::<String>(),
        words
    );
    let first = seen
        .iter()
        .map(|event| json!(event))
        .find(|event| event["agent_path"][2] == "worker")
        .unwrap();
    assert_eq!(
        first,
        json!({"type": "nested", "turn_id": 1, "tool_use_id": "call_1_1", "agent_path": ["lead", "middle", "worker"], "event": {"type": "message_start", "turn_id": 1}})
    );
    assert_eq!(json!(serde_json::from_value::<Event>(first.clone()).unwrap()), first);
    let position = |wanted: &str| seen.iter().rposition(|event| kind(event) == wanted).unwrap();
    assert_eq!(position("nested") + 1, position("tool_result"));

    let child = builder(&script([Say::text(&words)])).name("child").build().unwrap();
    let seen = events(
        builder(&delegating("child")).tool(agent_tool(child, "")).build().unwrap().stream("go"),
    )
    .await;
    let progress = seen
        .iter()
        .filter(|event| kind(event) == "tool_progress")
        .map(|event| json!(event)["text"].as_str().unwrap().to_owned());
    assert_eq!(progress.collect::<String>(), words);
    assert!(seen.iter().all(|event| kind(event) != "nested"));
}

#[tokio::test]
async fn the_callers_guards_apply_after_the_childs_own() {
    let (runs, steps) = (Counter::default(), Counter::default());
    let suffix = |mark: &'static str| {
        hook::after_tool(move |call, result| async move {
            let mark = if call.tool_use.name == "look" { mark } else { "" };
            Ok(ToolResult::new(&call.tool_use, [Block::text(format!("{}{mark}", result.text()))]))
        })
    };
    let look = tool("look", |_, context| async move {
        context.progress("secret");
        Ok("seen".into())
    });
    let provider = stepper(&["rm", "look"]);
    let counted = steps.clone();
    let lead = three_levels(builder(&provider).tools([runs.tool("rm"), look]).hook(suffix(" own")))
        .approver(|call| async move {
            if call.tool_use.name == "rm" {
                Decision::Deny("never".into())
            } else {
                Decision::Allow
            }
        })
        .hook(suffix(" lead"))
        .hook(hook::edit_progress(|text, _| *text = "hidden".into()))
        .hook(hook::tools(move |_, _| _ = counted.add()));
    let shown = json!(events(lead.build().unwrap().stream("go")).await).to_string();
    let results = results(&provider.requests()[2].messages);
    assert_eq!(
        (results[0].0.as_str(), results[1].0.as_str()),
        ("The call was denied: never", "seen own lead")
    );
    assert!(shown.contains("hidden") && !shown.contains("secret"));
    assert_eq!((runs.get(), steps.get()), (0, 2));
}

#[tokio::test]
async fn a_grandchilds_questions_suspend_the_lead_and_any_replica_answers() {
    for resumable in [false, true] {
        let (store, runs, provider) =
            (MemoryStore::new(), Counter::default(), stepper(&["log", "pay", "browser"]));
        let replica = || {
            let browser = FunctionTool::client("browser", "", json!({"type": "object"}));
            let lead = three_levels(builder(&provider).tools([
                runs.tool("log"),
                runs.tool("pay"),
                browser,
            ]))
            .approver(ask_about_pay);
            lead.session_manager(SessionManager::new(store.clone()).resumable(resumable))
                .build()
                .unwrap()
                .default_session()
        };
        let seen = events(replica().stream("go")).await;
        let approval = replica().pending().await.unwrap().unwrap().approval.unwrap();
        let asked = json!(seen[seen.len() - 2]);
        assert_eq!(
            (&asked["approval_id"], &asked["agent_path"]),
            (&json!(approval.id), &json!(["lead", "middle", "worker"]))
        );
        assert_eq!(
            (json!(seen).to_string().matches("approval_request").count(), runs.get()),
            (1, 1)
        );

        let allow = || Resume::new().decide(&approval.id, Decision::Allow);
        let turn = replica().resume_turn(allow()).finish().await.unwrap();
        assert_eq!((turn.approval, turn.deferred[0].agent_path.len(), runs.get()), (None, 3, 2));
        fails(replica().resume_turn(allow()).finish().await, ErrorKind::InvalidRequest, "not open");

        let moved = replica().export().await.unwrap();
        store.delete(&key(&replica())).await.unwrap();
        builder(&provider)
            .session_manager(SessionManager::new(store.clone()))
            .build()
            .unwrap()
            .import_session(&moved, None)
            .await
            .unwrap();
        let turn = replica()
            .resume_turn(Resume::new().result(&turn.deferred[0].id, Ok(().into())))
            .finish()
            .await
            .unwrap();
        assert_eq!(
            (turn.text.as_str(), runs.get(), provider.requests().len()),
            ("<<all done>>", 2, 4)
        );
        assert_eq!(turn.usage.input_tokens, Some(80));
    }
}

#[tokio::test]
async fn a_child_that_is_cut_off_after_its_approval_never_runs_again() {
    let (store, runs) = (MemoryStore::new(), Counter::default());
    let replica = || {
        let lead = three_levels(builder(&stepper(&["pay"])).tool(runs.hanging_tool("pay")))
            .approver(ask_about_pay);
        lead.session_manager(SessionManager::new(store.clone()).resumable(true))
            .build()
            .unwrap()
            .default_session()
    };
    let approval = replica().stream("go").finish().await.unwrap().approval.unwrap();
    let mut cut = replica().resume_turn(Resume::new().decide(approval.id, Decision::Allow));
    while json!(until(&mut cut, "nested").await)["event"]["type"] != "tool_progress" {}
    drop(cut);
    let pending = replica().pending().await.unwrap().unwrap();
    assert_eq!((pending.approval, pending.unknown_outcomes.len()), (None, 1));
    let turn = replica().resume_turn(Resume::new()).finish().await.unwrap();
    assert!(turn.text.contains("outcome is unknown") && runs.get() == 1, "{}", turn.text);
}

#[tokio::test]
async fn children_that_suspend_together_ask_one_at_a_time_and_later_calls_wait() {
    let (runs, later) = (Counter::default(), Counter::default());
    let child = builder(&stepper(&["pay"]))
        .name("child")
        .tool(runs.tool("pay").read_only())
        .build()
        .unwrap();
    let task = json!({"prompt": "work"});
    let provider = script([
        Say::tool_call("child", task.clone())
            .and_tool_call("child", task)
            .and_tool_call("later", json!({})),
        Say::text("done"),
    ]);
    let lead = builder(&provider)
        .tool(SubAgent::new(child, ""))
        .tool(later.tool("later"))
        .approver(ask_about_pay);
    let session = lead.build().unwrap().default_session();
    let mut turn = session.stream("go").finish().await.unwrap();
    for decided in 0..2 {
        assert_eq!((runs.get(), later.get()), (decided, 0));
        let resume = Resume::new().decide(turn.approval.unwrap().id, Decision::Allow);
        turn = session.resume_turn(resume).finish().await.unwrap();
    }
    assert_eq!((turn.text.as_str(), runs.get(), later.get()), ("done", 2, 1));
}

#[tokio::test]
async fn agent_tool_keeps_its_own_approver_and_suspends_its_caller() {
    let runs = Counter::default();
    let child =
        builder(&stepper(&["rm", "pay"])).name("child").tools([runs.tool("rm"), runs.tool("pay")]);
    let lead = builder(&delegating("child"))
        .tool(agent_tool(child.approver(ask_about_pay).build().unwrap(), ""));
    let lead = lead.approver(|_| async { Decision::Allow }).build().unwrap();
    let session = lead.default_session();
    let approval = session.stream("go").finish().await.unwrap().approval.unwrap();
    let turn = session
        .resume_turn(Resume::new().decide(approval.id, Decision::Allow))
        .finish()
        .await
        .unwrap();
    assert_eq!((turn.text.as_str(), runs.get()), ("<all done>", 2));
}

#[test]
fn a_sub_agent_with_hooks_is_not_read_only() {
    let child = || builder(&echo()).tool(Counter::default().tool("look").read_only());
    assert!(SubAgent::new(child().build().unwrap(), "").definition().read_only);
    let hooked = child().hook(hook::tools(|_, _| {})).build().unwrap();
    assert!(!SubAgent::new(hooked.clone(), "").definition().read_only);
    assert!(!agent_tool(hooked, "").definition().read_only);
}

#[tokio::test]
async fn a_lone_approver_checks_an_edited_input_at_any_depth() {
    for is_nested in [false, true] {
        let runs = Counter::default();
        let payer = builder(&stepper(&["pay"])).tool(runs.tool("pay"));
        let agent = if is_nested { three_levels(payer) } else { payer };
        let agent = agent.approver(|call| async move {
            match call.input["euros"].as_u64() {
                Some(5001..) => Decision::Deny("too much".into()),
                _ => ask_about_pay(call).await,
            }
        });
        let agent = agent.build().unwrap();
        for (euros, expected_runs) in [(90_000, 0), (80, 1)] {
            let session = new_session(&agent).await;
            let approval = session.stream("go").finish().await.unwrap().approval.unwrap();
            let edit = Decision::AllowWith(json!({"euros": euros}));
            let turn = session.resume_turn(Resume::new().decide(approval.id, edit)).finish().await;
            assert_eq!((turn.unwrap().outcome, runs.get()), (Outcome::Completed, expected_runs));
        }
    }
}

#[tokio::test]
async fn a_child_that_ends_without_a_report_says_what_it_did() {
    let failure = Say::error(Error::new(ErrorKind::InvalidRequest, "a 400"));
    for (ending, why) in [(Say::text(""), "without a report"), (failure, "a 400")] {
        let write = Say::tool_call("write", json!({"path": "ledger-fix.txt"}));
        let child =
            builder(&script([write, ending])).name("worker").tool(Counter::default().tool("write"));
        let lead = builder(&delegating("worker")).tool(SubAgent::new(child.build().unwrap(), ""));
        let turn = lead.build().unwrap().stream("go").finish().await.unwrap();
        let (report, is_error) = results(&turn.messages).remove(0);
        assert!(is_error && report.contains(why), "{report}");
        assert!(report.contains(r#"- write {"path":"ledger-fix.txt"} returned"#), "{report}");
    }
}

#[tokio::test]
async fn a_child_that_is_suspended_again_and_again_stores_each_step_once() {
    let (store, runs) = (MemoryStore::new(), Counter::default());
    let replica = || {
        let worker = builder(&stepper(&["pay"; 5])).tool(runs.tool("pay"));
        let lead = three_levels(worker).approver(ask_about_pay);
        lead.session_manager(SessionManager::new(store.clone())).build().unwrap().default_session()
    };
    let mut turn = replica().stream("go").finish().await.unwrap();
    while let Some(approval) = turn.approval {
        let stored = replica().export().await.unwrap();
        // The lead and the middle agent have one reply each.
        assert_eq!(stored.matches(r#""kind":"reply""#).count(), 3 + runs.get());
        let resume = Resume::new().decide(approval.id, Decision::Allow);
        turn = replica().resume_turn(resume).finish().await.unwrap();
    }
    assert_eq!((turn.text.as_str(), runs.get()), ("<<all done>>", 5));
}

#[tokio::test(start_paused = true)]
async fn an_approvers_wait_is_not_the_tools_time_on_another_task_either() {
    let hour = std::time::Duration::from_secs(3600);
    let worker = builder(&stepper(&["pay"])).tool(Counter::default().tool("pay"));
    let worker = worker.approver(move |_| async move {
        tokio::time::sleep(2 * hour).await;
        Decision::Allow
    });
    let worker = SubAgent::new(worker.build().unwrap(), "");
    let spawning =
        FunctionTool::raw("worker", "", json!({"type": "object"}), move |input, context| {
            let worker = worker.clone();
            async move { tokio::spawn(async move { worker.call(input, context).await }).await? }
        });
    let lead = builder(&delegating("worker")).tool(spawning).tool_timeout(hour).build().unwrap();
    assert_eq!(lead.stream("go").finish().await.unwrap().text, "<all done>");
}

#[tokio::test(start_paused = true)]
async fn parallel_children_run_side_by_side_although_they_have_side_effects() {
    let seconds = std::time::Duration::from_secs;
    for (is_parallel, expected) in [(false, 6), (true, 2)] {
        let slow = ScriptedProvider::from_fn(move |_| Say::text("done").delay(seconds(2)));
        let child = builder(&slow).name("child").tool(Counter::default().tool("write"));
        let child = SubAgent::new(child.build().unwrap(), "");
        let task = || json!({"prompt": "work"});
        let three = Say::tool_call("child", task())
            .and_tool_call("child", task())
            .and_tool_call("child", task());
        let lead = builder(&script([three, Say::text("ok")])).tool(if is_parallel {
            child.parallel()
        } else {
            child
        });
        let started = tokio::time::Instant::now();
        lead.build().unwrap().stream("go").finish().await.unwrap();
        assert_eq!(started.elapsed().as_secs(), expected);
    }
}

#[tokio::test]
async fn an_agent_that_keeps_calling_itself_gets_an_error_at_the_limit() {
    let itself = std::sync::Arc::new(std::sync::OnceLock::<Agent>::new());
    let offered = itself.clone();
    let offer =
        hook::tools(move |offer, _| offer.add(SubAgent::new(offered.get().unwrap().clone(), "")));
    let agent = itself.get_or_init(|| builder(&delegating("default")).hook(offer).build().unwrap());
    let text = agent.stream("go").finish().await.unwrap().text;
    assert!(text.contains("nested 16 deep") && text.matches('<').count() == 16, "{text}");
}
