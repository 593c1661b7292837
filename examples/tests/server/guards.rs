use agentkit_mock::Mock;
use eventsource_reqwest::Method;
use serde_json::json;

use crate::{
    client::{answer, refusal},
    replica::Replica,
};

#[tokio::test]
async fn other_hosts_and_origins_are_refused() {
    let model = Mock::script([]);
    let server = Replica::start(&model, &["--public-host", "chat.example"]).await;
    let port = server.url.strip_prefix("http://127.0.0.1:").unwrap();
    let list = || server.request(Method::GET, "/api/sessions");

    for (name, value) in [
        ("host", format!("evil.example:{port}")),
        ("host", format!("localhost.evil.example:{port}")),
        ("host", "chat.example.evil.example".into()),
        ("origin", "http://evil.example".into()),
        ("origin", "http://127.0.0.1:1".into()),
        ("origin", format!("{}.evil.example", server.url)),
        ("origin", "null".into()),
        ("sec-fetch-site", "cross-site".into()),
        ("sec-fetch-site", "same-site".into()),
    ] {
        for request in [list(), server.turn("s", "Hello.")] {
            assert_eq!(answer(request.header(name, &value)).await.0, 403, "{name}: {value}");
        }
    }
    for (host, origin) in [
        (format!("127.0.0.1:{port}"), server.url.clone()),
        (format!("localhost:{port}"), format!("http://localhost:{port}")),
        ("chat.example".into(), "https://chat.example".into()),
    ] {
        assert_eq!(
            answer(list().header("host", host).header("origin", origin)).await,
            (200, json!([]))
        );
    }

    let link = server.request(Method::GET, "/").header("sec-fetch-site", "cross-site");
    let page = link.send().await.unwrap().error_for_status().unwrap();
    let policy = page.headers()["content-security-policy"].to_str().unwrap();
    assert!(policy.contains("default-src 'self'") && policy.contains("frame-ancestors 'none'"));
    assert!(model.requests().is_empty());
}

#[tokio::test]
async fn bad_requests_are_explained_and_leave_nothing() {
    let model = Mock::script([]);
    let server = Replica::start(&model, &[]).await;
    let as_form =
        server.request(Method::POST, "/api/sessions/s/turns").header("content-type", "text/plain");
    for (request, status, kind) in [
        (server.turn("s", &"x".repeat(1 << 20)), 413, "invalid_request"),
        (as_form.body(r#"{"text":"Hello."}"#), 415, "invalid_request"),
        (server.turn("s", "").body("{"), 400, "invalid_request"),
        (server.post("s/turns", json!({"text": 1})), 422, "invalid_request"),
        (server.turn("s", " \n"), 400, "invalid_request"),
        (server.turn(&"s".repeat(513), "Hello."), 400, "invalid_request"),
        (server.turn("", "Hello."), 400, "invalid_request"),
        (server.post("/pending/resume", json!({})), 400, "invalid_request"),
        (server.post("s/approvals/1", json!({"allow": true})), 404, "session_not_found"),
    ] {
        assert_eq!(refusal(request).await, (status, kind.into()));
    }
    assert_eq!(answer(server.request(Method::GET, "/api/sessions")).await.1, json!([]));
    assert!(model.requests().is_empty());
}
