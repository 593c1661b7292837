//! A side effect runs once, and only when whoever may decide has allowed it.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use agentkit::{
    AgentBuilder, Decision, Error, ErrorKind, FunctionTool, Resume, Session, SessionManager,
    SubAgent, Value, json,
    testing::{ScriptedProvider, ScriptedReply},
    ui::{self, ai_sdk},
};

use crate::{
    agent,
    client::{chat, run, said, snapshot, submit},
    events, of_type,
};

#[derive(Clone, Default)]
struct Payments(Arc<Mutex<Vec<u64>>>);

impl Payments {
    /// Refunds under 10 need no approval, the customer confirms those under 100, and staff the rest.
    fn agent(&self, model: &ScriptedProvider) -> AgentBuilder {
        let paid = self.0.clone();
        let refund =
            FunctionTool::raw("refund", "Pays.", json!({"type": "object"}), move |input, _| {
                paid.lock().unwrap().push(input["euros"].as_u64().unwrap());
                async { Ok("Refunded.") }
            });
        let builder = agent(model).session_manager(SessionManager::default().resumable(true));
        builder.tool(refund).approver(|call| async move {
            match call.input["euros"].as_u64().unwrap_or(0) {
                0..10 => Decision::Allow,
                10..100 => Decision::AskUser,
                _ => Decision::Suspend,
            }
        })
    }

    fn paid(&self) -> Vec<u64> {
        self.0.lock().unwrap().clone()
    }
}

fn refund(euros: u64) -> ScriptedReply {
    ScriptedReply::tool_call("refund", json!({"euros": euros}))
}

fn answer(part: Value) -> Value {
    json!({"id": "turn-1", "role": "assistant", "parts": [part]})
}

fn resolved(interrupt: &str, payload: Value) -> Value {
    json!([{"interruptId": interrupt, "status": "resolved", "payload": payload}])
}

async fn deciders(session: &Session) -> Vec<String> {
    let turn = session.turns().await.unwrap().remove(0);
    turn.decisions.iter().map(|decision| decision.by.clone().unwrap()).collect()
}

#[tokio::test(start_paused = true)]
async fn no_request_decides_or_ends_an_approval_for_staff() {
    for is_nested in [false, true] {
        let payments = Payments::default();
        let done = ScriptedReply::text("It is paid.").delay(Duration::from_secs(1));
        let delegate = ScriptedReply::tool_call("clerk", json!({"prompt": "Pay."}));
        let model = ScriptedProvider::new(match is_nested {
            true => vec![delegate, refund(500), ScriptedReply::text("Paid."), done],
            false => vec![refund(500), done],
        });
        let clerk = SubAgent::new(payments.agent(&model).name("clerk").build().unwrap(), "Pays.");
        let session = payments.agent(&model).tool(clerk).build().unwrap().default_session();
        let asked = events(submit(&session, said("1", "Refund.")).await.unwrap()).await;
        let approval = session.pending().await.unwrap().unwrap().approval.unwrap();

        let (history, thread) =
            (ai_sdk::messages(&session).await.unwrap(), snapshot(&session).await);
        let told = [
            &asked.last().unwrap()["messageMetadata"],
            &history[1]["metadata"],
            &thread[2]["metadata"],
        ];
        assert_eq!(told.map(|metadata| &metadata["waiting"]["toolName"]), ["refund"; 3]);
        let seen = json!([asked, history, thread]).to_string();
        assert!(!seen.contains(&approval.id) && !seen.contains("interrupt"), "{seen}");

        // The client has learned the approval's id in some other way.
        let (id, call) = (&approval.id, &approval.tool_use.id);
        let mut requests = vec![chat(said("1", "Refund."), "regenerate-message")];
        for call in [call.clone(), format!("turn-1/{}/{call}", approval.agent_path.join("/"))] {
            let responded = |approved: bool| json!({"toolCallId": call, "state": "approval-responded", "approval": {"id": id, "approved": approved}});
            let output =
                json!({"toolCallId": call, "state": "output-available", "output": "Paid."});
            let parts = [responded(true), responded(false), output];
            requests.extend(parts.map(|part| chat(answer(part), "submit-message")));
        }
        for request in requests {
            let refusal = request.respond(&session).await.unwrap_err();
            let explained = (ui::status(&refusal), ui::explain(&refusal));
            assert_eq!(explained, (409, "This chat waits for someone else's decision.".into()));
        }
        let interrupt = format!("turn-1:{id}");
        for entries in [
            resolved(&interrupt, json!({"approved": true})),
            resolved(&interrupt, json!({"approved": false})),
            resolved(&interrupt, json!({"approved": true, "editedArgs": {"euros": 5}})),
            json!([{"interruptId": interrupt, "status": "cancelled"}]),
        ] {
            assert_eq!(events(run(None, entries).respond(&session).await.unwrap()).await, thread);
        }
        events(submit(&session, said("2", "Any news?")).await.unwrap()).await;
        events(run(Some("Well?"), Value::Null).respond(&session).await.unwrap()).await;
        assert_eq!(session.pending().await.unwrap().unwrap().approval.as_ref(), Some(&approval));
        assert!(payments.paid().is_empty());

        let allow = Resume::new().decide(id, Decision::Allow).decided_by("kim");
        session.resume_turn(allow).detach().await.unwrap();
        let rest = events(ai_sdk::follow(&session).await.unwrap().unwrap()).await;
        let (history, thread) =
            (ai_sdk::messages(&session).await.unwrap(), snapshot(&session).await);
        for view in [rest, history, thread].map(|view| json!(view).to_string()) {
            assert!(view.contains("It is paid.") && !view.contains("waiting"), "{view}");
        }
        assert_eq!((payments.paid(), deciders(&session).await), (vec![500], vec!["kim".into()]));
    }
}

