//! Questions asked in one process and answered in others.

use agentkit_core::{Decision, Value, json};

use super::{
    worker::{Order, Worker, done},
    world::World,
};
use crate::database::Database;

on_both!(is_decided_by_later_processes, is_taken_once_when_two_processes_give_it);

/// In a new process, which is killed as soon as it has answered.
async fn decide(world: &World, question: &Value, decision: Decision) -> Value {
    let id = question["ok"]["id"].as_str().unwrap_or_else(|| panic!("no question: {question}"));
    Worker::start(&world.setup).ask(Order::Resume(Some((id.into(), decision)))).await
}

async fn is_decided_by_later_processes(database: Database) {
    let mut world = World::new(database);
    world.setup.ask_approval = true;
    for resumable in [false, true] {
        (world.setup.resumable, world.setup.session) = (resumable, resumable.to_string());
        let (effects, requests) = (world.effects().len(), world.model.requests().len());

        let first = Worker::start(&world.setup).turn("buy").await;
        let arguments = first["ok"]["tool_use"]["arguments"].as_str().unwrap();
        assert_eq!(serde_json::from_str::<Value>(arguments).unwrap(), json!({"item": "buy/a"}));
        assert_eq!(Worker::start(&world.setup).turn("other").await["kind"], "turn_pending");
        assert_eq!((world.prompts().await.len(), world.effects().len()), (0, effects));

        let second = decide(&world, &first, Decision::Allow).await;
        assert_eq!(decide(&world, &first, Decision::Allow).await["kind"], "invalid_request");
        let third = decide(&world, &second, Decision::Deny("too dear".into())).await;
        let cheaper = Decision::AllowWith(json!({"item": "cheaper"}));
        assert_eq!(decide(&world, &third, cheaper).await, done("buy"));

        assert_eq!(world.effects()[effects..], ["buy/a", "cheaper"]);
        assert_eq!(world.prompts().await, ["buy"]);
        assert_eq!(world.model.requests().len() - requests, 3);
        assert!(world.model.last().results()[2].contains("too dear"));
    }
}

async fn is_taken_once_when_two_processes_give_it(database: Database) {
    let mut world = World::new(database);
    world.setup.ask_approval = true;
    let question = Worker::start(&world.setup).turn("buy").await;
    let allow = || decide(&world, &question, Decision::Allow);
    let mut kinds = <[_; 2]>::from(tokio::join!(allow(), allow())).map(|it| it["kind"].clone());
    kinds.sort_by_key(Value::is_null);
    assert_eq!(kinds, [json!("invalid_request"), Value::Null]);
    assert_eq!(world.effects(), ["buy/a"]);
}
