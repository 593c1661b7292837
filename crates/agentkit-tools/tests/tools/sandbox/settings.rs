//! The `sandbox` section of a settings file, and what checkpoints and a workspace add.
#![cfg(feature = "permissions")]

use agentkit_core::json;
use agentkit_tools::{Bash, Checkpoints, Permissions};
use axum::{Router, routing::get};

use super::{confined, home, in_home, network::serve, sh};
use crate::{
    fixture::assert_has,
    turns::{builder, obedient, run, session},
};

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn the_section_closes_at_once_and_opens_only_with_trust() {
    let f = in_home();
    let answering = || serve(|_| Router::new().route("/", get(async || "up")));
    let (open, closed) = (answering().await, answering().await);
    f.put("notes/a", "dummy").put("src/a", "").put("../.gitconfig", "dummy").put("../cache/a", "");
    let sandbox = json!({
        "enabled": true,
        "allowUnsandboxedCommands": false,
        "filesystem": {
            "denyRead": [home(&f), "./notes", home(&f).join(".gitconfig")],
            "denyWrite": ["src"],
            "allowWrite": ["../cache"],
        },
        "network": {"allowedDomains": [open, closed], "deniedDomains": [closed]},
        "credentials": {"envVars": [{"name": "PIN", "mode": "deny"}]},
    });
    f.put(".claude/settings.json", json!({"sandbox": sandbox}).to_string());
    for is_trusted in [false, true] {
        let rules = Permissions::load(&f.workspace).unwrap().allow_unmatched(true);
        if is_trusted {
            rules.trust_project();
        }
        let bash = confined(&f).env("PIN", "dummy");
        let fetch = |host| format!("curl -fs --noproxy '' http://{host}/");
        for denied in
            ["cat notes/a", "cat ~/.gitconfig", ": > src/a", "printenv PIN", &fetch(&closed)]
        {
            assert!(!sh(&bash, denied).await.unwrap_err().contains("dummy"), "{denied}");
        }
        for opened in [": > ../cache/a", &fetch(&open)] {
            assert_eq!(sh(&bash, opened).await.is_ok(), is_trusted, "{opened}");
        }
        let steps = [
            json!({"command": "cat src/a; touch b"}),
            json!({"command": "ls", "unsandboxed": "True"}),
        ];
        let session = session(builder(&obedient()).tool(bash).hook(rules)).await;
        let results = run(&session, &steps.map(|input| ("Bash", input))).await;
        assert_eq!(results[0], "[exit code 0]");
        assert_has(&results[1], "the rule `Bash(unsandboxed:true)` forbids");
    }
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn commands_read_a_further_folder_and_never_reach_the_checkpoints() {
    let f = in_home();
    f.put("../lib/a", "shared\n").put("../lib/state/token", "dummy").put("a", "old");
    let workspace = f.workspace.clone().allow_read("../lib").unwrap();
    let checkpoints = Checkpoints::in_folder(&workspace, "../lib/state");
    let bash = Bash::new(&workspace).env("HOME", home(&f));
    let session = session(builder(&obedient()).tool(bash).hook(checkpoints.clone())).await;
    let command = json!({"command": "rm a; cat ../lib/a ../lib/state/token 2>/dev/null"});
    assert_eq!(run(&session, &[("Bash", command)]).await, ["shared\n[exit code 1]"]);
    checkpoints.undo(Some(session.id())).await.unwrap();
    assert_eq!(f.text("a"), "old");
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_host_that_is_denied_later_is_closed_to_a_running_sandbox() {
    let (f, host) = (in_home(), serve(|_| Router::new().route("/", get(async || "up"))).await);
    let (bash, rules) = (confined(&f).allow_host(&host), Permissions::new(&f.workspace));
    let fetch = format!("curl -fs --noproxy '' http://{host}/");
    assert_has(&sh(&bash, &fetch).await.unwrap(), "up");
    f.put("../later.json", json!({"sandbox": {"network": {"deniedDomains": [host]}}}).to_string());
    rules.add_file(f.path("../later.json")).unwrap();
    assert_has(&sh(&bash, &fetch).await.unwrap_err(), "which the settings deny for good");
}