#[tokio::test]
async fn a_clients_decision_is_recorded_and_its_edit_cannot_pass_the_staff() {
    let payments = Payments::default();
    let model = ScriptedProvider::new([refund(80), refund(80), ScriptedReply::text("Paid.")]);
    let session = payments.agent(&model).build().unwrap().default_session();
    let asked = events(submit(&session, said("1", "Refund.")).await.unwrap()).await;
    let question = of_type(&asked, "tool-approval-request")[0];
    let approval = json!({"id": question["approvalId"], "approved": true});
    let part = json!({"toolCallId": question["toolCallId"], "state": "approval-responded", "approval": approval});
    events(submit(&session, answer(part)).await.unwrap()).await;

    let interrupt = snapshot(&session).await[2]["outcome"]["interrupts"][0]["id"].clone();
    let edit = json!({"approved": true, "editedArgs": {"euros": 90_000}});
    let edited = run(None, resolved(interrupt.as_str().unwrap(), edit)).respond(&session).await;
    let end = events(edited.unwrap()).await.pop().unwrap();
    assert_eq!(
        (&end["metadata"]["waiting"]["toolName"], payments.paid()),
        (&json!("refund"), vec![80])
    );

    let id = session.pending().await.unwrap().unwrap().approval.unwrap().id;
    let deny = Resume::new().decide(id, Decision::Deny("Fraud.".into())).decided_by("kim");
    session.resume_turn(deny).finish().await.unwrap();
    assert_eq!(deciders(&session).await, ["user", "user", "kim"]);
    assert_eq!(payments.paid(), [80]);
}

#[tokio::test]
async fn regenerating_an_interrupted_turn_resumes_it() {
    let payments = Payments::default();
    let cut = ScriptedReply::text("It is").then_fail(Error::new(ErrorKind::Transport, "reset"));
    let model = ScriptedProvider::new([refund(5), cut, ScriptedReply::text("It is paid.")]);
    let session = payments.agent(&model).build().unwrap().default_session();
    events(submit(&session, said("1", "Refund.")).await.unwrap()).await;

    let again = chat(said("1", "Refund."), "regenerate-message").respond(&session).await.unwrap();
    let again = events(again).await;
    // The page has dropped its copy of the answer, so the stream has the payment too.
    assert_eq!(again[0]["messageId"], "turn-1");
    assert_eq!(of_type(&again, "tool-output-available")[0]["output"], "Refunded.");
    assert_eq!(model.requests()[2].messages, model.requests()[1].messages);
    assert_eq!((payments.paid(), session.history().await.unwrap().len()), (vec![5], 4));
}

#[tokio::test]
async fn the_note_of_earlier_side_effects_is_for_the_model_alone() {
    let [paid, again] = ["Paid.", "It was paid."].map(ScriptedReply::text);
    let model = ScriptedProvider::new([refund(5), paid, again]);
    let session = Payments::default().agent(&model).build().unwrap().default_session();
    events(submit(&session, said("1", "Pay me.")).await.unwrap()).await;
    let again = chat(said("1", "Pay me."), "regenerate-message").respond(&session).await.unwrap();
    let seen = json!([
        events(again).await,
        ai_sdk::messages(&session).await.unwrap(),
        snapshot(&session).await
    ]);
    assert!(model.requests()[2].messages.iter().any(|message| message.text().contains("refund")));
    assert!(!seen.to_string().contains("refund"), "{seen}");
    assert_eq!(seen[1][0], said("1", "Pay me."));
}
