//! A call that has begun frees its lock and its connection without its caller's polls.

use std::thread;

use agentkit_core::{
    Agent, QueryOptions, SessionManager,
    testing::{ScriptedProvider, ScriptedReply},
};
use futures::{FutureExt, StreamExt, future::join_all, stream};
use tokio::runtime::{Builder, Runtime};

use crate::database::{Database, append, key, notes};

on_both!(
    calls_that_are_left_unpolled_hold_up_no_other,
    the_body_of_a_loop_over_buffered_turns_can_use_the_store,
    a_second_runtime_is_served_while_the_first_is_idle_or_gone,
);

async fn calls_that_are_left_unpolled_hold_up_no_other(database: Database) {
    let (store, key) = (database.open().await, key("s"));
    store.write(&key, append(&["x"])).await.unwrap();
    // More of each than the pool has connections.
    let writes = (0..30).map(|_| store.write(&key, append(&["x"])).map(|it| it.map(drop)).boxed());
    let reads = (0..30).map(|_| store.read(&key, None).map(|it| it.map(drop)).boxed());
    let mut parked: Vec<_> = writes.chain(reads).collect();
    parked.retain_mut(|call| call.now_or_never().map(Result::unwrap).is_none());

    store.write(&key, append(&["x"])).await.unwrap();
    store.read(&key, None).await.unwrap();
    join_all(parked).await.into_iter().for_each(Result::unwrap);
    assert_eq!(store.read(&key, None).await.unwrap().log, notes(&["x"; 32]));
}

async fn the_body_of_a_loop_over_buffered_turns_can_use_the_store(database: Database) {
    let provider = ScriptedProvider::from_fn(|_| ScriptedReply::text("Hello."));
    let sessions = SessionManager::new(database.open().await);
    let agent = &Agent::builder().provider(provider).session_manager(sessions).build().unwrap();
    let turn = |_| async move {
        let session = agent.create_session(QueryOptions::new()).await.unwrap();
        session.stream("Hi.").finish().await.unwrap();
        session
    };
    let mut turns = stream::iter(0..48).map(turn).buffer_unordered(16);
    while let Some(session) = turns.next().await {
        agent.list_sessions(None, 1).await.unwrap();
        session.set_options(QueryOptions::new().max_tokens(9)).await.unwrap();
    }
    assert_eq!(agent.list_sessions(None, 100).await.unwrap().len(), 48);
}

async fn a_second_runtime_is_served_while_the_first_is_idle_or_gone(database: Database) {
    let runtime = || -> Runtime { Builder::new_current_thread().enable_all().build().unwrap() };
    let scenario = move || {
        let (first, second, key) = (runtime(), runtime(), key("s"));
        let store = first.block_on(database.open());
        let mut begun = store.write(&key, append(&["x"]));
        let early = first.block_on(async { begun.as_mut().now_or_never() });
        second.block_on(store.write(&key, append(&["x"]))).unwrap();
        early.unwrap_or_else(|| first.block_on(begun)).unwrap();
        drop(first);
        assert_eq!(second.block_on(store.read(&key, None)).unwrap().log, notes(&["x"; 2]));
    };
    thread::spawn(scenario).join().unwrap();
}
