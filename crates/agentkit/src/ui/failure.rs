//! Errors as a client may see them.

use crate::{Error, ErrorKind};

/// The HTTP status for an error that refused a request before its stream began.
pub fn status(error: &Error) -> u16 {
    match error.kind() {
        ErrorKind::InvalidRequest => 400,
        ErrorKind::SessionNotFound => 404,
        ErrorKind::TurnInProgress | ErrorKind::TurnPending | ErrorKind::Conflict => 409,
        ErrorKind::Store | ErrorKind::Cancelled | ErrorKind::Overloaded => 503,
        _ => 500,
    }
}

/// A plain sentence about an error, for the person who is chatting.
///
/// The error's own message can hold host names, paths or a proxy's HTML page. It is passed on only
/// if it says what is wrong with the request. Log the error itself.
pub fn explain(error: &Error) -> String {
    let sentence = match error.kind() {
        ErrorKind::InvalidRequest | ErrorKind::Unsupported if error.status().is_none() => {
            return as_sentence(error.message());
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

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidRequest, message)
}
