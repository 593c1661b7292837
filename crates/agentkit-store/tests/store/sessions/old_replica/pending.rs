//! An unfinished turn passes between the versions, unless it has an entry that the release lacks.

use std::time::Duration;

use agentkit_core::{
    AgentBuilder, Decision, Event, FunctionTool, QueryOptions, Resume, SessionManager, SubAgent,
    Value, hook, json,
    store::{Edit, Expect, Write},
};
use agentkit_mock::{Mock, Reply};

use super::{old, stored, turn};
use crate::{
    database::key,
    sessions::{
        seams::scene::{agent_on, next_answer},
        worker::{Order, Worker, done},
        world::World,
    },
};

with_old_replica!(
    either_version_answers_each_question,
    a_turn_that_the_release_died_in_resumes_here,
    the_release_repeats_nothing_of_a_provisional_journal,
    a_new_entry_is_unsupported_there_and_unharmed,
);

fn question_id(outcome: &Value) -> String {
    outcome["ok"]["id"].as_str().unwrap_or_else(|| panic!("no question: {outcome}")).into()
}

async fn allow_there(world: &World, question: &Value) -> Value {
    old(&world.setup, json!({"do": "allow", "id": question_id(question)})).await
}

async fn allow_here(world: &World, question: &Value) -> Value {
    let decision = (question_id(question), Decision::Allow);
    Worker::start(&world.setup).ask(Order::Resume(Some(decision))).await
}

/// The turn has a start and three questions, and each of the four runs here (h) or there (t).
async fn either_version_answers_each_question(mut world: World) {
    world.setup.ask_approval = true;
    for (resumable, places) in [false, true]
        .into_iter()
        .flat_map(|resumable| ["thhh", "ttth", "httt", "hhht", "htht"].map(|at| (resumable, at)))
    {
        let prompt = format!("buy {resumable} {places}");
        (world.setup.resumable, world.setup.session) = (resumable, prompt.clone());
        let effects = world.effects().len();
        let mut outcome = match places.starts_with('h') {
            true => Worker::start(&world.setup).turn(&prompt).await,
            false => old(&world.setup, turn(&prompt)).await,
        };
        for place in places.chars().skip(1) {
            outcome = match place {
                'h' => allow_here(&world, &outcome).await,
                _ => allow_there(&world, &outcome).await,
            };
        }
        assert_eq!(outcome, done(&prompt));
        assert_eq!(world.effects()[effects..], ["a", "b", "c"].map(|it| format!("{prompt}/{it}")));
        assert_eq!(world.prompts().await, [prompt]);
        let turns = world.setup.session().await.unwrap().turns().await.unwrap();
        assert_eq!(turns[0].ledger.len(), 3, "{places}: each model call is charged once");
    }
}

async fn a_turn_that_the_release_died_in_resumes_here(mut world: World) {
    world.setup.lease = Duration::from_millis(150);
    let mut doomed = json!(world.setup);
    doomed["dies_in"] = json!("buy/b");
    assert_eq!(old(doomed, turn("buy")).await, json!({"died_in": "buy/b"}));

    assert_eq!(Worker::start(&world.setup).ask(Order::Resume(None)).await, done("buy"));
    assert_eq!(world.effects(), ["buy/a", "buy/b", "buy/c"]);
    assert!(world.model.last().results()[2].contains("outcome is unknown"));
    assert_eq!(world.prompts().await, ["buy"]);
}

