//! Whether and when to try again.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;
use time::{
    OffsetDateTime, PrimitiveDateTime, format_description, format_description::well_known::Rfc2822,
};

use super::options::HttpOptions;
use crate::data::{error::Error, error::ErrorKind};
use crate::util::{clock::LONGEST_WAIT, ids};

const REQUEST_ID_HEADERS: [&str; 5] =
    ["request-id", "x-request-id", "apim-request-id", "mistral-correlation-id", "x-amzn-requestid"];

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
    let date = http_date(header(headers, "retry-after")?)?;
    SystemTime::from(date).duration_since(SystemTime::now()).ok()
}

/// Reads HTTP's date format, and the two obsolete ones that RFC 9110 asks a client to accept.
fn http_date(text: &str) -> Option<OffsetDateTime> {
    const RFC_850: &str = "[weekday], [day]-[month repr:short]-[year] [hour]:[minute]:[second] GMT";
    const ASCTIME: &str = "[weekday repr:short] [month repr:short] [day padding:space] \
                           [hour]:[minute]:[second] [year]";
    let obsolete = |text: &str, format| {
        let format = format_description::parse_borrowed::<2>(format).ok()?;
        PrimitiveDateTime::parse(text, &format).ok().map(PrimitiveDateTime::assume_utc)
    };
    let date = OffsetDateTime::parse(text, &Rfc2822).ok().or_else(|| obsolete(text, ASCTIME));
    date.or_else(|| {
        // RFC 850 writes the year with two digits, and those from 70 are in the last century.
        let (day, year_and_time) = text.rsplit_once('-')?;
        let century = if year_and_time < "70" { 20 } else { 19 };
        obsolete(&format!("{day}-{century}{year_and_time}"), RFC_850)
    })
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

#[cfg(test)]
mod tests {
    #[test]
    fn each_form_of_an_http_date_is_read() {
        let seconds = |text| super::http_date(text).map(|date| date.unix_timestamp());
        for text in [
            "Sun, 06 Nov 1994 08:49:37 GMT",
            "Sunday, 06-Nov-94 08:49:37 GMT",
            "Sun Nov  6 08:49:37 1994",
        ] {
            assert_eq!(seconds(text), Some(784_111_777), "{text}");
        }
        assert_eq!(seconds("Friday, 01-Jan-27 00:00:00 GMT"), Some(1_798_761_600));
        assert_eq!(seconds("-3"), None);
    }
}
