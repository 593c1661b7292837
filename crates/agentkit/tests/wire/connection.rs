//! URLs, headers, proxies, TLS and the reuse of connections.

use std::time::Duration;

use agentkit::ErrorKind;
use agentkit_mock::{End, Mock, Protocol, Tls, Versions};
use tokio::net::TcpListener;

use crate::rig::{Rig, echoes, finish, says};

on_each_protocol!(
    each_spelling_of_a_base_url_reaches_the_endpoint,
    custom_headers_are_sent_and_replace_the_providers,
    requests_go_through_the_proxy,
    tls_needs_a_trusted_root,
    a_handshake_that_hangs_meets_the_connect_limit,
    a_late_terminator_does_not_cost_the_connection,
    a_connection_that_the_server_closed_is_replaced,
);

async fn each_spelling_of_a_base_url_reaches_the_endpoint(protocol: Protocol) {
    let mut rig = Rig::on(protocol, Mock::answer(|_| says("Hi")));
    for (suffix, prefix) in [("", ""), ("/", ""), ("/v1", ""), ("/v1/", ""), ("/gate/v1", "/gate")]
    {
        rig.backend.url = rig.mock.url() + suffix;
        rig.succeeds().await;
        assert_eq!(rig.mock.last().target, format!("{prefix}{}", protocol.path()));
    }
}

async fn custom_headers_are_sent_and_replace_the_providers(protocol: Protocol) {
    let rig = Rig::new(protocol, [says("Hi")]);
    let rig = rig.http(|http| http.header("X-Tenant", "acme").header("Authorization", "Custom 1"));
    rig.succeeds().await;
    let request = rig.mock.last();
    assert_eq!(request.header("x-tenant"), Some("acme"));
    assert_eq!(request.header("content-type"), Some("application/json"));
    let sent = request.headers.iter().filter(|(name, _)| name == "authorization");
    assert_eq!(sent.map(|(_, value)| value).collect::<Vec<_>>(), ["Custom 1"]);
}

async fn requests_go_through_the_proxy(protocol: Protocol) {
    let proxy = Mock::script([says("From the proxy")]);
    let url = format!("http://user:secret@{}", proxy.address());
    let rig = Rig::new(protocol, []).http(|http| http.proxy(url));
    assert_eq!(rig.succeeds().await.text, "From the proxy");
    assert_eq!(proxy.last().target, rig.mock.url() + protocol.path());
    assert_eq!(proxy.last().header("proxy-authorization"), Some("Basic dXNlcjpzZWNyZXQ="));
    assert_eq!(rig.mock.connections(), 0);
}

async fn tls_needs_a_trusted_root(protocol: Protocol) {
    let mut rig = Rig::new(protocol, [says("In private")]);
    let tls = Tls::new(&rig.mock, Versions::Http1);
    let misnamed = Tls::named(&rig.mock, Versions::Http1, "other.test");
    let (url, root) = (tls.url(), tls.root_certificate());
    let (misnamed_url, misnamed_root) = (misnamed.url(), misnamed.root_certificate());

    rig.backend.url = url.clone();
    let error = rig.fails().await;
    assert_eq!(error.kind(), ErrorKind::Transport);
    assert!(error.to_string().contains("certificate"), "it names the cause: {error}");

    rig = rig.http(|http| http.root_certificates(root).root_certificates(misnamed_root));
    rig.backend.url = misnamed_url;
    rig.fails().await;
    assert_eq!(rig.request_count(), 0);

    rig.backend.url = url;
    assert_eq!(rig.succeeds().await.text, "In private");
}

async fn a_handshake_that_hangs_meets_the_connect_limit(protocol: Protocol) {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut rig =
        Rig::new(protocol, []).http(|http| http.connect_timeout(Duration::from_millis(50)));
    rig.backend.url = format!("https://{}", silent.local_addr().unwrap());
    assert_eq!(rig.fails().await.kind(), ErrorKind::Timeout);
}

async fn a_late_terminator_does_not_cost_the_connection(protocol: Protocol) {
    let late = End::Late(Duration::from_millis(5));
    // A loaded machine can hold a terminator back for longer than a client should wait, so the
    // best of three runs counts. A client that does not wait needs 21 connections every time.
    let mut counts = Vec::new();
    while counts.len() < 3 && counts.last() != Some(&1) {
        let replies = vec![echoes("a").end(late); 20].into_iter().chain([says("Done.").end(late)]);
        let rig = Rig::new(protocol, replies);
        rig.succeeds().await;
        assert_eq!(rig.request_count(), 21);
        counts.push(rig.mock.connections());
    }
    assert_eq!(counts.last(), Some(&1), "{counts:?}");
}

async fn a_connection_that_the_server_closed_is_replaced(protocol: Protocol) {
    let rig = Rig::new(protocol, [says("One").end(End::Cut), says("Two")]);
    let session = rig.session().await;
    finish(session.stream("Go")).await;
    assert_eq!(finish(session.stream("Again")).await.text, "Two");
    assert_eq!(rig.mock.connections(), 2);
}
