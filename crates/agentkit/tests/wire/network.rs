//! Calls over TLS, HTTP/2 and proxies, many at once.

use std::time::Duration;

use agentkit::http::HttpOptions;
use agentkit::{Claude, ErrorKind, Event, EventStream};
use agentkit_mock::{End, Mock, Protocol, Proxy, Reply, Tls, Versions};
use futures::future::join_all;

use crate::framing::body_of;
use crate::rig::{KEY, Rig, echoes, eventually, finish, says, soon};

on_each_protocol!(http2_is_used_only_on_request, a_tunnel_carries_either_version_of_http);

/// What the vendors' servers offer.
const HOSTED: Versions = Versions::Both { max_streams: 100 };

/// A rig whose agents reach `mock` over TLS.
fn over_tls(protocol: Protocol, mock: Mock, versions: Versions, http2: bool) -> (Rig, Tls) {
    let tls = Tls::new(&mock, versions);
    let mut rig = Rig::on(protocol, mock).http(|http| {
        // A thousand handshakes at once take a busy machine longer than the default allows.
        let http = http.connect_timeout(Duration::from_secs(120)).max_retries(0);
        let http = http.root_certificates(tls.root_certificate());
        if http2 { http.http2(true) } else { http }
    });
    rig.backend.url = tls.url();
    (rig, tls)
}

fn tool_round() -> Mock {
    Mock::script([echoes("a"), says("Done.")])
}

async fn until_text(stream: &mut EventStream) {
    while !matches!(stream.next().await.unwrap().unwrap(), Event::TextDelta { .. }) {}
}

async fn http2_is_used_only_on_request(protocol: Protocol) {
    for (versions, asked, used) in
        [(HOSTED, false, false), (HOSTED, true, true), (Versions::Http1, true, false)]
    {
        let (rig, tls) = over_tls(protocol, tool_round(), versions, asked);
        assert_eq!(rig.succeeds().await.text, "Done.");
        assert_eq!((tls.http1_connections() > 0, tls.http2_connections()), (!used, used.into()));
    }
}

async fn a_tunnel_carries_either_version_of_http(protocol: Protocol) {
    for scheme in ["http", "socks5", "socks5h"] {
        for http2 in [false, true] {
            let (rig, tls) = over_tls(protocol, tool_round(), HOSTED, http2);
            let proxy = Proxy::to(tls.address());
            let rig = rig.http(|http| http.proxy(proxy.url(scheme)));
            assert_eq!(rig.succeeds().await.text, "Done.", "{scheme}");
            assert_eq!(tls.http2_connections(), usize::from(http2));
            assert_eq!(proxy.tunnels(), tls.http1_connections() + tls.http2_connections());
        }
    }
}

#[tokio::test]
async fn a_proxy_that_refuses_or_cannot_work_is_never_bypassed() {
    let elsewhere = Mock::script([]);
    let proxy = Proxy::to(elsewhere.address());
    for scheme in ["http", "socks5h"] {
        let (rig, tls) = over_tls(Protocol::Claude, tool_round(), HOSTED, false);
        let error = rig.http(|http| http.proxy(proxy.url(scheme))).fails().await;
        assert_eq!((error.kind(), tls.http1_connections()), (ErrorKind::Transport, 0), "{error}");
    }
    let http = HttpOptions::new().proxy(proxy.url("socks"));
    let claude = Claude::builder().base_url(elsewhere.url()).api_key(KEY).http(http);
    let error = claude.build().unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains("socks5h"), "{error}");
}

