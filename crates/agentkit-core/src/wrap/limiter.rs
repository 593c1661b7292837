//! Shared limits on concurrency, requests and tokens.

use std::{collections::VecDeque, sync::Arc, sync::Mutex, time::Duration};

use tokio::{sync::Notify, sync::OwnedSemaphorePermit, sync::Semaphore, time::Instant};

use super::gate::{Gate, Gated, wait_in_task};
use crate::data::{billing::Attempt, error::Error, error::ErrorKind, error::Result, usage::Usage};
use crate::provider::{Provider, ProviderInfo, Request};
use crate::util::sync::lock;

const MINUTE: Duration = Duration::from_secs(60);
/// The pause after a 429 that names no delay.
const DEFAULT_PAUSE: Duration = Duration::from_secs(1);
/// The longest pause after a 429, so that one `Retry-After` cannot stop every call for hours.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// The tokens that a reply counts as until its usage is known, if `max_tokens` is not set.
const DEFAULT_REPLY_TOKENS: u32 = 1024;

/// Limits shared by all providers that it [wraps](Self::wrap) and all clones. Set them first.
///
/// Each attempt, a retry too, waits its turn in order of arrival. When one gets a 429, all wait
/// for its `Retry-After`: a second if it has none, and at most 2 minutes.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, Limiter};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> agentkit_core::Result<()> {
/// let model = ScriptedProvider::from_fn(|_| ScriptedReply::text("Hello"));
/// let limiter = Limiter::new().concurrency(2).requests_per_minute(500);
/// let agent = Agent::builder().provider(limiter.wrap(model)).build()?;
///
/// // All ten turns start at once, and at most two of them call the model at a time.
/// let turns = (0..10).map(|_| agent.stream("Hi").finish());
/// assert_eq!(futures::future::try_join_all(turns).await?.len(), 10);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Limiter {
    slots: Option<(usize, Arc<Semaphore>)>,
    requests_per_minute: Option<usize>,
    tokens_per_minute: Option<u64>,
    max_wait: Duration,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    queue: tokio::sync::Mutex<()>,
    window: Mutex<Window>,
    on_settle: Notify,
}

/// The attempts of the last minute.
#[derive(Default)]
struct Window {
    attempts: VecDeque<(Instant, u64)>,
    /// How many attempts have left the window. An attempt's id is this plus its position.
    expired: usize,
    tokens: u64,
    paused_until: Option<Instant>,
}

impl Default for Limiter {
    fn default() -> Self {
        Self {
            slots: None,
            requests_per_minute: None,
            tokens_per_minute: None,
            max_wait: Duration::from_secs(3600),
            shared: Arc::default(),
        }
    }
}

impl Limiter {
    /// A limiter that only pauses after a 429.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most calls in flight. One that waits for its tools holds no place.
    pub fn concurrency(self, calls: usize) -> Self {
        let slots = Semaphore::new(calls.min(Semaphore::MAX_PERMITS));
        Self { slots: Some((calls, Arc::new(slots))), ..self }
    }

    /// The most requests that start in any 60 seconds.
    pub fn requests_per_minute(self, requests: usize) -> Self {
        Self { requests_per_minute: Some(requests), ..self }
    }

    /// The most tokens of the requests that start in any 60 seconds. A request counts as its
    /// estimated input plus `max_tokens` until its usage is reported. One that is over the limit
    /// by itself goes alone.
    pub fn tokens_per_minute(self, tokens: u64) -> Self {
        Self { tokens_per_minute: Some(tokens), ..self }
    }

    /// The longest that an attempt waits, before it fails with `RateLimited`. By default 1 hour.
    pub fn max_wait(self, limit: Duration) -> Self {
        Self { max_wait: limit, ..self }
    }

    /// A provider whose calls obey these limits. They fail with `Config` if a limit is 0.
    pub fn wrap<P: Provider>(&self, provider: P) -> impl Provider + Clone + use<P> {
        Gated { gate: self.clone(), inner: Arc::new(provider) }
    }

