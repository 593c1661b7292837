use agentkit::{
    Session, SubAgent, Value, json,
    testing::{ScriptedProvider, ScriptedReply},
    ui::ag_ui,
};

use crate::{agent, events, of_type};

async fn run(session: &Session, content: Value, tools: Value) -> Vec<Value> {
    let message = json!({"id": "1", "role": "user", "content": content});
    let body = json!({"threadId": "t", "runId": "r", "messages": [message], "tools": tools});
    let request: ag_ui::Request = serde_json::from_value(body).unwrap();
    events(request.respond(session).await.unwrap()).await
}

#[tokio::test]
async fn a_clients_tools_are_offered_only_with_the_hook() {
    let model = ScriptedProvider::from_fn(|_| ScriptedReply::text("Hello."));
    let tools = json!([{"name": "pick", "description": "Picks."}]);
    for agent in [agent(&model), agent(&model).hook(ag_ui::client_tools())] {
        run(&agent.build().unwrap().default_session(), "Hi.".into(), tools.clone()).await;
    }
    assert_eq!(
        model.requests().iter().map(|request| request.tools.len()).collect::<Vec<_>>(),
        [0, 1]
    );
}

#[tokio::test]
async fn a_repeated_run_gets_the_history_and_asks_no_model() {
    let model = ScriptedProvider::new([ScriptedReply::text("A dot.")]);
    let session = agent(&model).build().unwrap().default_session();
    let image = json!({"type": "image", "source": {"type": "data", "value": "AQID", "mimeType": "image/png"}});
    let content = json!([{"type": "text", "text": "What is it?"}, image]);
    run(&session, content.clone(), Value::Null).await;
    let again = run(&session, content.clone(), Value::Null).await;
    let messages = &of_type(&again, "MESSAGES_SNAPSHOT")[0]["messages"];
    assert_eq!((&messages[0]["content"], &messages[1]["content"]), (&content, &json!("A dot.")));
    assert_eq!(model.requests().len(), 1);
}

#[tokio::test]
async fn a_sub_agents_own_sub_agent_names_its_parent() {
    let ask = |name| ScriptedReply::tool_call(name, json!({"prompt": "Go."}));
    let replies = [ask("child"), ask("grandchild")]
        .into_iter()
        .chain(["3", "2", "1"].map(ScriptedReply::text));
    let model = ScriptedProvider::new(replies);
    let grandchild = agent(&model).name("grandchild").build().unwrap();
    let child =
        agent(&model).name("child").tool(SubAgent::new(grandchild, "Helps.")).build().unwrap();
    let session =
        agent(&model).tool(SubAgent::new(child, "Helps.")).build().unwrap().default_session();
    let events = run(&session, "Go.".into(), Value::Null).await;
    let runs = |kind| {
        of_type(&events, kind)
            .iter()
            .map(|event| event["subagentRunId"].clone())
            .collect::<Vec<_>>()
    };
    let [child, grandchild] = &runs("SUBAGENT_STARTED")[..] else { panic!("{events:?}") };
    assert_eq!(of_type(&events, "SUBAGENT_STARTED")[1]["parentSubagentRunId"], *child);
    assert_eq!(runs("TEXT_MESSAGE_START"), [grandchild.clone(), child.clone(), Value::Null]);
    assert_eq!(runs("SUBAGENT_FINISHED"), [grandchild.clone(), child.clone()]);
}
