//! Turns that outlive their request: starting one, following one, and recording why one failed.

use agentkit::{
    Error, ErrorKind, EventStream, Follower, Result, Session, Value, json,
    ui::{self, Filter},
};
use axum::response::{
    IntoResponse, Response, Sse,
    sse::{self, KeepAlive},
};
use futures::{StreamExt, future::ready};

use crate::failure;

/// The key in a session's metadata of `{"turn": KEY, "reason": SENTENCE}`.
pub(crate) const FAILURE: &str = "failure";
/// The id of an `error` event, which has no cursor. Nothing follows it.
pub(crate) const AFTER_FAILURE: &str = "failed";

/// Returns a follower of the turn, once it holds the lease.
pub(crate) async fn start(turn: EventStream, session: Session) -> Result<Follower> {
    // On a task of its own, so that a failure is recorded even if the client leaves at once.
    let starting = tokio::spawn(async move {
        let follower = ui::detach(&session, turn).await?;
        tokio::spawn(async move {
            if let Err(error) = record_failure(&session).await {
                let session_id = session.id();
                tracing::error!(session_id, ?error, "cannot record how a turn ended");
            }
        });
        Ok(follower)
    });
    starting.await.map_err(|_| Error::new(ErrorKind::Cancelled, "the server is stopping"))?
}

/// A turn's events are kept for only a minute, and the page must give the reason at any later time.
async fn record_failure(session: &Session) -> Result<()> {
    let Some(mut follower) = session.follow(None).await? else { return Ok(()) };
    if session.metadata().await?.contains_key(FAILURE) {
        session.set_metadata(FAILURE, Value::Null).await?;
    }
    while let Some(item) = follower.next().await {
        if let Err(error) = item {
            let reason = Filter::new().error(&error);
            let failure = json!({"turn": follower.turn_key(), "reason": reason.message()});
            session.set_metadata(FAILURE, failure).await?;
        }
    }
    Ok(())
}

/// The turn's events that pass the filter, each with its cursor as its id.
pub(crate) fn respond((follower, mut filter): (Follower, Filter)) -> Response {
    let key = [("x-turn-key", follower.turn_key().to_owned())];
    let events = follower.filter_map(move |item| {
        ready(match item {
            Ok((cursor, event)) => filter
                .event(event)
                .map(|event| sse::Event::default().id(cursor.to_string()).json_data(event)),
            Err(error) => {
                let mut event = failure::as_event(&filter.error(&error));
                event["reason"] = event["message"].clone();
                Some(sse::Event::default().id(AFTER_FAILURE).json_data(event))
            }
        })
    });
    (key, Sse::new(events).keep_alive(KeepAlive::default())).into_response()
}
