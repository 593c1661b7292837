//! Undoing a turn's changes.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, process::Command, time::Duration};

use agentkit_core::{
    Decision, ErrorKind, FunctionTool, QueryOptions, Resume, Session, SessionManager, SubAgent,
    Value, json,
};
use agentkit_tools::{Checkpoints, Undone};

use crate::{
    fixture::{Fixture, assert_has, call},
    turns::{builder, calls, obedient, run, session},
};

fn write(path: &str, content: &str) -> (&'static str, Value) {
    ("Write", json!({"path": path, "content": content}))
}

fn bash(command: &str) -> (&'static str, Value) {
    ("Bash", json!({"command": command}))
}

/// Stands for the user, who saves a file in their editor between two calls.
fn user(f: &Fixture) -> FunctionTool {
    let root = f.workspace.root().to_owned();
    FunctionTool::raw("user", "Edits.", json!({"type": "object"}), move |input: Value, _| {
        fs::write(root.join(input["path"].as_str().unwrap()), "the user's").unwrap();
        async {
            tokio::time::sleep(Duration::from_millis(100)).await;
            Ok(())
        }
    })
}

/// Every path below the root with its mode and content, the repository's own files included.
fn tree(f: &Fixture) -> String {
    let list = "find . -printf '%p %m %l\\n' -type f -exec cksum {} + | sort";
    let output = Command::new("sh").args(["-c", list]).current_dir(f.path(".")).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

async fn setup(f: &Fixture) -> (Checkpoints, Session) {
    let checkpoints = f.checkpoints();
    let agent = builder(&obedient()).tools(f.tools()).tool(user(f)).hook(checkpoints.clone());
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
    let mut turn = vec![write("during", "first"), ("user", json!({"path": "during"}))];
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
    let checkpoints = f.checkpoints();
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
async fn a_turn_that_is_resumed_in_another_process_is_undone_whole_and_alone() {
    let (f, sessions) = (Fixture::new(), SessionManager::default());
    let process = || {
        let workspace = agentkit_tools::Workspace::open(f.path(".")).unwrap();
        let agent = builder(&obedient()).tools(workspace.file_tools());
        let agent = agent.hook(Checkpoints::in_folder(&workspace, "../state"));
        let agent = agent.approver(|call| async move {
            if call.input["path"] == "b" { Decision::Suspend } else { Decision::Allow }
        });
        agent.session_manager(sessions.clone()).build().unwrap().default_session()
    };
    let (here, there) = (process(), process());
    run(&there, &[write("a", "1")]).await;
    let turn = here.stream(calls(&[
        write("a", "2"),
        write("b", "2"),
        ("Read", json!({"path": "a"})),
        write("a", "3"),
    ]));
    let approval = turn.finish().await.unwrap().approval.unwrap();
    there.resume_turn(Resume::new().decide(approval.id, Decision::Allow)).finish().await.unwrap();
    assert_eq!(f.text("a"), "3");

    let undone = f.checkpoints().undo(Some("default")).await.unwrap();
    assert_eq!((undone.restored, undone.skipped), (vec!["a".into(), "b".into()], vec![]));
    assert_eq!((f.names("."), f.text("a")), (vec!["a".to_owned()], "1".to_owned()));
}

/// The fixture is never changed. Its first turn made `a`. Its second ran in two processes: one changed
/// `a`, made `new/deep/b` and lost track of `mine`, and the other removed `run.sh` and turned `link`.
#[tokio::test]
async fn the_checkpoints_of_release_0_2_0_are_undone() {
    let f = Fixture::new();
    f.put("a", "two\n").put("new/deep/b", "b\n").put("mine", "2").link("link", "a");
    let fnv = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let root = f.workspace.root().to_str().unwrap().bytes().fold(0xcbf2_9ce4_8422_2325, fnv);
    f.put("../state/checkpoints/.keep", "");
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.2.0/checkpoints");
    let folder = f.path(&format!("../state/checkpoints/{root:016x}"));
    assert!(Command::new("cp").args(["-R", fixture]).arg(folder).status().unwrap().success());

    let checkpoints = f.checkpoints().for_owner("acme");
    let undone = checkpoints.undo(Some("chat")).await.unwrap();
    assert_eq!(undone.restored, ["a", "link", "new/deep/b", "run.sh"].map(PathBuf::from));
    assert_eq!(
        undone.skipped,
        [("mine".into(), "it was changed by someone else during the turn".into())]
    );
    assert_eq!(f.names("."), ["a", "link", "mine", "run.sh"]);
    assert_eq!([f.text("a"), f.text("link")], ["one\n", "echo run\n"]);
    assert_eq!(f.path("run.sh").metadata().unwrap().permissions().mode() & 0o777, 0o755);

    let provider = obedient();
    let agent = builder(&provider).tools(f.tools()).hook(checkpoints.clone()).build().unwrap();
    let session = agent.for_owner("acme").open_session("chat", QueryOptions::new()).await.unwrap();
    run(&session, &[write("a", "three\n")]).await;
    assert_has(
        &provider.requests()[0].messages.last().unwrap().text(),
        "changes to: earlier, a, link",
    );
    for _ in 0..2 {
        assert_eq!(checkpoints.undo(Some("chat")).await.unwrap().restored, [PathBuf::from("a")]);
    }
    assert!(!f.path("a").exists());
}

#[tokio::test]
async fn one_owner_never_undoes_the_turn_of_another_with_the_same_session_id() {
    let f = Fixture::new();
    let checkpoints = f.checkpoints();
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

#[tokio::test]
async fn a_later_process_undoes_edits_and_commands_and_leaves_the_repository_alone() {
    let f = Fixture::new();
    f.put(".gitattributes", "* text eol=crlf ident").put(".gitignore", "build/").link("link", "a");
    for name in ["a", "pkg/deep/x", "pkg/y", "run.sh", "swap", "dir/z", "nested/n", "private"] {
        f.put(name, format!("{name} $Id$\nold\r\n"));
    }
    let start = "git init -q; git add a pkg; git init -q nested; chmod 600 private";
    call(&f.bash(), json!({"command": start})).await.unwrap();
    let original = tree(&f);
    tokio::time::sleep(Duration::from_millis(100)).await;

    let (checkpoints, session) = setup(&f).await;
    let edit = |old, new| ("Edit", json!({"path": "a", "old_string": old, "new_string": new}));
    let turn = [
        edit("old", "1"),
        bash("mv pkg lib; sed -i s/1/2/ a; sed -i s/old/new/ private nested/n"),
        edit("2", "3"),
        bash(
            "chmod +x run.sh; ln -sf run.sh link; rm -r swap dir; mkdir -p swap/in; : > swap/in/f",
        ),
        bash("ln -s lib dir; : > scratch; mkdir build; : > build/out"),
        bash("rm scratch"),
    ];
    for result in run(&session, &turn).await {
        assert!(result.starts_with("Edited") || result.ends_with("[exit code 0]"), "{result}");
    }
    run(&session, &[bash("ls")]).await;
    let id = session.id().to_owned();
    drop((checkpoints, session));

    let undone = f.checkpoints().undo(Some(&id)).await.unwrap();
    assert_eq!(undone.skipped, []);
    assert!(!undone.restored.contains(&"scratch".into()));
    fs::remove_dir_all(f.path("build")).expect("ignored files stay");
    assert_eq!(tree(&f), original);
    assert_eq!(f.checkpoints().undo(Some(&id)).await.unwrap(), Undone::default());
}

#[tokio::test]
async fn what_the_user_saves_between_two_commands_stays() {
    let f = Fixture::new();
    f.put("theirs", "old")
        .put("both", "old")
        .put("ours", "old")
        .put(".gitignore", "hidden")
        .put("hidden", "");
    let (checkpoints, session) = setup(&f).await;
    let user = |path| ("user", json!({"path": path}));
    let first = bash("echo new | tee ours both");
    run(&session, &[first, user("theirs"), user("both"), user("added"), bash("rm .gitignore")])
        .await;
    let undone = checkpoints.undo(Some(session.id())).await.unwrap();
    assert_eq!(undone.restored, [".gitignore", "ours"].map(PathBuf::from));
    assert_eq!(undone.skipped.len(), 1, "{undone:?}");
    assert_eq!(
        ["theirs", "both", "added", "hidden"].map(|name| f.text(name)),
        ["the user's", "the user's", "the user's", ""]
    );
}

#[tokio::test]
async fn what_cannot_be_undone_is_named_and_no_earlier_turn_is_undone_for_it() {
    let f = Fixture::new();
    let (checkpoints, session) = setup(&f).await;
    run(&session, &[write("earlier", "")]).await;
    run(&session, &[bash("truncate -s 65M huge")]).await;
    let undone = checkpoints.undo(Some(session.id())).await.unwrap();
    assert_has(&undone.skipped[0].1, "over 64 MiB");

    // A copy that is made during a command is what a crash would leave.
    let turn = session.stream(calls(&[bash(": > started; sleep 60")]));
    let look = async {
        crate::fixture::eventually("it runs", || f.path("started").exists()).await;
        call(&f.bash(), json!({"command": "cp -R ../state ../crashed"})).await.unwrap();
        Checkpoints::in_folder(&f.workspace, "../crashed").undo(Some(session.id())).await.unwrap()
    };
    let undone =
        tokio::select! { undone = look => undone, _ = turn.finish() => panic!("it ended") };
    assert_has(&undone.skipped[0].1, "ended before it saw");
    assert!(f.path("earlier").exists());
}

#[tokio::test]
async fn a_folder_that_cannot_hold_the_copies_fails_the_undo_and_not_the_turn() {
    let f = Fixture::new();
    f.put("../state", "a file");
    let (checkpoints, session) = setup(&f).await;
    assert_has(&run(&session, &[write("a", ""), bash("true")]).await[1], "[exit code 0]");
    assert_has(
        checkpoints.undo(Some(session.id())).await.unwrap_err().message(),
        "nothing was undone",
    );
}
