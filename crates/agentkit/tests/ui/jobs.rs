//! A client supplies the results of its own calls, and of no others.

use agentkit::{
    AgentBuilder, FunctionTool, Resume, Session, SubAgent, Value, json,
    testing::{ScriptedProvider, ScriptedReply},
    ui::{self, ag_ui, ai_sdk},
};

use crate::{
    agent,
    client::{chat, run, said, snapshot, submit},
    events,
};

/// `pay` starts a job, and `ask` puts a question to the user.
fn with_tools(model: &ScriptedProvider) -> AgentBuilder {
    let pay = FunctionTool::raw("pay", "Pays.", json!({"type": "object"}), |_, context| {
        std::future::ready(Err::<(), _>(context.defer(json!({"job": "JOB-7"}))))
    });
    let ask = FunctionTool::raw("ask", "Asks.", json!({"type": "object"}), |input, context| {
        std::future::ready(Err::<(), _>(context.defer_to_user(input)))
    });
    agent(model).tool(pay).tool(ask)
}

fn call(name: &str) -> ScriptedReply {
    ScriptedReply::tool_call(name, json!({}))
}

/// `useChat`'s message with an output for each of these calls.
fn outputs(calls: &[String]) -> Value {
    let part = |id| json!({"toolCallId": id, "state": "output-available", "output": "Client."});
    json!({"id": "turn-1", "role": "assistant", "parts": calls.iter().map(part).collect::<Value>()})
}

/// An AG-UI run with each of these calls, and a tool message for it.
fn tool_messages(calls: &[String]) -> ag_ui::Request {
    let messages = calls.iter().flat_map(|id| {
        [
            json!({"id": "a", "role": "assistant", "toolCalls": [{"id": id}]}),
            json!({"id": "b", "role": "tool", "toolCallId": id, "content": "Client."}),
        ]
    });
    let body = json!({"threadId": "t", "runId": "r", "messages": messages.collect::<Value>()});
    serde_json::from_value(body).unwrap()
}

/// Every id by which a client might name a waiting call.
async fn waiting_calls(session: &Session) -> Vec<String> {
    let calls = session.pending().await.unwrap().unwrap().deferred.into_iter();
    let names = calls.flat_map(|call| {
        let nested = format!("turn-1/{}/{}", call.agent_path.join("/"), call.tool_use.id);
        [call.id, call.tool_use.id, nested]
    });
    names.collect()
}

#[tokio::test]
async fn no_request_supplies_or_ends_a_jobs_result() {
    for is_nested in [false, true] {
        let [paid, done] = ["Paid.", "It is paid."].map(ScriptedReply::text);
        let delegate = ScriptedReply::tool_call("clerk", json!({"prompt": "Pay."}));
        let model = ScriptedProvider::new(match is_nested {
            true => vec![delegate, call("pay"), paid, done],
            false => vec![call("pay"), done],
        });
        let clerk = SubAgent::new(with_tools(&model).name("clerk").build().unwrap(), "Pays.");
        let session = with_tools(&model).tool(clerk).build().unwrap().default_session();
        let asked = events(submit(&session, said("1", "Pay.")).await.unwrap()).await;
        let jobs = session.pending().await.unwrap().unwrap().deferred;

        let (history, thread) =
            (ai_sdk::messages(&session).await.unwrap(), snapshot(&session).await);
        let told = [
            &asked.last().unwrap()["messageMetadata"],
            &history[1]["metadata"],
            &thread[2]["metadata"],
        ];
        assert_eq!(told.map(|metadata| &metadata["waiting"]["toolName"]), ["pay"; 3]);
        let seen = json!([asked, history, thread]).to_string();
        for hidden in [&jobs[0].id, "JOB-7", "pendingToolCallIds"] {
            assert!(!seen.contains(hidden), "{seen}");
        }

        let calls = waiting_calls(&session).await;
        for request in
            [chat(outputs(&calls), "submit-message"), chat(said("1", "Pay."), "regenerate-message")]
        {
            let refusal = request.respond(&session).await.unwrap_err();
            let explained = (ui::status(&refusal), ui::explain(&refusal));
            assert_eq!(explained, (409, "This chat waits for a tool to finish.".into()));
        }
        assert_eq!(events(tool_messages(&calls).respond(&session).await.unwrap()).await, thread);
        events(submit(&session, said("2", "Any news?")).await.unwrap()).await;
        events(run(Some("Well?"), Value::Null).respond(&session).await.unwrap()).await;
        assert_eq!(session.pending().await.unwrap().unwrap().deferred, jobs);

        let result = Resume::new().result(&jobs[0].id, Ok("Sent.".into()));
        assert_eq!(session.resume_turn(result).finish().await.unwrap().text, "It is paid.");
    }
}

#[tokio::test]
async fn beside_a_job_a_client_answers_only_its_own_call() {
    for is_ag_ui in [false, true] {
        let both = call("pay").and_tool_call("ask", json!({}));
        let model = ScriptedProvider::new([both, ScriptedReply::text("Done.")]);
        let session = with_tools(&model).build().unwrap().default_session();
        events(submit(&session, said("1", "Pay.")).await.unwrap()).await;

        let calls = waiting_calls(&session).await;
        let rest = match is_ag_ui {
            true => tool_messages(&calls).respond(&session).await,
            false => submit(&session, outputs(&calls)).await,
        };
        let end = events(rest.unwrap()).await.pop().unwrap();
        let metadata = &end[if is_ag_ui { "metadata" } else { "messageMetadata" }];
        assert_eq!(metadata["waiting"]["toolName"], "pay");

        let job = session.pending().await.unwrap().unwrap().deferred.remove(0);
        let result = Resume::new().result(job.id, Ok("Sent.".into()));
        session.resume_turn(result).finish().await.unwrap();
        let history = session.history().await.unwrap();
        let results = history.iter().flat_map(|message| message.tool_results());
        assert_eq!(results.map(|result| result.text()).collect::<Vec<_>>(), ["Sent.", "Client."]);
    }
}

#[tokio::test]
async fn a_call_that_was_stored_without_the_flag_stays_answerable() {
    let model = ScriptedProvider::new([call("pay"), ScriptedReply::text("Done.")]);
    let [earlier, later] = [(); 2].map(|()| with_tools(&model).build().unwrap());
    let session = earlier.default_session();
    events(submit(&session, said("1", "Pay.")).await.unwrap()).await;
    let export = session.export().await.unwrap().replace("user_may_answer", "unknown_field");

    let session = later.import_session(&export, None).await.unwrap();
    let calls = waiting_calls(&session).await;
    events(submit(&session, outputs(&calls)).await.unwrap()).await;
    assert_eq!(session.history().await.unwrap().len(), 4);
}
