use std::time::Duration;

use agentkit::{
    Decision, ErrorKind, FunctionTool, QueryOptions, Result, Session, Value, agent_tool, hook,
    json,
    testing::{ScriptedProvider, ScriptedReply},
    ui::{Sse, ai_sdk},
};
use futures::StreamExt;

use crate::{agent, client::said, events, of_type};

/// A request with only the last message, as a page that trims its requests sends it.
fn request(message: Value) -> ai_sdk::Request {
    let body = json!({"id": "chat", "messageId": message["edits"], "messages": [message]});
    serde_json::from_value(body).unwrap()
}

async fn edit(session: &Session, mut message: Value) -> Result<Sse> {
    message["edits"] = message["id"].clone();
    request(message).respond(session).await
}

fn approval_of(asked: &[Value]) -> Value {
    let question = of_type(asked, "tool-approval-request")[0];
    let approval = json!({"id": question["approvalId"], "approved": true});
    let part = json!({"toolCallId": question["toolCallId"], "state": "approval-responded", "approval": approval});
    json!({"id": asked[0]["messageId"], "role": "assistant", "parts": [part]})
}

async fn texts(session: &Session) -> Vec<String> {
    session.history().await.unwrap().iter().map(|message| message.text()).collect()
}

#[tokio::test]
async fn a_prompt_keeps_its_id_and_file_names_in_the_stored_form() {
    let model = ScriptedProvider::new([ScriptedReply::text("A")]);
    let session = agent(&model).build().unwrap().default_session();
    let file = json!({"type": "file", "url": "data:text/plain;base64,aGk=", "filename": "a.txt"});
    let message = json!({"id": "m1", "role": "user", "parts": [file]});
    events(request(message).respond(&session).await.unwrap()).await;

    let label = session.history().await.unwrap().get(0).unwrap().native.clone().unwrap();
    assert_eq!(label.format, "agentkit.ui");
    let stored: Value = serde_json::from_str(&label.json).unwrap();
    assert_eq!(stored, json!({"id": "m1", "files": {"0": "a.txt"}}));
    let shown = &ai_sdk::messages(&session).await.unwrap()[0];
    assert_eq!([&shown["id"], &shown["parts"][0]["filename"]], ["m1", "a.txt"]);
}

#[tokio::test]
async fn an_edit_rewinds_only_to_its_message_and_only_if_it_is_valid() {
    let model = ScriptedProvider::new(["A", "B", "C", "C2"].map(ScriptedReply::text));
    let parent = agent(&model).build().unwrap().default_session();
    events(request(said("1", "a")).respond(&parent).await.unwrap()).await;
    let session = parent.fork().await.unwrap();
    for (id, text) in [("2", "b"), ("3", "c")] {
        events(request(said(id, text)).respond(&session).await.unwrap()).await;
    }
    let with_file =
        |url: &str| json!({"id": "3", "role": "user", "parts": [{"type": "file", "url": url}]});
    for (message, cause) in [
        (said("3", " "), "empty"),
        (said("1", "inherited"), "before this chat began"),
        (with_file("data:application/zip;base64,UEsAAA=="), "not an image"),
        (with_file("data:text/plain;base64,6Q=="), "UTF-8"),
        (with_file("data:image/png;base64,"), "is empty"),
        (with_file("data:image/png;base64,*"), "Base64"),
    ] {
        let error = edit(&session, message).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidRequest && error.message().contains(cause),
            "{error}"
        );
    }
    events(edit(&session, said("3", "c2")).await.unwrap()).await;
    assert_eq!(texts(&session).await, ["a", "A", "b", "B", "c2", "C2"]);
    let ids: Vec<_> = ai_sdk::messages(&session)
        .await
        .unwrap()
        .iter()
        .map(|message| message["id"].clone())
        .collect();
    assert_eq!(ids, ["1", "inherited-0", "2", "turn-2", "3", "turn-4"]);
}

