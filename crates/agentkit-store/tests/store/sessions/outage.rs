//! PostgreSQL crashes under a running turn.

use std::{
    sync::mpsc::Sender,
    time::{Duration, Instant},
};

use agentkit_mock::Reply;
use tokio::time::sleep;

use super::{
    worker::{Order, Worker, done},
    world::{World, charge, until},
};
use crate::{
    database::Database,
    postgres_server::{Server, connect},
};

struct Scene {
    worker: Worker,
    /// Answers the model call of the running turn, `held`, which follows a committed one, `first`.
    answer: Sender<Reply>,
    world: World,
    server: Server,
}

impl Scene {
    async fn new() -> Self {
        let server = Server::start();
        let mut world = World::new(Database::at(server.url()));
        let mut worker = Worker::start(&world.setup);
        assert_eq!(worker.turn("first").await, done("first"));
        worker.send(Order::Turn("held".into())).await;
        Self { worker, answer: world.held().await, world, server }
    }

    async fn until_a_backend_waits_for(&self, event: &str) {
        let waiting = format!("SELECT count(*) FROM pg_stat_activity WHERE wait_event = '{event}'");
        until(async || self.world.database.number(&waiting).await > 0).await;
    }

    /// The lease lasts an hour, so only the worker's retries in the background can end it here.
    async fn until_the_lease_is_given_back(&self) {
        let session = self.world.setup.session().await.unwrap();
        until(async || session.pending().await.unwrap().unwrap().leased_for.is_none()).await;
    }

    /// On a busy machine the server may be away for longer than the turn keeps asking.
    async fn commits_once_or_says_that_it_may_not_have(mut self, surely_committed: bool) {
        let outcome = self.worker.outcome().await;
        let prompts = self.world.prompts().await;
        assert!(outcome == done("held") || outcome["kind"] == "commit_unknown", "{outcome}");
        let may_be_absent = outcome != done("held") && !surely_committed;
        assert!(
            prompts == ["first", "held"] || (may_be_absent && prompts == ["first"]),
            "{prompts:?}"
        );
        assert_eq!(self.world.model.requests().len(), 2);
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_restart_between_two_writes_goes_unnoticed() {
    let mut scene = Scene::new().await;
    scene.server.crash();
    scene.server.start_again();
    scene.answer.send(charge(Reply::new(), "item")).unwrap();
    assert_eq!(scene.worker.outcome().await, done("held"));
    assert_eq!(scene.world.prompts().await, ["first", "held"]);
    assert_eq!(scene.world.effects(), ["item"]);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_journal_write_whose_connection_breaks_is_sent_again() {
    let mut scene = Scene::new().await;
    let blocker = connect(&scene.server.url()).await;
    blocker.batch_execute("BEGIN; LOCK TABLE agentkit_entries IN SHARE MODE").await.unwrap();
    scene.answer.send(charge(Reply::new(), "item")).unwrap();
    scene.until_a_backend_waits_for("relation").await;
    let end_it = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
                  WHERE application_name = 'agentkit'; ROLLBACK";
    blocker.batch_execute(end_it).await.unwrap();
    assert_eq!(scene.worker.outcome().await, done("held"));
    assert_eq!(
        (scene.world.effects(), scene.world.model.requests().len()),
        (vec!["item".into()], 3)
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_restart_while_a_reply_arrives_loses_nothing() {
    let mut scene = Scene::new().await;
    scene.server.crash();
    scene.answer.send(charge(Reply::new(), "item")).unwrap();
    let down = Instant::now();
    sleep(Duration::from_secs(1)).await;
    scene.server.start_again();
    let outage = down.elapsed();
    let outcome = scene.worker.outcome().await;
    if outcome == done("held") {
        assert_eq!(scene.world.prompts().await, ["first", "held"]);
        assert_eq!(scene.world.effects(), ["item"]);
    } else {
        // On a busy machine the server may be away for longer than the turn keeps trying.
        assert!(outcome["kind"] == "store" && outage.as_secs() >= 6, "{outcome} after {outage:?}");
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn an_outage_in_mid_turn_is_a_store_error_and_starts_no_tool() {
    let mut scene = Scene::new().await;
    scene.server.crash();
    scene.answer.send(charge(Reply::new(), "item")).unwrap();
    assert_eq!(scene.worker.outcome().await["kind"], "store");
    assert_eq!(scene.worker.turn("refused").await["kind"], "store");
    scene.server.start_again();
    assert_eq!(scene.world.prompts().await, ["first"]);
    assert_eq!((scene.world.effects().len(), scene.world.model.requests().len()), (0, 2));
    let pending = scene.world.setup.session().await.unwrap().pending().await.unwrap();
    assert_eq!(pending.unwrap().messages.get(0).unwrap().text(), "held");
    scene.until_the_lease_is_given_back().await;
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn an_outage_at_the_commit_is_commit_unknown() {
    let mut scene = Scene::new().await;
    scene.server.crash();
    scene.answer.send(Reply::new().text("done held")).unwrap();
    assert_eq!(scene.worker.outcome().await["kind"], "commit_unknown");
    scene.server.start_again();
    assert_eq!(scene.world.prompts().await, ["first"]);
    scene.until_the_lease_is_given_back().await;
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_commit_cut_off_before_it_was_durable_is_sent_again() {
    let scene = Scene::new().await;
    let blocker = connect(&scene.server.url()).await;
    blocker.batch_execute("BEGIN; LOCK TABLE agentkit_entries").await.unwrap();
    scene.answer.send(Reply::new().text("done held")).unwrap();
    scene.until_a_backend_waits_for("relation").await;
    scene.server.crash();
    scene.server.start_again();
    scene.commits_once_or_says_that_it_may_not_have(false).await;
}

#[tokio::test]
#[ignore = "needs a PostgreSQL installation"]
async fn a_commit_that_was_durable_but_not_acknowledged_is_found() {
    let scene = Scene::new().await;
    // A commit now reaches the disk, and then waits for a standby that never comes.
    scene.server.configure("synchronous_standby_names = 'absent'");
    scene.server.crash();
    scene.server.start_again();
    connect(&scene.server.url()).await.batch_execute("CHECKPOINT").await.unwrap();
    scene.answer.send(Reply::new().text("done held")).unwrap();
    scene.until_a_backend_waits_for("SyncRep").await;
    scene.server.configure("synchronous_standby_names = ''");
    scene.server.crash();
    scene.server.start_again();
    scene.commits_once_or_says_that_it_may_not_have(true).await;
}
