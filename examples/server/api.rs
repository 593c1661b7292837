//! The JSON and SSE routes of sessions.

use std::{sync::Arc, time::Duration};

use agentkit::{Decision, Error, ErrorKind, EventStream, Resume, Value, store::ListedSession};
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
use futures::{FutureExt, StreamExt, stream};
use serde::Deserialize;
use tokio::sync::watch;

use crate::{
    connections::{Stage, reached},
    detached,
    failure::{self, Failure},
    request::{Body, Meant, OptionalBody},
    sessions::{InUse, Sessions},
    transcript,
};

const LISTED_SESSIONS: usize = 50;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) sessions: Arc<Sessions>,
    pub(crate) stage: watch::Receiver<Stage>,
    pub(crate) client_timeout: Duration,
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
    Ok(Json(api.sessions.agent.list_sessions(None, LISTED_SESSIONS).await?))
}

async fn show(State(api): State<Api>, Path(id): Path<String>) -> Result<Json<Value>, Failure> {
    Ok(Json(transcript::of(&api.sessions.resume(&id).await?.session).await?))
}

async fn remove(State(api): State<Api>, Path(id): Path<String>) -> Result<StatusCode, Failure> {
    api.sessions.delete(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Prompt {
    text: String,
    #[serde(default)]
    detach: bool,
}

fn not_empty(text: String) -> Result<String, Error> {
    match text.trim().is_empty() {
        true => Err(Error::new(ErrorKind::InvalidRequest, "`text` is empty")),
        false => Ok(text),
    }
}

async fn start_turn(
    State(api): State<Api>,
    Path(id): Path<String>,
    Body(Prompt { text, detach }): Body<Prompt>,
) -> Result<Response, Failure> {
    let text = not_empty(text)?;
    let in_use = api.sessions.open(&id).await?;
    events(&api, in_use.session.stream(text), in_use, detach).await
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
    let in_use = api.sessions.resume(&id).await?;
    let turn = in_use.session.resume_turn(Resume::new().decide(approval, decision));
    events(&api, turn, in_use, detach).await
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
    let in_use = api.sessions.resume(&id).await?;
    events(&api, meant.of(&in_use.session).resume_turn(Resume::new()), in_use, detach).await
}

async fn discard(
    State(api): State<Api>,
    Path(id): Path<String>,
    meant: Meant,
) -> Result<StatusCode, Failure> {
    meant.of(&api.sessions.resume(&id).await?.session).discard_pending().await?;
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
    let follower = api.sessions.resume(&id).await?.session.follow(after).await?;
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
    meant.of(&api.sessions.resume(&id).await?.session).steer(text).await.map_err(no_turn)?;
    Ok(StatusCode::ACCEPTED)
}

async fn cancel(
    State(api): State<Api>,
    Path(id): Path<String>,
    meant: Meant,
) -> Result<StatusCode, Failure> {
    let session = meant.of(&api.sessions.resume(&id).await?.session);
    match session.cancel_turn().await {
        // A turn that is suspended or interrupted has stopped already, and only needs keeping.
        Err(error) if error.kind() == ErrorKind::InvalidRequest => session.keep_pending().await,
        outcome => outcome,
    }
    .map_err(no_turn)?;
    Ok(StatusCode::NO_CONTENT)
}

/// A sound request that finds no turn to act on conflicts with the session's state.
fn no_turn(error: Error) -> Failure {
    match error.kind() {
        ErrorKind::InvalidRequest => Failure::refusal(StatusCode::CONFLICT, error.message()),
        _ => error.into(),
    }
}

/// Unless the turn is detached the response owns it, and a client that goes away cancels it.
async fn events(
    api: &Api,
    mut turn: EventStream,
    in_use: InUse,
    detach: bool,
) -> Result<Response, Failure> {
    if detach {
        return Ok(detached::respond(detached::start(turn, in_use).await?));
    }
    let mut stopping = reached(Stage::Cancelling, api.stage.clone()).boxed().fuse();
    let mut turn = stream::poll_fn(move |context| {
        // The stream keeps the session in the cache, whose sessions are closed before the exit.
        let _in_use = &in_use;
        if stopping.poll_unpin(context).is_ready() {
            turn.cancel_handle().cancel();
        }
        turn.poll_next_unpin(context)
    });
    // A turn that cannot start says so in its first item, in time for the status.
    let first = turn.next().await.transpose()?;
    let events = stream::iter(first.map(Ok)).chain(turn).map(|item| match item {
        Ok(event) => sse::Event::default().json_data(event),
        Err(error) => sse::Event::default().json_data(failure::as_event(&error)),
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}
