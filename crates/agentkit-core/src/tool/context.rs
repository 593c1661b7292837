//! What a running tool knows about its turn, and how it talks back.

use std::{
    any::Any, collections::BTreeMap, path::Path, sync::Arc, sync::Mutex, sync::atomic::AtomicUsize,
};

use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{Answers, ToolError, clock::Clock, scope::Note, scope::Scope};
use crate::data::{approval::SuspendedChild, usage::ModelCall};
use crate::event::Event;
use crate::util::{ids, sync::lock};

/// What a tool leaves on its context in place of a result.
#[derive(Debug)]
pub(crate) enum Deferral {
    Result { payload: Value, user_may_answer: bool },
    Child(SuspendedChild),
}

/// The sub-agent's turn that a call goes on with.
#[derive(Debug)]
pub(crate) struct ResumedChild {
    /// What it stored at each of its suspensions, the oldest first.
    pub(crate) suspensions: Vec<Arc<SuspendedChild>>,
    pub(crate) answers: Answers,
}

#[derive(Debug, Default)]
pub(crate) struct CallState {
    pub(crate) scope: Arc<Scope>,
    id: String,
    /// How many replies the turn had had when it made the call.
    reply: u32,
    /// The call's position in its reply. A context that belongs to no turn has none.
    position: Option<usize>,
    pub(crate) deferral: Mutex<Option<Box<Deferral>>>,
    pub(crate) clock: Arc<Clock>,
    /// How many sub-agents this call has run.
    pub(crate) children: AtomicUsize,
    pub(crate) resumes: Mutex<Option<Box<ResumedChild>>>,
    /// Set when the call is cancelled or times out.
    pub(crate) cancelled: CancellationToken,
    /// Set when the call is over, however it ended.
    pub(crate) ended: CancellationToken,
}

/// A tool call's link to its turn.
///
/// `ToolContext::default()` belongs to none. `testing::ToolContextBuilder` makes one with values.
#[derive(Clone, Debug, Default)]
pub struct ToolContext(pub(crate) Arc<CallState>);

impl ToolContext {
    pub(crate) fn new(scope: Arc<Scope>, reply: u32, position: usize, id: String) -> Self {
        let clock = scope.callers_clock.clone().unwrap_or_default();
        Self(Arc::new(CallState {
            scope,
            id,
            reply,
            clock,
            position: Some(position),
            ..CallState::default()
        }))
    }

    #[cfg(feature = "testing")]
    pub(crate) fn outside_turn(scope: Arc<Scope>) -> Self {
        Self(Arc::new(CallState { scope, ..CallState::default() }))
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

    /// Names this call, and no other call of any session. It stays the same when the turn is resumed,
    /// so an [idempotent](crate::FunctionTool::idempotent) tool can pass it to a payment API.
    pub fn idempotency_key(&self) -> String {
        let CallState { scope, reply, position, .. } = &*self.0;
        format!("{}-{reply}-{}", scope.key.get_or_init(ids::ulid), position.unwrap_or(0))
    }

    /// The caller's tags.
    pub fn tags(&self) -> &BTreeMap<String, String> {
        &self.0.scope.tags
    }

    /// The names that were given to [`for_owner`](crate::Agent::for_owner), the outermost first.
    /// A sub-agent has its caller's.
    pub fn owners(&self) -> &[String] {
        &self.0.scope.owners
    }

    /// Whether any hook of the turn [hides](crate::Hook::hides_file) `file` from the model.
    pub fn hides_file(&self, tool: &str, start: &Path, file: &Path) -> bool {
        self.0.scope.hides_file(tool, start, file)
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
        if let Some(position) = self.live_position() {
            self.0.scope.notes.push(position, Note::Progress(text.into()));
        }
    }

    /// Passes on what a sub-agent shows. It waits for a slow reader, so that nothing is dropped.
    pub(crate) async fn send(&self, note: Note) {
        let (notes, ended) = (&self.0.scope.notes, &self.0.ended);
        ended.run_until_cancelled(notes.wait_for_room()).await;
        let Some(position) = self.live_position() else { return };
        let ends_reply = matches!(&note, Note::ChildEvent(_, event) if matches!(**event, Event::MessageStop { .. }));
        notes.push(position, note);
        if ends_reply {
            // The reader sees a sub-agent's calls before any hook is asked about them, as it does the turn's own.
            ended.run_until_cancelled(notes.wait_until_read()).await;
        }
    }

    fn live_position(&self) -> Option<usize> {
        self.0.position.filter(|_| !self.0.ended.is_cancelled())
    }

    /// Leaves the call without a result for now: `return Err(context.defer(payload))`.
    ///
    /// The reply's other calls go on, and then the turn is suspended. Any process can supply the
    /// result with [`Resume::result`](crate::Resume::result). `payload` is stored and shown with the
    /// call, for whoever does the work. The mark is on this context, so it survives a tool that
    /// wraps this one and rebuilds its errors.
    ///
    /// Only your own code can supply the result, and not the client of a chat front end.
    #[must_use = "return it from the tool"]
    pub fn defer(&self, payload: Value) -> ToolError {
        self.leave(Deferral::Result { payload, user_may_answer: false })
    }

    /// As [`defer`](Self::defer), for a result that the chat's user gives, such as the answer to a
    /// question. The client of a chat front end may then supply it, and can make it anything.
    #[must_use = "return it from the tool"]
    pub fn defer_to_user(&self, payload: Value) -> ToolError {
        self.leave(Deferral::Result { payload, user_may_answer: true })
    }

    fn leave(&self, deferral: Deferral) -> ToolError {
        *lock(&self.0.deferral) = Some(Box::new(deferral));
        ToolError::new("The call was deferred.")
    }

    /// Adds a model call that the tool made itself to the turn's ledger and usage.
    pub fn report_usage(&self, call: ModelCall) {
        self.0.scope.charge(call);
    }
}
