//! Messages that a worker answers, and the turns that are not finished yet.

use std::time::Duration;

use agentkit::{Error, ErrorKind, Mail, PendingTurn, Session, Value, json, ui::Filter};
use axum::{
    Json, Router,
    extract::{Path, Query, State, rejection::QueryRejection},
    http::StatusCode,
    routing::{get, post},
};
use serde::Deserialize;

use crate::{
    api::{Api, MAX_ID_BYTES, not_empty},
    failure::Failure,
    request::Body,
};

const MAX_DELAY: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const LISTED_TURNS: usize = 100;

pub(crate) fn routes() -> Router<Api> {
    Router::new().route("/sessions/{id}/messages", post(send)).route("/unfinished", get(unfinished))
}

#[derive(Deserialize)]
struct Sent {
    id: String,
    text: String,
    delay_seconds: Option<f64>,
}

impl Sent {
    /// The checks come before the session is made, so that a refused message leaves no empty one.
    fn into_mail(self) -> Result<Mail, Failure> {
        if !(1..=MAX_ID_BYTES).contains(&self.id.len()) {
            return Err(Failure::invalid(format!("`id` has from 1 to {MAX_ID_BYTES} bytes")));
        }
        match Duration::try_from_secs_f64(self.delay_seconds.unwrap_or(0.0)) {
            Ok(delay) if delay < MAX_DELAY => {
                Ok(Mail::new(self.id, not_empty(self.text)?).after(delay))
            }
            _ => Err(Failure::invalid("`delay_seconds` is at least 0, and less than ten years")),
        }
    }
}

async fn send(
    State(api): State<Api>,
    Path(id): Path<String>,
    Body(sent): Body<Sent>,
) -> Result<StatusCode, Failure> {
    let mail = sent.into_mail()?;
    match api.open(&id).await?.send(mail).await {
        Ok(()) => Ok(StatusCode::ACCEPTED),
        Err(error) if error.kind() == ErrorKind::LimitExceeded => Err(Failure::new(
            StatusCode::TOO_MANY_REQUESTS,
            Error::new(error.kind(), "this session's inbox is full; send the message again later"),
        )),
        Err(error) => Err(error.into()),
    }
}

#[derive(Deserialize)]
struct Paging {
    /// The last `session_id` of the page before.
    after: Option<String>,
}

async fn unfinished(
    State(api): State<Api>,
    paging: Result<Query<Paging>, QueryRejection>,
) -> Result<Json<Vec<Value>>, Failure> {
    let after = match paging?.0.after {
        Some(id) => Some(api.resume(&id).await?),
        None => None,
    };
    let turns = api.agent.unfinished_turns(after.as_ref(), LISTED_TURNS).await?;
    Ok(Json(turns.iter().map(|(session, turn)| row(session, turn)).collect()))
}

fn row(session: &Session, turn: &PendingTurn) -> Value {
    let error = turn.error.as_ref().map(|error| Filter::new().error(error));
    json!({
        "session_id": session.id(),
        "turn": turn.key,
        "status": turn.status,
        "waited_seconds": turn.since.map(|since| since.elapsed().unwrap_or_default().as_secs()),
        "attempts": turn.attempts,
        "error": error.map(|error| json!({"kind": error.kind(), "message": error.message()})),
    })
}
