//! A cloud's own credentials in place of a key.

#[cfg(feature = "aws")]
pub(crate) mod aws;
mod context;
#[cfg(feature = "gcp")]
pub(crate) mod gcp;

use std::time::{Duration, SystemTime};

use agentkit_core::{Error, ErrorKind};
use reqsign_core::time::Timestamp;

/// Credentials that name no expiry are read again after this, since their file can be replaced.
const ASSUMED_LIFE: Duration = Duration::from_secs(900);

fn expiry(stated: Option<Timestamp>) -> SystemTime {
    stated.map_or_else(|| SystemTime::now() + ASSUMED_LIFE, Timestamp::as_system_time)
}

/// The error for credentials that `source` should have given. The fault's own causes are left out,
/// because a parser's message can quote a secret.
fn failure(source: &str, fault: &reqsign_core::Error) -> Error {
    let kind = if fault.is_retryable() { ErrorKind::Transport } else { ErrorKind::Auth };
    Error::new(kind, format!("{source} gave no credentials: {fault}"))
}
