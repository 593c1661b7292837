//! The events of a detached turn, and the way back to it, for followers in any process.
//!
//! The turn's task appends to a [`Feed`](feed::Feed) in memory, which followers in its own process
//! read. A [publisher](publisher) copies the feed in batches to the log of the session's `events`
//! record, which followers elsewhere [poll](remote). They reach the turn by appending to that
//! record's journal. The publisher's next conditional write then fails, so it needs no poll of its
//! own while the turn is producing events.

pub(crate) mod control;
pub(crate) mod entries;
pub(crate) mod feed;
pub(crate) mod follower;
pub(crate) mod publisher;
pub(crate) mod registry;
mod remote;
