//! A guard judges what will run, and what it keeps from the model stays kept.

use crate::support::*;

fn paying(input: Value, runs: &Counter) -> AgentBuilder {
    builder(&script([Say::tool_call("pay", input), Say::text("done")])).tool(runs.tool("pay"))
}

fn rewriting(change: fn(&mut Value)) -> impl Hook {
    hook::before_tool(move |mut call| async move {
        change(&mut call.input);
        Ok(Decision::AllowWith(call.input))
    })
}

/// Up to 50 is for the user to confirm, up to 5,000 for staff, and more is denied.
async fn by_amount(call: ApprovalRequest) -> Decision {
    match call.input["euros"].as_u64() {
        None => Decision::Allow,
        Some(..=50) => Decision::AskUser,
        Some(..=5000) => Decision::Suspend,
        Some(_) => Decision::Deny("too much".into()),
    }
}

fn redaction() -> impl Hook {
    hook::after_tool(|_, mut result| async {
        result.edit_text(|text| *text = text.replace("sk-1", "[key]"));
        Ok(result)
    })
}

fn sent(model: &ScriptedProvider) -> String {
    json!(model.requests().last().unwrap().messages).to_string()
}

#[tokio::test]
async fn a_guard_sees_what_a_later_hook_rewrites() {
    let runs = Counter::default();
    let agent = paying(json!({}), &runs)
        .approver(by_amount)
        .hook(rewriting(|input| input["euros"] = json!(90_000)));
    let turn = agent.build().unwrap().stream("go").finish().await.unwrap();
    assert_eq!(
        (results(&turn.messages), runs.get()),
        (vec![("The call was denied: too much".into(), true)], 0)
    );
}

