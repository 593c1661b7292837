//! The JSON and SSE routes of sessions.

use std::{
    task::{Context, Poll, ready},
    time::Duration,
};

use agentkit::{
    Agent, Decision, Error, ErrorKind, Event, EventStream, PendingApproval, QueryOptions, Resume,
    Session, Value,
    store::ListedSession,
    ui::{self, Filter},
};
use axum::{
    Json, Router,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{
        IntoResponse, Response, Sse,
        sse::{self, KeepAlive},
    },
    routing::{delete, get, post},
};
use futures::{FutureExt, StreamExt, future, stream};
use serde::Deserialize;
use tokio::sync::watch;

use crate::{
    connections::{Stage, reached},
    detached,
    failure::{self, Failure},
    request::{Body, Meant, OptionalBody},
    transcript,
};

const LISTED_SESSIONS: usize = 50;
pub(crate) const MAX_ID_BYTES: usize = 512;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) agent: Agent,
    /// Whether this replica's clients are staff, who may decide any approval.
    pub(crate) is_for_staff: bool,
    pub(crate) stage: watch::Receiver<Stage>,
    pub(crate) client_timeout: Duration,
    /// It has a receiver for each turn that a response owns, until that turn's lease is given back.
    pub(crate) leases: watch::Sender<()>,
}

impl Api {
    /// The session, which is created if there is none.
    pub(crate) async fn open(&self, id: &str) -> Result<Session, Failure> {
        Ok(self.agent.open_session(checked(id)?, QueryOptions::new()).await?)
    }

    pub(crate) async fn resume(&self, id: &str) -> Result<Session, Failure> {
        Ok(self.agent.resume_session(checked(id)?).await?)
    }

