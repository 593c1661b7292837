//! How a request that was too large is recognised, for replies and summaries alike.

use crate::data::{error::Error, error::ErrorKind};

/// The first retry sends three quarters of what overflowed and each later one half of that, so the
/// last sends 2%.
pub(super) const MAX_OVERFLOW_RETRIES: u32 = 6;

/// Whether the server refused the request for its size in bytes. The limits on the size of a reply
/// give errors of the same kind, but not this status.
pub(super) fn is_too_large(error: &Error) -> bool {
    error.kind() == ErrorKind::LimitExceeded && error.status() == Some(413)
}

pub(super) fn window_filled() -> Error {
    let message = "the context window filled up before the model finished its reply";
    Error::new(ErrorKind::ContextOverflow, message)
}
