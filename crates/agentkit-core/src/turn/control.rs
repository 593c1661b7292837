//! What a running turn shares with its reader and with other tasks: the slot for its next event, its
//! inbox, and its cancellation.

use std::sync::{
    Arc, Mutex, OnceLock, atomic::AtomicBool, atomic::AtomicU8, atomic::Ordering::SeqCst,
};
use std::{collections::VecDeque, future::poll_fn, pin::Pin, task::Poll};

use futures::{future::BoxFuture, task::AtomicWaker};

use crate::data::summary::TurnSummary;
use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, message::Mark,
    message::Message,
};
use crate::event::Event;
#[cfg(feature = "detached")]
use crate::persist::live::{feed::Feed, follower::Follower};
use crate::tool::scope::Scope;
use crate::util::sync::lock;

const MAX_WAITING: usize = 64;

const RUNNING: u8 = 0;
const CANCELLED: u8 = 1;
const COMMITTING: u8 = 2;

/// What the loop, its reader and its handles share.
#[derive(Default)]
pub(super) struct EventSlot {
    /// The loop. It holds this slot in turn, so dropping the stream must empty it.
    pub(super) running: Mutex<Option<BoxFuture<'static, Result<TurnSummary>>>>,
    pub(super) event: Mutex<Option<Event>>,
    phase: AtomicU8,
    pub(super) inbox: Mutex<Inbox>,
    /// Set to end the turn and keep its work. It holds the text of the reply that was streaming.
    pub(super) stop: OnceLock<String>,
    /// Set when the process shuts down. A resumable turn then ends before its next step.
    pub(super) park: AtomicBool,
    pub(super) reader: AtomicWaker,
    /// The running turn's scope, from which a cancelled turn's error gets its ledger.
    pub(super) scope: OnceLock<Arc<Scope>>,
    /// What a turn that did not succeed had done, for its error.
    pub(super) messages: OnceLock<History>,
}

impl EventSlot {
    /// Hands `event` to the reader, and goes on when it asks for the next. This wakes no task, so it
    /// must not be awaited inside a combinator that polls only what was woken.
    pub(super) fn emit(&self, event: Event) -> impl Future<Output = ()> + use<> {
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
    pub(super) fn begin_commit(&self) -> Result<()> {
        let changed = self.phase.compare_exchange(RUNNING, COMMITTING, SeqCst, SeqCst);
        changed.map(drop).map_err(|_| Error::cancelled())
    }

    /// Returns false if the turn is already cancelled or committing.
    fn cancel(&self) -> bool {
        self.phase.compare_exchange(RUNNING, CANCELLED, SeqCst, SeqCst).is_ok()
    }

    pub(super) fn must_park(&self) -> bool {
        self.park.load(SeqCst)
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.phase.load(SeqCst) == CANCELLED
    }
}

/// Sends messages to a running turn, or cancels it; see [`handle`](crate::EventStream::handle).
///
/// An accepted message is either reported by an [`Event::Input`](crate::Event::Input) or returned by
/// [`unsent`](Self::unsent) once the turn is over, never both. From its event on it is part of the
/// turn, as the prompt is.
///
/// ```
/// use agentkit_core::Agent;
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let provider = ScriptedProvider::new(["Oslo.", "Bern."].map(ScriptedReply::text));
/// let events = Agent::builder().provider(provider).build()?.stream("The capital of Norway?");
/// events.handle().queue("And of Switzerland?")?;
/// assert_eq!(events.finish().await?.text, "Bern.");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct TurnHandle {
    pub(super) slot: Arc<EventSlot>,
    #[cfg(feature = "detached")]
    pub(super) feed: Option<Arc<Feed>>,
}

impl TurnHandle {
    /// Adds a user message before the model's next call, once the calls that are open have their
    /// results. If the model gives its final reply first, the turn goes on with the message.
    ///
    /// # Errors
    /// `InvalidRequest` if the turn has ended or the message is not valid as a prompt, and
    /// `LimitExceeded` if 64 messages already wait. The turn is not affected.
    pub fn steer(&self, message: impl Into<Message>) -> Result<()> {
        self.send(Delivery::BeforeNextCall, message.into())
    }

    /// Adds a user message when the turn would otherwise end. Each queued message gets its own answer.
    ///
    /// # Errors
    /// As [`steer`](Self::steer).
    pub fn queue(&self, message: impl Into<Message>) -> Result<()> {
        self.send(Delivery::WhenDone, message.into())
    }