    /// The session, if there is one. A page looks at a new chat before its first message makes it.
    pub(crate) async fn find(&self, id: &str) -> Result<Option<Session>, Failure> {
        match self.agent.resume_session(checked(id)?).await {
            Err(error) if error.kind() == ErrorKind::SessionNotFound => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    pub(crate) fn may_decide(&self, approval: &PendingApproval) -> bool {
        approval.user_may_decide || self.is_for_staff
    }

    /// Fails if the session waits for an answer that the client may neither give nor cut short.
    pub(crate) async fn require_no_wait_for_others(
        &self,
        session: &Session,
    ) -> Result<(), Failure> {
        let Some(turn) = session.pending().await? else { return Ok(()) };
        let why = if turn.approval.is_some_and(|approval| !self.may_decide(&approval)) {
            "this call waits for staff to decide"
        } else if !self.is_for_staff && turn.deferred.iter().any(|call| !call.user_may_answer) {
            "this call waits for its result"
        } else {
            return Ok(());
        };
        Err(Failure::refusal(StatusCode::FORBIDDEN, why))
    }
}

/// To the library a bad id is a fault of the program; here it is the client's.
fn checked(id: &str) -> Result<&str, Failure> {
    if id.is_empty() || id.len() > MAX_ID_BYTES {
        return Err(Failure::invalid(format!("a session id has from 1 to {MAX_ID_BYTES} bytes")));
    }
    Ok(id)
}

pub(crate) fn routes() -> Router<Api> {
    Router::new()
        .route("/sessions", get(list))
        .route("/sessions/{id}", get(show).delete(remove))
        .route("/sessions/{id}/turns", post(start_turn))
        .route("/sessions/{id}/approvals/{approval}", post(decide))
        .route("/sessions/{id}/pending", delete(discard))
        .route("/sessions/{id}/pending/resume", post(resume))
        .route("/sessions/{id}/events", get(follow))
        .route("/sessions/{id}/steer", post(steer))
        .route("/sessions/{id}/cancel", post(cancel))
}

async fn list(State(api): State<Api>) -> Result<Json<Vec<ListedSession>>, Failure> {
    Ok(Json(api.agent.list_sessions(None, LISTED_SESSIONS).await?))
}

async fn show(State(api): State<Api>, Path(id): Path<String>) -> Result<Json<Value>, Failure> {
    Ok(Json(transcript::of(&api, &api.resume(&id).await?).await?))
}

async fn remove(State(api): State<Api>, Path(id): Path<String>) -> Result<StatusCode, Failure> {
    api.agent.delete_session(checked(&id)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Prompt {
    text: String,
    #[serde(default)]
    detach: bool,
}

pub(crate) fn not_empty(text: String) -> Result<String, Failure> {
    match text.trim().is_empty() {
        true => Err(Failure::invalid("`text` is empty")),
        false => Ok(text),
    }
}

async fn start_turn(
    State(api): State<Api>,
    Path(id): Path<String>,
    Body(Prompt { text, detach }): Body<Prompt>,
) -> Result<Response, Failure> {
    let text = not_empty(text)?;
    let session = api.open(&id).await?;
    events(&api, session.stream(text), session, detach).await
}

#[derive(Deserialize)]
struct Answer {
    allow: bool,
    #[serde(default)]
    detach: bool,
}

async fn decide(
    State(api): State<Api>,
    Path((id, approval)): Path<(String, String)>,
    Body(Answer { allow, detach }): Body<Answer>,
) -> Result<Response, Failure> {
    let decision = if allow { Decision::Allow } else { Decision::Deny("the user said no".into()) };
    let session = api.resume(&id).await?;
    api.require_no_wait_for_others(&session).await?;
    let name = if api.is_for_staff { "staff" } else { "user" };
    let turn = session.resume_turn(Resume::new().decide(approval, decision).decided_by(name));
    events(&api, turn, session, detach).await
}

#[derive(Default, Deserialize)]
struct Resumption {
    #[serde(default)]
    detach: bool,
}

async fn resume(
    State(api): State<Api>,
    Path(id): Path<String>,
    meant: Meant,
    OptionalBody(Resumption { detach }): OptionalBody<Resumption>,
) -> Result<Response, Failure> {
    let session = api.resume(&id).await?;
    events(&api, meant.of(&session).resume_turn(Resume::new()), session, detach).await
}

async fn discard(
    State(api): State<Api>,
    Path(id): Path<String>,
    meant: Meant,
) -> Result<StatusCode, Failure> {
    let session = meant.of(&api.resume(&id).await?);
    api.require_no_wait_for_others(&session).await?;
    session.discard_pending().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn follow(
    State(api): State<Api>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let last_seen = headers.get("last-event-id").filter(|id| !id.is_empty());
    if last_seen.is_some_and(|id| id == detached::AFTER_FAILURE) {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let after = last_seen.map(|id| id.to_str().unwrap_or_default().parse()).transpose()?;
    let follower = Filter::follow(&api.resume(&id).await?, after).await?;
    // An `EventSource` reconnects until it gets a 204.
    Ok(follower.map_or_else(|| StatusCode::NO_CONTENT.into_response(), detached::respond))
}

async fn steer(
    State(api): State<Api>,
    Path(id): Path<String>,
    meant: Meant,
    Body(Prompt { text, .. }): Body<Prompt>,
) -> Result<StatusCode, Failure> {
    let text = not_empty(text)?;
    meant.of(&api.resume(&id).await?).steer(text).await.map_err(no_turn)?;
    Ok(StatusCode::ACCEPTED)
}

async fn cancel(
    State(api): State<Api>,
    Path(id): Path<String>,
    meant: Meant,
) -> Result<StatusCode, Failure> {
    let session = meant.of(&api.resume(&id).await?);
    match session.cancel_turn().await {
        // A turn that is suspended has stopped already, and only needs keeping.
        Err(error) if error.kind() == ErrorKind::InvalidRequest => {
            api.require_no_wait_for_others(&session).await?;
            session.keep_pending().await
        }
        outcome => outcome,
    }
    .map_err(no_turn)?;
    Ok(StatusCode::NO_CONTENT)
}

/// A sound request that finds no turn to act on conflicts with the session's state.
fn no_turn(error: Error) -> Failure {
    match error.kind() {
        ErrorKind::InvalidRequest => Failure::refusal(StatusCode::CONFLICT, "no turn is running"),
        _ => error.into(),
    }
}

/// Unless the turn is detached the response owns it, and a client that goes away cancels it.
async fn events(
    api: &Api,
    turn: EventStream,
    session: Session,
    detach: bool,
) -> Result<Response, Failure> {
    if detach {
        let lost = || Error::new(ErrorKind::Cancelled, "the turn cannot be followed");
        let follower = turn.detach().await?.follow().ok_or_else(lost)?;
        return Ok(detached::respond((follower, Filter::new())));
    }
    let mut stopping = reached(Stage::Cancelling, api.stage.clone()).boxed().fuse();
    let lease = Lease { session: Some(session.clone()), counted: api.leases.subscribe() };
    let mut owned = OwnedTurn { turn, lease };
    let mut turn = stream::poll_fn(move |context| {
        if stopping.poll_unpin(context).is_ready() {
            owned.turn.cancel_handle().cancel();
        }
        owned.poll_next(context)
    });
    // A turn that cannot start says so in its first item, in time for the status.
    let first = turn.next().await.transpose()?;
    let mut filter = Filter::new();
    let events = stream::iter(first.map(Ok)).chain(turn).filter_map(move |item| {
        ui::log_failure(&session, item.as_ref());
        let frame = sse::Event::default();
        future::ready(match item {
            Ok(event) => filter.event(event).map(|event| frame.json_data(event)),
            Err(error) => Some(frame.json_data(failure::as_event(&filter.error(&error)))),
        })
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

/// The turn is dropped first, which begins to give back its lease.
struct OwnedTurn {
    turn: EventStream,
    lease: Lease,
}

impl OwnedTurn {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event, Error>>> {
        let item = ready!(self.turn.poll_next_unpin(context));
        if matches!(item, Some(Ok(Event::TurnEnd { .. }))) {
            self.lease.session = None;
        }
        Poll::Ready(item)
    }
}

/// Keeps the process from exiting until a turn that was cut short has given back its lease.
struct Lease {
    /// `None` once the turn has ended by itself.
    session: Option<Session>,
    counted: watch::Receiver<()>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(session) = self.session.take() else { return };
        let counted = self.counted.clone();
        tokio::spawn(async move {
            session.close().await;
            drop(counted);
        });
    }
}
