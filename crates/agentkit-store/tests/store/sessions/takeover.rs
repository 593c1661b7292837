//! An owner that freezes past its lease, and wakes when another process has taken over.

use std::time::Duration;

use agentkit_core::{
    ErrorKind, SessionStore,
    store::{Expect, Write},
};
use agentkit_mock::Reply;
use agentkit_store::{PostgresStore, SqliteStore};
use nix::sys::signal::Signal;
use tokio::time::sleep;

use super::{
    worker::{Order, Worker, done},
    world::{World, charge, until},
};
use crate::database::{Database, key};

on_both!(the_old_owner_runs_no_tool_and_commits_nothing, a_live_owner_keeps_its_lease);

async fn the_old_owner_runs_no_tool_and_commits_nothing(database: Database) {
    let mut world = World::new(database);
    world.setup.lease = Duration::from_millis(300);
    let late_replies = [charge(Reply::new(), "late"), Reply::new().text("late")];
    for (resumable, (number, late)) in [false, true]
        .into_iter()
        .flat_map(|resumable| late_replies.iter().enumerate().map(move |reply| (resumable, reply)))
    {
        (world.setup.resumable, world.setup.session) = (resumable, format!("{resumable} {number}"));
        let (mut old, mut new) = (Worker::start(&world.setup), Worker::start(&world.setup));
        assert_eq!(new.turn("first").await, done("first"));
        old.send(Order::Turn("held".into())).await;
        let old_answer = world.held().await;
        freeze(&old, &world).await;

        let session = world.setup.session().await.unwrap();
        until(async || session.discard_pending().await.is_ok()).await;
        new.send(Order::Turn("held by the new owner".into())).await;
        let new_answer = world.held().await;

        old_answer.send(late.clone()).unwrap();
        old.signal(Signal::SIGCONT);
        assert_eq!(old.outcome().await["kind"], "conflict");
        new_answer.send(Reply::new().text("done new")).unwrap();
        assert_eq!(new.outcome().await, done("new"));
        assert_eq!(old.turn("last").await, done("last"));
        assert_eq!(world.prompts().await, ["first", "held by the new owner", "last"]);
    }
    assert_eq!(world.effects(), [""; 0]);
}

/// Stops the worker between two renewals; in one, it would hold the database's own lock.
async fn freeze(worker: &Worker, world: &World) {
    let (database, wait) = (&world.database, Duration::from_secs(1));
    let is_unlocked = async || {
        let store: Box<dyn SessionStore> = match database.is_sqlite() {
            true => Box::new(SqliteStore::builder(database.file()).timeout(wait).open().await?),
            false => Box::new(PostgresStore::builder(&database.url).timeout(wait).open().await?),
        };
        store.write(&key(&world.setup.session), Write::new(Expect::Absent)).await
    };
    until(async || {
        worker.signal(Signal::SIGSTOP);
        sleep(Duration::from_millis(50)).await;
        let frozen = is_unlocked().await.unwrap_err().kind() == ErrorKind::Conflict;
        if !frozen {
            worker.signal(Signal::SIGCONT);
        }
        frozen
    })
    .await;
}

async fn a_live_owner_keeps_its_lease(database: Database) {
    let mut world = World::new(database);
    world.setup.lease = Duration::from_secs(15);
    let mut owner = Worker::start(&world.setup);
    owner.send(Order::Turn("held".into())).await;
    let answer = world.held().await;

    let session = world.setup.session().await.unwrap();
    let expiry = async || {
        let left = session.stream("mine").finish().await.unwrap_err().retry_after().unwrap();
        std::time::Instant::now() + left
    };
    let first = expiry().await;
    until(async || expiry().await > first + Duration::from_secs(4)).await;
    answer.send(Reply::new().text("done held")).unwrap();
    assert_eq!(owner.outcome().await, done("held"));
}
