//! The routes of a `useChat` backend, for axum.

use axum::extract::{DefaultBodyLimit, Path};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, body::Body, http::StatusCode};

use super::{HEADERS, Request, follow, messages};
use crate::ui::{Refusal, Sse};
use crate::{Agent, ErrorKind, QueryOptions, Result, Session};

/// `useChat` posts its whole history, attachments included.
const MAX_BODY_BYTES: usize = 32 << 20;

type Reply = Result<Response, Refusal>;

/// The routes that a `useChat` page needs. It needs the feature `axum`.
///
/// Each uses the request's `Extension<Agent>`. Have your sign-in layer insert
/// [`agent.for_owner(user)`](Agent::for_owner), so that users reach only their own chats.
///
/// | Route | Does |
/// |---|---|
/// | `POST /api/chat` | [Responds](Request::respond) to a body of up to 32 MiB |
/// | `GET /api/chat/{id}` | Gives the [`messages`], of which a new chat has none |
/// | `GET /api/chat/{id}/stream` | [Follows](follow) the running answer, or gives 204 |
/// | `POST /api/chat/{id}/stop` | [Stops](Session::cancel_turn) it, and gives 204 |
pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new()
        .route("/api/chat", post(chat).layer(DefaultBodyLimit::max(MAX_BODY_BYTES)))
        .route("/api/chat/{id}", get(history))
        .route("/api/chat/{id}/stream", get(reconnect))
        .route("/api/chat/{id}/stop", post(stop))
}

async fn chat(agent: Extension<Agent>, Json(request): Json<Request>) -> Reply {
    let session = agent.open_session(request.id(), QueryOptions::new()).await?;
    Ok(streamed(request.respond(&session).await?))
}

async fn history(agent: Extension<Agent>, id: Path<String>) -> Reply {
    let messages = match existing(&agent, &id).await? {
        Some(session) => messages(&session).await?,
        None => Vec::new(),
    };
    Ok(Json(messages).into_response())
}

async fn reconnect(agent: Extension<Agent>, id: Path<String>) -> Reply {
    let events = match existing(&agent, &id).await? {
        Some(session) => follow(&session).await?,
        None => None,
    };
    Ok(events.map_or_else(|| StatusCode::NO_CONTENT.into_response(), streamed))
}

async fn stop(agent: Extension<Agent>, id: Path<String>) -> Reply {
    agent.resume_session(&id).await?.cancel_turn().await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// A page asks for a chat before its first message and after its erasure, which must store nothing.
async fn existing(agent: &Agent, id: &str) -> Result<Option<Session>> {
    match agent.resume_session(id).await {
        Err(error) if error.kind() == ErrorKind::SessionNotFound => Ok(None),
        session => session.map(Some),
    }
}

fn streamed(events: Sse) -> Response {
    (HEADERS, Body::from_stream(events)).into_response()
}
