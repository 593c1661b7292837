//! The JSON and SSE routes.

use std::{sync::Arc, time::Duration};

use agentkit::{
    Decision, Error, ErrorKind, EventStream, Resume, Session, Value, store::ListedSession,
};
use axum::{
    Json, Router,
    extract::{FromRequest, Path, Request, State},
    http::StatusCode,
    response::{
        IntoResponse, Response, Sse,
        sse::{self, KeepAlive},
    },
    routing::{delete, get, post},
};
use futures::{FutureExt, StreamExt, stream};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::{sync::watch, time::timeout};

use crate::{
    connections::{Stage, reached},
    failure::{self, Failure},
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

/// A JSON body that arrived within the client's time limit.
struct Body<T>(T);

impl<T: DeserializeOwned> FromRequest<Api> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, api: &Api) -> Result<Self, Failure> {
        let late = |_| Failure::refusal(StatusCode::REQUEST_TIMEOUT, "the body took too long");
        let read = timeout(api.client_timeout, Json::from_request(request, api));
        let Json(value) = read.await.map_err(late)??;
        Ok(Self(value))
    }
}

pub(crate) fn routes(api: Api) -> Router {
    Router::new()
        .route("/sessions", get(list))
        .route("/sessions/{id}", get(show).delete(remove))
        .route("/sessions/{id}/turns", post(start_turn))
        .route("/sessions/{id}/approvals/{approval}", post(decide))
        .route("/sessions/{id}/pending", delete(discard))
        .route("/sessions/{id}/pending/resume", post(resume))
        .with_state(api)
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
}

async fn start_turn(
    State(api): State<Api>,
    Path(id): Path<String>,
    Body(Prompt { text }): Body<Prompt>,
) -> Result<Response, Failure> {
    if text.trim().is_empty() {
        return Err(Error::new(ErrorKind::InvalidRequest, "`text` is empty").into());
    }
    events(&api, api.sessions.open(&id).await?, |session| session.stream(text)).await
}

#[derive(Deserialize)]
struct Answer {
    allow: bool,
}

async fn decide(
    State(api): State<Api>,
    Path((id, approval)): Path<(String, String)>,
    Body(Answer { allow }): Body<Answer>,
) -> Result<Response, Failure> {
    let decision = if allow { Decision::Allow } else { Decision::Deny("the user said no".into()) };
    let resume = Resume::new().decide(approval, decision);
    events(&api, api.sessions.resume(&id).await?, |session| session.resume_turn(resume)).await
}

async fn resume(State(api): State<Api>, Path(id): Path<String>) -> Result<Response, Failure> {
    let in_use = api.sessions.resume(&id).await?;
    events(&api, in_use, |session| session.resume_turn(Resume::new())).await
}

async fn discard(State(api): State<Api>, Path(id): Path<String>) -> Result<StatusCode, Failure> {
    api.sessions.resume(&id).await?.session.discard_pending().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The response owns the turn, so a client that goes away cancels it.
async fn events(
    api: &Api,
    in_use: InUse,
    start: impl FnOnce(&Session) -> EventStream,
) -> Result<Response, Failure> {
    let mut turn = start(&in_use.session);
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
