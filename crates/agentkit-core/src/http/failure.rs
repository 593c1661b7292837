//! Reads the error bodies of model servers.

use serde_json::Value;

use crate::{Error, ErrorKind};

/// Classifies an error body, or with `status` 200 an error inside a stream, and keeps the
/// server's message.
pub fn error_from_body(status: u16, body: &str) -> Error {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let message = json["error"]["message"].as_str().unwrap_or(body.trim());
    let kind = match status {
        401 | 403 => ErrorKind::Auth,
        402 => ErrorKind::Quota,
        408 | 504 => ErrorKind::Timeout,
        413 => ErrorKind::LimitExceeded,
        429 => ErrorKind::RateLimited,
        500.. => ErrorKind::Overloaded,
        400.. => ErrorKind::InvalidRequest,
        _ => ErrorKind::Protocol,
    };
    Error::new(kind, format!("the server answered {status}: {message}")).with_status(status)
}

/// The `Protocol` error for an event whose `data` could not be parsed.
pub fn malformed_event(fault: impl std::fmt::Display, data: &str) -> Error {
    // Far more than is shown in the end, so that a secret is removed before the last cut.
    let start = data.get(..data.floor_char_boundary(64 << 10)).unwrap_or_default();
    Error::new(ErrorKind::Protocol, format!("the server sent a malformed event ({fault}): {start}"))
}
