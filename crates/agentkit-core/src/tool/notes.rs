//! The queue through which running tools reach their turn's reader.

use std::{collections::VecDeque, sync::Mutex};

use tokio::sync::Notify;

use crate::event::Event;
use crate::util::sync::lock;

/// Beyond this many unread notes, a new progress note pushes out the oldest.
const MAX_QUEUED: usize = 256;
/// A sub-agent waits while this many notes are unread.
const MAX_QUEUED_BEFORE_WAITING: usize = 64;

#[derive(Debug)]
pub(crate) enum Note {
    Progress(String),
    /// A sub-agent's text, shown as progress but never dropped.
    ChildText(String),
    /// A sub-agent's event, and the path to that agent.
    ChildEvent(Vec<String>, Box<Event>),
}

/// Notes, each with its call's position in the reply.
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
