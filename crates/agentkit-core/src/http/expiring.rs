//! A credential that is fetched again before it expires.

use std::time::{Duration, SystemTime};

use tokio::{sync::Mutex, time::Instant};

use crate::data::{error::Error, error::Result};

/// How long before its expiry a credential is renewed, or half of its life if that is less.
const MARGIN: Duration = Duration::from_secs(300);
/// How long a credential that is still valid stays in use after its renewal has failed.
const RETRY_DELAY: Duration = Duration::from_secs(10);

/// Holds a credential, and lets one caller at a time renew it.
pub struct Expiring<T>(Mutex<State<T>>);

struct State<T> {
    held: Option<Held<T>>,
    /// The last failed fetch and when it ended. The callers that waited for it share its error.
    failed: Option<(Instant, Error)>,
}

/// The times are the wall clock's, which also runs while the machine sleeps.
struct Held<T> {
    value: T,
    renew_at: SystemTime,
    expires_at: SystemTime,
}

impl<T> Default for Expiring<T> {
    fn default() -> Self {
        Self(Mutex::new(State { held: None, failed: None }))
    }
}

impl<T: Clone> Expiring<T> {
    /// The credential. If it is due, `fetch` gives a new one with the time at which that expires.
    ///
    /// # Errors
    /// That of `fetch`, unless the old credential is still valid.
    pub async fn get<F>(&self, fetch: impl FnOnce() -> F) -> Result<T>
    where
        F: Future<Output = Result<(T, SystemTime)>>,
    {
        let asked = Instant::now();
        let mut state = self.0.lock().await;
        match &*state {
            State { held: Some(held), .. } if SystemTime::now() < held.renew_at => {
                return Ok(held.value.clone());
            }
            State { failed: Some((ended, error)), .. } if asked < *ended => {
                return Err(error.clone());
            }
            _ => {}
        }
        let fetched = fetch().await;
        let now = SystemTime::now();
        match (fetched, &mut state.held) {
            (Ok((value, expires_at)), _) => {
                let life = expires_at.duration_since(now).unwrap_or_default();
                let renew_at = expires_at - MARGIN.min(life / 2);
                let held = Held { value: value.clone(), renew_at, expires_at };
                *state = State { held: Some(held), failed: None };
                Ok(value)
            }
            (Err(error), Some(held)) if now < held.expires_at => {
                tracing::warn!(%error, "a credential could not be renewed, and is still valid");
                held.renew_at = held.expires_at.min(now + RETRY_DELAY);
                Ok(held.value.clone())
            }
            (Err(error), _) => {
                state.failed = Some((Instant::now(), error.clone()));
                Err(error)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use futures::future::join_all;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Asks 50 times at once. A fetch gives its own number, or fails if there is no `life`.
    async fn ask(cell: &Expiring<u32>, count: &AtomicU32, life: Option<Duration>) -> Option<u32> {
        let fetch = || async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let number = count.fetch_add(1, SeqCst) + 1;
            life.map(|life| (number, SystemTime::now() + life)).ok_or(Error::config("no token"))
        };
        let answers = join_all((0..50).map(|_| async { cell.get(fetch).await.ok() })).await;
        assert!(answers.iter().all(|answer| *answer == answers[0]), "{answers:?}");
        answers[0]
    }

    async fn let_pass(cell: &Expiring<u32>, time: Duration) {
        let mut state = cell.0.lock().await;
        let held = state.held.as_mut().unwrap();
        held.renew_at -= time;
        held.expires_at -= time;
    }

    #[tokio::test(start_paused = true)]
    async fn one_fetch_serves_all_callers_and_comes_before_the_expiry() {
        let (cell, count) = (Expiring::default(), AtomicU32::new(0));
        assert_eq!(ask(&cell, &count, Some(HOUR)).await, Some(1));
        let_pass(&cell, HOUR - 2 * MARGIN).await;
        assert_eq!(ask(&cell, &count, Some(HOUR)).await, Some(1));
        let_pass(&cell, MARGIN).await;
        assert_eq!(ask(&cell, &count, Some(MARGIN)).await, Some(2));
        assert_eq!(count.load(SeqCst), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_renewal_matters_only_after_the_expiry() {
        let (cell, count) = (Expiring::default(), AtomicU32::new(0));
        assert_eq!(ask(&cell, &count, Some(HOUR)).await, Some(1));
        let_pass(&cell, HOUR - MARGIN).await;
        assert_eq!(ask(&cell, &count, None).await, Some(1));
        let_pass(&cell, MARGIN).await;
        assert_eq!(ask(&cell, &count, None).await, None);
        assert_eq!(ask(&cell, &count, Some(HOUR)).await, Some(4));
    }
}
