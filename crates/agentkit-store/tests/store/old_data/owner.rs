//! The fixture `additions`: a SQLite file in which one owner has all the sessions and a budget.

use agentkit_core::{
    Agent, Budget, Decision, FunctionTool, PendingTurn, Resume, SessionManager, SharedBudget,
    SubAgent, json,
    testing::{ScriptedProvider, ScriptedReply},
};

use super::{Charges, Form, restore, texts};
use crate::database::Database;

/// The tokens that each reply reported.
const CALL_TOKENS: u64 = 110;

struct Scene {
    agent: Agent,
    model: ScriptedProvider,
    budget: SharedBudget,
    charges: Charges,
}

async fn open() -> (Scene, Database) {
    let (database, store) = restore(Form::Sqlite, "additions/sessions").await;
    let model = ScriptedProvider::from_fn(|_| ScriptedReply::text("Done."));
    let (charges, budget) =
        (Charges::default(), Budget::tokens(1_000_000).shared(store.clone(), "tenants"));
    let builder =
        |id| Agent::builder().id(id).name(id).provider(model.clone()).tool(charges.tool());
    let buyer = SubAgent::new(builder("buyer").build().unwrap(), "Buys.");
    let locate = FunctionTool::client("locate", "Finds the user.", json!({"type": "object"}));
    let sessions = SessionManager::new(store).resumable(true);
    let agent =
        builder("agent").tool(locate).tool(buyer).session_manager(sessions).build().unwrap();
    let (agent, budget) = (agent.for_owner("acme"), budget.account("acme"));
    (Scene { agent, model, budget, charges }, database)
}

/// Finishes the session's pending turn, and returns the items that were charged on the way.
async fn finish(id: &str, calls: usize, answer: impl FnOnce(PendingTurn) -> Resume) -> Vec<String> {
    let (scene, _database) = open().await;
    let session = scene.agent.resume_session(id).await.unwrap();
    let resume = answer(session.pending().await.unwrap().unwrap());
    let turn = session.resume_turn(resume).finish().await.unwrap();
    assert_eq!((turn.text.as_str(), turn.ledger.len()), ("Done.", calls));
    assert!(session.pending().await.unwrap().is_none());
    scene.charges.take()
}

#[tokio::test]
async fn a_deferred_call_after_a_queued_message_takes_its_result() {
    let charges = finish("deferred", 3, |pending| {
        assert_eq!(texts(&pending.messages), ["Hello.", "re: Hello.", "Deliver it here."]);
        let [call] = &pending.deferred[..] else { panic!("{pending:?}") };
        assert_eq!(call.tool_use.name, "locate");
        Resume::new().result(&call.id, Ok("Oslo".into()))
    });
    assert_eq!(charges.await, [""; 0]);
}

#[tokio::test]
async fn an_approval_runs_the_input_that_a_hook_changed() {
    let allow =
        |turn: PendingTurn| Resume::new().decide(turn.approval.unwrap().id, Decision::Allow);
    assert_eq!(finish("changed", 2, allow).await, ["oak desk"]);
}

#[tokio::test]
async fn a_suspended_sub_agent_goes_on_after_its_finished_call() {
    let charges = finish("nested", 4, |pending| {
        let question = pending.approval.unwrap();
        assert_eq!(question.agent_path.last().unwrap(), "buyer");
        Resume::new().decide(question.id, Decision::Allow)
    });
    assert_eq!(charges.await, ["lamp"]);
}

#[tokio::test]
async fn a_rewound_a_refused_and_a_cancelled_turn_keep_their_meaning() {
    let (scene, _database) = open().await;
    let session = scene.agent.resume_session("edited").await.unwrap();
    assert_eq!(json!(session.metadata().await.unwrap()), json!({"title": "Stories"}));
    assert_eq!(
        texts(&session.history().await.unwrap()),
        ["Hello.", "re: Hello.", "Pick a lock.", "No.", "Tell a story.", "Once"]
    );

    // A new detached turn writes to the record that holds the cancelled one's events.
    let mut follower = session.stream("Go on.").detach().await.unwrap().follow().unwrap();
    while follower.next().await.transpose().unwrap().is_some() {}
    let [request] = &scene.model.requests()[..] else { panic!("one request") };
    let sent = texts(&request.messages);
    assert_eq!(sent, ["Hello.", "re: Hello.", "Tell a story.", "Once", "Go on."]);
}

#[tokio::test]
async fn the_owner_keeps_its_sessions_and_its_spend() {
    let (scene, _database) = open().await;
    assert_eq!(scene.agent.list_sessions(None, 9).await.unwrap().len(), 4);
    assert_eq!(scene.agent.for_owner("other").list_sessions(None, 9).await.unwrap(), []);
    // Eight calls were answered, and the cancelled one was charged its reservation.
    assert_eq!(scene.budget.spent().await.unwrap(), (8 * CALL_TOKENS + 1_915) as f64);
}
