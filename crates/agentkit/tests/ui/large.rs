//! Requests and turns that are far larger than usual.

use std::time::{Duration, Instant};

use agentkit::{
    FunctionTool, QueryOptions, SubAgent, Value, json,
    testing::{ScriptedProvider, ScriptedReply},
    ui::ai_sdk,
};

use crate::{
    agent,
    client::{run, said, submit},
    events,
};

#[tokio::test]
async fn a_post_with_rows_of_json_can_be_part_of_an_applications_own_body() {
    #[derive(serde::Deserialize)]
    struct Body {
        #[serde(flatten)]
        request: ai_sdk::Request,
    }
    let rows = vec![json!({"n": -1.5, "tags": [null, true, "é\n"]}); 10_000];
    let earlier =
        json!({"id": "0", "role": "assistant", "parts": [{"type": "tool-sql", "output": rows}]});
    let post =
        json!({"id": "chat", "tenant": "acme", "messages": [earlier, said("1", "Sum é\n.")]});
    let body: Body = serde_json::from_str(&post.to_string()).unwrap();

    let model = ScriptedProvider::new([ScriptedReply::text("Much.")]);
    let session = agent(&model).build().unwrap().default_session();
    events(body.request.respond(&session).await.unwrap()).await;
    assert_eq!(model.requests()[0].messages.get(0).unwrap().text(), "Sum é\n.");
}

const CALLS: usize = 1000;

/// How long it takes to serve a turn whose sub-agent makes many calls.
async fn time_of(is_ag_ui: bool) -> Duration {
    let look = || ScriptedReply::tool_call("look", json!({}));
    let ten = || (1..10).fold(look(), |reply, _| reply.and_tool_call("look", json!({})));
    let mut replies = vec![ScriptedReply::tool_call("clerk", json!({"prompt": "Go."}))];
    replies.extend((0..CALLS / 10).map(|_| ten()));
    replies.extend(["Seen.", "Done."].map(ScriptedReply::text));
    let model = ScriptedProvider::new(replies);
    let tool =
        FunctionTool::raw("look", "Looks.", json!({"type": "object"}), |_, _| async { Ok(()) });
    let clerk = agent(&model).name("clerk").tool(tool).options(QueryOptions::new().max_turns(1000));
    let lead = agent(&model).tool(SubAgent::new(clerk.build().unwrap(), "Looks."));
    let session = lead.build().unwrap().default_session();
    let start = Instant::now();
    let stream = match is_ag_ui {
        true => run(Some("Go."), Value::Null).respond(&session).await,
        false => submit(&session, said("1", "Go.")).await,
    };
    assert!(events(stream.unwrap()).await.len() > 2 * CALLS);
    start.elapsed()
}

#[tokio::test]
async fn a_sub_agents_calls_cost_ag_ui_about_as_much_as_use_chat() {
    let mut times = Vec::new();
    // Load can spoil a pair of times, so one good pair is enough.
    for _ in 0..5 {
        let (use_chat, ag_ui) = (time_of(false).await, time_of(true).await);
        if ag_ui < use_chat * 2 {
            return println!("useChat took {use_chat:?}, and AG-UI {ag_ui:?}");
        }
        times.push((use_chat, ag_ui));
    }
    panic!("{times:?}");
}
