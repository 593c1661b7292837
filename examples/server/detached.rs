//! The events of a turn that outlives its request.

use agentkit::{Follower, ui::Filter};
use axum::response::{
    IntoResponse, Response, Sse,
    sse::{self, KeepAlive},
};
use futures::{StreamExt, future::ready};

use crate::failure;

/// The id of an `error` event, which has no cursor. Nothing follows it.
pub(crate) const AFTER_FAILURE: &str = "failed";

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
