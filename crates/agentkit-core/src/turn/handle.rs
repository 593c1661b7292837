//! Handles through which other tasks reach a running turn.

use std::sync::Arc;

use super::{inbox::Delivery, slot::EventSlot};
use crate::data::{error::Result, message::Message};
use crate::persist::{live::feed::Feed, live::follower::Follower};
use crate::util::sync::lock;

/// Cancels a turn from outside its reader; see [`cancel_handle`](crate::EventStream::cancel_handle).
#[derive(Clone)]
pub struct CancelHandle {
    pub(super) slot: Arc<EventSlot>,
}

impl CancelHandle {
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
}

debug_as!(CancelHandle, |handle, f| f
    .debug_struct("CancelHandle")
    .field("cancelled", &handle.slot.is_cancelled())
    .finish());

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
#[derive(Clone, Debug)]
pub struct TurnHandle {
    pub(super) turn: CancelHandle,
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
        lock(&self.turn.slot.inbox).unsent()
    }

    /// Stops the turn, as [`CancelHandle::cancel`] does.
    pub fn cancel(&self) {
        self.turn.cancel();
    }

    /// Follows the turn from its start, without reading the store. It is `None` unless this handle
    /// came from [`detach`](crate::EventStream::detach).
    pub fn follow(&self) -> Option<Follower> {
        self.feed.clone().map(Follower::of)
    }

    fn send(&self, delivery: Delivery, message: Message) -> Result<()> {
        let mut inbox = lock(&self.turn.slot.inbox);
        inbox.is_closed |= self.turn.slot.is_cancelled();
        inbox.push(delivery, message)
    }
}