#[tokio::test]
async fn twenty_paused_readers_do_not_delay_another_call() {
    // Three replies of this size fill the window that HTTP/2 clients have by default.
    const DELTAS: usize = 1000;
    let piece = "x".repeat(3000);
    let body = body_of(Protocol::Claude, says("§")).await;
    let delta = body.split_inclusive("\n\n").find(|event| event.contains('§')).unwrap();
    let long = body.replace(delta, &delta.replace('§', &piece).repeat(DELTAS));
    for http2 in [false, true] {
        let long = long.clone();
        let mock = Mock::answer(move |request| {
            if request.prompt() == "Long" { Reply::raw(200, long.clone()) } else { says("Short.") }
        });
        let (rig, tls) = over_tls(Protocol::Claude, mock, HOSTED, http2);
        let agent = rig.agent();
        let mut paused = Vec::new();
        for _ in 0..20 {
            let mut stream = agent.stream("Long");
            soon(until_text(&mut stream)).await;
            paused.push(stream);
        }
        assert_eq!(finish(agent.stream("Go")).await.text, "Short.");
        assert_eq!(tls.http2_connections(), usize::from(http2));
        // A reader that goes on loses nothing, though the others are still paused.
        assert_eq!(finish(paused.remove(0)).await.text.len(), piece.len() * DELTAS);
    }
}

/// A server whose replies begin and never end, so that every call stays in flight.
fn never_ending() -> Mock {
    Mock::answer(|_| says("Begun").until("Begun").end(End::Stall))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_thousand_calls_are_in_flight_at_once() {
    for (versions, http2) in [(HOSTED, false), (Versions::Both { max_streams: 1000 }, true)] {
        let (rig, tls) = over_tls(Protocol::Claude, never_ending(), versions, http2);
        let proxy = Proxy::to(tls.address());
        let rig = rig.http(|http| http.proxy(proxy.url("http")));
        let agent = rig.agent();
        let mut streams: Vec<_> = (0..1000).map(|_| agent.stream("Go")).collect();
        // The first call opens the connection that HTTP/2 then shares.
        soon(until_text(&mut streams[0])).await;
        let all_begun = join_all(streams[1..].iter_mut().map(until_text));
        tokio::time::timeout(Duration::from_secs(240), all_begun).await.expect("it hangs");
        assert_eq!(rig.mock.open_connections(), 1000);
        assert_eq!(proxy.tunnels(), if http2 { 1 } else { 1000 });
        drop(streams);
        eventually(|| rig.mock.open_connections() == 0).await;
    }
}

#[tokio::test]
async fn over_http2_a_call_beyond_the_servers_limit_waits_for_a_stream() {
    let (rig, _tls) =
        over_tls(Protocol::Claude, never_ending(), Versions::Both { max_streams: 1 }, true);
    let agent = rig.agent();
    let (mut first, mut second) = (agent.stream("Go"), agent.stream("Go"));
    soon(until_text(&mut first)).await;
    tokio::time::timeout(Duration::from_millis(200), until_text(&mut second)).await.unwrap_err();
    assert_eq!(rig.request_count(), 1);
    drop(first);
    soon(until_text(&mut second)).await;
}

/// The kernel gives up on a request that the server does not read. With Tokio's clock stopped, only
/// the kernel can end this call, and by reqwest's default it would take 30 seconds.
#[cfg(target_os = "linux")]
#[tokio::test(start_paused = true)]
async fn the_kernels_limit_on_an_unread_request_follows_idle_timeout() {
    let deaf = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut rig = Rig::new(Protocol::Chat, [])
        .http(|http| http.idle_timeout(Duration::from_secs(1)).max_retries(0));
    rig.backend.url = format!("http://{}", deaf.local_addr().unwrap());
    let stream = rig.agent().stream("x".repeat(8 << 20));
    // The clock stands still while a blocking task runs.
    let (_running, ended) = std::sync::mpsc::channel::<()>();
    let patience = tokio::task::spawn_blocking(move || ended.recv_timeout(Duration::from_secs(25)));
    let error = tokio::select! {
        outcome = stream.finish() => outcome.unwrap_err(),
        _ = patience => panic!("the kernel's limit is not `idle_timeout`"),
    };
    assert!(error.to_string().contains("timed out"), "{error}");
    assert_eq!(error.kind(), ErrorKind::Timeout);
}
