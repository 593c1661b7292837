//! The current session, and running its turns.

use std::{cell::Cell, sync::Arc, time::Duration};

use agentkit::{
    Agent, Error, ErrorKind, Event, EventStream, QueryOptions, Result, Resume, Session,
};
use tokio::signal::unix::SignalKind;

use crate::{
    keyboard::Keyboard,
    options::Options,
    setup,
    terminal::{Style, notice, write_json},
    toolbox::Toolbox,
    transcript::{Transcript, WHOLE_REPLIES},
};

/// A dead process's lease ends within 30 seconds. A live one's never does, so the wait is bounded.
const LEASE_WAIT: Duration = Duration::from_secs(45);

pub(crate) struct Conversation {
    pub(crate) agent: Agent,
    pub(crate) session: Session,
    pub(crate) keyboard: Arc<Keyboard>,
    pub(crate) toolbox: Option<Toolbox>,
    /// Whether the answer of any turn was cut off or refused.
    pub(crate) has_partial_answer: Cell<bool>,
    model: Option<String>,
    json: bool,
    stored: bool,
    interactive: bool,
}

impl Conversation {
    pub(crate) async fn open(options: &Options) -> Result<Self> {
        let keyboard = Arc::new(Keyboard::default());
        let (agent, toolbox) = setup::agent(options, Arc::clone(&keyboard)).await?;
        let session = match &options.session {
            Some(id) => agent.open_session(id, QueryOptions::new()).await?,
            None => agent.create_session(QueryOptions::new()).await?,
        };
        let stored = options.store.is_some();
        if options.session.is_some() && !stored {
            notice(Style::Yellow, "Without --store, the session ends with this run.");
        }
        Ok(Self {
            agent,
            session,
            keyboard,
            toolbox,
            has_partial_answer: Cell::new(false),
            model: options.model.clone(),
            json: options.json,
            stored,
            interactive: options.is_interactive(),
        })
    }

    pub(crate) async fn ask(&self, prompt: &str) -> Result<()> {
        let outcome = async {
            if let Some(model) = &self.model {
                let options = self.session.state().await?.options;
                if options.model.as_ref() != Some(model) {
                    self.session.set_options(options.model(model)).await?;
                }
            }
            self.show(self.session.stream(prompt)).await
        };
        outcome.await.map_err(|error| {
            let cure = match error.kind() {
                ErrorKind::TurnPending => {
                    "add --resume to finish it, or run with no prompt to set it aside"
                }
                ErrorKind::TurnInProgress => {
                    "if its process has died, --resume waits and takes over"
                }
                _ => return error,
            };
            Error::new(error.kind(), format!("{error} ({cure})"))
        })
    }

    /// Continues the unfinished turn, if there is one.
    pub(crate) async fn resume(&self) -> Result<()> {
        let Some(pending) = self.session.pending().await? else {
            notice(Style::Dim, "No turn is unfinished.");
            return Ok(());
        };
        if let Some(left) = pending.leased_for {
            let seconds = left.as_secs() + 1;
            notice(
                Style::Dim,
                &format!(
                    "Another process held this turn. Waiting {seconds} s for its lease to end."
                ),
            );
        }
        match self.show(self.session.resume_turn(Resume::new().wait_for_lease(LEASE_WAIT))).await {
            // Its owner was alive, and finished it during the wait.
            Err(error)
                if error.kind() == ErrorKind::InvalidRequest
                    && self.session.pending().await?.is_none() =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Ends the unfinished turn. If it got as far as calling tools it stays in the history, since
    /// they may have changed things; a prompt that got no reply is forgotten.
    pub(crate) async fn set_aside(&self) -> Result<()> {
        match self.session.pending().await? {
            Some(pending) if pending.messages.len() > 1 => self.session.keep_pending().await,
            Some(_) => self.session.discard_pending().await,
            None => Ok(()),
        }
    }

    /// Prints a turn as it runs. Typed lines steer it, and Ctrl-C ends it with `Cancelled`.
    async fn show(&self, mut events: EventStream) -> Result<()> {
        let mut transcript = Transcript::default();
        let turn = events.handle();
        let listen = async {
            tokio::select! {
                () = crate::received(SignalKind::interrupt()) => {}
                () = self.keyboard.interrupt.notified() => {}
                () = self.keyboard.steer(turn.clone()), if self.interactive => {}
            }
            turn.cancel();
            std::future::pending().await
        };
        let mut began = false;
        let print = async {
            let mut is_partial = false;
            while let Some(event) = events.next().await {
                let event = event?;
                began = true;
                if let Event::MessageStop { stop_reason, .. } = &event {
                    is_partial = !WHOLE_REPLIES.contains(stop_reason);
                }
                if self.json { write_json(&event)? } else { transcript.show(&event)? }
            }
            self.has_partial_answer.update(|earlier| earlier || is_partial);
            Ok::<_, Error>(())
        };
        let outcome = tokio::select! {
            biased;
            never = listen => never,
            outcome = print => outcome,
        };
        drop((events, transcript));
        self.keyboard.end_turn().await;
        if began && outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled) {
            self.set_aside().await?;
        }
        outcome
    }

    /// Gives back the session's lease, says how to return to it, and ends the MCP servers.
    pub(crate) async fn close(self) {
        let used = self.session.history().await.is_ok_and(|history| !history.is_empty())
            || self.session.pending().await.is_ok_and(|pending| pending.is_some());
        if self.stored && used {
            notice(Style::Dim, &format!("To come back, add --session {}", self.session.id()));
        }
        self.session.close().await;
        if let Some(toolbox) = self.toolbox {
            toolbox.mcp.close().await;
        }
    }
}
