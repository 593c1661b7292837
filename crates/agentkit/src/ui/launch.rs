//! Starts or resumes the detached turn that a request asks for.

use std::any::Any;

use super::{
    Filter,
    conversation::Conversation,
    failure::{ended_early, refusal},
};
use crate::{
    Decision, ErrorKind, Follower, Mail, Message, PendingTurn, Query, QueryOptions, Result, Resume,
    Session,
};

/// The name under which a client's decisions are recorded.
const USER: &str = "user";
/// The most messages of a client that wait in an inbox. The rest of it is the application's.
const MAX_UNREAD: usize = 32;

type AddContext = Box<dyn FnOnce(Start) -> Start + Send + Sync>;

#[allow(clippy::large_enum_variant, reason = "there is one for each request, briefly")]
enum Start {
    /// With the message's key, if a repeat of it is to be refused.
    New(Query, Option<String>),
    Resumed(Resume),
}

/// What the application adds to the client's request.
#[derive(Default)]
pub(super) struct Launcher {
    pub(super) options: Option<QueryOptions>,
    pub(super) streams_ahead: bool,
    context: Vec<AddContext>,
}

impl Launcher {
    pub(super) fn add_context(&mut self, value: impl Any + Send + Sync) {
        self.context.push(Box::new(|start| match start {
            Start::New(query, key) => Start::New(query.context(value), key),
            Start::Resumed(resume) => Start::Resumed(resume.context(value)),
        }));
    }

    /// Starts a turn for a client's new message. Returns `None` if it needs none: it is a repeat, or
    /// now waits in the inbox behind someone else's decision or result.
    pub(super) async fn accept(
        &mut self,
        session: &Session,
        conversation: &mut Conversation,
        mail: &Mail,
    ) -> Result<Option<(Follower, Filter)>> {
        let is_placed = |conversation: &Conversation| {
            conversation.turn_with(mail).is_some()
                || (conversation.is_unread(mail) && conversation.pending.is_some())
        };
        if !is_placed(conversation) && conversation.require_no_wait_for_others().is_err() {
            enqueue(session, conversation, mail).await?;
            // The wait may have ended meanwhile, and there may be no worker to answer.
            *conversation = Conversation::load(session).await?;
        }
        if is_placed(conversation) {
            return Ok(None);
        }
        keep_unfinished(session, conversation).await?;
        self.start(session, mail.message.clone(), Some(mail.key.clone())).await.map(Some)
    }

    pub(super) async fn start(
        &mut self,
        session: &Session,
        prompt: Message,
        key: Option<String>,
    ) -> Result<(Follower, Filter)> {
        let query = Query::new(prompt).options(self.options.take().unwrap_or_default());
        self.launch(session, Start::New(query, key)).await
    }

    pub(super) async fn resume(
        &mut self,
        session: &Session,
        pending: &PendingTurn,
        answers: Resume,
    ) -> Result<(Follower, Filter)> {
        self.launch(&session.for_turn(&pending.key), Start::Resumed(answers.decided_by(USER))).await
    }

    async fn launch(&mut self, session: &Session, start: Start) -> Result<(Follower, Filter)> {
        let events = match self.context.drain(..).fold(start, |start, add| add(start)) {
            Start::New(query, Some(key)) => session.stream_once(key, query),
            Start::New(query, None) => session.stream(query),
            Start::Resumed(answers) => session.resume_turn(answers),
        };
        let follower = events.detach().await?.follow().ok_or_else(ended_early)?;
        let filter = Filter::of(&follower);
        Ok((follower, if self.streams_ahead { filter.stream_ahead() } else { filter }))
    }
}

/// Stores a client's message in the inbox, unless it is there already.
pub(super) async fn enqueue(
    session: &Session,
    conversation: &Conversation,
    mail: &Mail,
) -> Result<()> {
    if conversation.unread.len() >= MAX_UNREAD && !conversation.is_unread(mail) {
        let message = format!("{MAX_UNREAD} messages already wait for an answer");
        return Err(refusal(ErrorKind::TurnPending, message));
    }
    session.send(mail.clone()).await
}

/// Makes room for a new prompt. What an unfinished turn has done stays in the history.
pub(super) async fn keep_unfinished(session: &Session, conversation: &Conversation) -> Result<()> {
    // Keeping the turn would end a question that is not the client's to answer.
    conversation.require_no_wait_for_others()?;
    match &conversation.pending {
        Some(pending) => session.for_turn(&pending.key).keep_pending().await,
        None => Ok(()),
    }
}

pub(super) fn decision(is_approved: bool, reason: Option<&str>) -> Decision {
    let reason = reason.filter(|reason| !reason.trim().is_empty());
    match is_approved {
        true => Decision::Allow,
        false => Decision::Deny(reason.unwrap_or("the user said no").into()),
    }
}
