use agentkit_core::json;
use axum::{Router, body::Bytes, routing::any};
use tokio::net::TcpListener;

use super::{confined, granting, in_home, sh};
use crate::{
    fixture::{assert_has, call},
    turns::{builder, obedient, run, session},
};

/// Serves on a loopback address that commands send to the proxy, and returns it with its port.
pub async fn serve(routes: impl FnOnce(&str) -> Router) -> String {
    let listener = TcpListener::bind("127.0.0.2:0").await.unwrap();
    let host = listener.local_addr().unwrap().to_string();
    tokio::spawn(axum::serve(listener, routes(&host)).into_future());
    host
}

async fn echo_server() -> String {
    serve(|_| Router::new().route("/a", any(async |body: Bytes| [b"got ", &body[..]].concat())))
        .await
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn only_a_named_host_is_reached_and_only_through_the_proxy() {
    let (f, named, other) = (in_home(), echo_server().await, echo_server().await);
    f.put("big", "x".repeat(1_000_000));
    let bash = confined(&f).allow_host(&named);
    for tunnel in ["", "--proxytunnel"] {
        let curl = format!("set -o pipefail; curl -fsS {tunnel} -d @big");
        let sent = sh(&bash, &format!("{curl} http://{named}/a | wc -c")).await;
        assert_eq!(sent.unwrap(), "1000004\n[exit code 0]");
        let refused = sh(&bash, &format!("{curl} http://{other}/a")).await.unwrap_err();
        assert_has(&refused, &format!("refused these hosts: {other}. To ask"));
    }
    let direct = sh(&bash, &format!("echo > /dev/tcp/{}", named.replace(':', "/"))).await;
    assert_has(&direct.unwrap_err(), "Connection refused");
    let malformed = sh(&bash.allow_host("http://a.test"), "true").await;
    assert_has(&malformed.unwrap_err(), "is not a host");
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_granted_host_stays_open_for_that_session_alone() {
    let (f, host) = (in_home(), echo_server().await);
    let command = format!("curl -fsS -d it http://{host}/a");
    let plain = ("Bash", json!({"command": command}));
    let asking = ("Bash", json!({"command": command, "hosts": [host]}));
    let bash = confined(&f);
    assert_has(&call(&bash, asking.1.clone()).await.unwrap_err(), "need an approver's grant");

    let agent = || builder(&obedient()).tool(bash.clone()).hook(granting(&f));
    let results = run(&session(agent()).await, &[plain.clone(), asking, plain.clone()]).await;
    assert_has(&results[0], "refused these hosts");
    assert!(
        results[1..].iter().all(|text| text.starts_with("got it\n[exit code 0]")),
        "{results:?}"
    );
    assert_has(&run(&session(agent()).await, &[plain]).await[0], "refused these hosts");
}
