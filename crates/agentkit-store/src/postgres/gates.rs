//! The order of one store's calls to a session, and its writes in doubt.
//!
//! A write holds its session's gate until the server has answered, even if its caller has left. If no
//! answer comes, the gate keeps the write's token, and the next call settles it with the server. So
//! no read waits in the database, and a session that is stuck holds at most one connection.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use agentkit_core::store::SessionKey;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use super::failure::is_broken;
use crate::fault::{Outcome, lock};

/// No write is on its way for this long. `agentkit_settle` keeps its fences as long.
const LONGEST_DOUBT: Duration = Duration::from_secs(24 * 3600);
const FEWEST_TO_SWEEP: usize = 1024;

/// A transaction that was sent, and that may or may not commit.
#[derive(Clone, Copy)]
pub(super) struct Doubt {
    pub(super) token: i64,
    sent: Instant,
}

/// The right to write a session.
pub(super) type Pass = OwnedMutexGuard<Option<Doubt>>;

#[derive(Default)]
pub(super) struct Gates(Mutex<State>);

#[derive(Default)]
struct State {
    by_key: HashMap<SessionKey, Arc<AsyncMutex<Option<Doubt>>>>,
    /// The size at which unused gates are next removed.
    sweep_at: usize,
}

impl Gates {
    /// Waits for the calls to `key` that came earlier.
    pub(super) async fn enter(&self, key: &SessionKey) -> Pass {
        let gate = {
            let State { by_key, sweep_at } = &mut *lock(&self.0);
            if by_key.len() >= *sweep_at {
                by_key.retain(|_, gate| match Arc::get_mut(gate) {
                    Some(unused) => {
                        unused.get_mut().is_some_and(|it| it.sent.elapsed() < LONGEST_DOUBT)
                    }
                    None => true,
                });
                *sweep_at = FEWEST_TO_SWEEP.max(2 * by_key.len());
            }
            Arc::clone(by_key.entry(key.clone()).or_default())
        };
        gate.lock_owned().await
    }
}

/// Runs a transaction under a new token, which stays in `passes` unless its outcome is certain.
pub(super) async fn attempt<T, F: Future<Output = Outcome<T>>>(
    mut passes: Vec<&mut Pass>,
    transaction: impl FnOnce(i64) -> F,
) -> Outcome<T> {
    let token = RandomState::new().hash_one(()).cast_signed();
    let doubt = Doubt { token, sent: Instant::now() };
    passes.iter_mut().for_each(|pass| ***pass = Some(doubt));
    let outcome = transaction(token).await;
    if !outcome.as_ref().is_err_and(is_broken) {
        passes.iter_mut().for_each(|pass| ***pass = None);
    }
    outcome
}
