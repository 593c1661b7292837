//! Errors as responses.

use agentkit::{Error, ErrorKind, Value, json, ui};
use axum::{
    Json,
    extract::rejection::{BytesRejection, JsonRejection, QueryRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};

/// A status, and an error whose message is for the client.
pub(crate) struct Failure(StatusCode, Error);

impl Failure {
    pub(crate) fn new(status: StatusCode, error: Error) -> Self {
        Self(status, error)
    }

    pub(crate) fn refusal(status: StatusCode, message: impl Into<String>) -> Self {
        Self(status, Error::new(ErrorKind::InvalidRequest, message))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::refusal(StatusCode::BAD_REQUEST, message)
    }
}

/// The error's own message goes to the log.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status =
            StatusCode::from_u16(ui::status(&error)).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        Self(status, Error::new(error.kind(), ui::explain(&error)))
    }
}

impl From<JsonRejection> for Failure {
    fn from(rejection: JsonRejection) -> Self {
        Self::refusal(rejection.status(), rejection.body_text())
    }
}

impl From<BytesRejection> for Failure {
    fn from(rejection: BytesRejection) -> Self {
        Self::refusal(rejection.status(), rejection.body_text())
    }
}

impl From<QueryRejection> for Failure {
    fn from(rejection: QueryRejection) -> Self {
        Self::refusal(rejection.status(), rejection.body_text())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(as_event(&self.1))).into_response()
    }
}

/// A refusal as a sentence in plain text, which `useChat` and `HttpAgent` show as it is.
pub(crate) struct Explained(Failure);

impl<E: Into<Failure>> From<E> for Explained {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Explained {
    fn into_response(self) -> Response {
        let Failure(status, error) = self.0;
        (status, error.message().to_owned()).into_response()
    }
}

/// `{"type":"error","kind":"...","message":"..."}`, for an error whose message is for the client.
pub(crate) fn as_event(error: &Error) -> Value {
    json!({"type": "error", "kind": error.kind(), "message": error.message()})
}
