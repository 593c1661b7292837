//! What a running tool knows about its turn, and how it talks back.

use std::{
    any::Any, collections::BTreeMap, collections::VecDeque, sync::Arc, sync::Mutex, time::Duration,
};

use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::data::{query::Extensions, usage::ModelCall};
use crate::util::{clock::LONGEST_WAIT, sync::lock};

/// TurnState notes that wait for a slow reader. Beyond this the oldest are dropped.
const MAX_QUEUED_PROGRESS: usize = 256;

/// What all tools and model calls of one turn share.
#[derive(Debug, Default)]
pub(crate) struct Scope {
    pub(crate) agent_id: String,
    pub(crate) agent_path: Vec<String>,
    pub(crate) session_id: Option<String>,
    pub(crate) turn_id: u64,
    pub(crate) tags: BTreeMap<String, String>,
    pub(crate) extensions: Extensions,
    pub(crate) ledger: Mutex<Vec<ModelCall>>,
    /// Notes from running tools, each with its call's id.
    pub(crate) progress: Mutex<VecDeque<(String, String)>>,
    pub(crate) on_progress: Notify,
    /// How long this turn's tools have gone unpolled, waiting for its reader or its store.
    pub(crate) stalled: Mutex<Duration>,
    /// The turn that runs this one as a tool. It is charged at once, so a cancellation loses no row.
    pub(crate) parent: Option<Arc<Scope>>,
}

impl Scope {
    /// How long the outermost turn has stalled, which stalls the tools of its sub-agents too.
    fn stalled(&self) -> Duration {
        self.parent.as_ref().map_or_else(|| *lock(&self.stalled), |parent| parent.stalled())
    }

    /// Gives `work` this much time, not counting any in which the turn was stalled.
    pub(crate) async fn timeout<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let (mut work, mut stalled) = (std::pin::pin!(work), self.stalled());
        let mut deadline = Instant::now() + limit.min(LONGEST_WAIT);
        loop {
            if let Ok(done) = tokio::time::timeout_at(deadline, &mut work).await {
                return Some(done);
            }
            let earlier = std::mem::replace(&mut stalled, self.stalled());
            if stalled == earlier {
                return None;
            }
            deadline += stalled - earlier;
        }
    }

    pub(crate) fn ledger(&self) -> Vec<ModelCall> {
        lock(&self.ledger).clone()
    }

    pub(crate) fn charge(&self, mut call: ModelCall) {
        call.usage.normalize();
        call.agent_path.clone_from(&self.agent_path);
        call.tags = self.tags.clone().into_iter().chain(call.tags).collect();
        for parent in std::iter::successors(self.parent.as_ref(), |scope| scope.parent.as_ref()) {
            lock(&parent.ledger).push(call.clone());
        }
        lock(&self.ledger).push(call);
    }
}

#[derive(Debug, Default)]
pub(crate) struct CallState {
    pub(crate) scope: Arc<Scope>,
    id: String,
    /// Set when the call is cancelled or times out.
    pub(crate) cancelled: CancellationToken,
    /// Set when the call is over, however it ended.
    pub(crate) ended: CancellationToken,
}

/// A tool call's link to its turn. `ToolContext::default()` belongs to none, for testing a tool.
#[derive(Clone, Debug, Default)]
pub struct ToolContext(pub(crate) Arc<CallState>);

impl ToolContext {
    pub(crate) fn new(scope: Arc<Scope>, id: String) -> Self {
        Self(Arc::new(CallState { scope, id, ..CallState::default() }))
    }

    /// The id of the agent whose model made the call.
    pub fn agent_id(&self) -> &str {
        &self.0.scope.agent_id
    }

    /// The session's id, if the turn, or the turn that runs it as a tool, has a session.
    pub fn session_id(&self) -> Option<&str> {
        self.0.scope.session_id.as_deref()
    }

    /// The turn's number.
    pub fn turn_id(&self) -> u64 {
        self.0.scope.turn_id
    }

    /// The call's id.
    pub fn tool_use_id(&self) -> &str {
        &self.0.id
    }

    /// The caller's tags.
    pub fn tags(&self) -> &BTreeMap<String, String> {
        &self.0.scope.tags
    }

    /// The value of this type that the caller gave to [`Query::context`](crate::Query::context).
    pub fn get<T: Any + Send + Sync>(&self) -> Option<&T> {
        self.0.scope.extensions.get()
    }

    /// Whether the call was cancelled or timed out. Work on another thread should check this.
    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.is_cancelled()
    }

    /// Waits until the call is cancelled or times out. After a call that ended normally it waits
    /// for ever, so that work which the call left running in the background goes on.
    pub async fn cancelled(&self) {
        self.0.cancelled.cancelled().await;
    }

    /// Waits until the call is over, however it ended. A task that helps the call can stop on this.
    pub async fn ended(&self) {
        self.0.ended.cancelled().await;
    }

    /// Shows `text` to the turn's reader as a `tool_progress` event. The model does not see it.
    ///
    /// It never waits: of the notes that a slow reader has not taken, the newest 256 are kept.
    pub fn progress(&self, text: impl Into<String>) {
        if self.0.ended.is_cancelled() {
            return;
        }
        let mut queue = lock(&self.0.scope.progress);
        if queue.len() == MAX_QUEUED_PROGRESS {
            queue.pop_front();
        }
        queue.push_back((self.0.id.clone(), text.into()));
        self.0.scope.on_progress.notify_one();
    }

    /// Adds a model call that the tool made itself to the turn's ledger and usage.
    pub fn report_usage(&self, call: ModelCall) {
        self.0.scope.charge(call);
    }
}
