//! The detached turns that run in this process under one manager.

use std::{collections::HashMap, sync::Arc, sync::Mutex, sync::Weak, time::Duration};

use tokio::{sync::Notify, sync::watch, time::Instant, time::timeout};

use super::{entries::ControlAction, feed::Feed, follower::Mirror};
use crate::data::{error::Error, error::ErrorKind, error::Result};
use crate::storage::SessionKey;
use crate::util::{clock::LONGEST_WAIT, sync::lock};

/// How long a drain waits for cancelled turns to give back their leases and store their last events.
const WIND_DOWN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct DetachedTurns {
    state: Mutex<State>,
    on_leave: Notify,
    /// Tells this process's workers to look for work, or to stop.
    wake: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    latest: HashMap<SessionKey, Arc<Feed>>,
    /// The followed runs of other processes, by their ids.
    mirrors: HashMap<String, Weak<Mirror>>,
    /// The latest run that this process has announced in an `events` record, and when it last trimmed that.
    announced: HashMap<SessionKey, (String, Instant)>,
    /// The turns that are beginning, running or storing their last events.
    active: usize,
    phase: Phase,
    has_worker: bool,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Phase {
    #[default]
    Open,
    Draining,
    Parking,
    Cancelling,
}

impl Phase {
    fn apply(self, feed: &Feed) {
        if self >= Self::Parking {
            feed.ask(ControlAction::Park);
        }
        if self == Self::Cancelling {
            feed.abandon();
        }
    }
}

/// Counts a turn as active until it is dropped.
pub(crate) struct Admission {
    turns: Arc<DetachedTurns>,
    listed: Option<(SessionKey, Arc<Feed>)>,
}

impl DetachedTurns {
    pub(crate) fn admit(self: &Arc<Self>) -> Result<Admission> {
        let mut state = lock(&self.state);
        if state.phase != Phase::Open {
            return Err(Error::new(
                ErrorKind::Overloaded,
                "this process is shutting down and starts no more turns; try another",
            ));
        }
        state.active += 1;
        Ok(Admission { turns: self.clone(), listed: None })
    }

    pub(crate) fn find(&self, key: &SessionKey) -> Option<Arc<Feed>> {
        lock(&self.state).latest.get(key).cloned()
    }

    /// The mirror that this process has of a run, or else a new one.
    pub(super) fn mirror(&self, run: String, start: impl FnOnce() -> Mirror) -> Arc<Mirror> {
        let mirrors = &mut lock(&self.state).mirrors;
        let known = mirrors.get(&run).and_then(Weak::upgrade);
        known.filter(|mirror| !mirror.feed.ended.is_cancelled()).unwrap_or_else(|| {
            if mirrors.len() == mirrors.capacity() {
                mirrors.retain(|_, mirror| mirror.strong_count() > 0);
            }
            let mirror = Arc::new(start());
            mirrors.insert(run, Arc::downgrade(&mirror));
            mirror
        })
    }

    pub(super) fn trimmed_at(&self, record: &SessionKey) -> Option<Instant> {
        lock(&self.state).announced.get(record).map(|(_, at)| *at)
    }

    pub(super) fn announce(&self, record: &SessionKey, run: &str, trimmed_at: Instant) {
        lock(&self.state).announced.insert(record.clone(), (run.to_owned(), trimmed_at));
    }

    /// Forgets a run that is over, and returns false if this process has announced a later one.
    pub(super) fn retire(&self, record: &SessionKey, run: &str) -> bool {
        let announced = &mut lock(&self.state).announced;
        let is_latest = announced.get(record).is_none_or(|(latest, _)| latest == run);
        if is_latest {
            announced.remove(record);
        }
        is_latest
    }

    /// Makes the turn of a deleted session unreachable, so that a new one of that id cannot follow it.
    pub(crate) fn forget(&self, key: &SessionKey) {
        lock(&self.state).latest.remove(key).inspect(|feed| feed.abandon());
    }

    /// Makes a turn that has ended unreachable, since a rewind has dropped it.
    pub(crate) fn forget_ended(&self, key: &SessionKey) {
        let latest = &mut lock(&self.state).latest;
        if latest.get(key).is_some_and(|feed| feed.ended.is_cancelled()) {
            latest.remove(key);
        }
    }

    /// Notes that a worker runs here, and returns what wakes it.
    pub(crate) fn add_worker(&self) -> watch::Receiver<()> {
        lock(&self.state).has_worker = true;
        self.wake.subscribe()
    }

    pub(crate) fn has_worker(&self) -> bool {
        lock(&self.state).has_worker
    }

    pub(crate) fn wake_workers(&self) {
        self.wake.send_replace(());
    }

    pub(crate) fn is_draining(&self) -> bool {
        lock(&self.state).phase != Phase::Open
    }

    pub(crate) async fn drain(&self, grace: Duration) {
        let grace = grace.min(LONGEST_WAIT);
        // Without a worker nothing resumes a parked turn, so it gets a chance to finish.
        let before_parking = if self.has_worker() { Duration::ZERO } else { grace / 2 };
        for (phase, wait) in [
            (Phase::Draining, before_parking),
            (Phase::Parking, grace - before_parking),
            (Phase::Cancelling, WIND_DOWN),
        ] {
            {
                let mut state = lock(&self.state);
                state.phase = phase;
                state.latest.values().for_each(|feed| phase.apply(feed));
            }
            self.wake_workers();
            if !wait.is_zero() && timeout(wait, self.idle()).await.is_ok() {
                return;
            }
        }
    }

    async fn idle(&self) {
        loop {
            let left = self.on_leave.notified();
            if lock(&self.state).active == 0 {
                return;
            }
            left.await;
        }
    }
}

impl Admission {
    pub(crate) fn list(&mut self, key: &SessionKey, feed: &Arc<Feed>) {
        let mut state = lock(&self.turns.state);
        state.phase.apply(feed);
        state.latest.insert(key.clone(), feed.clone());
        self.listed = Some((key.clone(), feed.clone()));
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let mut state = lock(&self.turns.state);
        state.active -= 1;
        if let Some((key, feed)) = &self.listed
            && state.latest.get(key).is_some_and(|latest| Arc::ptr_eq(latest, feed))
        {
            state.latest.remove(key);
        }
        self.turns.on_leave.notify_waiters();
    }
}
