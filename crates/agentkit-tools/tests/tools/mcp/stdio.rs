//! Servers that are programs.

use std::{fs, process::Command, time::Duration};

use agentkit_core::{Event, json};
use agentkit_tools::{Mcp, McpServer, McpState};

use super::{call, failure, started};
use crate::{
    fixture::{Fixture, assert_has, eventually},
    turns::{builder, calls, obedient, offers, run, session},
};

pub const SCRIPT: &str = include_str!("server.sh");

pub fn server(f: &Fixture) -> McpServer {
    f.put("server.sh", SCRIPT);
    McpServer::stdio("s", "bash", ["server.sh"]).current_dir(f.workspace.root())
}

/// A process that has ended and was not yet waited for counts as gone.
fn is_running(pid: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
    !state.is_empty() && !state.starts_with(b"Z")
}

#[tokio::test]
async fn an_agent_gets_the_working_servers_tools_and_follows_their_changes() {
    let f = Fixture::new();
    let mcp = Mcp::new([
        server(&f).read_only(["about"]).env("MODE", "fragile"),
        McpServer::stdio("missing", "no-such-program --flag", [""; 0]),
        McpServer::stdio("dies", "bash", ["-c", "echo bad key >&2; exit 2"]),
        McpServer::stdio("mute", "sleep", ["600"]).start_timeout(Duration::from_millis(200)),
    ]);
    assert_eq!(mcp.status()[0].state, McpState::Stopped);
    // A turn also waits for a start that began elsewhere.
    assert!(futures::FutureExt::now_or_never(mcp.start()).is_none());
    let provider = obedient();
    let session = session(builder(&provider).hook(mcp.clone())).await;
    let turn = [("mcp__s__noise", json!({})), ("mcp__s__grow", json!({}))];
    assert_eq!(run(&session, &turn).await, ["quiet", "added"]);

    let has_grown = offers(&provider).into_iter().map(|o| o.contains(&"mcp__s__grown".into()));
    assert_eq!(has_grown.collect::<Vec<_>>(), [false, false, true]);
    let first = &provider.requests()[0];
    assert_has(first.instructions.as_deref().unwrap(), "Be gentle.");
    let read_only: Vec<_> = first.tools.iter().filter(|t| t.read_only).map(|t| &t.name).collect();
    assert_eq!(read_only, ["mcp__s__about"]);
    assert_eq!(f.text("log").matches("tools/list").count(), 2);
    let status = mcp.status();
    assert_has(failure(&status[1]), "arguments belong in `args`");
    assert_has(failure(&status[2]), "exit status: 2); its log ends with: bad key");
    assert_has(failure(&status[3]), "did not start within 0.2 s");
}

#[tokio::test]
async fn a_program_gets_only_a_few_variables_and_those_that_are_named() {
    let f = Fixture::new();
    let mcp = started(Mcp::new([server(&f).env("A", "given")])).await;
    let about = call(&mcp, "about", json!({})).await.unwrap();
    assert_has(&about, "A=[given]");
    let set_by_bash = ["PWD", "OLDPWD", "SHLVL", "_"];
    let expected = ["A", "HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER"];
    for name in about.split_once("names=").unwrap().1.split_terminator(',') {
        let is_for_network =
            ["PROXY", "_CA", "CERT", "TLS"].map(|s| name.to_uppercase().contains(s));
        let is_expected = expected.contains(&name) || is_for_network.contains(&true);
        assert!(is_expected || set_by_bash.contains(&name), "{name}");
    }
}

#[tokio::test]
async fn a_crash_costs_one_error_and_the_call_is_not_repeated() {
    let f = Fixture::new();
    let mcp = Mcp::new([server(&f)]);
    let session = session(builder(&obedient()).hook(mcp.clone())).await;
    let crashed = run(&session, &[("mcp__s__crash", json!({}))]).await.remove(0);
    for part in ["`s`", "exit status: 3", "out of memory", "may have run"] {
        assert_has(&crashed, part);
    }
    assert_has(failure(&mcp.status()[0]), "out of memory");
    assert_eq!(run(&session, &[("mcp__s__noise", json!({}))]).await, ["quiet"]);
    assert_eq!(mcp.status()[0].state, McpState::Connected);
    assert_eq!(f.text("log").matches("\"crash\"").count(), 1);
}

#[tokio::test]
async fn a_silent_call_is_cancelled_and_only_a_frozen_server_is_replaced() {
    let f = Fixture::new();
    let mcp = started(Mcp::new([server(&f).timeout(Duration::from_secs(3))])).await;
    let before = call(&mcp, "about", json!({})).await.unwrap();
    assert_has(&call(&mcp, "wait", json!({})).await.unwrap_err(), "sent nothing for 3 s");
    assert_eq!(call(&mcp, "about", json!({})).await.unwrap(), before);
    assert_has(&f.text("log"), "notifications/cancelled");
    call(&mcp, "freeze", json!({})).await.unwrap_err();
    assert_ne!(call(&mcp, "about", json!({})).await.unwrap(), before);
    assert!(!is_running(before.split(['=', ' ']).nth(1).unwrap()));
}

#[tokio::test]
async fn cancelling_the_turn_cancels_the_call() {
    let f = Fixture::new();
    let agent = builder(&obedient()).hook(Mcp::new([server(&f)])).build().unwrap();
    let mut events = agent.stream(calls(&[("mcp__s__wait", json!({}))]));
    while !matches!(events.next().await.unwrap().unwrap(), Event::ToolProgress { .. }) {}
    events.cancel_handle().cancel();
    assert!(events.finish().await.is_err());
    eventually("cancelled", || f.text("log").contains("notifications/cancelled")).await;
}

#[tokio::test]
async fn closing_lets_a_server_exit_by_itself_and_ends_one_that_stays() {
    let f = Fixture::new();
    let mcp = started(Mcp::new([server(&f)])).await;
    mcp.close().await;
    assert!(f.text("log").ends_with("input closed\n"));
    assert_eq!(mcp.status()[0].state, McpState::Stopped);

    for is_dropped in [false, true] {
        let mcp = started(Mcp::new([server(&f).env("MODE", "stubborn")])).await;
        let pids = f.text("pids");
        assert!(pids.split_whitespace().all(is_running));
        if is_dropped {
            drop(mcp)
        } else {
            mcp.close().await
        }
        eventually("ended", || !pids.split_whitespace().any(is_running)).await;
    }
}

/// This test runs itself in a second process, as the owner that it then kills.
#[tokio::test]
async fn a_server_ends_even_if_its_owner_is_killed() {
    const FOLDER: &str = "AGENTKIT_TEST_OWNER_FOLDER";
    if let Some(folder) = std::env::var_os(FOLDER) {
        let server = McpServer::stdio("s", "bash", ["server.sh"]).env("MODE", "stubborn");
        let _mcp = started(Mcp::new([server.current_dir(folder)])).await;
        return tokio::time::sleep(Duration::from_secs(60)).await;
    }
    let f = Fixture::new();
    f.put("server.sh", SCRIPT);
    let mut owner = Command::new(std::env::current_exe().unwrap());
    owner.arg("a_server_ends_even_if_its_owner_is_killed").env(FOLDER, f.workspace.root());
    let mut owner = owner.stdout(std::process::Stdio::null()).spawn().unwrap();
    eventually("started", || fs::read_to_string(f.path("log")).is_ok()).await;
    let pids = f.text("pids");
    assert!(pids.split_whitespace().all(is_running));
    owner.kill().unwrap();
    owner.wait().unwrap();
    eventually("ended", || !pids.split_whitespace().any(is_running)).await;
}
