//! Eight invariants, checked on random sessions that move between the three protocols:
//!
//! 1. After any turn, with a context policy on and any pending turn set aside, a plain prompt
//!    completes.
//! 2. A turn that is reported as completed has the whole answer that the server sent, or a stop
//!    reason that says why not, and no side effect ran twice.
//! 3. A message that a turn accepted is stored once or handed back, and never both.
//! 4. A fork or a rewind has the history that the session had after that turn.
//! 5. With default settings, each request shows every side effect that has run. The model asks again
//!    for any that it does not see, which would break the second invariant.
//! 6. One turn takes each message and timer that the inbox accepted, unless that turn was discarded.
//! 7. A recall gives the result that its note stood for, and no request has a text that was redacted.
//! 8. An idempotent call keeps its key when it is made again, and shares it with no other call.
//!
//! `AGENTKIT_SESSIONS` sets how many sessions run, and `AGENTKIT_SEED` the seed of the first. To add
//! a kind of trouble, add a row to [`troubles::TROUBLES`].

mod agent;
mod forgetful;
mod inbox;
mod reader;
mod recall;
mod server;
mod troubles;
mod world;

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use futures::{StreamExt, stream};

use self::troubles::{Scene, TROUBLES};
use self::world::World;

const DEFAULT_SESSIONS: u64 = 48;
const ROUNDS: usize = 6;
/// Sessions run side by side, since much of their time is spent waiting for a store to come back.
const SESSIONS_AT_ONCE: usize = 12;

async fn random_session(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut world = World::new(seed, random.fork()).await;
    for _ in 0..ROUNDS {
        let mut scene = Scene::new(random.fork());
        for _ in 0..random.usize(1..=4) {
            let (name, add) = random.choice(TROUBLES).unwrap();
            world.note(name);
            add(&mut scene);
        }
        world.play(scene).await;
        world.expect_a_plain_prompt_to_complete().await;
        world.answer_the_inbox(random.u8(..4) == 0).await;
        match random.u8(..8) {
            0 | 1 => world.go_back().await,
            2 => world.redact().await,
            3 => world.compact().await,
            _ => continue,
        }
        world.expect_a_plain_prompt_to_complete().await;
        world.answer_the_inbox(false).await;
    }
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect(name))
}

#[tokio::test]
async fn no_session_gets_stuck_and_no_failure_passes_as_an_answer() {
    let first = variable("AGENTKIT_SEED").unwrap_or(0);
    let seeds = first..first + variable("AGENTKIT_SESSIONS").unwrap_or(DEFAULT_SESSIONS);
    let failed: Vec<u64> = stream::iter(seeds)
        .map(|seed| async move { tokio::spawn(random_session(seed)).await.err().map(|_| seed) })
        .buffer_unordered(SESSIONS_AT_ONCE)
        .filter_map(std::future::ready)
        .take(10)
        .collect()
        .await;
    assert!(
        failed.is_empty(),
        "run AGENTKIT_SESSIONS=1 with one of these as AGENTKIT_SEED: {failed:?}"
    );
    let is_chosen =
        ["AGENTKIT_SEED", "AGENTKIT_SESSIONS"].into_iter().any(|name| variable(name).is_some());
    assert!(is_chosen || recall::CHECKED.load(Relaxed) > 0, "no session recalled a result");
}
