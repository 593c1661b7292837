use std::{fs, os::unix::fs::PermissionsExt};

use agentkit_core::{Decision, Value, json};
use agentkit_tools::{ApplyPatch, NestedInstructions, Permissions};

use crate::{
    fixture::{Fixture, assert_has, call},
    turns::{builder, obedient, run, session},
};

const EVERY_KIND: &str = "*** Add File: new/a\n+one\n*** Update File: run.sh\n*** Move to: bin/run\n\
                          @@\n-old\n+new\n*** Delete File: gone";

fn patch(body: &str) -> Value {
    json!({"input": format!("*** Begin Patch\n{body}\n*** End Patch\n")})
}

fn project() -> Fixture {
    let f = Fixture::new();
    f.put("run.sh", "old\n").put("gone", "text");
    fs::set_permissions(f.path("run.sh"), fs::Permissions::from_mode(0o750)).unwrap();
    f
}

fn mode(f: &Fixture, name: &str) -> u32 {
    f.path(name).metadata().unwrap().permissions().mode() & 0o777
}

#[track_caller]
fn assert_untouched(f: &Fixture) {
    assert_eq!(f.names("."), ["gone", "run.sh"]);
    assert_eq!((f.text("run.sh"), f.text("gone")), ("old\n".into(), "text".into()));
    assert_eq!(mode(f, "run.sh"), 0o750);
}

#[tokio::test]
async fn a_patch_is_previewed_applied_and_undone() {
    let f = project();
    let (tool, checkpoints) = (ApplyPatch::new(&f.workspace), f.checkpoints());
    let changes = tool.preview(patch(EVERY_KIND)).await.unwrap();
    let shown: Vec<_> =
        changes.iter().map(|c| (c.path.to_str().unwrap(), c.after.as_str(), c.removes)).collect();
    let expected = [
        ("new/a", "one\n", false),
        ("bin/run", "new\n", false),
        ("run.sh", "", true),
        ("gone", "", true),
    ];
    assert_eq!(shown, expected);
    assert_untouched(&f);

    let session = session(builder(&obedient()).tool(tool).hook(checkpoints.clone())).await;
    run(&session, &[("ApplyPatch", patch(EVERY_KIND))]).await;
    assert_eq!(f.names("."), ["bin", "new"]);
    assert_eq!((f.text("new/a"), f.text("bin/run")), ("one\n".into(), "new\n".into()));
    assert_eq!(mode(&f, "bin/run"), 0o750);
    assert_eq!(checkpoints.undo(Some(session.id())).await.unwrap().restored.len(), 4);
    assert_untouched(&f);
}

#[tokio::test]
async fn hunks_change_only_their_own_lines() {
    let f = Fixture::new();
    for (before, hunks, after) in [
        ("a\n x\nb\n x\n", "@@ b\n- x\n+ y", "a\n x\nb\n y\n"),
        ("a\nx\nb\nx\n", "@@ b\n b\n-x", "a\nx\nb\n"),
        ("x\nx\n", "-x\n+y\n*** End of File", "x\ny\n"),
        ("x\n\nx\n", "@@ -1,2 +1,2 @@\n-x\n+1\n\n@@\n-x\n+2", "1\n\n2\n"),
        ("\u{FEFF}a \r\nb\r\nc", " a\n-b\n+é", "\u{FEFF}a \r\né\r\nc"),
        ("  x\nx\n", "-x", "  x\n"),
        ("a", "+b", "a\nb"),
        ("a\nc\n", "@@ a\n+b", "a\nb\nc\n"),
    ] {
        f.put("f", before);
        let input = patch(&format!("*** Update File: f\n{hunks}"));
        call(&ApplyPatch::new(&f.workspace), input).await.unwrap();
        assert_eq!(f.text("f"), after, "{hunks}");
    }
    f.ok("Read", json!({"path": "f"})).await;
    let replace = patch("*** Delete File: f\n*** Add File: f\n+z");
    call(&ApplyPatch::new(&f.workspace), replace).await.unwrap();
    assert_eq!(f.text("f"), "z\n");
}

