//! Reaching a session's detached turn from any process.

use super::session::Session;
use crate::data::{error::Result, message::Message};
use crate::persist::{live::follower::Cursor, live::follower::Follower};

impl Session {
    /// Follows the [detached](crate::EventStream::detach) turn from its start, or from right after
    /// the event that came with `after`. No event is missed or repeated, on any replica.
    ///
    /// It is `None` if there is nothing to follow. A turn's events are kept for a minute after its end.
    /// Each resume of a turn has events and cursors of its own.
    pub async fn follow(&self, after: Option<Cursor>) -> Result<Option<Follower>> {
        Follower::find(&self.0.stored, after).await
    }

    /// Adds a user message to the detached turn, as [`TurnHandle::steer`](crate::TurnHandle::steer)
    /// does, and returns once the turn has accepted it. Followers then get `Input` or `Unsent` for it.
    ///
    /// # Errors
    /// `InvalidRequest` if no detached turn is running, or it ended first; `LimitExceeded` if 64
    /// messages already wait; `Timeout` if the turn has not answered in a minute.
    pub async fn steer(&self, message: impl Into<Message>) -> Result<()> {
        self.0.stored.steer(self.0.meant.as_deref(), message.into()).await
    }

    /// Ends the detached turn and keeps what it has done: its prompt, its finished steps and the text
    /// so far are committed with the stop reason `cancelled`. A call that is running is dropped, and
    /// gets an error result. It returns once the session is free for the next prompt.
    ///
    /// # Errors
    /// `InvalidRequest` if no detached turn is running; `Timeout` if it has not ended in a minute.
    pub async fn cancel_turn(&self) -> Result<()> {
        self.0.stored.cancel_turn(self.0.meant.as_deref()).await
    }

    /// A clone that acts only on the turn with this [key](crate::PendingTurn::key). Its `resume_turn`,
    /// `keep_pending`, `discard_pending`, `steer` and `cancel_turn` fail with `Conflict` if the
    /// unfinished turn is another one, so a page that is out of date cannot harm a newer turn.
    #[must_use]
    pub fn for_turn(&self, key: impl Into<String>) -> Session {
        let mut session = self.clone();
        session.0.meant = Some(key.into());
        session
    }
}
