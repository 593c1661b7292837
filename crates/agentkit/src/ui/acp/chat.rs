//! A session that an editor has open. One prompt spans all the suspensions of its turn.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use agent_client_protocol::v1::schema::{
    ContentBlock, PermissionOption, PermissionOptionKind, RequestPermissionOutcome,
    RequestPermissionRequest, StopReason, ToolCallUpdate,
};
use tokio_util::sync::CancellationToken;

use super::{Editor, connection_failed, content, updates::Updates};
use crate::ui::{
    Filter,
    conversation::Conversation,
    failure::ended_early,
    launch::{Launcher, decision},
    update::Translator,
};
use crate::{
    Decision, Error, ErrorKind, Event, Follower, Message, PendingTurn, Result, Resume, Session,
    ToolError, ToolUse, tools::Bash,
};

const ALLOW: &str = "allow";
const WAITING: &str = "This session waits for someone else's decision, or for a tool to finish.";

pub(super) struct Chat {
    session: Session,
    root: PathBuf,
    /// Cancels the running prompt.
    stop: Mutex<CancellationToken>,
    /// Is held while a prompt runs.
    running: Arc<tokio::sync::Mutex<()>>,
}

impl Chat {
    pub(super) fn new(session: Session, root: PathBuf) -> Arc<Self> {
        Arc::new(Self { session, root, stop: Mutex::default(), running: Arc::default() })
    }

    /// Shows the editor the stored conversation.
    pub(super) async fn replay(&self, editor: Editor) -> Result<()> {
        let conversation = Conversation::load(&self.session).await?;
        let (mut translator, mut updates) = (Translator::default(), self.updates(editor));
        for turn in conversation.turns.iter().chain(&conversation.unstarted()) {
            updates.prompt(turn);
            conversation.replay_with_unread(turn, &mut translator, &mut updates);
        }
        // The next prompt ends a turn that waited for the user.
        if conversation.require_no_wait_for_others().is_ok() {
            updates.fail_open_calls();
        }
        Ok(())
    }

    /// Claims the session for a prompt, and returns its turn.
    pub(super) fn prompt(
        self: Arc<Self>,
        blocks: Vec<ContentBlock>,
        editor: Editor,
    ) -> Result<impl Future<Output = Result<StopReason>> + use<>> {
        let prompt = content::prompt(blocks)?;
        let claim = self.running.clone().try_lock_owned().map_err(|_| {
            Error::new(ErrorKind::TurnInProgress, "a prompt is running; cancel it first")
        })?;
        let stop = CancellationToken::new();
        *self.stop() = stop.clone();
        Ok(async move {
            let (_claim, mut updates) = (claim, self.updates(editor));
            match self.run(prompt, &mut updates, &stop).await {
                Ok(reason) if !stop.is_cancelled() => Ok(reason),
                outcome => {
                    updates.fail_open_calls();
                    match outcome {
                        Err(error) if error.kind() == ErrorKind::MaxTurnsExceeded => {
                            Ok(StopReason::MaxTurnRequests)
                        }
                        Err(error) if !stop.is_cancelled() => Err(error),
                        _ => Ok(StopReason::Cancelled),
                    }
                }
            }
        })
    }

    pub(super) fn cancel(&self) {
        self.stop().cancel();
    }

    /// Ends a running turn, with its commands, and keeps what it has done.
    pub(super) async fn close(&self) {
        self.cancel();
        drop(self.running.lock().await);
        self.session.close().await;
    }

    async fn run(
        &self,
        prompt: Message,
        updates: &mut Updates,
        stop: &CancellationToken,
    ) -> Result<StopReason> {
        let (session, mut launcher) = (&self.session, Launcher::default());
        let mut conversation = Conversation::load(session).await?;
        let mail = conversation.mail(prompt);
        let mut next = launcher.accept(session, &mut conversation, &mail).await?;
        let mut translator = conversation.translator_before(u64::MAX);
        while let Some(turn) = next {
            self.relay(turn, &mut translator, updates, stop).await?;
            if let Some(reason) = updates.stop_reason {
                return Ok(reason);
            }
            let pending = session.pending().await?.ok_or_else(ended_early)?;
            let answers = stop.run_until_cancelled(self.answers(&pending, updates, stop)).await;
            next = match answers.filter(|_| !stop.is_cancelled()).transpose()? {
                Some(Some(answers)) => Some(launcher.resume(session, &pending, answers).await?),
                Some(None) => None,
                None => return self.keep(&pending).await.map(|()| StopReason::Cancelled),
            };
        }
        updates.note(WAITING);
        Ok(StopReason::EndTurn)
    }

