//! SQLite with no room, or no permission, to write.

use std::{env, fs, os::unix::fs::PermissionsExt, path::Path, time::Duration};

use agentkit_core::{Value, json};
use agentkit_mock::Reply;
use tokio::process::Command;

use super::{
    worker::{Order, Worker, done},
    world::{World, charge, until},
};
use crate::database::Database;

fn is_store_error(outcome: &Value, words: &str) -> bool {
    let message = outcome["message"].as_str().unwrap_or_default();
    let by_kind = outcome["kind"] == "store" || outcome["kind"] == "commit_unknown";
    by_kind && message.contains("sessions.db") && message.contains(words)
}

/// Large writes fail from `block` to `unblock`: at the start of a turn, in its middle and at its commit.
async fn nothing_is_lost(
    mut world: World,
    worker: &mut Worker,
    [block, unblock]: [impl Fn() -> Order; 2],
    words: &str,
) {
    let large = "x".repeat(300_000);
    let ok = json!({"ok": null});
    assert_eq!(worker.turn("first").await, done("first"));
    for late in [charge(Reply::new().text(&large), "item"), Reply::new().text(&large)] {
        assert_eq!(worker.ask(block()).await, ok);
        let outcome = worker.turn(&large).await;
        assert!(is_store_error(&outcome, words), "{outcome}");
        assert_eq!(worker.ask(Order::Prompts).await["ok"][0], "first");

        worker.send(Order::Turn("held".into())).await;
        world.held().await.send(late).unwrap();
        let outcome = worker.outcome().await;
        assert!(is_store_error(&outcome, words), "{outcome}");

        assert_eq!(worker.ask(unblock()).await, ok);
        worker.send(Order::Resume(None)).await;
        world.held().await.send(Reply::new().text("done held")).unwrap();
        assert_eq!(worker.outcome().await, done("held"));
    }
    assert_eq!(worker.ask(Order::Prompts).await, json!({"ok": ["first", "held", "held"]}));
    assert_eq!(world.effects(), [""; 0]);
    world.model.assert_valid();
}

#[tokio::test]
async fn a_file_that_may_not_grow_loses_nothing() {
    let mut world = World::new(Database::sqlite());
    world.setup.lease = Duration::from_secs(5);
    let mut worker = Worker::start(&world.setup);
    let wal = world.database.folder.path().join("sessions.db-wal");
    let order = |limited: bool| {
        let wal = wal.clone();
        move || Order::LimitFileSize(limited.then(|| fs::metadata(&wal).unwrap().len() + 150_000))
    };
    nothing_is_lost(world, &mut worker, [order(true), order(false)], "disk I/O error").await;
}

#[tokio::test]
#[ignore = "needs unshare"]
async fn a_full_disk_loses_nothing() {
    let mut world = World::new(Database::sqlite());
    world.setup.lease = Duration::from_secs(5);
    let disk = world.database.folder.path().join("disk");
    fs::create_dir(&disk).unwrap();
    world.setup.store = format!("sqlite:{}/sessions.db", disk.display());
    // A small disk that only this command sees.
    let on_disk = |program: &Path| {
        let mut command = Command::new("unshare");
        command.args(["-rm", "sh", "-c", r#"mount -t tmpfs -o size=4m disk "$0" && exec "$@""#]);
        command.arg(&disk).arg(program);
        command
    };
    let probe = on_disk(Path::new("true")).output().await;
    assert!(probe.as_ref().is_ok_and(|output| output.status.success()), "unshare -rm: {probe:?}");
    let mut worker = Worker::through(on_disk(&env::current_exe().unwrap()), &world.setup);
    let order = |make: fn(_) -> Order| {
        let filler = disk.join("filler");
        move || make(filler.clone())
    };
    nothing_is_lost(world, &mut worker, [order(Order::Fill), order(Order::Remove)], "is full")
        .await;
}

#[tokio::test]
async fn a_read_only_file_is_a_store_error_before_any_model_call() {
    let mut world = World::new(Database::sqlite());
    let (folder, file) = (world.database.folder.path(), world.database.file());
    world.setup.session().await.unwrap().stream("first").finish().await.unwrap();
    until(async || !folder.join("sessions.db-wal").exists()).await;
    let before = fs::read(&file).unwrap();
    let permit =
        |path: &Path, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();

    // Permissions do not bind root.
    world.setup.drop_root = true;
    permit(&file, 0o444);
    for mode in [0o555, 0o777] {
        permit(folder, mode);
        let outcome = Worker::start(&world.setup).turn("second").await;
        assert!(is_store_error(&outcome, "readonly"), "{outcome}");
    }
    assert!(fs::read(&file).unwrap() == before);
    assert_eq!(world.model.requests().len(), 1);
    assert_eq!(world.prompts().await, ["first"]);
}
