//! Whether and when to try again.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;

use super::options::HttpOptions;
use crate::data::{error::Error, error::ErrorKind};
use crate::util::{clock::LONGEST_WAIT, ids};

const REQUEST_ID_HEADERS: [&str; 4] =
    ["request-id", "x-request-id", "apim-request-id", "mistral-correlation-id"];

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

pub(super) fn request_id(headers: &HeaderMap) -> Option<String> {
    REQUEST_ID_HEADERS.iter().find_map(|name| header(headers, name)).map(str::to_owned)
}

/// Adds what a failed response's headers say about retrying.
pub(super) fn with_hints(mut error: Error, headers: &HeaderMap) -> Error {
    if let Some(delay) = retry_after(headers) {
        error = error.with_retry_after(delay);
    }
    match header(headers, "x-should-retry") {
        Some("true") if error.kind() != ErrorKind::Quota => error.with_retryable(true),
        Some("false") => error.with_retryable(false),
        _ => error,
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let number = |name: &str| header(headers, name)?.parse::<f64>().ok().filter(|n| *n > 0.0);
    let seconds = number("retry-after-ms").map(|ms| ms / 1000.0).or_else(|| number("retry-after"));
    if let Some(seconds) = seconds {
        return Some(
            Duration::try_from_secs_f64(seconds).unwrap_or(LONGEST_WAIT).min(LONGEST_WAIT),
        );
    }
    let date = httpdate::parse_http_date(header(headers, "retry-after")?).ok()?;
    date.duration_since(SystemTime::now()).ok()
}

/// The wait before the next attempt, or `None` if there should be none.
pub(super) fn delay(options: &HttpOptions, error: &Error, retries: u32) -> Option<Duration> {
    if !error.is_retryable() || retries >= options.max_retries {
        return None;
    }
    if let Some(asked) = error.retry_after() {
        return (asked <= options.max_retry_after).then_some(asked);
    }
    let jitter = 0.75 + (ids::random() % 1000) as f64 / 4000.0;
    Some(options.first_retry_delay.saturating_mul(1 << retries.min(4)).mul_f64(jitter))
}
