//! Everyday work, with the machine's real toolchains.

use std::{env, path::Path};

use agentkit_core::json;
use axum::{Json, Router, routing::get};

use super::{confined, granting, home, in_home, network::serve, sh};
use crate::{
    fixture::{assert_has, call},
    turns::{builder, obedient, run, session},
};

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn git_commits_in_a_repository_and_in_a_linked_worktree() {
    let f = in_home();
    f.put("../.gitconfig", "[user]\nname = Kim\nemail = kim@a.test\n");
    let outside = confined(&f).sandbox(false);
    let linked = "git init -q ../main && cd ../main && git commit -q --allow-empty -m 0 \
                  && git worktree add -q ../ws";
    for start in [linked, "rm -rf .git a && git init -q"] {
        sh(&outside, start).await.unwrap();
        f.put(".env", "A=dummy-secret").put("[id] x/.env", "A=dummy-secret").put("a", "1");
        f.put("../.config/git/ignore", "*.swp").put("a.swp", "");
        let bash = confined(&f);
        let commit = "git add -A && git commit -qm 1 && git show --name-only --format=%an";
        assert_eq!(sh(&bash, commit).await.unwrap(), "Kim\n\na\n[exit code 0]");
        sh(&bash, "git config core.fsmonitor x").await.unwrap_err();
        sh(&bash, ": > $(git rev-parse --git-common-dir)/hooks/pre-commit").await.unwrap_err();
        assert_has(&sh(&outside, "git log --format=%s").await.unwrap(), "1\n");
    }
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn cargo_tests_a_crate_with_a_fetched_dependency() {
    let f = in_home();
    let package = "[package]\nname = 'a'\nedition = '2021'\n[workspace]\n";
    f.put("Cargo.toml", format!("{package}[dependencies]\nfastrand = '2'"));
    f.put("src/lib.rs", "#[test] fn rolls() { assert!(fastrand::u8(..6) < 6) }");
    let toolchain = Path::new(env!("CARGO")).parent().unwrap();
    let cargo_home = env::var_os("CARGO_HOME").unwrap();
    let bash = confined(&f)
        .env("PATH", format!("{}:/usr/bin:/bin", toolchain.display()))
        .env("CARGO_HOME", &cargo_home)
        .hide_env("CARGO_TARGET_DIR");
    assert_has(&sh(&bash, "cargo test --offline --lib").await.unwrap(), "1 passed");
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_virtualenv_is_made_and_used_over_several_calls() {
    let f = in_home();
    f.put("src/test_a.py", "import unittest, answer\nclass A(unittest.TestCase):\n def test(self): assert answer.n == 42");
    let bash = confined(&f);
    let install = "python3 -m venv --without-pip .venv && echo n = 42 > $(echo .venv/lib/*/site-packages)/answer.py";
    sh(&bash, install).await.unwrap();
    let test =
        json!({"command": "source ../.venv/bin/activate && python -m unittest", "workdir": "src"});
    assert_has(&call(&bash, test).await.unwrap(), "Ran 1 test");
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn npm_installs_after_one_grant_and_a_dev_server_outlives_its_call() {
    let f = in_home();
    f.put("../package/package.json", r#"{"name": "answer", "version": "1.0.0"}"#);
    f.put("../package/index.js", "module.exports = 42");
    sh(&f.bash(), "cd .. && tar czf a.tgz package").await.unwrap();
    let tarball = std::fs::read(home(&f).join("a.tgz")).unwrap();
    let host = serve(|host| {
        let dist = json!({"tarball": format!("http://{host}/a.tgz")});
        let version = json!({"name": "answer", "version": "1.0.0", "dist": dist});
        let versions = json!({"name": "answer", "versions": {"1.0.0": version}});
        Router::new()
            .route("/answer", get(async || Json(versions)))
            .route("/a.tgz", get(async || tarball))
    })
    .await;
    f.put(".npmrc", format!("registry=http://{host}\naudit=false\nupdate-notifier=false"));
    let scripts = json!({"test": "node -p \"require('answer') + 1\""});
    f.put("package.json", json!({"dependencies": {"answer": "1"}, "scripts": scripts}).to_string());
    let bash = confined(&f).env("PATH", env::var_os("PATH").unwrap());
    let session = session(builder(&obedient()).tool(bash.clone()).hook(granting(&f))).await;
    let steps = [
        ("Bash", json!({"command": "npm install"})),
        ("Bash", json!({"command": "npm install", "hosts": host})),
        ("Bash", json!({"command": "npm test"})),
    ];
    let results = run(&session, &steps).await;
    assert_has(&results[0], &format!("refused these hosts: {host}"));
    assert_has(&results[1], "added 1 package");
    assert_has(&results[2], "43\n[exit code 0]");

    f.put("server.js", "require('http').createServer((_, r) => r.end('up')).listen(3000)");
    call(&bash, json!({"command": "node server.js", "run_in_background": true})).await.unwrap();
    let curl = "curl -s --retry 20 --retry-delay 1 --retry-connrefused localhost:3000";
    assert_eq!(sh(&bash, curl).await.unwrap(), "up\n[exit code 0]");
}
