//! What the file tools protect with no set-up: secrets, files that grant power, and unseen changes.

use agentkit_core::{Tool, ToolContext, Value, json};
use agentkit_tools::Edit;

use crate::{
    fixture::{Fixture, assert_has},
    turns::{builder, obedient, run, session},
};

const DOT_ENV: &str =
    "# old: SECRET\nSTRIPE=SECRET\n\nexport db = 'SECRET'\nEMPTY=\nPEM=\"SECRET\nxSECRETx==\"\n";
const KEY: &str = "-----BEGIN OPENSSH PRIVATE KEY-----\nSECRET\n";

fn read(path: &str) -> Value {
    json!({"path": path})
}

fn write(path: &str) -> Value {
    json!({"path": path, "content": "new"})
}

fn edit(path: &str, old: &str) -> Value {
    json!({"path": path, "old_string": old, "new_string": "new"})
}

#[tokio::test]
async fn the_values_of_secret_files_are_withheld_from_every_tool() {
    let f = Fixture::new();
    f.put(".env", DOT_ENV).put("app/.env.local", DOT_ENV).link("alias", ".env");
    f.put("deploy_key", KEY).put("tls.pem", format!("Bag Attributes\n{KEY}"));
    f.put("account.json", json!({"private_key": KEY}).to_string());
    f.put(".env.example", "STRIPE=yours").put("pem.rs", "\"-----BEGIN PRIVATE KEY-----\"");
    let names = "1\t[withheld]\n2\tSTRIPE=[withheld]\n3\t\n4\texport db =[withheld]\n5\tEMPTY=\n\
                 6\tPEM=[withheld]\n7\t[withheld]";
    for path in [".env", "app/.env.local", "alias"] {
        assert_eq!(f.ok("Read", read(path)).await, names);
        assert!(!f.err("Edit", edit(path, "stripe=")).await.contains("SECRET"));
        assert_has(&f.err("Edit", edit(path, "STRIPE")).await, "is protected");
    }
    for path in ["deploy_key", "tls.pem", "account.json"] {
        assert_has(&f.err("Read", read(path)).await, "a private key, which is withheld");
        assert_has(&f.err("Write", write(path)).await, "is protected");
    }
    assert_eq!(f.ok("Grep", json!({"pattern": "SECRET"})).await, "No matches.");
    let found =
        f.ok("Grep", json!({"pattern": "STRIPE|BEGIN", "glob": "{.env,*.example,*.rs}"})).await;
    assert_has(&found, ".env:2:STRIPE=[withheld]\n.env.example:1:STRIPE=yours\npem.rs:1:");
    f.ok("Write", write("new/.env")).await;
}

#[tokio::test]
async fn an_edit_does_not_tell_whether_a_guess_at_a_secret_is_right() {
    let f = Fixture::new();
    f.put(".env", DOT_ENV).put("tls.pem", KEY);
    for path in [".env", "tls.pem"] {
        let wrong = f.err("Edit", edit(path, "WRONG")).await;
        assert_has(&wrong, "is protected");
        assert_eq!(f.err("Edit", edit(path, "SECRET")).await, wrong);
    }
    // A toolbox gives the model the error of a preview, unless the file needs a person.
    for guess in ["WRONG", "SECRET"] {
        let refused = Edit::new(&f.workspace).preview(edit("tls.pem", guess)).await.unwrap_err();
        assert_has(refused.message(), "is protected");
    }
}

#[tokio::test]
async fn a_preview_does_not_quote_a_secret_behind_a_link() {
    let f = Fixture::new();
    f.put("live", DOT_ENV).link(".env", "live");
    let (tool, input) = (Edit::new(&f.workspace), edit(".env", "STRIPE"));
    let preview = tool.describe_call(&input, &ToolContext::default()).await.unwrap();
    assert_eq!((preview.paths, preview.changes), (vec![f.path("live")], vec![]));
}

#[tokio::test]
async fn a_file_that_grants_power_is_changed_only_if_the_program_names_it() {
    let mut f = Fixture::new();
    f.put(".git/config", "old").link("alias", ".git").put(".env", "KEY=value");
    f.put("hooks/x", "").link(".husky", "hooks");
    for path in
        [".git/hooks/pre-commit", "alias/config", ".husky/x", ".claude/settings.json", ".mcp.json"]
    {
        assert_has(&f.err("Write", write(path)).await, "is protected");
    }
    assert_has(&f.err("Edit", edit(".git/config", "old")).await, "is protected");
    assert_eq!((f.names(".git"), f.text(".git/config")), (vec!["config".into()], "old".into()));

    f.workspace = f.workspace.clone().unprotect(".git/hooks").unprotect(".env");
    f.ok("Write", write(".git/hooks/pre-commit")).await;
    assert_eq!(f.ok("Read", read(".env")).await, "1\tKEY=value");
    assert_has(&f.err("Write", write(".git/config")).await, "is protected");
}

#[cfg(feature = "permissions")]
#[tokio::test]
async fn a_person_or_a_rule_that_names_a_protected_file_opens_it() {
    use agentkit_core::{Decision, Resume};

    use crate::{permissions::rules, turns::calls};
    let f = Fixture::new();
    f.put(".env", "KEY=one").put(".env.test", "KEY=two").put(".env.live", "KEY=three");
    let hook =
        rules(&f, &["+Read", "+Edit", "+Read(.env)", "+Edit(.mcp.json)", "?Read(.env.test)"]);
    let session = session(builder(&obedient()).tools(f.workspace.tools()).hook(hook)).await;
    let turn = [("Read", read(".env")), ("Read", read(".env.live")), ("Write", write(".mcp.json"))];
    let expected = ["1\tKEY=one", "1\tKEY=[withheld]", "Created .mcp.json (1 line)."];
    assert_eq!(run(&session, &turn).await, expected);
    for (call, expected) in [
        (("Read", read(".env.test")), "KEY=two"),
        (("Write", write(".git/config")), "Created"),
        (("Edit", edit(".env.live", "three")), "Edited"),
    ] {
        let approval = session.stream(calls(&[call])).finish().await.unwrap().approval.unwrap();
        let turn = session.resume_turn(Resume::new().decide(approval.id, Decision::Allow));
        assert_has(&crate::turns::results(&turn.finish().await.unwrap().messages)[0], expected);
    }
}

#[tokio::test]
async fn write_never_erases_a_change_that_its_model_has_not_seen() {
    let f = Fixture::new();
    let agent = || session(builder(&obedient()).tools(f.workspace.tools()));
    let (mine, other) = (agent().await, agent().await);
    f.put("plan.md", "one\ntwo");
    run(&mine, &[("Read", read("plan.md"))]).await;
    f.put("plan.md", "one\nTWO");
    run(&other, &[("Read", read("plan.md"))]).await;
    let turn = [("Edit", edit("plan.md", "one")), ("Write", write("plan.md"))];
    assert_has(&run(&mine, &turn).await[1], "has changed since you saw it");
    assert_eq!(f.text("plan.md"), "new\nTWO");

    let turn =
        [("Read", read("plan.md")), ("Edit", edit("plan.md", "TWO")), ("Write", write("plan.md"))];
    assert_has(&run(&mine, &turn).await[2], "Replaced");
    assert_has(&run(&other, &[("Write", write("plan.md"))]).await[0], "has changed since");
}
