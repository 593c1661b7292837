//! A provider that answers calls from a vendor's batch API.
//!
//! A call (`call`) takes a slot in a job (`jobs`). One `task` for each job sends it, finds it again
//! if the reply to that was lost (`lookup`), and hands out its results. The jobs are stored
//! (`record`), so a later process gives the same request the same slot.

mod call;
mod encode;
mod engine;
mod jobs;
mod lookup;
mod record;
mod task;

use std::{sync::Arc, time::Duration};

use self::{engine::Engine, engine::Pace};
use crate::data::error::Result;
use crate::persist::manager::check_id;
use crate::provider::{Provider, ProviderInfo, ProviderStream, Request};
use crate::storage::{SessionKey, SessionStore};
use crate::util::sync::lock;

const SHORTEST_POLL: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// A provider that gathers concurrent calls into Anthropic's or OpenAI's batch API, where they cost
/// half, and answers each when its result comes. That can take 24 hours. Clones share everything.
///
/// Each batch is recorded in the store before it is sent. A process that makes the same requests
/// under the same name gets the results of those batches, and pays for nothing twice. Dropping a
/// call leaves its batch running; [`cancel`](Self::cancel) stops it.
///
/// ```no_run
/// use agentkit_core::{Agent, Batch, Provider, Result, SessionStore};
///
/// async fn greet(claude: impl Provider, store: impl SessionStore) -> Result<()> {
///     let agent = Agent::builder().provider(Batch::new(claude, store, "greetings")?).build()?;
///     let turns = ["Hello", "Bonjour"].map(|prompt| agent.stream(prompt).finish());
///     for turn in futures::future::join_all(turns).await {
///         println!("{}", turn?.text);
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Batch {
    provider: Arc<dyn Provider>,
    engine: Arc<Engine>,
    pace: Pace,
}

/// Where the calls of a [`Batch`] are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchProgress {
    /// The calls that wait for their batch to be sent.
    pub queued: usize,
    /// The calls that wait for the results of a batch that was sent.
    pub submitted: usize,
    /// The batches that those calls wait for.
    pub batches: usize,
    /// The requests of those batches that the vendor has finished. Anthropic counts only at the end.
    pub processed: usize,
}

impl Batch {
    /// Batches the calls to `provider`, and keeps the record in `store` under `name`. Any number of
    /// processes can share a name. This does no I/O.
    ///
    /// # Errors
    /// `Unsupported` for a host without batches, and for a wrapped provider: a budget or a fallback
    /// goes around the batch. `Config` for a name that is empty or too long.
    pub fn new(provider: impl Provider, store: impl SessionStore, name: &str) -> Result<Self> {
        let api = provider.batch_api()?;
        check_id("batch's", name)?;
        let key = SessionKey::new("agentkit:batch", name);
        let engine = Arc::new(Engine::new(api, provider.describe(None).name, Arc::new(store), key));
        Ok(Self { provider: Arc::new(provider), engine, pace: Pace::default() })
    }

    /// How often the vendor is asked about a batch: from 1 ms to an hour, by default each minute.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.pace.poll_interval = interval.clamp(SHORTEST_POLL, LONGEST_PAUSE);
        self
    }

    /// A batch is sent when it is full, when no call has joined it for this long, or at 60 times
    /// this age. By default 1 second, and at most an hour.
    pub fn gather_time(mut self, quiet: Duration) -> Self {
        self.pace.gather_time = quiet.min(LONGEST_PAUSE);
        self
    }

    /// The most requests in one batch, if that is to be fewer than the vendor allows.
    pub fn max_requests(mut self, count: usize) -> Self {
        self.pace.max_requests = count.max(1);
        self
    }

    /// Where the calls are now. This does no I/O.
    pub fn progress(&self) -> BatchProgress {
        lock(&self.engine.jobs).progress()
    }

    /// Cancels every running batch in the record, those of earlier processes too. The vendor bills
    /// the requests that it had finished, and their calls get their replies. The other calls fail
    /// with `Cancelled`, and so does any later call that would send a request.
    ///
    /// # Errors
    /// The first failure of the store or the vendor, after all batches were tried. `Protocol` if a
    /// batch may exist but cannot be told from others. It is safe to call again.
    pub async fn cancel(&self) -> Result<()> {
        self.engine.cancel().await
    }

    /// Removes from the record the results that calls have received, so that the same requests are
    /// sent afresh. Call it once you have saved what came of them. Other results stay.
    ///
    /// # Errors
    /// `Store` if the store fails.
    pub async fn forget_delivered(&self) -> Result<()> {
        self.engine.forget_delivered().await
    }
}

impl Provider for Batch {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let mut info = self.provider.describe(model);
        info.is_batched = true;
        info
    }

    fn generate(&self, request: Request) -> ProviderStream {
        call::stream(self.engine.clone(), self.pace, request)
    }
}

debug_as!(Batch, |batch, f| f
    .debug_struct("Batch")
    .field("name", &batch.engine.name)
    .field("progress", &batch.progress())
    .finish_non_exhaustive());
