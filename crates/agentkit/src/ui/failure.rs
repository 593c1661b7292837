//! Errors as a client may see them, and their causes for the log.

use std::error::Error as _;

use crate::{Error, ErrorKind};

/// The source of each error whose message was written for the client.
const FOR_THE_CLIENT: &str = "the client is told this";

/// The HTTP status for an error that refused a request before its stream began.
pub fn status(error: &Error) -> u16 {
    match error.kind() {
        ErrorKind::InvalidRequest => 400,
        ErrorKind::SessionNotFound => 404,
        ErrorKind::TurnInProgress | ErrorKind::TurnPending | ErrorKind::Conflict => 409,
        ErrorKind::Store | ErrorKind::Cancelled | ErrorKind::Overloaded => 503,
        ErrorKind::Timeout => 504,
        _ => 500,
    }
}

/// Logs an error that refused a request, and returns a plain sentence for the person who is chatting.
///
/// The error's own message can hold host names, paths or a proxy's HTML page. It is passed on only
/// if this module wrote it, to say what is wrong with the request.
pub fn explain(error: &Error) -> String {
    match status(error) {
        500.. => tracing::error!(target: "agentkit", ?error, "a request failed"),
        _ => tracing::info!(target: "agentkit", ?error, "a request was refused"),
    }
    sentence(error)
}

pub(super) fn sentence(error: &Error) -> String {
    if error.source().is_some_and(|source| source.to_string() == FOR_THE_CLIENT) {
        return as_sentence(error.message());
    }
    let sentence = match error.kind() {
        ErrorKind::InvalidRequest if error.status().is_none() => {
            "This request cannot be carried out."
        }
        ErrorKind::InvalidRequest | ErrorKind::Unsupported => {
            "The model could not take this request."
        }
        ErrorKind::TurnInProgress => "An answer is still being written. Wait for it, or stop it.",
        ErrorKind::TurnPending => "The last answer is unfinished.",
        ErrorKind::Conflict => "This chat was changed somewhere else.",
        ErrorKind::SessionNotFound => "This chat does not exist.",
        ErrorKind::Cancelled => "The answer was interrupted.",
        ErrorKind::MaxTurnsExceeded => "The answer took too many steps.",
        ErrorKind::Auth => "The model's provider refused this server's key.",
        ErrorKind::Quota | ErrorKind::BudgetExceeded => "The spending limit has been reached.",
        ErrorKind::RateLimited => "The model is getting too many requests. Try again shortly.",
        ErrorKind::Overloaded => "The model's server is overloaded or has failed.",
        ErrorKind::Timeout => "The model took too long to answer.",
        ErrorKind::Transport => "The connection to the model failed.",
        ErrorKind::Protocol | ErrorKind::InvalidOutput => "The model's answer could not be used.",
        ErrorKind::ContextOverflow => "This chat is too long for the model.",
        ErrorKind::LimitExceeded => "The request or its answer is too large.",
        ErrorKind::Refused => "The model declined to answer.",
        ErrorKind::Tool => "A tool failed.",
        ErrorKind::Store | ErrorKind::CommitUnknown => "The chat could not be loaded or saved.",
        _ => "Something went wrong on the server.",
    };
    sentence.to_owned()
}

fn as_sentence(message: &str) -> String {
    let mut rest = message.trim_end_matches('.').chars();
    rest.next().into_iter().flat_map(char::to_uppercase).chain(rest).chain(['.']).collect()
}

/// An error whose message is for the client.
pub(super) fn refusal(kind: ErrorKind, message: impl Into<String>) -> Error {
    Error::new(kind, message).with_source(FOR_THE_CLIENT)
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    refusal(ErrorKind::InvalidRequest, message)
}

pub(super) fn ended_early() -> Error {
    Error::new(ErrorKind::Cancelled, "the turn's events ended early")
}

/// A turn's own process logs its failure. It cannot if it has died, or if only a follower's reads fail.
pub(super) fn log_lost_turn(session_id: &str, error: &Error) {
    if matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Store) {
        tracing::warn!(target: "agentkit", session_id, ?error, "a follower lost its turn");
    }
}
