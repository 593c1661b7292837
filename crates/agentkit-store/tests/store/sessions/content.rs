//! What users really store, and what they find when it is damaged.

use agentkit_core::{
    Agent, Block, ErrorKind, Message, QueryOptions, SessionManager,
    store::{Edit, Entry, Expect, Write},
    testing::{ScriptedProvider, ScriptedReply},
};

use super::{
    worker::{Worker, done},
    world::World,
};
use crate::database::{Database, fails, key};

on_both!(nul_and_odd_ids_reach_other_processes, a_20_mb_image_round_trips, damage_stops_a_turn);

async fn nul_and_odd_ids_reach_other_processes(database: Database) {
    let mut world = World::new(database);
    let mut ids =
        ["it's \"x\"; DROP TABLE agentkit_sessions; --", "../a/b\\c", "会話 🦀", "a\0b", "a"];
    for id in ids {
        world.setup.session = id.into();
        // The text passes through the prompt, a call, its result and the answer.
        let prompt = format!("buy \0 \\u0000 {id}");
        assert_eq!(Worker::start(&world.setup).turn(&prompt).await, done(&prompt));
        assert_eq!(Worker::start(&world.setup).turn("again").await, done("again"));
        assert_eq!(world.model.last().results()[1], format!("charged {prompt}/a"));
        assert_eq!(world.prompts().await, [&prompt, "again"]);
    }
    let listed = world.setup.agent().await.unwrap().list_sessions(None, 10).await.unwrap();
    ids.reverse();
    assert_eq!(Vec::from_iter(listed.iter().map(|row| &row.session_id)), ids);
}

async fn a_20_mb_image_round_trips(database: Database) {
    let mut image = vec![0; 20 << 20];
    fastrand::Rng::with_seed(1).fill(&mut image);
    let input = Message::user("What is this?").with(Block::image_data("image/png", image));
    let agent = Agent::builder().provider(ScriptedProvider::new([ScriptedReply::text("Noise.")]));
    let agent = agent.session_manager(SessionManager::new(database.open().await)).build().unwrap();
    let parent = agent.create_session(QueryOptions::new()).await.unwrap();
    parent.stream(input.clone()).finish().await.unwrap();
    let fork = parent.fork().await.unwrap();
    agent.delete_session(parent.id()).await.unwrap();
    assert!(**fork.history().await.unwrap().get(0).unwrap() == input);
}

async fn damage_stops_a_turn(database: Database) {
    let world = World::new(database);
    let store = world.database.open().await;
    assert_eq!(Worker::start(&world.setup).turn("first").await, done("first"));
    let export = world.setup.session().await.unwrap().export().await.unwrap();

    world
        .database
        .execute("UPDATE agentkit_entries SET data = substr(data, 2) WHERE position = 1")
        .await;
    let state = "SELECT CAST(sum(length(data)) + max(sequence) AS bigint) FROM agentkit_entries, agentkit_sessions";
    let before = world.database.number(state).await;
    let outcome = Worker::start(&world.setup).turn("second").await;
    assert_eq!(outcome["kind"], "store");
    assert!(outcome["message"].as_str().unwrap().contains("log entry 1 is damaged"), "{outcome}");
    assert_eq!((world.database.number(state).await, world.model.requests().len()), (before, 1));

    // An entry that was stored intact, but is not what its kind says.
    let agent = world.setup.agent().await.unwrap();
    agent.import_session(&export, Some("restored")).await.unwrap();
    let broken = Edit::Append(vec![Entry::new("turn", 1, true, b"{}".to_vec())]);
    store.write(&key("restored"), Write::new(Expect::Any).log(broken)).await.unwrap();
    fails(
        agent.resume_session("restored").await,
        ErrorKind::Store,
        "log entry 2 (`turn`) is damaged",
    );
}