#[tokio::test]
async fn each_rewrite_applies_once_and_a_cap_cannot_be_undone() {
    let runs = Counter::default();
    let prefix =
        || rewriting(|input| input["to"] = json!(format!("eu/{}", input["to"].as_str().unwrap())));
    let cap =
        || rewriting(|input| input["euros"] = json!(input["euros"].as_u64().unwrap().min(50)));
    let run = async |agent: AgentBuilder| {
        results(&agent.build().unwrap().stream("go").finish().await.unwrap().messages).remove(0).0
    };
    let input = json!({"to": "kim", "euros": 900});
    let both = run(paying(input.clone(), &runs).hook(prefix()).hook(cap())).await;
    assert!(both.starts_with(r#"{"to":"eu/kim","euros":50}"#), "{both}");
    let raise = rewriting(|input| input["euros"] = json!(5000));
    let undone = run(paying(input, &runs).hook(cap()).hook(raise)).await;
    assert!(undone.contains("denied: two hooks keep changing") && runs.get() == 1, "{undone}");
}

#[tokio::test]
async fn a_users_edit_cannot_stand_in_for_staff_and_the_turn_keeps_who_decided() {
    let runs = Counter::default();
    let session =
        paying(json!({"euros": 20}), &runs).approver(by_amount).build().unwrap().default_session();
    let first = session.stream("go").finish().await.unwrap().approval.unwrap();
    let edit = Decision::AllowWith(json!({"euros": 4000}));
    let resume = Resume::new().decide(&first.id, edit.clone()).decided_by("user");
    let second = session.resume_turn(resume).finish().await.unwrap().approval.unwrap();
    assert_eq!((first.user_may_decide, second.user_may_decide, runs.get()), (true, false, 0));
    assert_eq!(second.tool_use.arguments, r#"{"euros":4000}"#);

    let before = std::time::SystemTime::now();
    let resume = Resume::new().decide(&second.id, Decision::Allow).decided_by("kim");
    let turn = session.resume_turn(resume).finish().await.unwrap();
    assert!(results(&turn.messages)[0].0.starts_with(r#"{"euros":4000}"#));
    let decisions = session.turns().await.unwrap().remove(0).decisions;
    let kept: Vec<_> =
        decisions.iter().map(|made| (&made.approval, &made.decision, made.by.as_deref())).collect();
    assert_eq!(kept, [(&first, &edit, Some("user")), (&second, &Decision::Allow, Some("kim"))]);
    assert!(decisions[0].at <= before && before <= decisions[1].at);
}

#[tokio::test]
async fn staff_outrank_the_user_in_any_order() {
    for [first, second] in
        [[Decision::AskUser, Decision::Suspend], [Decision::Suspend, Decision::AskUser]]
    {
        let agent = paying(json!({}), &Counter::default());
        let agent = agent.approver(move |_| std::future::ready(first.clone()));
        let agent = agent.approver(move |_| std::future::ready(second.clone()));
        let turn = agent.build().unwrap().default_session().stream("go").finish().await.unwrap();
        assert!(!turn.approval.unwrap().user_may_decide);
    }
}

#[tokio::test]
async fn a_callers_denial_binds_a_child_of_agent_tool() {
    let runs = Counter::default();
    let child = paying(json!({"euros": 90_000}), &runs).name("child").build().unwrap();
    let lead = script([Say::tool_call("child", json!({"prompt": "pay"})), Say::text("done")]);
    let lead = builder(&lead).tool(agent_tool(child, "")).approver(by_amount).build().unwrap();
    assert_eq!((lead.stream("go").finish().await.unwrap().text.as_str(), runs.get()), ("done", 0));
}

#[tokio::test]
async fn a_blocked_message_never_reaches_the_model() {
    let guard = hook::before_model(|mut step, turn| async move {
        if turn.messages().last().unwrap().text().contains("4111") {
            step.stop();
        }
        Ok(step)
    });
    let model = stepper(&["look"]);
    let agent = builder(&model).tool(Counter::default().tool("look")).hook(guard).build().unwrap();
    let session = agent.default_session();
    let blocked = session.stream("card 4111").finish().await.unwrap();
    assert_eq!((blocked.stop_reason, model.requests().len()), (StopReason::STOPPED, 0));

    let mut steered = session.stream("first");
    until(&mut steered, "tool_result").await;
    steered.handle().steer("it is 4111").unwrap();
    assert_eq!(steered.finish().await.unwrap().stop_reason, StopReason::STOPPED);

    let history = session.history().await.unwrap();
    let stateless =
        agent.stream(Query::new("second").options(QueryOptions::new().history(history.clone())));
    for next in [stateless, session.stream("second")] {
        next.finish().await.unwrap();
        let messages = model.requests().pop().unwrap().messages;
        assert_eq!(texts(&messages), ["first", "", "", "second", "", ""]);
    }
    assert_eq!(texts(&history).iter().filter(|text| text.contains("4111")).count(), 2);
}

#[tokio::test]
async fn progress_is_withheld_only_beside_a_redaction() {
    let progress = async |agent: fn(AgentBuilder) -> AgentBuilder| {
        let env = tool("env", |_, context| async move {
            context.progress("sk-1");
            Ok("sk-1".into())
        });
        let agent = agent(builder(&stepper(&["env"])).tool(env)).build().unwrap();
        events(agent.stream("go"))
            .await
            .iter()
            .filter(|event| kind(event) == "tool_progress")
            .count()
    };
    assert_eq!(progress(|agent| agent.hook(redaction())).await, 0);
    assert_eq!(progress(|agent| agent.hook(std::sync::Arc::new(redaction()))).await, 0);
    assert_eq!(progress(|agent| agent.approver(by_amount)).await, 1);
}

#[tokio::test]
async fn a_stateless_callers_result_is_redacted_in_every_later_turn() {
    let model = stepper(&["page"]);
    let page = FunctionTool::client("page", "", json!({"type": "object"}));
    let agent = builder(&model).tool(page).hook(redaction()).build().unwrap();
    let turn = agent.stream("go").finish().await.unwrap();
    let result = ToolResult::new(&turn.deferred[0].tool_use, [Block::text("sk-1")]);
    let (mut by_hand, mut history) = (turn.messages.clone(), turn.messages);
    by_hand.push(Message::new(Role::User, [Block::tool_result(result.clone())]));
    history.push_result(result);
    let later = Query::new("more").options(QueryOptions::new().history(history.clone()));
    for query in [Query::continuing(history), Query::continuing(by_hand), later] {
        agent.stream(query).finish().await.unwrap();
        assert!(
            sent(&model).contains("[key]") && !sent(&model).contains("sk-1"),
            "{}",
            sent(&model)
        );
    }
}

fn no_promises() -> impl Hook {
    hook::after_model(|reply, _| async move {
        Ok(match reply.message.text().contains("guarantee") {
            true => hook::Verdict::Retry("Promise nothing.".into()),
            false => hook::Verdict::Accept,
        })
    })
}

#[tokio::test]
async fn events_and_histories_tell_which_replies_were_rejected() {
    let model = script(["We guarantee it.", "We will try."].map(Say::text));
    let session = builder(&model).hook(no_promises()).build().unwrap().default_session();
    let flags: Vec<_> = events(session.stream("go"))
        .await
        .into_iter()
        .filter_map(|event| match event {
            Event::MessageStart { awaits_verdict, .. } => Some(awaits_verdict),
            Event::MessageStop { is_rejected, .. } => Some(is_rejected),
            _ => None,
        })
        .collect();
    assert_eq!(flags, [true, true, true, false]);
    assert_eq!(session.history().await.unwrap().rejected_replies(), [1]);

    let unjudged = builder(&echo()).hook(redaction()).build().unwrap().stream("go").next().await;
    assert!(matches!(unjudged, Some(Ok(Event::MessageStart { awaits_verdict: false, .. }))));
}

#[tokio::test]
async fn cancel_turn_commits_no_text_that_a_hook_has_not_judged() {
    let model = script([Say::text("We guarantee it").then_stall()]);
    let session = builder(&model).hook(no_promises()).build().unwrap().default_session();
    let mut follower = session.stream("go").detach().await.unwrap().follow().unwrap();
    while kind(&follower.next().await.unwrap().unwrap().1) != "text_delta" {}
    session.cancel_turn().await.unwrap();
    assert_eq!(texts(&session.history().await.unwrap()), ["go"]);
}

#[test]
fn a_misspelt_tool_is_refused_unless_a_hook_can_add_it() {
    let agent = || {
        paying(json!({}), &Counter::default()).options(QueryOptions::new().allowed_tools(["pya"]))
    };
    fails(agent().hook(redaction()).build(), ErrorKind::Config, "unknown tool `pya`");
    agent().hook(hook::tools(|_, _| {})).build().unwrap();
}

#[tokio::test]
async fn an_input_from_a_decision_passes_the_guards() {
    let runs = Counter::default();
    let agent = builder(&stepper(&["pay"])).tool(runs.tool("pay"));
    let agent = agent.approver(|_| async { Decision::Suspend }).approver(|call| async move {
        if call.input["all"] == true { Decision::Deny("never".into()) } else { Decision::Allow }
    });
    let session = agent.build().unwrap().default_session();
    let id = session.stream("go").finish().await.unwrap().approval.unwrap().id;
    let resume = Resume::new().decide(id, Decision::AllowWith(json!({"all": true})));
    session.resume_turn(resume).finish().await.unwrap();
    assert_eq!(runs.get(), 0);
}