    /// Shows the events up to the turn's end or its next suspension.
    async fn relay(
        &self,
        (mut follower, filter): (Follower, Filter),
        translator: &mut Translator,
        updates: &mut Updates,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (mut filter, mut is_stopping) = (filter.for_local_user(), false);
        updates.turn_id = follower.turn_id();
        loop {
            if stop.is_cancelled() && !std::mem::replace(&mut is_stopping, true) {
                self.cancel_turn().await;
            }
            let item = match is_stopping {
                true => Some(follower.next().await),
                false => stop.run_until_cancelled(follower.next()).await,
            };
            let Some(item) = item else { continue };
            let Some(event) = filter.event(item.ok_or_else(ended_early)??.1) else { continue };
            translator.event(&event, updates);
            if matches!(event, Event::TurnEnd { .. }) {
                return Ok(());
            }
        }
    }

    /// What the editor has to say to a suspended turn, or `None` if it waits only for others.
    async fn answers(
        &self,
        pending: &PendingTurn,
        updates: &mut Updates,
        stop: &CancellationToken,
    ) -> Result<Option<Resume>> {
        let mut answers: Option<Resume> = None;
        for call in pending.deferred.iter().filter(|call| call.user_may_answer) {
            let failure = ToolError::public("The user's editor cannot run this tool.");
            answers = Some(answers.unwrap_or_default().result(&call.id, Err(failure)));
        }
        if let Some((approval, shown)) = pending.approval.as_ref().zip(updates.question.take()) {
            let decision = self.ask(&updates.editor, shown, &approval.tool_use, stop).await?;
            answers = Some(answers.unwrap_or_default().decide(&approval.id, decision));
        }
        Ok(answers)
    }

    async fn ask(
        &self,
        editor: &Editor,
        mut shown: ToolCallUpdate,
        call: &ToolUse,
        stop: &CancellationToken,
    ) -> Result<Decision> {
        // An editor may cut a title or fold the content, so the button says that there is more.
        let allow = Bash::requested_access(call).map_or("Allow", |access| {
            shown.fields.content.get_or_insert_default().push(content::fenced(&access).into());
            "Allow beyond the sandbox"
        });
        let options = vec![
            PermissionOption::new(ALLOW, allow, PermissionOptionKind::AllowOnce),
            PermissionOption::new("reject", "Reject", PermissionOptionKind::RejectOnce),
        ];
        let request = RequestPermissionRequest::new(self.session.id().to_owned(), shown, options);
        let response = editor.send_request(request).block_task().await;
        match response.map_err(connection_failed)?.outcome {
            RequestPermissionOutcome::Selected(chosen) if &*chosen.option_id.0 == ALLOW => {
                return Ok(Bash::grant(call));
            }
            RequestPermissionOutcome::Cancelled => stop.cancel(),
            _ => {}
        }
        Ok(decision(false, None))
    }

    /// Ends a suspended turn, unless that would end a question which is not the user's.
    async fn keep(&self, pending: &PendingTurn) -> Result<()> {
        match Conversation::load(&self.session).await?.require_no_wait_for_others() {
            Ok(()) => self.session.for_turn(&pending.key).keep_pending().await,
            Err(_) => Ok(()),
        }
    }

    async fn cancel_turn(&self) {
        // `InvalidRequest` says that no turn is running.
        if let Err(error) = self.session.cancel_turn().await
            && error.kind() != ErrorKind::InvalidRequest
        {
            tracing::warn!(target: "agentkit", %error, "an editor's turn could not be stopped");
        }
    }

    fn updates(&self, editor: Editor) -> Updates {
        Updates::new(editor, self.session.id(), &self.root)
    }

    fn stop(&self) -> MutexGuard<'_, CancellationToken> {
        self.stop.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
