//! What all tools, hooks and model calls of one turn share.

use std::{
    collections::BTreeMap, collections::VecDeque, path::Path, sync::Arc, sync::Mutex,
    sync::OnceLock,
};

use tokio::sync::Notify;

use super::{clock::Clock, hook::chain::Hooks};
use crate::data::{query::Extensions, usage::ModelCall};
use crate::event::Event;
use crate::provider::Provider;
use crate::util::{ids, sync::lock};

#[derive(Default)]
pub(crate) struct Scope {
    pub(crate) agent_id: String,
    pub(crate) agent_path: Vec<String>,
    pub(crate) session_id: Option<String>,
    pub(crate) turn_id: u64,
    /// Names the turn through all its resumes. A stateless turn gets one when it is first needed.
    pub(crate) key: OnceLock<String>,
    pub(crate) tags: BTreeMap<String, String>,
    pub(crate) extensions: Extensions,
    pub(crate) ledger: Mutex<Vec<ModelCall>>,
    pub(crate) notes: Notes,
    /// The names that were given to `for_owner`, the outermost first.
    pub(crate) owners: Vec<String>,
    /// The provider that the turn calls.
    pub(crate) provider: Option<Arc<dyn Provider>>,
    /// A turn without hooks has none, and so pays nothing for them.
    pub(crate) hooks: Option<Arc<Hooks>>,
    /// The clock of the call that runs this turn as a sub-agent.
    pub(crate) callers_clock: Option<Arc<Clock>>,
    /// The turn that runs this one as a tool. It gets each ledger row at once, so a cancellation loses none.
    pub(crate) parent: Option<Arc<Scope>>,
}

impl Scope {
    /// The agent path that a question shows: empty, unless a sub-agent asks it.
    pub(crate) fn sub_agent_path(&self) -> Vec<String> {
        if self.parent.is_some() { self.agent_path.clone() } else { Vec::new() }
    }

    pub(crate) fn hides_file(&self, tool: &str, start: &Path, file: &Path) -> bool {
        self.hooks.as_ref().is_some_and(|hooks| hooks.hides_file(tool, start, file))
    }

    pub(crate) fn ledger(&self) -> Vec<ModelCall> {
        lock(&self.ledger).clone()
    }

    pub(crate) fn charge(&self, mut call: ModelCall) {
        call.usage.normalize();
        call.id = Some(ids::ulid());
        call.agent_path.clone_from(&self.agent_path);
        call.tags = self.tags.clone().into_iter().chain(call.tags).collect();
        for parent in std::iter::successors(self.parent.as_ref(), |scope| scope.parent.as_ref()) {
            lock(&parent.ledger).push(call.clone());
        }
        lock(&self.ledger).push(call);
    }
}

debug_as!(Scope, |scope, f| f
    .debug_struct("Scope")
    .field("agent_path", &scope.agent_path)
    .field("session_id", &scope.session_id)
    .field("turn_id", &scope.turn_id)
    .finish_non_exhaustive());

/// Beyond this many unread notes, a new progress note pushes out the oldest.
const MAX_QUEUED: usize = 256;
/// A sub-agent waits while this many notes are unread.
const MAX_QUEUED_BEFORE_WAITING: usize = 64;

#[derive(Debug)]
pub(crate) enum Note {
    /// The call's own `ToolStart`.
    Start(Box<Event>),
    Progress(String),
    /// A sub-agent's text, shown as progress but never dropped.
    ChildText(String),
    /// A sub-agent's event, and the path to that agent.
    ChildEvent(Vec<String>, Box<Event>),
}

/// The queue through which running tools reach their turn's reader: notes, each with
/// its call's position in the reply.
#[derive(Debug, Default)]
pub(crate) struct Notes {
    queue: Mutex<VecDeque<(usize, Note)>>,
    pub(crate) on_push: Notify,
    on_take: Notify,
}

impl Notes {
    pub(crate) fn push(&self, call: usize, note: Note) {
        let mut queue = lock(&self.queue);
        if queue.len() >= MAX_QUEUED
            && let Some(oldest) =
                queue.iter().position(|(_, note)| matches!(note, Note::Progress(_)))
        {
            queue.remove(oldest);
        }
        queue.push_back((call, note));
        self.on_push.notify_one();
    }

    pub(crate) async fn wait_for_room(&self) {
        self.wait_for_fewer_than(MAX_QUEUED_BEFORE_WAITING).await;
    }

    pub(crate) async fn wait_until_read(&self) {
        self.wait_for_fewer_than(1).await;
    }

    async fn wait_for_fewer_than(&self, notes: usize) {
        loop {
            let taken = self.on_take.notified();
            if lock(&self.queue).len() < notes {
                return;
            }
            taken.await;
        }
    }

    pub(crate) fn take(&self) -> VecDeque<(usize, Note)> {
        let notes = std::mem::take(&mut *lock(&self.queue));
        if !notes.is_empty() {
            self.on_take.notify_waiters();
        }
        notes
    }
}
