use agentkit_core::json;
use agentkit_tools::{Bash, Permissions};

use super::{confined, home, in_home, sh};
use crate::{
    fixture::{Fixture, assert_has},
    turns::{builder, obedient, run, session},
};

const KEY: &str = "-----BEGIN PRIVATE KEY-----\ndummy-secret\n-----END PRIVATE KEY-----\n";

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_command_reaches_the_root_and_none_of_the_users_other_files() {
    // The second root is below /tmp, of which the sandbox has its own.
    for f in [in_home(), Fixture::new()] {
        f.put("../notes/plan", "dummy-secret").put("../.ssh/id_ed25519", KEY);
        f.put("../.cargo/credentials.toml", "dummy-secret").put("../.cargo/bin/tool", "tool\n");
        f.link("link", home(&f).join("notes"));
        let bash = confined(&f);
        let made = sh(&bash, "cat ~/.cargo/bin/tool | tee made").await;
        assert_eq!(
            (made.unwrap().as_str(), f.text("made").as_str()),
            ("tool\n[exit code 0]", "tool\n")
        );
        for denied in [
            "rm -r ../notes",
            "cat ~/.ssh/id_ed25519",
            "cat ~/.cargo/credentials.toml",
            "echo x > ~/.cargo/bin/tool",
            "mkdir /made",
        ] {
            assert_has(&sh(&bash, denied).await.unwrap_err(), "set `unsandboxed`");
        }
        sh(&bash, "grep -R dummy-secret ~ link/").await.unwrap_err();
        sh(&bash, "touch ../beside && mktemp").await.unwrap();
        assert_eq!(f.names(".."), [".cargo", ".ssh", "notes", "ws"]);
        assert_eq!(f.text("../notes/plan"), "dummy-secret");
        assert_has(&sh(&bash, "grep CapEff /proc/self/status").await.unwrap(), "0000000000000000");
    }
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn the_projects_secrets_are_closed_as_soon_as_they_exist() {
    let f = in_home();
    f.put(".env.example", "A=\n").put("api/src/main.rs", "");
    let bash = confined(&f);
    // Folders that have settled are not listed again, unless they change.
    sh(&bash, "sleep 3.1").await.unwrap();
    sh(&bash, "true").await.unwrap();
    f.put(".env", "A=dummy-secret").put("api/src/.env.local", "dummy-secret").put("tls/a.pem", KEY);
    for attempt in [
        "cat .env api/src/.env.local tls/a.pem",
        "ln .env copy; mv .env moved; echo x > .env; mkdir node_modules; mv api node_modules",
        "chmod 600 api/src",
        "chmod 700 api/src; grep -r dummy .",
    ] {
        let (Ok(text) | Err(text)) = sh(&bash, attempt).await;
        assert!(!text.contains("dummy-secret"), "{attempt}: {text}");
    }
    assert_eq!(f.text(".env"), "A=dummy-secret");
    assert_eq!(sh(&bash, "cat .env.example").await.unwrap(), "A=\n[exit code 0]");
    let opened = Bash::new(&f.workspace.clone().unprotect(".env")).env("HOME", home(&f));
    assert_has(&sh(&opened, "cat .env").await.unwrap(), "dummy-secret");
    sh(&f.bash(), "chmod 700 api/src").await.unwrap();
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn what_a_rule_denies_is_closed_to_any_program() {
    let f = in_home();
    f.put("hr/payroll.csv", "kim,1\n").put("secrets/deep/a", "kim,2\n").put("late", "kim,3\n");
    f.put("open", "kim,4\n").put("vendor/lib", "old");
    let rules = Permissions::new(&f.workspace).allow_unmatched(true);
    for rule in ["Read(payroll.csv)", "Read(secrets/**)", "Edit(vendor/**)", "Write"] {
        rules.deny(rule).unwrap();
    }
    let session = session(builder(&obedient()).tool(confined(&f)).hook(rules.clone())).await;
    f.put(
        "script",
        "echo new > vendor/lib; mv hr/payroll.csv a; mv hr/ b; mv open hr; mv hr/open .",
    );
    let grep = ("Bash", json!({"command": "grep -rsh kim . | sort"}));
    let results = run(&session, &[("Bash", json!({"command": "sh script"})), grep.clone()]).await;
    assert_eq!(results[1], "kim,3\nkim,4\n[exit code 0]");
    assert_eq!((f.text("vendor/lib"), f.text("hr/payroll.csv")), ("old".into(), "kim,1\n".into()));
    rules.deny("Read(late)").unwrap();
    assert_eq!(run(&session, &[grep]).await, ["kim,4\n[exit code 0]"]);
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_command_cannot_change_or_plant_what_grants_power() {
    let f = in_home();
    f.put(".git/config", "old").put(".git/hooks/x", "").put(".claude/settings.json", "old");
    f.put(".git/modules/a/b/HEAD", "").put(".git/modules/a/b/config", "old");
    let bash = confined(&f);
    for denied in [
        "echo x > .git/hooks/pre-commit",
        "echo x > .git/config",
        "echo x > .git/modules/a/b/config",
        "mv .git/hooks .git/old",
        "mv .git old",
        "echo x > .claude/settings.json",
        "echo x > .claude/settings.local.json",
        "mv .claude old",
    ] {
        assert_has(&sh(&bash, denied).await.unwrap_err(), "The sandbox may be the cause");
    }
    let plants = "echo {} > .mcp.json; echo .. > .git/commondir; chmod 500 .";
    assert_has(&sh(&bash, plants).await.unwrap(), "Renamed to: .mcp.json.blocked-");
    assert!(!f.path(".mcp.json").exists() && !f.path(".git/commondir").exists());

    let job = json!({"command": "echo {} > .mcp.json; sleep 60", "run_in_background": true});
    crate::fixture::call(&bash, job).await.unwrap();
    crate::fixture::eventually("it is planted", || f.path(".mcp.json").exists()).await;
    drop(bash);
    assert!(!f.path(".mcp.json").exists());
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_program_can_name_further_folders() {
    let f = in_home();
    f.put("../lib/a", "source\n").put("../lib/.env", "dummy-secret").put("../out/a", "");
    let bash = confined(&f).allow_read("../lib").allow_write(home(&f).join("out"));
    sh(&bash, "cp ../lib/a ../out/b").await.unwrap();
    assert_eq!(f.text("../out/b"), "source\n");
    assert_has(&sh(&bash, ": > ../lib/b").await.unwrap_err(), "Read-only");
    assert_has(&sh(&bash, "cat ../lib/.env").await.unwrap_err(), "Permission denied");
    assert_has(&sh(&bash.allow_read("../gone"), "true").await.unwrap_err(), "gone does not exist");

    // Its credentials stay closed even if the whole home folder is named.
    f.put("../.aws/credentials", "dummy-secret");
    let whole = confined(&f).allow_read(home(&f));
    assert_has(&sh(&whole, "cat ~/lib/a ~/.aws/credentials").await.unwrap_err(), "source\ncat: ");
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_link_that_a_command_made_opens_nothing() {
    let f = in_home();
    f.put("../notes/plan", "dummy-secret").put("../other/.git/worktrees/w/gitdir", "/elsewhere");
    f.link("bin", home(&f).join("notes")).put(".git", "gitdir: ../other/.git/worktrees/w");
    let bash = confined(&f).env("PATH", format!("{}:/usr/bin:/bin", f.path("bin").display()));
    assert_eq!(sh(&bash, "ls ~").await.unwrap(), "ws\n[exit code 0]");
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn links_that_lead_back_into_a_repository_do_not_hold_up_the_next_command() {
    let f = in_home();
    f.put(".git/HEAD", "").put(".git/config", "old");
    let bash = confined(&f);
    sh(&bash, "ln -s . .git/modules; ln -s . .git/worktrees").await.unwrap();
    assert_has(&sh(&bash, "echo x > .git/config").await.unwrap_err(), "Read-only");
}
