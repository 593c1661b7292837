//! Reads the failures of model servers, from their bodies and their headers.
//!
//! One reader serves all protocols, because gateways pass on each other's errors.

use std::time::{Duration, SystemTime};

use reqwest::{Response, header::HeaderMap};
use serde_json::Value;

use super::overflow;
use crate::data::{error::Error, error::ErrorKind};
use crate::util::{clock::LONGEST_WAIT, text::start};

/// How much of a server's message is kept. It is far more than an error finally shows, so that a
/// secret is still whole when it is scrubbed.
const MAX_QUOTED_BYTES: usize = 64 << 10;
const MAX_PARSED_BYTES: usize = 1 << 20;

const QUOTA_CODES: &[&str] = &[
    "insufficient_quota",
    "billing_error",
    "billing_hard_limit_reached",
    "credit_balance_exhausted",
    "enforced_spend_limit_reached",
    "organization_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "project_spend_limit_exceeded",
    "usage_limit_reached",
    "ServiceQuotaExceededException",
];
const QUOTA_PHRASES: &[&str] = &["credit balance is too low", "you have reached your specified"];
const OVERFLOW_CODES: &[&str] = &["context_length_exceeded", "exceed_context_size_error"];
const REFUSAL_CODES: &[&str] = &["content_filter", "policy", "refusal"];
/// OpenAI's code for a flagged prompt also stands for other faults.
const REFUSAL_PHRASES: &[&str] = &["violating our usage polic"];
/// Some servers answer a bad key with a 400.
const BAD_KEY_PHRASES: &[&str] = &["api key not valid", "valid api key", "incorrect api key"];
/// An error inside a stream has no HTTP status, so one is inferred from a part of its code.
const STATUS_BY_CODE: &[(&str, u16)] = &[
    ("authentication", 401),
    ("api_key", 401),
    ("permission", 403),
    ("rate_limit", 429),
    ("too_many_requests", 429),
    ("resource_exhausted", 429),
    ("throttling", 429),
    ("too_large", 413),
    ("timeout", 504),
    ("server_error", 500),
    ("overloaded", 503),
    ("not_found", 404),
    ("invalid", 400),
    ("unsupported", 400),
    ("image", 400),
];

/// Classifies an error body, or with `status` 200 an error inside a stream, and keeps the
/// server's message.
pub fn error_from_body(status: u16, body: &str) -> Error {
    let json = serde_json::from_str(start(body, MAX_PARSED_BYTES)).unwrap_or_default();
    let report = Report::read(&json, body);
    let in_stream = status < 300;
    let meant = if in_stream { report.implied_status() } else { status };
    let code = report.codes.first().map(|code| format!(" ({code})")).unwrap_or_default();
    let lead = if in_stream { "reported an error".into() } else { format!("answered {status}") };
    let text = if report.message.is_empty() { "no message" } else { &report.message };
    let message = format!("the server {lead}{code}: {}", start(text, MAX_QUOTED_BYTES));
    let error = Error::new(report.kind(meant, in_stream), message).with_status(status);
    let delay = report.retry_delay.filter(|_| error.is_retryable());
    delay.into_iter().fold(error, Error::with_retry_after)
}

/// The `Protocol` error for an event whose `data` could not be parsed.
pub fn malformed_event(fault: impl std::fmt::Display, data: &str) -> Error {
    let (fault, data) = (fault.to_string(), start(data, MAX_QUOTED_BYTES));
    let fault = start(&fault, MAX_QUOTED_BYTES);
    Error::new(ErrorKind::Protocol, format!("the server sent a malformed event ({fault}): {data}"))
}

/// The parts of an error body, read from any server's layout.
struct Report<'a> {
    message: String,
    /// The error's codes and types, the most specific first.
    codes: Vec<&'a str>,
    /// An HTTP status given inside the body.
    status: Option<u64>,
    /// Whether it lists a moderator's reasons, as OpenRouter's 403 for flagged input does.
    is_flagged: bool,
    /// OpenRouter answers 402 while the calls in flight hold the balance, which waiting cures.
    is_over_in_flight_budget: bool,
    /// Google answers 429 for this too, with a wait that is far too short.
    is_over_daily_quota: bool,
    /// The wait that Google names in the body.
    retry_delay: Option<Duration>,
}

