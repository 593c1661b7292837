//! Calls over TLS, HTTP/2 and proxies, many at once.

use std::process::Command;
use std::time::Duration;

use agentkit::http::HttpOptions;
use agentkit::provider::Request;
use agentkit::{Agent, Claude, ErrorKind, Event, EventStream, Message};
use agentkit_mock::{End, Mock, Protocol, Proxy, Reply, Tls, Versions};
use futures::{FutureExt, StreamExt, future::join_all};

use crate::framing::body_of;
use crate::rig::{KEY, Rig, echoes, eventually, finish, says, soon};

on_each_protocol!(http2_is_used_wherever_it_is_offered, a_tunnel_carries_either_version_of_http);

/// What the vendors' servers offer.
const HOSTED: Versions = Versions::Both { max_streams: 100 };

/// A rig whose agents reach `mock` over TLS, with no retries. `http2` is the default.
fn over_tls(protocol: Protocol, mock: Mock, versions: Versions, http2: bool) -> (Rig, Tls) {
    let tls = Tls::new(&mock, versions);
    let mut rig = Rig::on(protocol, mock).http(|http| {
        // A thousand handshakes at once take a busy machine longer than the default allows.
        let http = http.connect_timeout(Duration::from_secs(120)).max_retries(0);
        let http = http.root_certificates(tls.root_certificate());
        if http2 { http } else { http.http2(false) }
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

async fn http2_is_used_wherever_it_is_offered(protocol: Protocol) {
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

/// Starts `count` calls at once, and waits until each has text.
async fn begin(agent: &Agent, count: usize) -> Vec<EventStream> {
    let mut streams: Vec<_> = (0..count).map(|_| agent.stream("Go")).collect();
    let all_begun = join_all(streams.iter_mut().map(until_text));
    tokio::time::timeout(Duration::from_secs(240), all_begun).await.expect("it hangs");
    streams
}

#[tokio::test]
async fn calls_are_spread_over_connections_at_a_hundred_each() {
    let (rig, tls) = over_tls(Protocol::Claude, never_ending(), HOSTED, true);
    let proxy = Proxy::to(tls.address());
    let rig = rig.http(|http| http.proxy(proxy.url("http")));
    let agent = rig.agent();
    for _round in 0..2 {
        let first = begin(&agent, 300).await;
        assert!(proxy.tunnels() >= 3);
        let one_more = begin(&agent, 1).await;
        // No socket is opened in vain, and the second round has the first one's connections.
        assert_eq!((rig.mock.open_connections(), proxy.tunnels()), (301, 4));
        drop((first, one_more));
        eventually(|| rig.mock.open_connections() == 0).await;
    }
}

#[tokio::test]
async fn with_http1_each_call_gets_a_connection() {
    for (versions, http2) in [(Versions::Http1, true), (HOSTED, false)] {
        let (rig, tls) = over_tls(Protocol::Claude, never_ending(), versions, http2);
        let _streams = begin(&rig.agent(), 250).await;
        assert_eq!((tls.http1_connections(), tls.http2_connections()), (250, 0));
    }
}

/// The test runs itself again as the client, since the limit would also hold for the server.
#[cfg(unix)]
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn two_thousand_calls_at_once_fit_in_the_usual_limit_on_open_files() {
    const NAME: &str = "network::two_thousand_calls_at_once_fit_in_the_usual_limit_on_open_files";
    if let (Ok(url), Ok(root)) = (std::env::var("TEST_TLS_URL"), std::env::var("TEST_TLS_ROOT")) {
        let http = HttpOptions::new().root_certificates(root).max_retries(0);
        let http = http.connect_timeout(Duration::from_secs(120));
        let claude = Claude::builder().base_url(url).api_key(KEY).http(http).build().unwrap();
        begin(&Agent::builder().provider(claude).build().unwrap(), 2000).await;
        return;
    }
    let mock = never_ending();
    let tls = Tls::new(&mock, HOSTED);
    let mut client = Command::new("sh");
    client.args(["-c", r#"ulimit -n 1024 && exec "$0" --exact "$1""#]);
    client.arg(std::env::current_exe().unwrap()).arg(NAME);
    client.env("TEST_TLS_URL", tls.url()).env("TEST_TLS_ROOT", tls.root_certificate());
    let output = client.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    assert_eq!(mock.requests().len(), 2000);
    // A call that comes in the instant after a handshake may open a connection of its own.
    assert!((20..=40).contains(&tls.http2_connections()), "{}", tls.http2_connections());
}

#[tokio::test]
async fn a_reader_that_pauses_while_it_connects_delays_no_other_call() {
    let (rig, tls) = over_tls(Protocol::Claude, never_ending(), HOSTED, true);
    let provider = rig.backend.provider();
    let request = || Request::new("claude-sonnet-5-6", vec![Message::user("Go")]);
    let mut paused = provider.generate(request());
    assert!(paused.next().now_or_never().is_none());
    soon(provider.generate(request()).next()).await.unwrap().unwrap();
    assert_eq!(tls.http2_connections(), 1);
}

#[tokio::test]
async fn calls_that_share_a_failed_handshake_all_name_its_cause() {
    let mut rig = Rig::new(Protocol::Claude, []).http(|http| http.max_retries(0));
    let untrusted = Tls::new(&rig.mock, HOSTED);
    rig.backend.url = untrusted.url();
    let agent = rig.agent();
    for outcome in soon(join_all((0..50).map(|_| agent.stream("Go").finish()))).await {
        let error = outcome.unwrap_err();
        assert!(error.to_string().contains("certificate"), "{error}");
    }
}

#[tokio::test]
async fn a_dead_connection_is_found_by_pings_and_replaced() {
    let (rig, tls) = over_tls(Protocol::Claude, Mock::answer(|_| says("Fine.")), HOSTED, true);
    let proxy = Proxy::to(tls.address());
    let rig = rig.http(|http| {
        http.proxy(proxy.url("http")).idle_timeout(Duration::from_secs(6)).max_retries(1)
    });
    let agent = rig.agent();
    finish(agent.stream("Go")).await;
    proxy.freeze();
    assert_eq!(finish(agent.stream("Go")).await.text, "Fine.");
    assert_eq!((rig.request_count(), tls.http2_connections()), (2, 2));
}

#[tokio::test]
async fn a_silent_reply_times_out_though_pings_are_answered_and_its_reader_has_moved() {
    let (rig, _tls) = over_tls(Protocol::Claude, never_ending(), HOSTED, true);
    let rig = rig.http(|http| http.idle_timeout(Duration::from_secs(6)));
    let mut stream = rig.agent().stream("Go");
    soon(until_text(&mut stream)).await;
    // This task is the one that the timer would wake.
    let rest = async { while stream.next().await.is_some() {} };
    tokio::time::timeout(Duration::from_millis(50), rest).await.unwrap_err();
    let error = soon(tokio::spawn(stream.finish())).await.unwrap().unwrap_err();
    assert!(error.to_string().contains("`idle_timeout`"), "{error}");
}

#[tokio::test]
async fn a_refused_stream_is_sent_again_and_counts_as_no_retry() {
    let (rig, tls) = over_tls(Protocol::Claude, Mock::answer(|_| says("Fine.")), HOSTED, true);
    let agent = rig.agent();
    // reqwest could not send the second body again by itself, since it is streamed.
    for prompt in ["Go".to_owned(), "Go on. ".repeat(10_000)] {
        tls.refuse_streams(3);
        assert_eq!(finish(agent.stream(prompt.clone())).await.text, "Fine.");
        assert_eq!(rig.mock.last().prompt(), prompt);
    }
    tls.refuse_streams(usize::MAX);
    let error = soon(agent.stream("Go").finish()).await.unwrap_err();
    assert_eq!((error.kind(), rig.request_count()), (ErrorKind::Transport, 2), "{error}");
}

#[tokio::test]
async fn a_server_that_retires_its_connections_fails_no_call() {
    let (rig, tls) = over_tls(Protocol::Claude, Mock::answer(|_| says("Fine.")), HOSTED, true);
    let agent = rig.agent();
    for _round in 0..10 {
        let calls = join_all((0..20).map(|_| finish(agent.stream("Go"))));
        tokio::join!(calls, async { tls.go_away() });
    }
    assert_eq!(rig.request_count(), 200);
    assert!(tls.http2_connections() > 1);
}

#[tokio::test]
async fn a_call_waits_for_a_stream_if_the_server_allows_fewer_than_a_hundred() {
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
