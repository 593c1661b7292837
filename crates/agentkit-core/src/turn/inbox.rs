//! Messages that reach a turn while it runs.

use std::{collections::VecDeque, sync::Arc};

use crate::data::{error::Error, error::ErrorKind, error::Result, message::Message};

const MAX_WAITING: usize = 64;

/// When a message reaches the model.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Delivery {
    BeforeNextCall,
    WhenDone,
}

#[derive(Default)]
pub(super) struct Inbox {
    waiting: VecDeque<(Delivery, Arc<Message>)>,
    /// Messages that the turn has taken, and that are neither stored nor reported yet.
    pub(super) unconfirmed: Vec<Arc<Message>>,
    pub(super) is_closed: bool,
}

impl Inbox {
    pub(super) fn push(&mut self, delivery: Delivery, message: Message) -> Result<()> {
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
        self.waiting.push_back((delivery, Arc::new(message.into_added_input(true)?)));
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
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

    pub(super) fn confirm(&mut self, message: &Arc<Message>) {
        self.unconfirmed.retain(|taken| !Arc::ptr_eq(taken, message));
    }

    /// The messages lose the loop's mark, so that each can be the prompt of a new turn.
    pub(super) fn unsent(&self) -> Vec<Message> {
        let all = self.unconfirmed.iter().chain(self.waiting.iter().map(|(_, message)| message));
        all.map(|message| Message::new(message.role, message.content.clone())).collect()
    }
}
