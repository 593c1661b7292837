//! A client's message is kept while the chat waits, and is answered once however often it is sent.

use std::time::Duration;

use agentkit::{
    Agent, Decision, Error, ErrorKind, FunctionTool, Mail, Resume, Session, SessionManager, Value,
    json,
    testing::{ScriptedProvider, ScriptedReply},
    ui::{self, ag_ui, ai_sdk},
};
use futures::StreamExt;

use crate::{
    agent,
    client::{chat, run, said, snapshot, submit},
    events, of_type,
};

/// Staff decide on `refund`, and the user on `note`.
fn clerk(model: &ScriptedProvider) -> Agent {
    let tool = |name| {
        FunctionTool::raw(name, "Does it.", json!({"type": "object"}), |_, _| async { Ok("Done.") })
    };
    let builder = agent(model).session_manager(SessionManager::default().resumable(true));
    let builder = builder.tool(tool("refund")).tool(tool("note")).approver(|call| async move {
        if call.tool_use.name == "note" { Decision::AskUser } else { Decision::Suspend }
    });
    builder.build().unwrap()
}

fn refund() -> ScriptedReply {
    ScriptedReply::tool_call("refund", json!({}))
}

async fn say(session: &Session, is_ag_ui: bool, text: &str) -> Vec<Value> {
    let stream = match is_ag_ui {
        true => run(Some(text), Value::Null).respond(session).await,
        false => submit(session, said(text, text)).await,
    };
    events(stream.unwrap()).await
}

/// An AG-UI run with the messages of an earlier run's snapshot.
async fn run_again(session: &Session, earlier: &[Value]) -> Vec<Value> {
    let messages = &of_type(earlier, "MESSAGES_SNAPSHOT")[0]["messages"];
    let body = json!({"threadId": "t", "runId": "again", "messages": messages});
    let request: ag_ui::Request = serde_json::from_value(body).unwrap();
    events(request.respond(session).await.unwrap()).await
}

async fn allow(session: &Session) {
    let id = session.pending().await.unwrap().unwrap().approval.unwrap().id;
    session.resume_turn(Resume::new().decide(id, Decision::Allow)).finish().await.unwrap();
}

