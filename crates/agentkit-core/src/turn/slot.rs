//! Where the loop leaves an event for its reader, and learns of a cancellation.

use std::{
    future::poll_fn, pin::Pin, sync::Arc, sync::Mutex, sync::OnceLock, sync::atomic::AtomicU8,
    sync::atomic::Ordering::SeqCst, task::Poll,
};

use futures::{future::BoxFuture, task::AtomicWaker};

use super::inbox::Inbox;
use crate::data::{error::Error, error::Result, history::History};
use crate::event::{Event, TurnSummary};
use crate::tool::scope::Scope;
use crate::util::sync::lock;

const RUNNING: u8 = 0;
const CANCELLED: u8 = 1;
const COMMITTING: u8 = 2;

/// What the loop, its reader and its cancel handles share.
#[derive(Default)]
pub(crate) struct EventSlot {
    /// The loop. It holds this slot in turn, so dropping the stream must empty it.
    pub(super) running: Mutex<Option<BoxFuture<'static, Result<TurnSummary>>>>,
    pub(super) event: Mutex<Option<Event>>,
    phase: AtomicU8,
    pub(super) inbox: Mutex<Inbox>,
    /// Set to end the turn and keep its work. It holds the text of the reply that was streaming.
    pub(super) stop: OnceLock<String>,
    pub(super) reader: AtomicWaker,
    /// The running turn's scope, from which a cancelled turn's error gets its ledger.
    pub(crate) scope: OnceLock<Arc<Scope>>,
    /// What a turn that did not succeed had done, for its error.
    pub(super) messages: OnceLock<History>,
}

impl EventSlot {
    /// Hands `event` to the reader, and goes on when it asks for the next. This wakes no task, so it
    /// must not be awaited inside a combinator that polls only what was woken.
    pub(crate) fn emit(&self, event: Event) -> impl Future<Output = ()> + use<> {
        *lock(&self.event) = Some(event);
        let mut taken = false;
        poll_fn(move |_| match std::mem::replace(&mut taken, true) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
    }

    /// Gives up `work` once a stop is asked for. Only the turn's reader asks, and then polls again.
    pub(super) fn unless_stopped<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> impl Future<Output = Option<T>> {
        poll_fn(move |cx| match self.stop.get() {
            Some(_) => Poll::Ready(None),
            None => work.as_mut().poll(cx).map(Some),
        })
    }

    /// Marks the turn as committing, after which it cannot be cancelled. Fails if it already was.
    pub(crate) fn begin_commit(&self) -> Result<()> {
        let changed = self.phase.compare_exchange(RUNNING, COMMITTING, SeqCst, SeqCst);
        changed.map(drop).map_err(|_| Error::cancelled())
    }

    /// Returns false if the turn is already cancelled or committing.
    pub(super) fn cancel(&self) -> bool {
        self.phase.compare_exchange(RUNNING, CANCELLED, SeqCst, SeqCst).is_ok()
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.phase.load(SeqCst) == CANCELLED
    }
}