#[tokio::test]
async fn an_approval_shows_the_input_that_runs_and_the_resume_has_its_context() {
    let model = ScriptedProvider::new([
        ScriptedReply::tool_call("refund", json!({"cents": 900})),
        ScriptedReply::text("Done."),
    ]);
    let refund = FunctionTool::raw(
        "refund",
        "Refunds.",
        json!({"type": "object"}),
        |input, context| async move {
            Ok(json!({"tenant": context.get::<&str>(), "cents": input["cents"]}))
        },
    );
    let cap = hook::before_tool(|_| async { Ok(Decision::AllowWith(json!({"cents": 500}))) });
    let agent = agent(&model).tool(refund).hook(cap).approver(|_| async { Decision::AskUser });
    let session = agent.build().unwrap().default_session();
    let first = request(said("1", "Refund.")).options(QueryOptions::new().max_tokens(77));
    let asked = events(first.respond(&session).await.unwrap()).await;
    assert_eq!(
        of_type(&asked, "tool-input-available").last().unwrap()["input"],
        json!({"cents": 500})
    );

    let rest =
        events(request(approval_of(&asked)).context("acme").respond(&session).await.unwrap()).await;
    assert_eq!(
        of_type(&rest, "tool-output-available")[0]["output"],
        json!({"tenant": "acme", "cents": 500})
    );
    assert_eq!(model.requests()[1].options.max_tokens, Some(77));
    let repeated = request(approval_of(&asked)).respond(&session).await.unwrap_err();
    assert_eq!(repeated.kind(), ErrorKind::InvalidRequest);
}

#[tokio::test]
async fn the_approved_call_of_a_separate_agent_is_closed() {
    let model = ScriptedProvider::new([
        ScriptedReply::tool_call("clerk", json!({"prompt": "Go."})),
        ScriptedReply::tool_call("file", json!({})),
        ScriptedReply::text("Filed."),
        ScriptedReply::text("Done."),
    ]);
    let file =
        FunctionTool::raw("file", "Files.", json!({"type": "object"}), |_, _| async { Ok(()) });
    let clerk = agent(&model).name("clerk").tool(file).approver(|_| async { Decision::AskUser });
    let lead = agent(&model).tool(agent_tool(clerk.build().unwrap(), "Files."));
    let session = lead.build().unwrap().default_session();
    let asked = events(request(said("1", "Go.")).respond(&session).await.unwrap()).await;
    let rest = events(request(approval_of(&asked)).respond(&session).await.unwrap()).await;
    let call = &of_type(&asked, "tool-approval-request")[0]["toolCallId"];
    assert!(
        of_type(&rest, "tool-output-available").iter().any(|chunk| chunk["toolCallId"] == *call)
    );
}

#[tokio::test]
async fn progress_costs_bytes_in_proportion_to_its_length() {
    let model = ScriptedProvider::new([
        ScriptedReply::tool_call("build", json!({})),
        ScriptedReply::text("Built."),
    ]);
    let build =
        FunctionTool::raw("build", "Builds.", json!({"type": "object"}), |_, context| async move {
            for _ in 0..2000 {
                context.progress("é".repeat(50));
                tokio::task::yield_now().await;
            }
            Ok(())
        });
    let session = agent(&model).tool(build).build().unwrap().default_session();
    let chunks = events(request(said("1", "Go.")).respond(&session).await.unwrap()).await;
    let outputs = of_type(&chunks, "tool-output-available");
    let sizes = outputs.iter().map(|chunk| chunk["output"].as_str().unwrap().len());
    assert!((60_000..=65_536).contains(&sizes.clone().max().unwrap()));
    assert!(sizes.sum::<usize>() < 10 * 200_000);
}

#[tokio::test(start_paused = true)]
async fn a_silent_turn_keeps_its_connection_alive_and_outlives_it() {
    let model =
        ScriptedProvider::new([ScriptedReply::text("Late.").delay(Duration::from_secs(20))]);
    let session = agent(&model).build().unwrap().default_session();
    let mut stream = request(said("1", "Hi.")).respond(&session).await.unwrap();
    while stream.next().await.unwrap().unwrap() != ":\n\n" {}
    drop(stream);
    let with_options = request(said("2", "Hello?")).options(QueryOptions::new().max_turns(1));
    let busy = with_options.respond(&session).await.unwrap_err();
    assert_eq!(agentkit::ui::status(&busy), 409);
    let resumed = events(ai_sdk::follow(&session).await.unwrap().unwrap()).await;
    assert_eq!(resumed.last().unwrap()["finishReason"], "stop");
    assert_eq!(texts(&session).await, ["Hi.", "Late."]);
}
