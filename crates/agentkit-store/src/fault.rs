//! Turning whatever goes wrong inside a store into an agentkit error.

use std::{fmt::Display, iter, sync::Mutex, sync::MutexGuard, sync::PoisonError, time::Duration};

use agentkit_core::{Error, ErrorKind, Result};

/// A driver's error, a text, or a verdict of core such as `Conflict`.
pub(crate) type Fault = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Outcome<T> = Result<T, Fault>;

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Both databases take a limit in milliseconds that fits an `i32`, and read zero as special.
pub(crate) fn check_timeout(timeout: Duration) -> Result<()> {
    if (Duration::from_millis(1)..=Duration::from_secs(24 * 3600)).contains(&timeout) {
        return Ok(());
    }
    Err(crate::config(format!("a store's timeout must be from 1 ms to 24 h, not {timeout:?}")))
}

/// Lets core's verdicts pass, and makes any other fault a `Store` error that says what failed.
pub(crate) fn explain(fault: Fault, action: impl Display, place: &str) -> Error {
    let fault = match fault.downcast::<Error>() {
        Ok(verdict) => return *verdict,
        Err(fault) => fault,
    };
    let mut message = format!("{place}: cannot {action}: {fault}");
    for cause in iter::successors(fault.source(), |error| error.source()).take(8) {
        let cause = cause.to_string();
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    Error::new(ErrorKind::Store, message).with_source(fault)
}

/// A panic under one of the store's locks leaves its data whole.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
