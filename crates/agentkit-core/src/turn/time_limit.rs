//! A tool call's time limit, which stands still while a turn inside the call waits for an approver.
//!
//! That wait has `hook_timeout` for its limit. The inner turn finds the calls around it through a
//! task-local value, since they poll it on their own task.

use std::{future::poll_fn, pin::pin, sync::Arc, sync::Mutex, task::Poll, time::Duration};

use tokio::time::Instant;

use crate::tool::scope::Scope;
use crate::util::sync::lock;

tokio::task_local! {
    static CURRENT: Arc<Clock>;
}

struct Clock {
    /// The clock of the call that runs this call's turn.
    outer: Option<Arc<Clock>>,
    pauses: Mutex<Pauses>,
}

#[derive(Default)]
struct Pauses {
    /// How many waits are going on, and when the first of them began.
    open: usize,
    since: Option<Instant>,
    /// The time of the pauses that have ended, and that the limit has not been extended by yet.
    owed: Duration,
}

/// Runs a call, or returns `None` once it has used up `limit`.
pub(super) async fn run<T>(
    scope: &Scope,
    limit: Duration,
    call: impl Future<Output = T>,
) -> Option<T> {
    let clock = Arc::new(Clock { outer: current(), pauses: Mutex::default() });
    let mut call = pin!(CURRENT.scope(clock.clone(), call));
    let mut left = limit;
    loop {
        if let Some(done) = scope.timeout(left, &mut call).await {
            return Some(done);
        }
        let expired_at = Instant::now();
        // A pause ends only while the call is polled, so this needs no waker of its own.
        let during_pause = poll_fn(|cx| match call.as_mut().poll(cx) {
            Poll::Pending if lock(&clock.pauses).open == 0 => Poll::Ready(None),
            polled => polled.map(Some),
        });
        if let Some(done) = during_pause.await {
            return Some(done);
        }
        left = std::mem::take(&mut lock(&clock.pauses).owed).checked_sub(expired_at.elapsed())?;
        if left.is_zero() {
            return None;
        }
    }
}

/// Awaits `wait` with the clocks of all the calls around this turn stopped.
pub(super) async fn uncounted<T>(wait: impl Future<Output = T>) -> T {
    let clocks = std::iter::successors(current(), |clock| clock.outer.clone());
    let _pauses: Vec<Pause> = clocks.map(Pause::begin).collect();
    wait.await
}

fn current() -> Option<Arc<Clock>> {
    CURRENT.try_with(Arc::clone).ok()
}

struct Pause(Arc<Clock>);

impl Pause {
    fn begin(clock: Arc<Clock>) -> Self {
        {
            let mut pauses = lock(&clock.pauses);
            pauses.open += 1;
            pauses.since.get_or_insert_with(Instant::now);
        }
        Self(clock)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        let mut pauses = lock(&self.0.pauses);
        pauses.open -= 1;
        if pauses.open == 0
            && let Some(since) = pauses.since.take()
        {
            pauses.owed += since.elapsed();
        }
    }
}