/// How often `text` is in `useChat`'s history, and in AG-UI's snapshot.
async fn times_shown(session: &Session, text: &str) -> [usize; 2] {
    let views = [ai_sdk::messages(session).await.unwrap(), snapshot(session).await];
    let count = |view: String, field| view.matches(&format!(r#""{field}":"{text}""#)).count();
    let [history, thread] = views.map(|view| json!(view).to_string());
    [count(history, "text"), count(thread, "content")]
}

fn times_heard(model: &ScriptedProvider, text: &str) -> usize {
    let request = model.requests().pop().unwrap();
    request.messages.iter().filter(|message| message.text() == text).count()
}

#[tokio::test]
async fn a_message_waits_for_staff_and_reaches_the_model_once() {
    for is_ag_ui in [false, true] {
        let model = ScriptedProvider::new([refund(), ScriptedReply::text("It is paid.")]);
        let session = clerk(&model).default_session();
        say(&session, is_ag_ui, "Refund.").await;
        let timer = Mail::new("reminder", "Private.").after(Duration::from_secs(3600));
        session.send(timer).await.unwrap();
        for text in ["Any news?", "Any news?", "Refund."] {
            let end = say(&session, is_ag_ui, text).await.pop().unwrap();
            let metadata = &end[if is_ag_ui { "metadata" } else { "messageMetadata" }];
            assert_eq!(metadata["waiting"]["toolName"], "refund");
        }
        assert_eq!(times_shown(&session, "Any news?").await, [1, 1]);
        assert_eq!(times_shown(&session, "Private.").await, [0, 0]);
        let waiting = snapshot(&session).await;
        assert_eq!(run_again(&session, &waiting).await[1], waiting[1]);

        allow(&session).await;
        for late in
            [say(&session, is_ag_ui, "Any news?").await, run_again(&session, &waiting).await]
        {
            assert!(json!(late).to_string().contains("It is paid."), "{late:?}");
        }
        assert_eq!(times_shown(&session, "Any news?").await, [1, 1]);
        assert_eq!((model.requests().len(), times_heard(&model, "Any news?")), (2, 1));
    }
}

#[tokio::test]
async fn a_waiting_message_does_not_end_the_users_next_approval_or_show_twice() {
    let both = refund().and_tool_call("note", json!({}));
    let model = ScriptedProvider::new([both, ScriptedReply::text("All done.")]);
    let session = clerk(&model).default_session();
    say(&session, false, "Refund.").await;
    say(&session, false, "Any news?").await;
    allow(&session).await;

    let asked = say(&session, false, "Any news?").await;
    let question = of_type(&asked, "tool-approval-request")[0];
    let approval = json!({"id": question["approvalId"], "approved": true});
    let part = json!({"toolCallId": question["toolCallId"], "state": "approval-responded", "approval": approval});
    let answer = json!({"id": "turn-1", "role": "assistant", "parts": [part]});
    let rest = events(submit(&session, answer).await.unwrap()).await;
    assert_eq!((of_type(&rest, "data-input").len(), times_heard(&model, "Any news?")), (0, 1));
}

#[tokio::test]
async fn a_waiting_message_outlives_a_turn_that_staff_end() {
    for has_worker in [false, true] {
        let model = ScriptedProvider::new([refund(), ScriptedReply::text("It was refused.")]);
        let agent = clerk(&model);
        let session = agent.default_session();
        say(&session, true, "Refund.").await;
        say(&session, true, "Any news?").await;
        let key = session.unread().await.unwrap().remove(0).key;
        session.keep_pending().await.unwrap();
        assert_eq!(times_shown(&session, "Any news?").await, [1, 1]);
        match has_worker {
            true => agent.worker().start().await.unwrap(),
            false => drop(run_again(&session, &snapshot(&session).await).await),
        }
        let answer = session.answer(&key, Duration::from_secs(60)).await.unwrap();
        assert_eq!((&*answer.text, times_heard(&model, "Any news?")), ("It was refused.", 1));
        assert_eq!(times_shown(&session, "Any news?").await, [1, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_during_a_turn_joins_it_or_gets_the_next_and_is_answered_once() {
    for case in 0..8 {
        let [joins, is_resumable, has_worker] = [1, 2, 4].map(|bit| case & bit != 0);
        let first = match joins {
            true => ScriptedReply::tool_call("look", json!({})),
            false => ScriptedReply::text("Hello."),
        };
        let slow = first.delay(Duration::from_secs(20));
        let model = ScriptedProvider::new([slow, ScriptedReply::text("Order 2 it is.")]);
        let look = FunctionTool::raw("look", "Looks.", json!({"type": "object"}), |_, _| async {
            Ok("Found.")
        });
        let sessions = SessionManager::default().resumable(is_resumable);
        let agent = agent(&model).session_manager(sessions).tool(look.read_only()).build().unwrap();
        if has_worker {
            agent.worker().start().await.unwrap();
        }
        let session = agent.default_session();
        drop(submit(&session, said("1", "Order 1.")).await.unwrap());
        tokio::time::sleep(Duration::from_secs(1)).await;

        let correction = async || submit(&session, said("2", "No, 2.")).await.unwrap();
        let (mut stream, repeat) = (correction().await, correction().await);
        assert_eq!(session.unread().await.unwrap().len(), 1, "case {case}");
        assert_eq!(stream.next().await.unwrap().unwrap(), ":\n\n");
        for chunks in <[_; 2]>::from(tokio::join!(events(stream), events(repeat))) {
            let deltas = of_type(&chunks, "text-delta").into_iter();
            let text: String = deltas.map(|chunk| chunk["delta"].as_str().unwrap()).collect();
            assert_eq!(text, "Order 2 it is.", "case {case}: {chunks:?}");
        }
        assert_eq!((model.requests().len(), times_heard(&model, "No, 2.")), (2, 1));
        assert_eq!(session.turns().await.unwrap().len(), if joins { 1 } else { 2 });
        assert_eq!(times_shown(&session, "No, 2.").await, [1, 1]);
    }
}

#[tokio::test]
async fn a_client_cannot_fill_the_inbox() {
    let session = clerk(&ScriptedProvider::new([refund()])).default_session();
    for count in 0..=32 {
        say(&session, false, &count.to_string()).await;
    }
    let refusal = submit(&session, said("33", "More.")).await.unwrap_err();
    let explained = (ui::status(&refusal), ui::explain(&refusal));
    assert_eq!(explained, (409, "32 messages already wait for an answer.".into()));
    say(&session, false, "32").await;
}

#[tokio::test(start_paused = true)]
async fn a_repeat_follows_replays_or_resumes_its_answer() {
    let slow = ScriptedReply::text("Hello.").delay(Duration::from_secs(1));
    let cut = ScriptedReply::text("It").then_fail(Error::new(ErrorKind::Transport, "reset"));
    let model = ScriptedProvider::new([slow, cut, ScriptedReply::text("Well.")]);
    let session = clerk(&model).default_session();
    let text = |chunks: Vec<Value>| -> String {
        assert_eq!(chunks.last().unwrap()["finishReason"], "stop");
        of_type(&chunks, "text-delta")
            .iter()
            .map(|chunk| chunk["delta"].as_str().unwrap())
            .collect()
    };
    drop(submit(&session, said("Hi.", "Hi.")).await.unwrap());
    assert_eq!(text(say(&session, false, "Hi.").await), "Hello.");
    say(&session, false, "And you?").await;
    assert_eq!(text(say(&session, false, "And you?").await), "Well.");
    assert_eq!(text(say(&session, false, "Hi.").await), "Hello.");
    assert!(json!(say(&session, true, "Hi.").await).to_string().contains("MESSAGES_SNAPSHOT"));
    assert_eq!((model.requests().len(), session.history().await.unwrap().len()), (3, 4));
}

#[tokio::test]
async fn only_the_same_id_with_the_same_words_is_a_repeat() {
    let model = ScriptedProvider::from_fn(|_| ScriptedReply::text("Yes."));
    let session = clerk(&model).default_session();
    for (id, text) in [("1", "a"), ("1", "b"), ("2", "b"), ("", "c"), ("", "c"), ("2", "b")] {
        events(chat(said(id, text), "submit-message").respond(&session).await.unwrap()).await;
    }
    assert_eq!(model.requests().len(), 5);
    session.rewind(0).await.unwrap();
    for _ in 0..2 {
        events(submit(&session, said("1", "a")).await.unwrap()).await;
    }
    assert_eq!(model.requests().len(), 6);
}
