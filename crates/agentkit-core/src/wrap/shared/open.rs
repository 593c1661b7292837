//! The shares that a process has open, and the task that looks after each until it is idle.

use std::{collections::HashMap, sync::Arc, sync::Mutex, time::Duration};

use tokio::{task::JoinHandle, time::Instant, time::sleep, time::timeout};

use super::share::{IDLE, Share, Terms};
use crate::storage::SessionKey;
use crate::util::sync::lock;

/// The delay between a settlement and its upkeep, in which the next call can reuse what came back.
const UPKEEP_DELAY: Duration = Duration::from_millis(100);
/// How long an idle share keeps trying to reach the store before its rest is forfeited.
const GIVE_UP: Duration = Duration::from_secs(3600);

pub(super) struct OpenShares {
    pub(super) terms: Arc<Terms>,
    shares: Mutex<HashMap<SessionKey, OpenShare>>,
}

struct OpenShare {
    share: Arc<Share>,
    keeper: JoinHandle<()>,
}

impl OpenShares {
    pub(super) fn new(terms: Terms) -> Self {
        Self { terms: Arc::new(terms), shares: Mutex::default() }
    }

    pub(super) fn open(self: &Arc<Self>, key: &SessionKey) -> Arc<Share> {
        let mut shares = lock(&self.shares);
        let share = match shares.get(key) {
            Some(open) if !open.keeper.is_finished() => return open.share.clone(),
            // The runtime that ran its task has ended.
            Some(open) => open.share.clone(),
            None => Arc::new(Share::new(self.terms.clone(), key.clone())),
        };
        let keeper = tokio::spawn(self.clone().keep(share.clone()));
        shares.insert(key.clone(), OpenShare { share: share.clone(), keeper });
        share
    }

    /// The open share, or an empty one that serves for reading.
    pub(super) fn peek(&self, key: SessionKey) -> Arc<Share> {
        let open = lock(&self.shares).get(&key).map(|open| open.share.clone());
        open.unwrap_or_else(|| Arc::new(Share::new(self.terms.clone(), key)))
    }

    pub(super) fn all(&self) -> Vec<Arc<Share>> {
        lock(&self.shares).values().map(|open| open.share.clone()).collect()
    }

    async fn keep(self: Arc<Self>, share: Arc<Share>) {
        let mut last_used = Instant::now();
        // The first call may have settled before this task started.
        let mut has_settled = true;
        loop {
            if has_settled {
                sleep(UPKEEP_DELAY).await;
            }
            let settled = share.account.on_settle.notified();
            let is_idle = !has_settled && !is_in_use(&share);
            if !is_idle {
                last_used = Instant::now();
            }
            let spent = share.account.balance().spent;
            let outcome = if is_idle { share.give_back().await } else { share.keep_up().await };
            if let Err(error) = &outcome {
                tracing::warn!(%error, "a shared budget could not report to its store");
            }
            // A call may have come and gone during the write.
            let is_settled = || {
                let balance = share.account.balance();
                outcome.is_ok() && balance.spent == spent && balance.spare() == 0
            };
            if is_idle && self.close_if(&share, || is_settled() || last_used.elapsed() > GIVE_UP) {
                return;
            }
            has_settled = timeout(IDLE, settled).await.is_ok();
        }
    }

    /// Forgets a share that is not in use. No call can open it while `is_done` is asked.
    fn close_if(&self, share: &Arc<Share>, is_done: impl Fn() -> bool) -> bool {
        let mut shares = lock(&self.shares);
        !is_in_use(share) && is_done() && shares.remove(&share.key).is_some()
    }
}

/// Whether a call waits for the share, or holds a reservation. The list and the task own the share
/// too, and the share owns the account.
fn is_in_use(share: &Arc<Share>) -> bool {
    Arc::strong_count(share) > 2 || Arc::strong_count(&share.account) > 1
}
