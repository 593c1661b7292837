//! Error bodies get their kinds, and keep the server's words.

use std::time::{Duration, SystemTime};

use agentkit::{ErrorKind, ErrorKind::*, http::error_from_body};
use agentkit_mock::{Protocol, Reply};
use serde_json::{Value, json};

use crate::rig;

#[tokio::test]
#[ignore = "needs recordings"]
async fn recorded_errors() {
    for protocol in Protocol::ALL {
        for case in rig::recorded(&format!("errors/{}", protocol.backend())) {
            let meta = rig::read_json(case.join("meta.json")).unwrap();
            let body = std::fs::read_to_string(case.join("body")).unwrap();
            let status = u16::try_from(meta["status"].as_u64().unwrap()).unwrap();
            let mock = agentkit_mock::Mock::script([Reply::raw(status, body.clone())]);
            let error = rig::call(&rig::provider(protocol, &mock), rig::prompt()).await.end;
            let error = error.unwrap_err();

            // Every recorded 500 is llama.cpp refusing what it can never serve.
            let kind = match status {
                401 => Auth,
                429 => RateLimited,
                _ if body.contains("tool_use_failed") => InvalidOutput,
                _ => InvalidRequest,
            };
            assert_eq!((error.kind(), error.status()), (kind, Some(status)), "{case:?}");
            assert_eq!(error.is_retryable(), status == 429, "{case:?}");
            let json: Value = serde_json::from_str(&body).unwrap();
            let mut said = rig::strings(&json);
            said.retain(|(path, _)| {
                ["/message", "/detail", "/error", "/raw"].iter().any(|end| path.ends_with(end))
            });
            assert!(!said.is_empty(), "{case:?}");
            said.iter().for_each(|(_, text)| assert!(error.message().contains(text), "{error}"));
        }
    }
}

#[test]
fn each_layout_and_wording_gets_its_kind() {
    let coded = |code: &str| json!({"error": {"code": code, "message": "No."}});
    let typed = |kind: &str| json!({"type": "error", "error": {"type": kind, "message": "No."}});
    let saying = |text: &str| json!({"error": {"type": "invalid_request_error", "message": text}});
    let spent = json!({"error": {
        "type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"},
    }});
    let gemini = |code: u16, status: &str, message: &str| json!([{"error": {"code": code, "status": status, "message": message}}]);
    let cases: Vec<(u16, Value, ErrorKind)> = vec![
        (429, coded("insufficient_quota"), Quota),
        (429, spent, Quota),
        (400, saying("Your credit balance is too low to go on."), Quota),
        (402, json!("Pay first."), Quota),
        (400, saying("prompt is too long: 9 tokens > 8 maximum"), ContextOverflow),
        (400, typed("exceed_context_size_error"), ContextOverflow),
        (400, gemini(400, "INVALID_ARGUMENT", "The input token count is 9."), ContextOverflow),
        (429, gemini(429, "RESOURCE_EXHAUSTED", "Input token count a minute."), RateLimited),
        (400, gemini(400, "INVALID_ARGUMENT", "API key not valid."), Auth),
        (400, coded("content_filter"), Refused),
        (408, Value::Null, Timeout),
        (409, typed("conflict_error"), Overloaded),
        (413, typed("request_too_large"), LimitExceeded),
        (500, typed("server_error"), Overloaded),
        (529, typed("overloaded_error"), Overloaded),
        (200, typed("overloaded_error"), Overloaded),
        (200, typed("api_error"), Overloaded),
        (200, typed("rate_limit_error"), RateLimited),
        (200, typed("authentication_error"), Auth),
        (200, typed("timeout_error"), Timeout),
        (200, coded("context_length_exceeded"), ContextOverflow),
        (200, coded("invalid_prompt"), InvalidRequest),
        (200, json!({"type": "error", "code": "rate_limit_exceeded"}), RateLimited),
        (200, json!({"error": {"code": 502, "message": "Upstream is down."}}), Overloaded),
        (200, json!({"error": {"code": "429"}}), RateLimited),
    ];
    for (status, body, kind) in cases {
        assert_eq!(error_from_body(status, &body.to_string()).kind(), kind, "{status} {body}");
    }
    let page = error_from_body(502, "<html>Bad Gateway</html>");
    assert_eq!(page.message(), "the server answered 502: <html>Bad Gateway</html>");
}

fn kind_of(status: u16, message: &str) -> ErrorKind {
    error_from_body(status, &json!({"error": {"message": message}}).to_string()).kind()
}

