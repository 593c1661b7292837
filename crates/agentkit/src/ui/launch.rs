//! Starts or resumes the detached turn that a request asks for.

use std::any::Any;

use super::conversation::Conversation;
use crate::{
    Decision, Error, ErrorKind, Follower, Message, PendingTurn, Query, QueryOptions, Result,
    Resume, Session,
};

type AddContext = Box<dyn FnOnce(Start) -> Start + Send + Sync>;

#[allow(clippy::large_enum_variant, reason = "there is one for each request, briefly")]
enum Start {
    New(Query),
    Resumed(Resume),
}

/// What the application adds to the client's request.
#[derive(Default)]
pub(super) struct Launcher {
    pub(super) options: QueryOptions,
    context: Vec<AddContext>,
}

impl Launcher {
    pub(super) fn add_context(&mut self, value: impl Any + Send + Sync) {
        self.context.push(Box::new(|start| match start {
            Start::New(query) => Start::New(query.context(value)),
            Start::Resumed(resume) => Start::Resumed(resume.context(value)),
        }));
    }

    pub(super) async fn start(mut self, session: &Session, prompt: Message) -> Result<Follower> {
        let query = Query::new(prompt).options(std::mem::take(&mut self.options));
        self.launch(session, Start::New(query)).await
    }

    pub(super) async fn resume(
        self,
        session: &Session,
        pending: &PendingTurn,
        answers: Resume,
    ) -> Result<Follower> {
        self.launch(&session.for_turn(&pending.key), Start::Resumed(answers)).await
    }

    async fn launch(self, session: &Session, start: Start) -> Result<Follower> {
        let events = match self.context.into_iter().fold(start, |start, add| add(start)) {
            Start::New(query) => session.stream(query),
            Start::Resumed(answers) => session.resume_turn(answers),
        };
        let follower = events.detach().await?.follow();
        follower.ok_or_else(|| Error::new(ErrorKind::Cancelled, "the turn cannot be followed"))
    }
}

/// Makes room for a new prompt. What an unfinished turn has done stays in the history.
pub(super) async fn keep_unfinished(session: &Session, conversation: &Conversation) -> Result<()> {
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
