//! The current session, and running its turns.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    time::Duration,
};

use agentkit::{
    Agent, Error, ErrorKind, Event, EventStream, QueryOptions, Result, Resume, Session, Value,
    tools::Toolbox,
};
use tokio::signal::unix::SignalKind;

use crate::{
    approval::Approver,
    cost::Tally,
    options::Options,
    setup::Setup,
    terminal::{Style, notice, write_json},
    transcript::{Transcript, WHOLE_REPLIES},
};

/// A dead process's lease ends within 30 seconds. A live one's never does, so the wait is bounded.
const LEASE_WAIT: Duration = Duration::from_secs(45);

pub(crate) struct Conversation {
    pub(crate) agent: Agent,
    pub(crate) session: Session,
    pub(crate) setup: Setup,
    pub(crate) approver: Arc<Approver>,
    pub(crate) toolbox: Option<Toolbox>,
    pub(crate) tally: RefCell<Tally>,
    /// Whether the answer of any turn was cut off or refused.
    pub(crate) has_partial_answer: Cell<bool>,
}

impl Conversation {
    pub(crate) async fn open(options: &Options) -> Result<Self> {
        let (setup, approver) = (Setup::load(options).await?, Arc::new(Approver::default()));
        let toolbox = setup.toolbox(options.root.as_deref(), Vec::new()).await?.map(|toolbox| {
            let (approver, rules) = (Arc::clone(&approver), toolbox.permissions().clone());
            toolbox.on_ask(move |question| Arc::clone(&approver).decide(question, rules.clone()))
        });
        // This comes last, so that a mistake in the other options starts no server.
        let toolbox = setup.start(toolbox).await?;
        let agent = setup.agent(toolbox.as_ref())?;
        let session = match &options.session {
            Some(id) => agent.open_session(id, QueryOptions::new()).await?,
            None => agent.create_session(QueryOptions::new()).await?,
        };
        if options.session.is_some() && options.store.is_none() {
            notice(Style::Yellow, "Without --store, the session ends with this run.");
        }
        let (tally, has_partial_answer) = Default::default();
        Ok(Self { agent, session, setup, approver, toolbox, tally, has_partial_answer })
    }

    /// The model of the next turn.
    pub(crate) async fn model(&self) -> Result<String> {
        Ok(self
            .setup
            .options
            .model
            .clone()
            .or(self.session.info().await?.model)
            .unwrap_or_default())
    }

    /// Changes the model as `--model` would, for tasks and later sessions too.
    pub(crate) async fn set_model(&mut self, model: &str) -> Result<()> {
        let options = self.session.state().await?.options;
        self.session.set_options(options.model(model)).await?;
        self.setup.options.model = Some(model.into());
        self.agent = self.setup.agent(self.toolbox.as_ref())?;
        self.session = self.agent.resume_session(self.session.id()).await?;
        Ok(())
    }

    /// Replaces the conversation so far with a summary, in what the model sees.
    pub(crate) async fn compact(&self) -> Result<()> {
        self.set_aside().await?;
        notice(Style::Dim, "Summarising the conversation.");
        let calls = tokio::select! {
            calls = self.session.compact() => calls,
            () = crate::received(SignalKind::interrupt()) => Err(crate::stopped_by("Ctrl-C")),
        };
        self.tally.borrow_mut().add_calls(calls.as_deref().unwrap_or_else(Error::ledger));
        notice(
            Style::Dim,
            if calls?.is_empty() { "There is nothing new to summarise." } else { "Done." },
        );
        Ok(())
    }

    /// The last line of `--json`.
    pub(crate) fn result(&self) -> Value {
        self.tally.borrow().result(self.session.id(), self.setup.prices.as_ref())
    }

    pub(crate) async fn ask(&self, prompt: &str) -> Result<()> {
        let outcome = async {
            if let Some(model) = &self.setup.options.model {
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
        let (options, keyboard) = (&self.setup.options, &self.approver.keyboard);
        let mut transcript = Transcript::default();
        let turn = events.handle();
        let listen = async {
            tokio::select! {
                () = crate::received(SignalKind::interrupt()) => {}
                () = keyboard.interrupt.notified() => {}
                () = keyboard.steer(turn.clone()), if options.is_interactive() => {}
            }
            turn.cancel();
            std::future::pending().await
        };
        let mut began = false;
        let print = async {
            let (mut is_partial, mut waiting) = (false, Vec::new());
            while let Some(event) = events.next().await {
                let event = event?;
                began = true;
                if let Event::MessageStop { stop_reason, .. } = &event {
                    is_partial = !WHOLE_REPLIES.contains(stop_reason);
                }
                self.tally.borrow_mut().add_event(&event);
                // Other tasks go on during a question, and must not print over it.
                let is_asking = !options.json && self.approver.is_asking();
                if !(is_asking && is_progress(&event)) {
                    waiting.push(event);
                }
                for event in waiting.extract_if(.., |_| !is_asking) {
                    if options.json { write_json(&event)? } else { transcript.show(&event)? }
                }
            }
            self.has_partial_answer.update(|earlier| earlier || is_partial);
            Ok::<_, Error>(())
        };
        let outcome = tokio::select! {
            biased;
            never = listen => never,
            outcome = print => outcome,
        };
        drop(transcript);
        // The turn is still running only if printing has failed.
        turn.cancel();
        let summary = events.finish_partial().await;
        self.tally.borrow_mut().add_turn(summary);
        keyboard.end_turn().await;
        if began && outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled) {
            self.set_aside().await?;
        }
        outcome
    }

    /// Gives back the session's lease, says how to return to it, and ends the MCP servers.
    pub(crate) async fn close(self) {
        let used = self.session.history().await.is_ok_and(|history| !history.is_empty())
            || self.session.pending().await.is_ok_and(|pending| pending.is_some());
        if self.setup.options.store.is_some() && used {
            notice(Style::Dim, &format!("To come back, add --session {}", self.session.id()));
        }
        self.session.close().await;
        if let Some(toolbox) = self.toolbox {
            toolbox.close().await;
        }
    }
}

fn is_progress(event: &Event) -> bool {
    match event {
        Event::Nested { event, .. } => is_progress(event),
        own => matches!(own, Event::ToolProgress { .. }),
    }
}
