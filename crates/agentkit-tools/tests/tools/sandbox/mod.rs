//! The sandbox, always with a scratch home and dummy secrets.

mod files;
mod network;
mod projects;
mod settings;

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use agentkit_core::{Decision, Event, Resume, ToolUse, Value, json};
use agentkit_tools::{Bash, Permissions};

use crate::{
    fixture::{Fixture, assert_has, call, eventually},
    turns::{builder, calls, obedient, results, run, session},
};

/// A workspace in a scratch home folder, as most are.
fn in_home() -> Fixture {
    Fixture::inside(env!("CARGO_TARGET_TMPDIR"))
}

fn home(f: &Fixture) -> PathBuf {
    f.workspace.root().parent().unwrap().into()
}

fn confined(f: &Fixture) -> Bash {
    let bash = Bash::new(&f.workspace).hide_env("CARGO_HOME").hide_env("XDG_CONFIG_HOME");
    bash.env("HOME", home(f)).env("PATH", "/usr/local/bin:/usr/bin:/bin")
}

async fn sh(bash: &Bash, command: &str) -> Result<String, String> {
    call(bash, json!({"command": command})).await
}

fn granting(f: &Fixture) -> Permissions {
    Permissions::new(&f.workspace).on_ask(async |request| Bash::grant(&request.tool_use))
}

fn put_program(f: &Fixture, name: &str, script: &str) {
    f.put(name, format!("#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n"));
    fs::set_permissions(f.path(name), fs::Permissions::from_mode(0o755)).unwrap();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn without_a_sandbox_that_proves_itself_nothing_runs() {
    let f = in_home();
    let confines_nothing = r#"while [ "$1" != -- ]; do shift; done; shift; exec "$@""#;
    put_program(&f, "bin/bwrap", ": > made");
    put_program(&f, "../broken/bwrap", "echo 'bwrap: no permission'; exit 1");
    put_program(&f, "../leaky/bwrap", confines_nothing);
    put_program(&f, "../leaky/nsenter", confines_nothing);
    for (path, cause) in [
        (home(&f).join("empty"), "no `bwrap` is on PATH"),
        (f.path("bin"), "no `bwrap` is on PATH"),
        (home(&f).join("broken"), "bwrap: no permission"),
        (format!("{}/leaky:/usr/bin:/bin", home(&f).display()).into(), "reached a file outside"),
    ] {
        let error = sh(&confined(&f).env("PATH", path), ": > made").await.unwrap_err();
        for part in ["did not run", cause, "bubblewrap", "`sandbox(false)`", "`unsandboxed`"] {
            assert_has(&error, part);
        }
        assert!(!f.path("made").exists());
    }
}

#[tokio::test]
async fn only_a_grant_for_that_very_call_lets_it_out() {
    let f = in_home();
    let input = json!({"command": "echo x >> ../outside", "dangerouslyDisableSandbox": true});
    let outside = [("Bash", input.clone())];
    let agent = || builder(&obedient()).tool(confined(&f));
    let allows_all = Permissions::new(&f.workspace).on_ask(async |_| Decision::Allow);
    for agent in [agent(), agent().hook(allows_all)] {
        assert_has(&run(&session(agent).await, &outside).await[0], "need an approver's grant");
    }

    // Neither a rule nor `allow_unmatched` answers the question.
    let rules = Permissions::new(&f.workspace).allow_unmatched(true);
    rules.allow("Bash").unwrap();
    let asked = session(agent().hook(rules)).await;
    let mut events = asked.stream(calls(&outside));
    let (id, tool_use) = loop {
        if let Event::ApprovalRequest { approval_id, tool_use, .. } =
            events.next().await.unwrap().unwrap()
        {
            break (approval_id, tool_use);
        }
    };
    events.finish().await.unwrap();
    assert_has(&Bash::requested_access(&tool_use).unwrap(), "outside the sandbox");
    assert!(!f.path("../outside").exists());
    let Decision::AllowWith(granted) = Bash::grant(&tool_use) else { panic!("no grant") };
    let resumed = asked.resume_turn(Resume::new().decide(id, Bash::grant(&tool_use)));
    assert_has(&results(&resumed.finish().await.unwrap().messages)[0], "[exit code 0]");

    // A model that has seen a grant cannot use it for another command.
    let mut copied: Value = granted;
    copied["command"] = "echo y >> ../outside".into();
    let result = run(&session(agent()).await, &[("Bash", copied)]).await;
    assert_has(&result[0], "need an approver's grant");
    assert_eq!(f.text("../outside"), "x\n");

    // Nor for the same one again, though some servers give every call the same id.
    let direct = ToolUse::new("", "Bash", input.to_string());
    let Decision::AllowWith(granted) = Bash::grant(&direct) else { panic!("no grant") };
    call(&confined(&f), granted.clone()).await.unwrap();
    assert_has(&call(&confined(&f), granted).await.unwrap_err(), "need an approver's grant");
}

#[tokio::test]
async fn a_launcher_takes_the_sandboxs_place() {
    let f = in_home();
    f.put("src/a", "");
    let bash = confined(&f).launcher(["env", "WHERE=box"]);
    let result = call(&bash, json!({"command": "echo $WHERE *", "workdir": "src"})).await;
    assert_eq!(result.unwrap(), "box a\n[exit code 0]");
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn each_session_has_a_sandbox_of_its_own_that_lasts() {
    let f = in_home();
    let agent = builder(&obedient()).tool(confined(&f)).build().unwrap();
    let one = agent.create_session(Default::default()).await.unwrap();
    let other = agent.create_session(Default::default()).await.unwrap();
    run(&one, &[("Bash", json!({"command": "echo a > /tmp/a; echo b > ~/b"}))]).await;
    let look = [("Bash", json!({"command": "cat /tmp/a ~/b 2>/dev/null"}))];
    assert_eq!(run(&one, &look).await, ["a\nb\n[exit code 0]"]);
    assert_eq!(run(&other, &look).await, ["[exit code 1]"]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn nothing_outlives_its_call_or_its_tool() {
    let f = in_home();
    let bash = confined(&f);
    let is_locked = || fs::File::open(f.path("lock")).is_ok_and(|file| file.try_lock().is_err());
    let escapes =
        "setsid flock lock sh -c ': > held; sleep 60' & until [ -e held ]; do sleep 0.01; done";
    assert_has(&sh(&bash, escapes).await.unwrap(), "[Background processes were killed.");
    eventually("the call's child is gone", || !is_locked()).await;

    let job = json!({"command": "flock lock sleep 60", "run_in_background": true});
    call(&bash, job).await.unwrap();
    eventually("the job runs", is_locked).await;
    let mounts =
        sh(&bash, "grep -o -m1 'agentkit-[0-9a-f]\\{16\\}' /proc/self/mountinfo").await.unwrap();
    let folder = std::env::temp_dir().join(mounts.lines().next().unwrap());
    assert!(folder.exists());
    drop(bash);
    eventually("all is gone", || !is_locked() && !folder.exists()).await;
    assert_eq!(f.names("."), ["held", "lock"]);
}
