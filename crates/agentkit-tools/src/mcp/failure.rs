//! Why a request to a server has no result.

use std::error::Error;

use rmcp::service::ClientInitializeError;

use super::http::HttpError;
use crate::util::text::{head, one_line};

const MAX_CAUSE_BYTES: usize = 500;

#[derive(Clone)]
pub(super) enum Failure {
    /// The server answered with this error.
    Refused(String),
    /// No usable answer came, so the request may or may not have run.
    Lost(String),
    /// The server wants a token, or a better one, so the request has not run. This is its
    /// `WWW-Authenticate` header.
    Unauthorized(String),
}

impl Failure {
    pub(super) fn cause(&self) -> &str {
        match self {
            Self::Refused(cause) | Self::Lost(cause) => cause,
            Self::Unauthorized(challenge) if challenge.contains("insufficient_scope") => {
                "the token does not allow this (HTTP 403)"
            }
            Self::Unauthorized(_) => "it wants a valid token or a sign-in (HTTP 401)",
        }
    }
}

pub(super) fn check_authorized(challenge: Option<&str>) -> Result<(), Failure> {
    challenge.map_or(Ok(()), |challenge| Err(Failure::Unauthorized(challenge.into())))
}

pub(super) fn explain_start(error: &ClientInitializeError) -> String {
    match error {
        ClientInitializeError::ConnectionClosed(_) => "the connection closed".into(),
        ClientInitializeError::TransportError { error, .. } => root_cause(error),
        _ => shortened(&error.to_string()),
    }
}

/// The innermost cause in a few words, without the names of rmcp's types around it.
pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    let text = match (error.downcast_ref::<HttpError>(), error.source()) {
        (Some(HttpError::UnexpectedServerResponse(text)), _) => text.to_string(),
        (Some(HttpError::Client(cause)), _) => return root_cause(cause),
        (_, Some(cause)) => return root_cause(cause),
        (_, None) => error.to_string(),
    };
    shortened(&text)
}

/// The start of a cause, on one line.
pub(super) fn shortened(cause: &str) -> String {
    head(&one_line(cause), MAX_CAUSE_BYTES).to_owned()
}
