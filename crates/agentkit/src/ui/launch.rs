//! Starts or resumes the detached turn that a request asks for.

use std::any::Any;

use tracing::Instrument;

use super::{Filter, conversation::Conversation, log_failure};
use crate::{
    Decision, Error, ErrorKind, EventStream, Follower, Message, PendingTurn, Query, QueryOptions,
    Result, Resume, Session,
};

/// The name under which a client's decisions are recorded.
const USER: &str = "user";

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
    pub(super) streams_ahead: bool,
    context: Vec<AddContext>,
}

impl Launcher {
    pub(super) fn add_context(&mut self, value: impl Any + Send + Sync) {
        self.context.push(Box::new(|start| match start {
            Start::New(query) => Start::New(query.context(value)),
            Start::Resumed(resume) => Start::Resumed(resume.context(value)),
        }));
    }

    pub(super) async fn start(
        mut self,
        session: &Session,
        prompt: Message,
    ) -> Result<(Follower, Filter)> {
        let query = Query::new(prompt).options(std::mem::take(&mut self.options));
        self.launch(session, Start::New(query)).await
    }

    pub(super) async fn resume(
        self,
        session: &Session,
        pending: &PendingTurn,
        answers: Resume,
    ) -> Result<(Follower, Filter)> {
        self.launch(&session.for_turn(&pending.key), Start::Resumed(answers.decided_by(USER))).await
    }

    async fn launch(self, session: &Session, start: Start) -> Result<(Follower, Filter)> {
        let events = match self.context.into_iter().fold(start, |start, add| add(start)) {
            Start::New(query) => session.stream(query),
            Start::Resumed(answers) => session.resume_turn(answers),
        };
        let follower = detach(session, events).await?;
        let filter = Filter::of(&follower);
        Ok((follower, if self.streams_ahead { filter.stream_ahead() } else { filter }))
    }
}

/// [Detaches](EventStream::detach) a turn of `session`, and logs the cause of each of its failures
/// once, whoever reads it. Resume a turn in this way when your staff have decided.
///
/// # Errors
/// As [`EventStream::detach`].
pub async fn detach(session: &Session, turn: EventStream) -> Result<Follower> {
    let lost = || Error::new(ErrorKind::Cancelled, "the turn cannot be followed");
    let session = session.clone();
    let start = async move {
        let handle = turn.detach().await?;
        let mut watched = handle.follow().ok_or_else(lost)?;
        let watch = async move {
            while let Some(item) = watched.next().await {
                log_failure(&session, item.as_ref().map(|(_, event)| event));
            }
        };
        tokio::spawn(watch.in_current_span());
        handle.follow().ok_or_else(lost)
    };
    // On a task of its own, so that the turn is watched even if the client leaves at once.
    tokio::spawn(start.in_current_span()).await.map_err(|_| lost())?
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
