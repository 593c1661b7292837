//! Where hooks, sub-agents and resumes meet each other, and code that wraps a tool.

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
