//! Each vendor's errors.

use serde_json::{Value, json};

use super::named;
use crate::reply::Fault;
use crate::request::Protocol;
use crate::rules::Dialect;

const INVALID: &str = "invalid_request_error";

/// The status and body of a failed response.
pub(crate) fn http(protocol: Protocol, fault: Fault) -> (u16, Value) {
    let (status, claude_type, code, message) = match fault {
        Fault::Overflow => return (400, overflow(protocol, 200_001, 200_000)),
        Fault::TooLarge => {
            (413, "request_too_large", "request_too_large", "Request exceeds the maximum size")
        }
        Fault::Auth => (401, "authentication_error", "invalid_api_key", "The key is not valid."),
        Fault::RateLimited => (429, "rate_limit_error", "rate_limit_exceeded", "Slow down."),
        Fault::Quota => (429, "rate_limit_error", "insufficient_quota", "Nothing left to spend."),
        Fault::Server => (500, "api_error", "server_error", "Something broke."),
        Fault::Overloaded => (503, "overloaded_error", "server_is_overloaded", "Overloaded"),
    };
    if protocol != Protocol::Claude {
        return (status, openai(code, Some(code), message));
    }
    let mut body = claude(claude_type, message);
    if fault == Fault::Quota {
        body["error"]["details"] = json!({"error_code": "enforced_spend_limit_reached"});
    }
    (if fault == Fault::Overloaded { 529 } else { status }, body)
}

/// The same failure, inside a stream.
pub(crate) fn event(protocol: Protocol, fault: Fault) -> String {
    let (_, body) = http(protocol, fault);
    match protocol {
        Protocol::Claude => named(&body),
        Protocol::Chat => format!("data: {body}\n\n"),
        Protocol::Responses => {
            let error = json!({"code": body["error"]["code"], "message": body["error"]["message"]});
            let response = json!({"status": "failed", "error": error, "output": []});
            named(&json!({"type": "response.failed", "response": response}))
        }
    }
}

pub(crate) fn overflow(protocol: Protocol, tokens: u64, limit: u64) -> Value {
    let code = Some("context_length_exceeded");
    match protocol {
        Protocol::Claude => {
            claude(INVALID, &format!("prompt is too long: {tokens} tokens > {limit} maximum"))
        }
        Protocol::Responses => {
            openai(INVALID, code, "Your input exceeds the context window of this model.")
        }
        Protocol::Chat => {
            let message = format!(
                "This model's maximum context length is {limit} tokens. \
                 However, your messages resulted in {tokens} tokens."
            );
            openai(INVALID, code, &message)
        }
    }
}

/// The body of a 400 for a broken rule.
pub(crate) fn invalid(protocol: Protocol, dialect: Dialect, message: &str) -> Value {
    match (protocol, dialect) {
        (Protocol::Claude, _) => claude(INVALID, message),
        (Protocol::Chat, Dialect::Gemini) => {
            json!([{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}])
        }
        (Protocol::Chat, Dialect::Mistral) => {
            json!({"object": "error", "message": message, "type": INVALID, "code": null})
        }
        _ => {
            let code = Some("invalid_encrypted_content").filter(|code| message.contains(code));
            openai(INVALID, code, message)
        }
    }
}

fn claude(kind: &str, message: &str) -> Value {
    json!({"type": "error", "error": {"type": kind, "message": message}, "request_id": null})
}

fn openai(kind: &str, code: Option<&str>, message: &str) -> Value {
    json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
}