    /// The accepted messages that have not joined the turn. Read it once the turn is over: some are
    /// left if it failed, was cancelled, suspended, refused or stopped, or reached `max_turns`.
    pub fn unsent(&self) -> Vec<Message> {
        lock(&self.slot.inbox).unsent()
    }

    /// Stops the turn as dropping its stream would, even if no one is polling it. The stream then
    /// yields `Cancelled`. Once the commit has begun this does nothing, and the turn completes.
    pub fn cancel(&self) {
        if !self.slot.cancel() {
            return;
        }
        if let Ok(mut turn) = self.slot.running.try_lock() {
            *turn = None;
        }
        self.slot.reader.wake();
    }

    /// Follows the turn from its start, without reading the store. It is `None` unless this handle
    /// came from [`detach`](crate::EventStream::detach).
    #[cfg(feature = "detached")]
    pub fn follow(&self) -> Option<Follower> {
        self.feed.clone().map(Follower::of)
    }

    /// Waits until a detached turn is over, and its session free.
    #[cfg(feature = "detached")]
    pub(crate) async fn ended(&self) {
        if let Some(feed) = &self.feed {
            feed.ended.cancelled().await;
        }
    }

    fn send(&self, delivery: Delivery, message: Message) -> Result<()> {
        let mut inbox = lock(&self.slot.inbox);
        inbox.is_closed |= self.slot.is_cancelled();
        inbox.push(delivery, message)
    }
}

debug_as!(TurnHandle, |handle, f| f
    .debug_struct("TurnHandle")
    .field("cancelled", &handle.slot.is_cancelled())
    .finish());

/// When a message reaches the model.
#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    BeforeNextCall,
    WhenDone,
}

/// Messages that reach a turn while it runs.
#[derive(Default)]
pub(super) struct Inbox {
    waiting: VecDeque<(Delivery, Arc<Message>)>,
    /// Messages that the turn has taken, and that are neither stored nor reported yet.
    unconfirmed: Vec<Arc<Message>>,
    is_closed: bool,
}

impl Inbox {
    fn push(&mut self, delivery: Delivery, message: Message) -> Result<()> {
        if self.is_closed {
            return Err(Error::invalid_request(
                "the turn has ended and takes no more messages; start a new turn with this one",
            ));
        }
        if self.waiting.len() >= MAX_WAITING {
            let message =
                format!("{MAX_WAITING} messages already wait for the turn; send this one later");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        message.check_input()?;
        self.waiting.push_back((delivery, Arc::new(message.marked(Mark::Steered))));
        Ok(())
    }

    pub(super) fn close(&mut self) {
        self.is_closed = true;
    }

    pub(super) fn has_steering(&self) -> bool {
        self.waiting.iter().any(|(delivery, _)| *delivery == Delivery::BeforeNextCall)
    }

    /// Takes the messages that are due before a model call.
    pub(super) fn take_steering(&mut self) -> Vec<Arc<Message>> {
        let mut taken = Vec::new();
        self.waiting.retain(|(delivery, message)| {
            taken.extend((*delivery == Delivery::BeforeNextCall).then(|| message.clone()));
            *delivery == Delivery::WhenDone
        });
        self.unconfirmed.extend_from_slice(&taken);
        taken
    }

    /// Takes what the turn goes on with after a final reply. With nothing, it closes in the same
    /// move, so that no message can arrive between this look and the commit.
    pub(super) fn take_or_close(&mut self) -> Vec<Arc<Message>> {
        let mut taken = self.take_steering();
        if taken.is_empty()
            && let Some((_, queued)) = self.waiting.pop_front()
        {
            self.unconfirmed.push(queued.clone());
            taken.push(queued);
        }
        self.is_closed |= taken.is_empty();
        taken
    }

    pub(super) fn take_unconfirmed(&mut self) -> Vec<Arc<Message>> {
        std::mem::take(&mut self.unconfirmed)
    }

    pub(super) fn restore_unconfirmed(&mut self, messages: Vec<Arc<Message>>) {
        self.unconfirmed.extend(messages);
    }

    pub(super) fn confirm(&mut self, message: &Arc<Message>) {
        self.unconfirmed.retain(|taken| !Arc::ptr_eq(taken, message));
    }

    /// The messages lose the loop's mark, so that each can be the prompt of a new turn.
    fn unsent(&self) -> Vec<Message> {
        let all = self.unconfirmed.iter().chain(self.waiting.iter().map(|(_, message)| message));
        all.map(|message| Message::new(message.role, message.content.clone())).collect()
    }
}
