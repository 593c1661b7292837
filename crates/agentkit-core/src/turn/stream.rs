//! Turns the loop, an ordinary future, into a stream that its reader drives.
//!
//! The loop puts an event into a slot and yields; the reader takes it out. So no event passes
//! through a queue or another task, and a slow reader slows the turn.

use std::{pin::Pin, sync::Arc, task::Context, task::Poll};

use futures::{FutureExt, Stream, StreamExt};

use super::{control::EventSlot, control::TurnHandle, start::Launch};
use crate::data::summary::{Outcome, TurnSummary};
use crate::data::{error::Error, error::Result};
use crate::event::Event;
use crate::util::sync::lock;

/// The events of one turn. It is a [`Stream`], and has [`next`](Self::next) of its own.
///
/// Nothing happens until it is polled, and the turn advances only while it is. It ends after
/// `TurnEnd` or after one error, and needs a Tokio runtime with timers and I/O.
///
/// # Cancellation
/// Dropping the stream cancels the turn: the request closes, running tools are dropped, and
/// nothing is committed. A commit that has begun always finishes.
///
/// ```
/// use agentkit_core::testing::{ScriptedProvider, ScriptedReply};
/// use agentkit_core::{Agent, Event};
///
/// # #[tokio::main] async fn main() -> agentkit_core::Result<()> {
/// let provider = ScriptedProvider::new([ScriptedReply::text("One word at a time.")]);
/// let mut events = Agent::builder().provider(provider).build()?.stream("How do you write?");
/// while let Some(event) = events.next().await {
///     if let Event::TextDelta { text, .. } = event? {
///         print!("{text}");
///     }
/// }
/// assert_eq!(events.finish().await?.text, "One word at a time.");
/// # Ok(()) }
/// ```
#[must_use = "a turn does nothing until its stream is polled"]
pub struct EventStream {
    pub(super) unstarted: Option<Box<Launch>>,
    pub(super) slot: Arc<EventSlot>,
    ended: Option<Box<Result<TurnSummary>>>,
}

impl EventStream {
    pub(crate) fn new(launch: Launch) -> Self {
        let (slot, unstarted) = (launch.slot.clone(), Some(Box::new(launch)));
        Self { unstarted, slot, ended: None }
    }

    /// The next event, or `None` once the turn is over. Dropping this future loses no event.
    #[allow(clippy::should_implement_trait, reason = "it saves importing `StreamExt`")]
    pub fn next(&mut self) -> impl Future<Output = Option<Result<Event>>> + Unpin + Send {
        StreamExt::next(self)
    }

    /// Runs the turn to its end, skipping the events that are left, and sums up all of it.
    ///
    /// # Errors
    /// The turn's error, also if the stream has already yielded it. `InvalidOutput` if the output
    /// limit or the context window cut the answer, and `Refused` if the model refused. Such a turn is
    /// committed all the same, and the error has its [text](Error::raw_output) and its
    /// [summary](Error::summary).
    pub async fn finish(self) -> Result<TurnSummary> {
        let turn = self.finish_partial().await?;
        match Error::partial_answer(&turn.stop_reason)
            .filter(|_| turn.outcome == Outcome::Completed)
        {
            Some(error) => Err(error.with_summary(turn)),
            None => Ok(turn),
        }
    }

    /// As [`finish`](Self::finish), but it accepts an answer that was cut off or refused. The
    /// summary's `stop_reason` tells which.
    ///
    /// # Errors
    /// The turn's error, also if the stream has already yielded it.
    pub async fn finish_partial(mut self) -> Result<TurnSummary> {
        loop {
            if let Some(ended) = self.ended.take() {
                return ended.map(TurnSummary::with_text);
            }
            self.next().await;
        }
    }

    /// A handle that steers or cancels this turn from any thread.
    pub fn handle(&self) -> TurnHandle {
        TurnHandle {
            slot: self.slot.clone(),
            #[cfg(feature = "detached")]
            feed: None,
        }
    }

    /// The same as [`handle`](Self::handle), for code that only cancels.
    pub fn cancel_handle(&self) -> TurnHandle {
        self.handle()
    }

    fn drop_turn(&self) {
        lock(&self.slot.inbox).close();
        *lock(&self.slot.running) = None;
    }

    fn end(&mut self, result: Result<TurnSummary>) -> Poll<Option<Result<Event>>> {
        self.drop_turn();
        let result = result.map_err(|error| match self.slot.scope.get() {
            Some(scope) => {
                error.with_ledger(scope.ledger()).with_messages(self.slot.messages.get().cloned())
            }
            None => error,
        });
        let last = result.as_ref().err().cloned().map(Err);
        self.ended = Some(Box::new(result));
        Poll::Ready(last)
    }
}

impl Drop for EventStream {
    fn drop(&mut self) {
        self.drop_turn();
    }
}

impl Stream for EventStream {
    type Item = Result<Event>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let stream = self.get_mut();
        if stream.ended.is_some() {
            return Poll::Ready(None);
        }
        let polled = {
            let mut running = lock(&stream.slot.running);
            if let Some(launch) = stream.unstarted.take() {
                *running = Some(launch.run().boxed());
            }
            match &mut *running {
                Some(turn) if !stream.slot.is_cancelled() => turn.poll_unpin(cx),
                _ => Poll::Ready(Err(Error::cancelled())),
            }
        };
        if let Poll::Ready(result) = polled {
            return stream.end(result);
        }
        let event = lock(&stream.slot.event).take();
        if event.is_none() {
            stream.slot.reader.register(cx.waker());
        }
        // A handle that cancelled during the poll found the turn locked, so the turn is dropped here.
        if stream.slot.is_cancelled() {
            return stream.end(Err(Error::cancelled()));
        }
        if let Some(Event::Input { message, .. }) = &event {
            lock(&stream.slot.inbox).confirm(message);
        }
        event.map_or(Poll::Pending, |event| Poll::Ready(Some(Ok(event))))
    }
}

debug_as!(EventStream, |stream, f| f
    .debug_struct("EventStream")
    .field("ended", &stream.ended.is_some())
    .finish_non_exhaustive());
