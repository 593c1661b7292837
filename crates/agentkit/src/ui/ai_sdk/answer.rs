//! The answer to a user's message: that of the turn which it starts, joins or waits for.

use std::time::Duration;

use tokio::time::sleep;

use super::{chunks::Chunks, follow, whole_answer};
use crate::ui::{
    Sse,
    conversation::Conversation,
    explain,
    launch::{Launcher, enqueue},
    sse::SseEncoder,
    update::{Encoder, Update},
};
use crate::{Error, ErrorKind, Mail, Result, Resume, Session};

/// How often a message that waits for a running turn looks at the session.
const POLL: Duration = Duration::from_millis(250);
/// How often it looks for the turn of a worker or another request that came first.
const MAX_RACES: usize = 20;

pub(super) struct Answer {
    pub(super) session: Session,
    pub(super) mail: Mail,
    pub(super) can_reset_step: bool,
}

impl Answer {
    pub(super) async fn stream(self, launcher: Launcher, chat: Conversation) -> Result<Sse> {
        // Options can restrict a turn, and a message from the inbox would run without them.
        if launcher.options.is_some() || !self.is_held_up(&chat).await? {
            return self.run(launcher, chat).await;
        }
        enqueue(&self.session, &chat, &self.mail).await?;
        Ok(Sse::once_ready(async move {
            self.run_in_its_turn(launcher).await.unwrap_or_else(|error| {
                let mut chunks = Chunks::new(format!("{}-answer", self.mail.key));
                chunks.update(Update::Failure(&Error::new(error.kind(), explain(&error))));
                Sse::whole(chunks.take_frames())
            })
        }))
    }

    /// Whether a turn is running that has not taken the message.
    async fn is_held_up(&self, chat: &Conversation) -> Result<bool> {
        Ok(match &chat.pending {
            _ if chat.turn_with(&self.mail).is_some() => false,
            Some(pending) => pending.leased_for.is_some(),
            // A turn that is not resumable shows only in its events.
            None => self.session.follow(None).await?.is_some_and(|turn| turn.is_running()),
        })
    }

    /// Waits until the running turn has taken the message, or has ended or lost its lease.
    async fn wait(&self) -> Result<Conversation> {
        loop {
            sleep(POLL).await;
            let chat = Conversation::load(&self.session).await?;
            if !self.is_held_up(&chat).await? {
                return Ok(chat);
            }
        }
    }

    async fn run_in_its_turn(&self, launcher: Launcher) -> Result<Sse> {
        use ErrorKind::{Conflict, TurnInProgress, TurnPending};
        let mut outcome = self.run(launcher, self.wait().await?).await;
        for _ in 0..MAX_RACES {
            match outcome.as_ref().map_err(Error::kind) {
                Err(Conflict | TurnInProgress | TurnPending) => {}
                _ => break,
            }
            outcome = self.show(&self.wait().await?).await;
        }
        outcome
    }

    /// Starts or resumes a turn, if the message needs that.
    async fn run(&self, mut launcher: Launcher, mut chat: Conversation) -> Result<Sse> {
        let mut turn = launcher.accept(&self.session, &mut chat, &self.mail).await?;
        let is_ours = chat.turn_with(&self.mail).is_none_or(|own| chat.pending_of(own).is_some());
        if let Some(pending) = chat.interrupted().filter(|pending| pending.leased_for.is_none())
            && turn.is_none()
            && is_ours
        {
            turn = Some(launcher.resume(&self.session, pending, Resume::new()).await?);
        }
        match turn {
            Some(turn) => Ok(whole_answer(turn, &chat, self.can_reset_step)),
            None => self.show(&chat).await,
        }
    }

    /// Follows or replays the turn that has taken the message, or for which it waits.
    async fn show(&self, chat: &Conversation) -> Result<Sse> {
        let busy = || Error::new(ErrorKind::TurnInProgress, "a turn is running");
        let awaited = chat.turns.last().filter(|turn| chat.pending_of(turn).is_some());
        let turn = chat.turn_with(&self.mail).or(awaited).ok_or_else(busy)?;
        let pending = chat.pending_of(turn);
        if pending.is_some_and(|turn| turn.leased_for.is_some() || chat.interrupted().is_some()) {
            return follow(&self.session).await?.ok_or_else(busy);
        }
        let mut chunks = Chunks::new(turn.name.clone());
        let mut translator = chat.translator_before(turn.id.unwrap_or(0));
        chat.replay(turn, &mut translator, &mut chunks);
        if turn.id.is_none() || pending.is_some() {
            let usage = pending.map(|pending| pending.usage).unwrap_or_default();
            chunks.update(Update::End { stop_reason: None, usage });
        }
        Ok(Sse::whole(chunks.take_frames()))
    }
}
