//! The clock that a call's time limit runs on.

use std::{pin::pin, sync::Mutex, time::Duration};

use tokio::{sync::Notify, time::Instant, time::sleep};

use crate::util::{clock::LONGEST_WAIT, sync::lock};

/// Stands still while its call waits for something that is not the tool's doing: the turn's reader,
/// its store, or a sub-agent's approver. A sub-agent's calls share their caller's clock.
#[derive(Debug, Default)]
pub(crate) struct Clock {
    pauses: Mutex<Pauses>,
    on_resume: Notify,
}

#[derive(Debug, Default)]
struct Pauses {
    open: usize,
    /// When the first of the open pauses began.
    since: Option<Instant>,
    /// The length of those that have ended.
    total: Duration,
}

/// Stops a clock for as long as it lives.
pub(crate) struct Pause<'a>(&'a Clock);

impl Clock {
    pub(crate) fn pause(&self) -> Pause<'_> {
        let mut pauses = lock(&self.pauses);
        pauses.open += 1;
        pauses.since.get_or_insert_with(Instant::now);
        Pause(self)
    }

    /// Runs `work`, or returns `None` once `limit` has passed on this clock.
    pub(crate) async fn timeout<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let deadline = self.read().0 + limit.min(LONGEST_WAIT);
        let mut work = pin!(work);
        loop {
            let resumed = self.on_resume.notified();
            let (now, is_paused) = self.read();
            tokio::select! {
                biased;
                done = &mut work => return Some(done),
                () = resumed, if is_paused => {}
                () = sleep(deadline - now), if !is_paused => {}
            }
            if self.read().0 >= deadline {
                return None;
            }
        }
    }

    /// The clock's time, and whether it stands still.
    fn read(&self) -> (Instant, bool) {
        let pauses = lock(&self.pauses);
        (pauses.since.unwrap_or_else(Instant::now) - pauses.total, pauses.open > 0)
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        let mut pauses = lock(&self.0.pauses);
        pauses.open -= 1;
        if pauses.open == 0
            && let Some(since) = pauses.since.take()
        {
            pauses.total += since.elapsed();
            self.0.on_resume.notify_waiters();
        }
    }
}
