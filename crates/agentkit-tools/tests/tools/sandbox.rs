use std::{fs, net::TcpListener, os::unix::fs::PermissionsExt};

use agentkit_core::json;
use agentkit_tools::Bash;

use crate::fixture::{Fixture, assert_has, call};

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn the_sandbox_allows_writes_only_in_the_root_and_no_network() {
    let f = Fixture::new();
    let bash = Bash::new(&f.workspace).sandbox(true);
    let run = async |command: &str| call(&bash, json!({"command": command})).await;

    assert_eq!(run("echo hi > made; cat made").await.unwrap(), "hi\n[exit code 0]");
    assert_eq!(f.text("made"), "hi\n");
    let elsewhere = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    run(&format!("touch '{}/x'", elsewhere.path().display())).await.unwrap_err();
    assert_eq!(fs::read_dir(elsewhere.path()).unwrap().count(), 0);
    run("touch ../beside; mktemp").await.unwrap();
    assert_eq!(f.names(".."), ["ws"]);
    assert_has(&run("grep CapEff /proc/self/status").await.unwrap(), "0000000000000000");

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = format!("echo > /dev/tcp/127.0.0.1/{}", server.local_addr().unwrap().port());
    f.ok("Bash", json!({"command": connect})).await;
    assert_has(&run(&connect).await.unwrap_err(), "refused");
}

#[tokio::test]
async fn without_a_working_bubblewrap_nothing_runs() {
    let f = Fixture::new();
    for (program, script) in
        [("bin/bwrap", ": > made"), ("../broken/bwrap", "echo 'bwrap: no'; exit 1")]
    {
        f.put(program, format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(f.path(program), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let above = f.workspace.root().parent().unwrap();
    for path in [above.join("empty"), f.path("bin"), above.join("broken")] {
        let bash = Bash::new(&f.workspace).sandbox(true).env("PATH", path);
        assert_has(&call(&bash, json!({"command": ": > made"})).await.unwrap_err(), "did not run");
        assert!(!f.path("made").exists());
    }
}
