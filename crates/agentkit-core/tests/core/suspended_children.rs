//! Sub-agents that ask for approval, also inside a tool that wraps them.

use crate::support::*;

fn delegate(name: &str) -> Say {
    Say::tool_call(name, json!({"prompt": "Work."}))
}

/// A child that runs `pay`, and then asks before it runs `ship`.
fn asking_child(paid: &Counter) -> AgentBuilder {
    let tools = [paid.tool("pay"), Counter::default().tool("ship")];
    builder(&stepper(&["pay", "ship"])).name("child").tools(tools).approver(|call| async move {
        if call.tool_use.name == "ship" { Decision::Suspend } else { Decision::Allow }
    })
}

fn allow(turn: &TurnSummary) -> Resume {
    Resume::new().decide(&turn.approval.as_ref().unwrap().id, Decision::Allow)
}

#[tokio::test]
async fn agent_tool_in_a_stateless_turn_reports_a_suspension_to_the_model() {
    let child = asking_child(&Counter::default()).build().unwrap();
    let provider = script([delegate("child"), Say::text("It could not.")]);
    let agent = builder(&provider).tool(agent_tool(child.clone(), "Works.")).build().unwrap();
    let turn = agent.stream("go").finish().await.unwrap();
    let (text, is_error) = &results(&turn.messages)[0];
    assert!(*is_error && text.contains("suspended a stateless turn"), "{text}");

    let agent = builder(&script([delegate("child")])).tool(SubAgent::new(child, "Works."));
    let outcome = agent.build().unwrap().stream("go").finish().await;
    fails(outcome, ErrorKind::Unsupported, "use a session");
}

#[tokio::test]
async fn a_wrapper_that_retries_does_not_start_a_suspended_child_again() {
    let paid = Counter::default();
    let child = SubAgent::new(asking_child(&paid).build().unwrap(), "Works.");
    let retrying = tool("child", move |input, context| {
        let child = child.clone();
        async move {
            if child.call(input.clone(), context.clone()).await.is_err() {
                child.call(input, context).await?;
            }
            Ok("finished".into())
        }
    });
    let provider = script([delegate("child"), Say::text("Done.")]);
    let session = builder(&provider).tool(retrying).build().unwrap().default_session();
    let turn = session.stream("go").finish().await.unwrap();
    let turn = session.resume_turn(allow(&turn)).finish().await.unwrap();
    assert_eq!((paid.get(), results(&turn.messages)), (1, vec![("finished".into(), false)]));
}

#[tokio::test]
async fn a_call_that_runs_two_children_repeats_neither() {
    let (booked, paid) = (Counter::default(), Counter::default());
    let first = builder(&stepper(&["book"])).tool(booked.tool("book")).build().unwrap();
    let children = [first, asking_child(&paid).build().unwrap()];
    let pipeline = tool("pipeline", move |input, context| {
        let children = children.clone();
        async move {
            for child in children {
                SubAgent::new(child, "Works.").call(input.clone(), context.clone()).await?;
            }
            Ok("finished".into())
        }
    });
    let provider = script([delegate("pipeline"), Say::text("Done.")]);
    let session = builder(&provider).tool(pipeline).build().unwrap().default_session();
    let mut turn = session.stream("go").finish().await.unwrap();
    if turn.approval.is_some() {
        turn = session.resume_turn(allow(&turn)).finish().await.unwrap();
    }
    assert_eq!((booked.get(), paid.get()), (1, 1));
    let (text, is_error) = &results(&turn.messages)[0];
    assert!(*is_error && text.contains("more than one sub-agent"), "{text}");
}

#[tokio::test]
async fn a_replica_with_another_child_fails_the_turn() {
    let (paid, sessions) = (Counter::default(), SessionManager::new(MemoryStore::new()));
    let provider = script([delegate("child"), Say::text("Done.")]);
    let replica = |id: &str| {
        let child = SubAgent::new(asking_child(&paid).id(id).build().unwrap(), "Works.");
        let agent = builder(&provider).tool(child).session_manager(sessions.clone());
        agent.build().unwrap().default_session()
    };
    let turn = replica("one").stream("go").finish().await.unwrap();
    let outcome = replica("two").resume_turn(allow(&turn)).finish().await;
    fails(outcome, ErrorKind::Config, "sub-agent");
}

#[tokio::test]
async fn a_childs_call_is_shown_before_a_hook_is_asked_about_it() {
    let shown = Counter::default();
    let child = builder(&stepper(&["pay"])).name("child").tool(Counter::default().tool("pay"));
    let lead = builder(&script([delegate("child"), Say::text("Done.")]))
        .tool(SubAgent::new(child.build().unwrap(), ""));
    let seen = shown.clone();
    let lead = lead.approver(move |call| {
        assert_eq!(seen.get(), usize::from(call.tool_use.name == "pay"));
        async { Decision::Allow }
    });
    let mut stream = lead.build().unwrap().stream("go");
    while let Some(event) = stream.next().await {
        if json!(event.unwrap())["event"]["type"] == "tool_use" {
            shown.add();
        }
    }
    assert_eq!(shown.get(), 1);
}
