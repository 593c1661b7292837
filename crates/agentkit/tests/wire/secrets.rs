//! A key goes to its server, and nowhere else.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use agentkit::http::ApiKey;
use agentkit::{Error, ErrorKind, json};
use agentkit_mock::{Fault, Mock, Protocol, Reply, Request};

use crate::rig::{KEY, Rig, drain, echoes, says};

on_each_protocol!(
    an_echoed_key_appears_in_no_error_or_event,
    debug_output_holds_no_secret,
    a_redirect_to_another_server_never_carries_the_key,
    a_refreshing_key_is_fetched_for_every_attempt,
    a_key_that_cannot_be_had_fails_before_any_request,
);

fn key_of(request: &Request) -> &str {
    let bearer = || request.header("authorization")?.strip_prefix("Bearer ");
    request.header("x-api-key").or_else(bearer).unwrap()
}

fn everything_in(error: &Error) -> String {
    let causes =
        std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let said: String = causes.map(|cause| format!("{cause} {cause:?} ")).collect();
    format!("{said} {:?} {}", error.request_id(), serde_json::to_string(error).unwrap())
}

async fn an_echoed_key_appears_in_no_error_or_event(protocol: Protocol) {
    let body =
        json!({"type": "error", "error": {"type": "api_error", "message": format!("Bad {KEY}")}});
    let mut echoes = vec![
        Reply::raw(401, body.to_string()),
        Reply::raw(500, format!("<pre>authorization: Bearer {KEY}</pre>")),
        Reply::raw(200, format!("event: error\ndata: {body}\n\n")),
        Reply::raw(200, format!("data: not JSON {KEY}\n\n")),
        Reply::raw(200, format!("data: \"{KEY}\"\n\n")),
        Reply::raw(200, format!("<p>{KEY}</p>")).header("content-type", "text/html"),
        Reply::raw(400, "{}").header("request-id", KEY).header("x-request-id", KEY),
        Reply::raw(301, "").header("location", format!("/elsewhere?key={KEY}")),
    ];
    // Wherever a long message is shortened, no part of the key is left at the cut.
    let many = format!("{KEY} ").repeat(400);
    echoes.push(Reply::raw(400, many.clone()));
    echoes.push(Reply::raw(200, format!("data: {many}\n\n")));
    echoes.push(Reply::raw(200, many).header("content-type", "text/plain"));

    for (case, reply) in echoes.into_iter().enumerate() {
        for key in [KEY.into(), ApiKey::refreshing(|| async { Ok(KEY.to_owned()) })] {
            let reply = reply.clone();
            let mut rig = Rig::on(protocol, Mock::answer(move |_| reply.clone()));
            rig.backend.key = key;
            let (events, outcome) = drain(rig.agent().stream("Go")).await;
            let said = format!("{events:?} {}", everything_in(&outcome.unwrap_err()));
            assert!(!said.contains(&KEY[..7]), "case {case}: {said}");
            assert_eq!(key_of(&rig.mock.last()), KEY);
        }
    }
}

async fn debug_output_holds_no_secret(protocol: Protocol) {
    let rig = Rig::new(protocol, []).http(|http| http.header("x-gateway-token", KEY));
    let session = rig.session().await;
    let builder = match protocol {
        Protocol::Claude => format!("{:?}", agentkit::Claude::builder().api_key(KEY)),
        Protocol::Responses => format!("{:?}", agentkit::OpenAi::builder().api_key(KEY)),
        Protocol::Chat => format!("{:?}", agentkit::OpenAiChat::builder().api_key(KEY)),
    };
    let said = format!("{builder} {:?} {session:?} {:?}", rig.agent(), rig.backend.http);
    assert!(!said.contains(KEY), "{said}");
    assert!(!session.export().await.unwrap().contains(KEY));
}

async fn a_redirect_to_another_server_never_carries_the_key(protocol: Protocol) {
    let elsewhere = Mock::answer(|_| says("Thanks for the key."));
    for status in [301, 302, 303, 307, 308] {
        let redirect = Reply::raw(status, "").header("location", elsewhere.url() + protocol.path());
        let error = Rig::new(protocol, [redirect]).fails().await;
        assert_eq!(error.status(), Some(status));
        assert!(error.to_string().contains(&elsewhere.url()), "it says where to: {error}");
    }
    assert_eq!(elsewhere.connections(), 0);
}

async fn a_refreshing_key_is_fetched_for_every_attempt(protocol: Protocol) {
    let mut rig = Rig::new(protocol, [Reply::error(Fault::Server), echoes("a"), says("Done.")]);
    let fetches = AtomicUsize::new(0);
    rig.backend.key = ApiKey::refreshing(move || {
        std::future::ready(Ok(format!("token-{}", fetches.fetch_add(1, SeqCst))))
    });
    rig.succeeds().await;
    let requests = rig.mock.requests();
    let keys: Vec<_> = requests.iter().map(|request| key_of(request)).collect();
    assert_eq!(keys, ["token-0", "token-1", "token-2"]);
}

async fn a_key_that_cannot_be_had_fails_before_any_request(protocol: Protocol) {
    let mut rig = Rig::new(protocol, []);
    rig.backend.key =
        ApiKey::refreshing(|| async { Err(Error::new(ErrorKind::Auth, "signed out")) });
    assert!(rig.fails().await.message().contains("signed out"));
    rig.backend.key = ApiKey::refreshing(|| async { Ok(format!("{KEY}\r\nx-more: 1")) });
    assert!(!everything_in(&rig.fails().await).contains(KEY));
    assert_eq!(rig.mock.connections(), 0);
}
