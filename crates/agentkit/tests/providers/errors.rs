//! Error bodies get their kinds, and keep the server's words.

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