impl<'a> Report<'a> {
    fn read(json: &'a Value, body: &str) -> Self {
        let outer = json.get(0).unwrap_or(json);
        let error = Some(&outer["error"]).filter(|error| error.is_object()).unwrap_or(outer);
        let texts =
            [&error["message"], &outer["Message"], &outer["error"], &outer["detail"], outer];
        let said = texts.into_iter().filter_map(Value::as_str).find(|text| !text.is_empty());
        let said = said.unwrap_or(body.trim());
        let codes = [
            &error["metadata"]["error_type"],
            &error["details"]["error_code"],
            &error["code"],
            &error["type"],
            &error["status"],
            &outer["__type"],
        ];
        let details = || error["details"].as_array().into_iter().flatten();
        let mut quotas = details().filter_map(|detail| detail["violations"].as_array()).flatten();
        let is_daily =
            |quota: &Value| quota["quotaId"].as_str().is_some_and(|id| id.contains("PerDay"));
        let number = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
        Self {
            // A gateway's own message says little, so that of the server behind it is added.
            message: match error["metadata"]["raw"].as_str() {
                Some(upstream) => format!("{said}: {upstream}"),
                None => said.to_owned(),
            },
            codes: (codes.into_iter().filter_map(Value::as_str))
                .filter(|code| !matches!(*code, "" | "error"))
                .collect(),
            status: [&error["code"], &error["status_code"], &outer["status"]]
                .into_iter()
                .filter_map(number)
                .find(|status| (400..600).contains(status)),
            is_flagged: error["metadata"]["reasons"].is_array(),
            is_over_in_flight_budget: error["metadata"]["limit_source"]
                == "openrouter_in_flight_budget",
            is_over_daily_quota: quotas.any(is_daily),
            retry_delay: details()
                .find_map(|detail| wait(detail["retryDelay"].as_str()?.strip_suffix('s')?, 1.0)),
        }
    }

    fn has_code(&self, parts: &[&str]) -> bool {
        self.codes.iter().any(|code| parts.iter().any(|part| code.contains(part)))
    }

    fn implied_status(&self) -> u16 {
        let by_code = self.codes.iter().find_map(|code| {
            let code = code.to_ascii_lowercase();
            STATUS_BY_CODE.iter().find(|(part, _)| code.contains(part)).map(|(_, status)| *status)
        });
        // The server had accepted the request, so an unexplained failure is its own.
        self.status.and_then(|status| status.try_into().ok()).or(by_code).unwrap_or(500)
    }

    fn kind(&self, status: u16, in_stream: bool) -> ErrorKind {
        let message = start(&self.message, MAX_QUOTED_BYTES).to_ascii_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
        match status {
            _ if self.is_over_in_flight_budget => ErrorKind::RateLimited,
            _ if self.has_code(QUOTA_CODES) || says(QUOTA_PHRASES) => ErrorKind::Quota,
            _ if self.is_over_daily_quota => ErrorKind::Quota,
            402 => ErrorKind::Quota,
            _ if self.has_code(OVERFLOW_CODES) => ErrorKind::ContextOverflow,
            _ if self.has_code(REFUSAL_CODES) || says(REFUSAL_PHRASES) || self.is_flagged => {
                ErrorKind::Refused
            }
            401 | 403 => ErrorKind::Auth,
            429 => ErrorKind::RateLimited,
            _ if overflow::is_described_by(&message) && !self.has_code(&["rate_limit"]) => {
                ErrorKind::ContextOverflow
            }
            _ if self.has_code(&["tool_use_failed", "json_validate_failed"]) => {
                ErrorKind::InvalidOutput
            }
            400 if says(BAD_KEY_PHRASES) => ErrorKind::Auth,
            408 | 504 => ErrorKind::Timeout,
            413 => ErrorKind::LimitExceeded,
            // llama.cpp answers 500, with this code and type, to requests that it can never serve.
            500 if !in_stream && self.status == Some(500) && self.codes == ["server_error"] => {
                ErrorKind::InvalidRequest
            }
            // Groq answers 498 when its flex tier is full.
            409 | 498 | 500.. => ErrorKind::Overloaded,
            400.. => ErrorKind::InvalidRequest,
            _ => ErrorKind::Protocol,
        }
    }
}

const REQUEST_ID_HEADERS: [&str; 5] =
    ["request-id", "x-request-id", "apim-request-id", "mistral-correlation-id", "x-amzn-requestid"];

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

pub(super) fn request_id(headers: &HeaderMap) -> Option<&str> {
    REQUEST_ID_HEADERS.iter().find_map(|name| header(headers, name))
}

pub(super) fn from_response(error: Error, status: u16, request_id: Option<&str>) -> Error {
    request_id.into_iter().fold(error.with_status(status), Error::with_request_id)
}

/// Adds a failed response's status and id, and what its headers say about retrying.
pub(super) fn with_head(error: Error, response: &Response) -> Error {
    let headers = response.headers();
    let error = from_response(error, response.status().as_u16(), request_id(headers));
    let error = retry_after(headers).into_iter().fold(error, Error::with_retry_after);
    match header(headers, "x-should-retry") {
        Some("true") if error.kind() != ErrorKind::Quota => error.with_retryable(true),
        Some("false") => error.with_retryable(false),
        _ => error,
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let precise = header(headers, "retry-after-ms").and_then(|number| wait(number, 1000.0));
    precise.or_else(|| {
        let text = header(headers, "retry-after")?;
        let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        wait(text, 1.0).or_else(until)
    })
}

/// A positive `number` of units, of which `per_second` make a second.
fn wait(number: &str, per_second: f64) -> Option<Duration> {
    let seconds = number.parse::<f64>().ok().filter(|number| *number > 0.0)? / per_second;
    Some(Duration::try_from_secs_f64(seconds).unwrap_or(LONGEST_WAIT).min(LONGEST_WAIT))
}
