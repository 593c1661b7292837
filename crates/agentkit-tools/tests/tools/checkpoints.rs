//! Undoing a turn's changes.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use agentkit_core::{Decision, ErrorKind, QueryOptions, Resume, Session, SubAgent, Value, json};
use agentkit_tools::{Checkpoints, Undone};

use crate::{
    fixture::{Fixture, assert_has},
    turns::{builder, calls, obedient, run, session},
};

fn write(path: &str, content: &str) -> (&'static str, Value) {
    ("Write", json!({"path": path, "content": content}))
}

async fn setup(f: &Fixture) -> (Checkpoints, Session) {
    let checkpoints = Checkpoints::new(&f.workspace);
    let agent = builder(&obedient()).tools(f.tools()).hook(checkpoints.clone());
    (checkpoints, session(agent).await)
}

#[tokio::test]
async fn each_undo_takes_back_one_turn_byte_for_byte() {
    let f = Fixture::new();
    f.put("a\u{A0}b", b"\xFF\xFEo\0n\0e\0\r\0\n\0").link("link", "a\u{A0}b").put("kept/x", "");
    fs::set_permissions(f.path("link"), fs::Permissions::from_mode(0o750)).unwrap();
    let original = f.bytes("link");
    let (checkpoints, session) = setup(&f).await;
    let edit = ("Edit", json!({"file_path": "a b", "old_string": "one", "new_string": "two"}));
    run(&session, &[edit, write("link", "three\n"), write("kept/new/deep/file", "1")]).await;
    let after_first = f.bytes("link");
    run(&session, &[write("link", "four\n")]).await;
    run(&session, &[("Read", json!({"path": "link"}))]).await;

    let id = Some(session.id());
    assert_eq!(checkpoints.undo(Some("another")).await.unwrap(), Undone::default());
    assert_eq!(checkpoints.undo(id).await.unwrap().restored, [PathBuf::from("a\u{A0}b")]);
    assert_eq!(f.bytes("link"), after_first);
    assert_eq!(checkpoints.undo(id).await.unwrap().restored.len(), 2);
    assert_eq!((f.bytes("link"), f.names("kept")), (original, vec!["x".into()]));
    assert_eq!(fs::metadata(f.path("link")).unwrap().permissions().mode() & 0o777, 0o750);
    assert_eq!(checkpoints.undo(id).await.unwrap(), Undone::default());

    let told = session.stream(calls(&[])).finish().await.unwrap().messages;
    assert_has(&told.get(1).unwrap().text(), "undid your last changes to: a\u{A0}b");
    assert_eq!(session.stream(calls(&[])).finish().await.unwrap().messages.len(), 2);
}

#[tokio::test]
async fn a_file_that_someone_else_changed_is_left_alone_and_named() {
    let f = Fixture::new();
    let names = ["during", "linked", "plain", "removed", "since"];
    let (checkpoints, session) = setup(&f).await;
    let mut turn = vec![write("during", "first"), ("Bash", json!({"command": "echo 2 >during"}))];
    turn.push(("Read", json!({"path": "during"})));
    for name in names {
        f.put(name, "old");
        turn.push(write(name, "new"));
    }
    run(&session, &turn).await;
    f.put("since", "theirs").put("other", "new");
    fs::remove_file(f.path("removed")).unwrap();
    fs::remove_file(f.path("linked")).unwrap();
    f.link("linked", "other");

    let undone = checkpoints.undo(Some(session.id())).await.unwrap();
    assert_eq!(undone.restored, [PathBuf::from("plain")]);
    let skipped: Vec<_> = undone.skipped.iter().map(|(path, _)| path.to_str().unwrap()).collect();
    assert_eq!(skipped, ["during", "linked", "removed", "since"]);
    let texts = ["plain", "since", "during", "other"].map(|name| f.text(name));
    assert_eq!(texts, ["old", "theirs", "new", "new"]);
    assert!(!f.path("removed").exists());
}

#[tokio::test]
async fn a_turn_includes_its_sub_agent_and_what_ran_after_an_approval() {
    let f = Fixture::new();
    f.put("mine", "old");
    let checkpoints = Checkpoints::new(&f.workspace);
    let child = builder(&obedient()).name("Task").tools(f.tools()).build().unwrap();
    let agent = builder(&obedient())
        .tools(f.tools())
        .tool(SubAgent::new(child, "Helps."))
        .hook(checkpoints.clone())
        .approver(|call| async move {
            if call.input["path"] == "mine" { Decision::Suspend } else { Decision::Allow }
        });
    let session = session(agent).await;
    let task = json!({"prompt": json!([write("childs", "new")]).to_string()});
    let turn = session.stream(calls(&[("Task", task), write("mine", "new")]));
    let approval = turn.finish().await.unwrap().approval.unwrap();
    f.put("mine", "changed while the call waited");
    session.resume_turn(Resume::new().decide(approval.id, Decision::Allow)).finish().await.unwrap();
    assert_eq!([f.text("childs"), f.text("mine")], ["new", "new"]);

    assert_eq!(checkpoints.undo(Some(session.id())).await.unwrap().restored.len(), 2);
    assert_eq!(f.names("."), ["mine"]);
    assert_eq!(f.text("mine"), "changed while the call waited");
}

#[tokio::test]
async fn one_owner_never_undoes_the_turn_of_another_with_the_same_session_id() {
    let f = Fixture::new();
    let checkpoints = Checkpoints::new(&f.workspace);
    let agent = builder(&obedient()).tools(f.tools()).hook(checkpoints.clone());
    let tenant = agent.build().unwrap().for_owner("tenant");
    for user in ["ann", "bob"] {
        let agent = tenant.for_owner(user);
        let session = agent.open_session("default", QueryOptions::new()).await.unwrap();
        run(&session, &[write(user, "text")]).await;
    }
    let (id, of_ann) = (Some("default"), checkpoints.for_owner("tenant").for_owner("ann"));
    for restored in [vec![PathBuf::from("ann")], vec![]] {
        assert_eq!(checkpoints.undo(id).await.unwrap_err().kind(), ErrorKind::Config);
        assert_eq!(of_ann.undo(id).await.unwrap().restored, restored);
        assert_eq!(f.names("."), ["bob"]);
    }
}
