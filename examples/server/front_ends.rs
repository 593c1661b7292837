//! The routes for the AI SDK's `useChat` and for AG-UI. A chat's or thread's id is a session's.

use agentkit::{
    QueryOptions, Value,
    ui::{ag_ui, ai_sdk},
};
use axum::{
    Json, Router,
    body::Body as Stream,
    extract::{DefaultBodyLimit, Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};

use crate::{
    agent::{AG_UI, AI_SDK, FRONT_END},
    api::Api,
    failure::{Explained, Failure},
    request::Body,
};

/// These clients post their whole history each time, with its attachments.
const MAX_BODY_BYTES: usize = 32 << 20;

pub(crate) fn routes() -> Router<Api> {
    Router::new()
        .route("/chat", post(chat))
        .route("/chat/{id}", get(history))
        .route("/chat/{id}/stream", get(resume))
        .route("/ag-ui", post(run))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

async fn chat(
    State(api): State<Api>,
    body: Result<Body<ai_sdk::Request>, Failure>,
) -> Result<Response, Explained> {
    let request = body?.0.options(QueryOptions::new().tag(FRONT_END, AI_SDK));
    let session = api.open(request.id()).await?;
    let events = request.respond(&session).await?;
    Ok((ai_sdk::HEADERS, Stream::from_stream(events)).into_response())
}

async fn history(
    State(api): State<Api>,
    Path(id): Path<String>,
) -> Result<Json<Vec<Value>>, Explained> {
    Ok(Json(match api.find(&id).await? {
        Some(session) => ai_sdk::messages(&session).await?,
        None => Vec::new(),
    }))
}

async fn resume(State(api): State<Api>, Path(id): Path<String>) -> Result<Response, Explained> {
    if let Some(session) = api.find(&id).await?
        && let Some(events) = ai_sdk::follow(&session).await?
    {
        return Ok((ai_sdk::HEADERS, Stream::from_stream(events)).into_response());
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}

async fn run(
    State(api): State<Api>,
    body: Result<Body<ag_ui::Request>, Failure>,
) -> Result<Response, Explained> {
    let request = body?.0.options(QueryOptions::new().tag(FRONT_END, AG_UI));
    let session = api.open(request.id()).await?;
    let events = request.respond(&session).await?;
    Ok((ag_ui::HEADERS, Stream::from_stream(events)).into_response())
}