    /// Adds an attempt to the window and returns its id, or returns the time to try again.
    fn try_enter(&self, tokens: u64) -> Result<Option<usize>, Instant> {
        let (mut window, now) = (lock(&self.shared.window), Instant::now());
        if let Some(until) = window.paused_until.filter(|until| *until > now) {
            return Err(until);
        }
        if self.requests_per_minute.is_none() && self.tokens_per_minute.is_none() {
            return Ok(None);
        }
        while let Some((_, tokens)) = window.attempts.pop_front_if(|(at, _)| *at + MINUTE <= now) {
            window.tokens = window.tokens.saturating_sub(tokens);
            window.expired += 1;
        }
        let after = window.tokens.saturating_add(tokens);
        let full = self.requests_per_minute.is_some_and(|most| window.attempts.len() >= most)
            || self.tokens_per_minute.is_some_and(|most| after > most && window.tokens > 0);
        if let Some((oldest, _)) = window.attempts.front().filter(|_| full) {
            return Err(*oldest + MINUTE);
        }
        window.tokens = after;
        window.attempts.push_back((now, tokens));
        Ok(Some(window.expired + window.attempts.len() - 1))
    }

    async fn wait_in_line(self, tokens: u64) -> Permit {
        let slot = match &self.slots {
            Some((_, slots)) => slots.clone().acquire_owned().await.ok(),
            None => None,
        };
        let _first_in_line = self.shared.queue.lock().await;
        loop {
            let settled = self.shared.on_settle.notified();
            match self.try_enter(tokens) {
                Ok(id) => return Permit { id, _slot: slot },
                Err(again) => _ = tokio::time::timeout_at(again, settled).await,
            }
        }
    }
}

pub(super) struct Permit {
    id: Option<usize>,
    _slot: Option<OwnedSemaphorePermit>,
}

impl Gate for Limiter {
    type Permit = Permit;

    async fn admit(&self, request: &mut Request, _: &ProviderInfo, _: bool) -> Result<Permit> {
        let slots = self.slots.as_ref().map(|(calls, _)| *calls);
        if slots == Some(0)
            || self.requests_per_minute == Some(0)
            || self.tokens_per_minute == Some(0)
        {
            return Err(Error::config("a limiter's limit is 0, so nothing can run; use 1 or more"));
        }
        let tokens = self.tokens_per_minute.map_or(0, |_| {
            let reply = request.options.max_tokens.unwrap_or(DEFAULT_REPLY_TOKENS);
            request.size().estimated_tokens() + u64::from(reply)
        });
        let wait = wait_in_task(|| self.clone().wait_in_line(tokens));
        tokio::time::timeout(self.max_wait, wait).await.map_err(|_| {
            let limit = self.max_wait;
            let message = format!("the call waited {limit:?} for the limiter; raise its limits");
            Error::new(ErrorKind::RateLimited, message)
        })
    }

    async fn settle(
        &self,
        permit: Permit,
        attempt: &Attempt<'_>,
        _: &[(String, Usage)],
    ) -> Option<Permit> {
        let window = &mut *lock(&self.shared.window);
        if let Some(error) = attempt.error.filter(|error| error.kind() == ErrorKind::RateLimited) {
            let pause = error.retry_after().unwrap_or(DEFAULT_PAUSE).min(LONGEST_PAUSE);
            window.paused_until = window.paused_until.max(Some(Instant::now() + pause));
        }
        let mut usage = attempt.usage;
        usage.normalize();
        let used = match attempt.error {
            None => usage.total_tokens,
            Some(_) => (!attempt.may_be_billed()).then_some(0),
        };
        let position = permit.id.and_then(|id| id.checked_sub(window.expired));
        if let Some(((_, counted), used)) =
            position.and_then(|at| window.attempts.get_mut(at)).zip(used)
        {
            window.tokens = window.tokens.saturating_sub(*counted).saturating_add(used);
            *counted = used;
        }
        self.shared.on_settle.notify_waiters();
        None
    }
}

debug_as!(Limiter, |limiter, f| {
    f.debug_struct("Limiter")
        .field("concurrency", &limiter.slots.as_ref().map(|(calls, _)| calls))
        .field("requests_per_minute", &limiter.requests_per_minute)
        .field("tokens_per_minute", &limiter.tokens_per_minute)
        .finish_non_exhaustive()
});
