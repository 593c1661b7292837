//! Lets a hook read each message of a history once, and not again at every step.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, Weak},
};

use agentkit_core::{History, Message};

use crate::util::locked;

/// What a hook has learned from each history in memory, kept at the last message that it read.
///
/// Histories share their messages, so a message's address tells them apart without any id. A
/// history that was loaded anew, or rolled back, has no bookmark and is read from its start.
pub(crate) struct Bookmarks<T>(Mutex<HashMap<usize, Bookmark<T>>>);

struct Bookmark<T> {
    /// Keeps the address from being reused, and tells when the history is gone.
    message: Weak<Message>,
    messages_read: usize,
    learned: T,
}

impl<T: Default> Bookmarks<T> {
    /// Removes the bookmark of `history`, and gives the messages read so far and what they held.
    pub(crate) fn take(&self, history: &History) -> (usize, T) {
        let mut bookmarks = locked(&self.0);
        let positions = (1..=history.len()).rev();
        let found = history.iter().rev().zip(positions).find_map(|(message, position)| {
            let bookmark = bookmarks.remove(&Arc::as_ptr(message).addr())?;
            (bookmark.messages_read == position).then_some((position, bookmark.learned))
        });
        found.unwrap_or_default()
    }

    /// Notes that all of `history` has been read.
    pub(crate) fn put(&self, history: &History, learned: T) {
        let Some(last) = history.last() else { return };
        let mut bookmarks = locked(&self.0);
        // Clearing out only before the table grows keeps the average cost constant.
        if bookmarks.len() == bookmarks.capacity() {
            bookmarks.retain(|_, bookmark| bookmark.message.strong_count() > 0);
            let kept = bookmarks.len();
            bookmarks.reserve(kept);
        }
        let bookmark =
            Bookmark { message: Arc::downgrade(last), messages_read: history.len(), learned };
        bookmarks.insert(Arc::as_ptr(last).addr(), bookmark);
    }
}

/// The messages from the index `first` on, at a cost that depends only on their number.
pub(crate) fn messages_from(history: &History, first: usize) -> Vec<&Arc<Message>> {
    let mut messages: Vec<_> =
        history.iter().rev().take(history.len().saturating_sub(first)).collect();
    messages.reverse();
    messages
}

impl<T> Default for Bookmarks<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> fmt::Debug for Bookmarks<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bookmarks").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_history_continues_at_its_own_bookmark_and_ended_ones_are_forgotten() {
        let bookmarks = Bookmarks::default();
        let mut kept = History::new();
        kept.push(Message::user("same"));
        bookmarks.put(&kept, "kept");
        for _ in 0..1000 {
            let mut other = History::new();
            other.push(Message::user("same"));
            assert_eq!(bookmarks.take(&other), (0, ""));
            bookmarks.put(&other, "other");
        }
        assert!(locked(&bookmarks.0).len() < 20);
        kept.push(Message::assistant("new"));
        assert_eq!(bookmarks.take(&kept), (1, "kept"));
        assert_eq!(messages_from(&kept, 1), [kept.last().unwrap()]);
    }
}