#[test]
fn an_overflow_is_known_in_any_words() {
    for message in [
        "This model's maximum prompt length is 8192 but the request contains 9000 tokens.",
        "The number of tokens to keep from the initial prompt is greater than the context length.",
        "invalid params, context window exceeds limit (2013)",
        "Invalid request: Your request exceeded model token limit: 262144",
        "Your input exceeds the context window of this model.",
        "input length and `max_tokens` exceed context limit: 9 + 8 > 10",
        "This model's maximum context length is 8192 tokens.",
        "Please reduce the length of the messages or completion.",
        "prompt too long; exceeded max context length by 9 tokens",
        "the request exceeds the available context size, try increasing it",
        "The decoder prompt (length 9) is longer than the maximum model length of 8.",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
        "Input is too long for requested model.",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.",
        "Input validation error: `inputs` must have less than 4096 tokens. Given: 5000",
        "Range of input length should be [1, 30720]",
        "Prompt exceeds max length",
        "prompt token count of 9000 exceeds the limit of 8192",
        "too many tokens: the total cannot exceed 4081",
        "The conversation is too long.",
        "Requested 9000 tokens, which is more than n_ctx (8192)",
    ] {
        assert_eq!(kind_of(400, message), ContextOverflow, "{message}");
    }
}

#[test]
fn a_limit_on_the_pace_or_on_something_else_is_no_overflow() {
    for message in [
        "This request would exceed the rate limit of 30,000 input tokens per minute.",
        "Too many tokens, please wait before trying again.",
        "You have exceeded your daily token limit.",
        "max_tokens: 200000 > 128000, which is the maximum allowed number of output tokens",
        "max_tokens exceeds the model token limit for a completion",
        "Input validation error: `max_new_tokens` must be <= 1024",
        "Invalid 'input[3].call_id': string too long. Expected a string with maximum length 64.",
        "Invalid 'prompt_cache_key': string too long.",
        "Invalid 'messages': array too long. Expected an array with maximum length 16384.",
        "Invalid 'tools[0].function.description': string too long.",
        "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum",
        "The stop sequence length exceeds the limit.",
        "context deadline exceeded",
        "Unknown parameter: 'context_length'.",
    ] {
        assert_eq!(kind_of(400, message), InvalidRequest, "{message}");
    }
    let groq = "Request too large on tokens per minute (TPM): Limit 6000, please reduce the length";
    assert_eq!(kind_of(413, groq), LimitExceeded);
}

#[test]
fn a_gateways_metadata_and_a_flagged_prompt_tell_the_kind() {
    let with = |code: u16, metadata: Value| {
        (code, json!({"error": {"code": code, "message": "No.", "metadata": metadata}}))
    };
    let flagged =
        "Invalid prompt: your prompt was flagged as potentially violating our usage policy.";
    let flagged = json!({"error": {"code": "invalid_prompt", "message": flagged}});
    for ((status, body), kind) in [
        (with(402, json!({"limit_source": "openrouter_in_flight_budget"})), RateLimited),
        (with(402, json!({"limit_source": "openrouter_credits"})), Quota),
        (with(400, json!({"error_type": "context_length_exceeded"})), ContextOverflow),
        (with(403, json!({"error_type": "content_policy_violation"})), Refused),
        (with(403, json!({"error_type": "permission_denied"})), Auth),
        ((400, flagged), Refused),
    ] {
        for status in [status, 200] {
            assert_eq!(error_from_body(status, &body.to_string()).kind(), kind, "{status} {body}");
        }
    }
}

#[tokio::test]
async fn googles_details_give_the_wait_or_a_spent_quota() {
    for (quota, expected) in [
        ("GenerateRequestsPerMinutePerProject", (RateLimited, Some(Duration::from_millis(3500)))),
        ("GenerateRequestsPerDayPerProject", (Quota, None)),
    ] {
        let details = json!([
            {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota}]},
            {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "3.5s"},
        ]);
        let body = json!([{"error": {"code": 429, "message": "No.", "details": details}}]);
        let mock = agentkit_mock::Mock::script([Reply::raw(429, body.to_string())]);
        let error =
            rig::call(&rig::provider(Protocol::Chat, &mock), rig::prompt()).await.end.unwrap_err();
        assert_eq!((error.kind(), error.retry_after()), expected);
    }
}

#[tokio::test]
async fn each_form_of_an_http_date_is_a_wait() {
    let year_2060 = SystemTime::UNIX_EPOCH + Duration::from_secs(2_840_140_800);
    for date in [
        "Thu, 01 Jan 2060 00:00:00 GMT",
        "Thursday, 01-Jan-60 00:00:00 GMT",
        "Thu Jan  1 00:00:00 2060",
    ] {
        let mock = agentkit_mock::Mock::script([Reply::raw(429, "{}").header("retry-after", date)]);
        let error =
            rig::call(&rig::provider(Protocol::Chat, &mock), rig::prompt()).await.end.unwrap_err();
        let due = SystemTime::now() + error.retry_after().unwrap();
        assert!(due.duration_since(year_2060).unwrap() < Duration::from_secs(30), "{date}");
    }
}