/// The release does not know that such a journal is void, and takes it for a pending turn.
async fn the_release_repeats_nothing_of_a_provisional_journal(mut world: World) {
    (world.setup.resumable, world.setup.ask_approval) = (false, true);
    world.setup.lease = Duration::from_millis(150);
    let question = Worker::start(&world.setup).turn("buy").await;
    let session = world.setup.session().await.unwrap();
    let mut stream =
        session.resume_turn(Resume::new().decide(question_id(&question), Decision::Allow));
    while !matches!(stream.next().await.unwrap().unwrap(), Event::ToolResult { .. }) {}
    // A copy of the session is what a process that died at this moment would leave.
    let left = stored(&world).await;
    let copy = Write::new(Expect::Absent).log(Edit::Append(left.log));
    let store = world.database.open().await;
    store.write(&key("left"), copy.journal(Edit::Append(left.journal))).await.unwrap();
    drop(stream);
    world.setup.session = "left".into();
    assert!(world.setup.session().await.unwrap().pending().await.unwrap().is_none());

    let second = old(&world.setup, json!({"do": "resume"})).await;
    let third = allow_here(&world, &second).await;
    assert_eq!(allow_there(&world, &third).await, done("buy"));
    assert_eq!(world.effects(), ["buy/a", "buy/b", "buy/c"]);
    assert!(world.model.last().results()[1].contains("outcome is unknown"));
    world.model.assert_valid();
}

/// Agents whose tool `work` suspends the turn, each with the one new entry that the release names.
fn cases(url: &str) -> [(&'static str, AgentBuilder); 4] {
    let schema = || json!({"type": "object"});
    let asking = |agent: AgentBuilder| {
        let work = FunctionTool::raw("work", "Works.", schema(), |_, _| async { Ok("worked") });
        agent.tool(work).approver(|_| async { Decision::Suspend })
    };
    let note = hook::before_model(|mut step, _| async {
        step.add_message("A note.");
        Ok(step)
    });
    let change = hook::before_tool(|_| async { Ok(Decision::AllowWith(json!({"changed": true}))) });
    let child = asking(agent_on(url)).name("work").build().unwrap();
    [
        ("`input`, version 1", asking(agent_on(url).hook(note))),
        ("`approval_request`, version 2", asking(agent_on(url).hook(change))),
        ("`tool_deferred`", agent_on(url).tool(FunctionTool::client("work", "Works.", schema()))),
        ("`tool_deferred`", agent_on(url).tool(SubAgent::new(child, "Works."))),
    ]
}

async fn a_new_entry_is_unsupported_there_and_unharmed(mut world: World) {
    let model = Mock::answer(|request| match request.results().len() {
        0 => Reply::new().call("work", json!({"prompt": "Work."})),
        _ => Reply::new().text("done"),
    });
    for resumable in [false, true] {
        for (number, (entry, agent)) in cases(&model.url()).into_iter().enumerate() {
            world.setup.session = format!("{resumable} {number}");
            assert_eq!(old(&world.setup, turn("first")).await, done("first"));
            let sessions = SessionManager::new(world.database.open().await).resumable(resumable);
            let agent = agent.id("agent").session_manager(sessions).build().unwrap();
            let session =
                agent.open_session(&world.setup.session, QueryOptions::new()).await.unwrap();
            session.stream("second").finish().await.unwrap();

            let before = stored(&world).await;
            for order in ["pending", "resume", "keep"] {
                let error = old(&world.setup, json!({"do": order})).await;
                assert_eq!(error["kind"], "unsupported", "{entry}, {order}: {error}");
                assert!(error["message"].as_str().unwrap().contains(entry), "{entry}: {error}");
            }
            assert_eq!(old(&world.setup, turn("other")).await["kind"], "turn_pending");
            let history = old(&world.setup, json!({"do": "history"})).await;
            assert_eq!(history, json!({"ok": session.history().await.unwrap()}));
            let after = stored(&world).await;
            assert_eq!((after.revision, after.journal), (before.revision, before.journal));

            let answer = next_answer(&session.pending().await.unwrap().unwrap());
            assert_eq!(session.resume_turn(answer).finish().await.unwrap().text, "done");
            assert_eq!(old(&world.setup, turn("third")).await, done("third"));
            assert_eq!(world.prompts().await, ["first", "second", "third"]);
        }
    }
    model.assert_valid();
}
