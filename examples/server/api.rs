//! The JSON and SSE routes.

use agentkit::{
    Agent, Decision, Error, ErrorKind, EventStream, QueryOptions, Resume, Value,
    store::ListedSession,
};
use axum::{
    Json, Router,
    extract::{Path, State, rejection::JsonRejection},
    http::StatusCode,
    response::{
        IntoResponse, Response, Sse,
        sse::{self, KeepAlive},
    },
    routing::{delete, get, post},
};
use futures::{StreamExt, stream};
use serde::Deserialize;

use crate::{
    failure::{self, Failure},
    transcript,
};

const LISTED_SESSIONS: usize = 50;
const MAX_ID_BYTES: usize = 512;

type Body<T> = Result<Json<T>, JsonRejection>;

pub(crate) fn routes(agent: Agent) -> Router {
    Router::new()
        .route("/sessions", get(list))
        .route("/sessions/{id}", get(show).delete(remove))
        .route("/sessions/{id}/turns", post(start_turn))
        .route("/sessions/{id}/approvals/{approval}", post(decide))
        .route("/sessions/{id}/pending", delete(discard))
        .route("/sessions/{id}/pending/resume", post(resume))
        .with_state(agent)
}

async fn list(State(agent): State<Agent>) -> Result<Json<Vec<ListedSession>>, Failure> {
    Ok(Json(agent.list_sessions(None, LISTED_SESSIONS).await?))
}

async fn show(State(agent): State<Agent>, Path(id): Path<String>) -> Result<Json<Value>, Failure> {
    Ok(Json(transcript::of(&agent.resume_session(checked(&id)?).await?).await?))
}

async fn remove(State(agent): State<Agent>, Path(id): Path<String>) -> Result<StatusCode, Failure> {
    agent.delete_session(checked(&id)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Prompt {
    text: String,
}

async fn start_turn(
    State(agent): State<Agent>,
    Path(id): Path<String>,
    body: Body<Prompt>,
) -> Result<Response, Failure> {
    let Json(Prompt { text }) = body?;
    if text.trim().is_empty() {
        return Err(Error::new(ErrorKind::InvalidRequest, "`text` is empty").into());
    }
    events(agent.open_session(checked(&id)?, QueryOptions::new()).await?.stream(text)).await
}

#[derive(Deserialize)]
struct Answer {
    allow: bool,
}

async fn decide(
    State(agent): State<Agent>,
    Path((id, approval)): Path<(String, String)>,
    body: Body<Answer>,
) -> Result<Response, Failure> {
    let decision =
        if body?.allow { Decision::Allow } else { Decision::Deny("the user said no".into()) };
    let session = agent.resume_session(checked(&id)?).await?;
    events(session.resume_turn(Resume::new().decide(approval, decision))).await
}

async fn resume(State(agent): State<Agent>, Path(id): Path<String>) -> Result<Response, Failure> {
    events(agent.resume_session(checked(&id)?).await?.resume_turn(Resume::new())).await
}

async fn discard(
    State(agent): State<Agent>,
    Path(id): Path<String>,
) -> Result<StatusCode, Failure> {
    agent.resume_session(checked(&id)?).await?.discard_pending().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// To the library a bad id is a fault of the program; here it is the client's.
fn checked(id: &str) -> Result<&str, Error> {
    if id.len() > MAX_ID_BYTES {
        let message = format!("a session id has at most {MAX_ID_BYTES} bytes");
        return Err(Error::new(ErrorKind::InvalidRequest, message));
    }
    Ok(id)
}

/// The response owns the turn, so a client that goes away cancels it.
async fn events(mut turn: EventStream) -> Result<Response, Failure> {
    // A turn that cannot start says so in its first item, in time for the status.
    let first = turn.next().await.transpose()?;
    let events = stream::iter(first.map(Ok)).chain(turn).map(|item| match item {
        Ok(event) => sse::Event::default().json_data(event),
        Err(error) => sse::Event::default().json_data(failure::as_event(&error)),
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}
