//! Turns that outlive their request: starting one, following one, and recording why one failed.

use agentkit::{Error, ErrorKind, EventStream, Follower, Result, Session, Value, json, ui};
use axum::response::{
    IntoResponse, Response, Sse,
    sse::{self, KeepAlive},
};
use futures::StreamExt;

use crate::failure;

/// The key in a session's metadata of `{"turn": KEY, "reason": SENTENCE}`.
pub(crate) const FAILURE: &str = "failure";
/// The id of an `error` event, which has no cursor. Nothing follows it.
pub(crate) const AFTER_FAILURE: &str = "failed";

/// Returns a follower of the turn, once it holds the lease.
pub(crate) async fn start(turn: EventStream, session: Session) -> Result<Follower> {
    let stopping = || Error::new(ErrorKind::Cancelled, "the server is stopping");
    // On a task of its own, so that a failure is recorded even if the client leaves at once.
    let starting = tokio::spawn(async move {
        let handle = turn.detach().await?;
        let follow = || handle.follow().ok_or_else(stopping);
        let watched = follow()?;
        tokio::spawn(async move {
            if let Err(error) = record_failure(watched, &session).await {
                eprintln!("cannot record how a turn of {:?} ended: {error}", session.id());
            }
        });
        follow()
    });
    starting.await.map_err(|_| stopping())?
}

/// A turn's events are kept for only a minute, and the page must give the reason at any later time.
async fn record_failure(mut follower: Follower, session: &Session) -> Result<()> {
    if session.metadata().await?.contains_key(FAILURE) {
        session.set_metadata(FAILURE, Value::Null).await?;
    }
    while let Some(item) = follower.next().await {
        if let Err(error) = item {
            let failure = json!({"turn": follower.turn_key(), "reason": ui::explain(&error)});
            session.set_metadata(FAILURE, failure).await?;
        }
    }
    Ok(())
}

/// The turn's events, each with its cursor as its id.
pub(crate) fn respond(follower: Follower) -> Response {
    let key = [("x-turn-key", follower.turn_key().to_owned())];
    let events = follower.map(|item| match item {
        Ok((cursor, event)) => sse::Event::default().id(cursor.to_string()).json_data(event),
        Err(error) => {
            let mut event = failure::as_event(&error);
            event["reason"] = ui::explain(&error).into();
            sse::Event::default().id(AFTER_FAILURE).json_data(event)
        }
    });
    (key, Sse::new(events).keep_alive(KeepAlive::default())).into_response()
}
