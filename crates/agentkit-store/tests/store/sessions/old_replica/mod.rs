//! A store that today's code shares with a replica of release 0.1.0, built from that commit.
//!
//! A new stored feature gets a step in `committed.rs`, and a case in `pending.rs` if it reaches the
//! journal. `fixtures/0.1.0/replica.rs` has the orders that the old replica takes.

/// Makes a test on each database from each `async fn(World)`.
macro_rules! with_old_replica {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use crate::{database::Database, sessions::world::World};

            #[tokio::test]
            #[ignore = "needs the git history"]
            async fn sqlite() {
                super::$name(World::new(Database::sqlite())).await;
            }

            #[tokio::test]
            #[ignore = "needs the git history and PostgreSQL"]
            async fn postgres() {
                super::$name(World::new(Database::postgres().await)).await;
            }
        }
    )+};
}

mod build;
mod committed;
mod pending;

use agentkit_core::{Value, json, store::Snapshot};
use serde::Serialize;
use tokio::{process::Command, time::timeout};

use super::world::{PATIENCE, World};
use crate::database::key;

/// Gives one order to a new process of the release. The outcome is `{"ok":...}` or an error.
async fn old(setup: impl Serialize, order: Value) -> Value {
    let mut command = Command::new(&*build::PROGRAM);
    command.args([json!(setup).to_string(), order.to_string()]).kill_on_drop(true);
    let output = timeout(PATIENCE, command.output()).await.unwrap().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn turn(prompt: &str) -> Value {
    json!({"do": "turn", "prompt": prompt})
}

/// The world's session as its store has it.
async fn stored(world: &World) -> Snapshot {
    world.database.open().await.read(&key(&world.setup.session), None).await.unwrap()
}
