//! Errors as responses.

use agentkit::{Error, ErrorKind, Value, json};
use axum::{
    Json,
    extract::rejection::JsonRejection,
    http::StatusCode,
    response::{IntoResponse, Response},
};

pub(crate) struct Failure(StatusCode, Error);

impl Failure {
    pub(crate) fn refusal(status: StatusCode, message: impl Into<String>) -> Self {
        Self(status, Error::new(ErrorKind::InvalidRequest, message))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidRequest => StatusCode::BAD_REQUEST,
            ErrorKind::SessionNotFound => StatusCode::NOT_FOUND,
            ErrorKind::TurnInProgress | ErrorKind::TurnPending | ErrorKind::Conflict => {
                StatusCode::CONFLICT
            }
            ErrorKind::Store | ErrorKind::Cancelled => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error)
    }
}

impl From<JsonRejection> for Failure {
    fn from(rejection: JsonRejection) -> Self {
        Self::refusal(rejection.status(), rejection.body_text())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(as_event(&self.1))).into_response()
    }
}

/// `{"type":"error","kind":"...","message":"..."}`
pub(crate) fn as_event(error: &Error) -> Value {
    json!({"type": "error", "kind": error.kind(), "message": error.message()})
}