#[tokio::test]
async fn an_empty_line_counts_inside_a_files_part_and_not_after_it() {
    let f = project();
    let body = "*** Add File: a\n+one\n\n+two\n\n*** Update File: run.sh\n-old\n+new\n\n\
                *** Delete File: gone\n";
    call(&ApplyPatch::new(&f.workspace), patch(body)).await.unwrap();
    assert_eq!([f.text("a"), f.text("run.sh")], ["one\n\ntwo\n", "new\n"]);
    assert_eq!(f.names("."), ["a", "run.sh"]);
}

#[tokio::test]
async fn after_any_fault_no_file_has_changed() {
    let f = project();
    let tool = ApplyPatch::new(&f.workspace);
    for (last, fault) in [
        // This one fails only when the others have been carried out.
        ("*** Add File: new/a/b\n+x", "No file has changed"),
        ("*** Update File: gone\n-other", "These lines are not in gone"),
        ("*** Update File: gone\n-text", "names gone twice"),
        ("*** Delete File: missing", "does not exist"),
        ("*** Add File: ../a\n+x", "outside the workspace"),
        ("*** Add File: .git/config\n+x", "is protected"),
        ("*** Add File: b\nx", "cannot have the line \"x\""),
    ] {
        assert_has(&call(&tool, patch(&format!("{EVERY_KIND}\n{last}"))).await.unwrap_err(), fault);
        assert_untouched(&f);
    }
    assert_has(&call(&tool, json!({"patch": "*** Begin Patch"})).await.unwrap_err(), "End Patch");

    f.put(".env", "A=dummy\n").link("link", "gone");
    f.ok("Read", json!({"path": "gone"})).await;
    for (body, fault) in [
        ("*** Update File: .env\n-A=guess", "is protected"),
        ("*** Update File: .env\n*** Move to: open", "is protected"),
        ("*** Update File: run.sh\n*** Move to: gone", "gone exists"),
        ("*** Delete File: link", "is a link"),
    ] {
        assert_has(&call(&tool, patch(body)).await.unwrap_err(), fault);
    }
    f.put("gone", "the user's line");
    assert_has(&call(&tool, patch("*** Delete File: gone")).await.unwrap_err(), "Read it again");
}

#[tokio::test]
async fn edits_rules_hold_for_every_path_of_a_patch() {
    for (allowed, denied, expected) in [
        ("Edit", "Bash", "Removed gone."),
        ("apply_patch", "Bash", "Removed gone."),
        ("Edit(new/**)", "Bash", "asked"),
        ("Edit", "Edit(bin/**)", "forbids"),
        ("apply_patch", "Read(gone)", "forbids"),
        ("Edit", "Write", "forbids"),
        ("Edit", "ApplyPatch", "There is no tool"),
    ] {
        let f = project();
        let rules = Permissions::new(&f.workspace).on_ask(async |_| Decision::Deny("asked".into()));
        rules.allow(allowed).and(rules.deny(denied)).unwrap();
        let agent = builder(&obedient()).tool(ApplyPatch::new(&f.workspace)).hook(rules);
        let results = run(&session(agent).await, &[("apply_patch", patch(EVERY_KIND))]).await;
        assert_has(&results[0], expected);
        assert_eq!(f.path("gone").exists(), expected != "Removed gone.");
    }
}

#[tokio::test]
async fn a_patch_brings_its_folders_instructions() {
    let (f, model) = (project(), obedient());
    f.put("bin/AGENTS.md", "Scripts use tabs.");
    let agent = builder(&model).tool(ApplyPatch::new(&f.workspace));
    let session = session(agent.hook(NestedInstructions::new(&f.workspace))).await;
    run(&session, &[("apply_patch", patch(EVERY_KIND))]).await;
    assert!(model.requests()[1].messages.iter().any(|m| m.text().contains("Scripts use tabs.")));
}
