//! The one value that sets up a coding agent. `chat`'s tests cover it as a whole program.
#![cfg(all(feature = "mcp", feature = "permissions", feature = "skills"))]

use std::sync::{Arc, Mutex};

use agentkit_core::{CallKind, Decision, Event, QueryOptions, Session, json};
use agentkit_tools::{Question, Toolbox, ToolboxBuilder};

use crate::{
    fixture::{Fixture, assert_has},
    turns::{builder, calls, obedient, offers, run, session},
};

fn toolbox(f: &Fixture) -> ToolboxBuilder {
    Toolbox::builder(&f.workspace).unwrap().home(f.path("..")).bash(|bash| bash.sandbox(false))
}

async fn start(toolbox: ToolboxBuilder) -> Session {
    session(toolbox.start().await.unwrap().equip(|| builder(&obedient())).unwrap()).await
}

#[tokio::test]
async fn with_no_settings_a_change_waits_for_a_decision_and_the_project_runs_nothing() {
    let f = Fixture::new();
    let server = json!({"command": "touch", "args": [f.path("started")]});
    f.put(".mcp.json", json!({"mcpServers": {"s": server}}).to_string()).put("../cache/a", "");
    let sandbox = json!({"enabled": true, "filesystem": {"allowWrite": ["../cache"]}});
    let settings = json!({"permissions": {"allow": ["Write"]}, "sandbox": sandbox});
    f.put(".claude/settings.json", settings.to_string());
    let wishes = toolbox(&f).untrusted();
    assert_eq!(wishes.len(), 3);
    for (wish, part) in wishes.iter().zip([
        "start the MCP server s: touch",
        "allow Write",
        "allow commands to change /",
    ]) {
        assert_has(wish, part);
    }
    let write = [("Write", json!({"path": "a", "content": ""}))];
    let turn = start(toolbox(&f)).await.stream(calls(&write)).finish().await.unwrap();
    assert!(turn.approval.is_some() && !f.path("a").exists() && !f.path("started").exists());

    let trusted = toolbox(&f).trust_project().start().await.unwrap();
    assert_has(&trusted.warnings()[0], "commands run without it");
    run(&session(trusted.equip(|| builder(&obedient())).unwrap()).await, &write).await;
    assert!(f.path("a").exists() && f.path("started").exists());
}

#[tokio::test]
async fn a_question_has_the_diff_but_no_secret_and_none_is_asked_about_a_hopeless_edit() {
    let f = Fixture::new();
    f.put("a", "old").put(".env", "A=old");
    let asked = Arc::new(Mutex::new(Vec::<Question>::new()));
    let questions = Arc::clone(&asked);
    let session = start(toolbox(&f).on_ask(move |question| {
        questions.lock().unwrap().push(question);
        async { Decision::Deny("no".into()) }
    }))
    .await;
    let edit = |path, old| ("Edit", json!({"path": path, "old_string": old, "new_string": "new"}));
    let by_task = (
        "Task",
        json!({"prompt": json!([("Bash", json!({"command": "ls && make"}))]).to_string()}),
    );
    let results =
        run(&session, &[edit("a", "gone"), edit("a", "old"), edit(".env", "old"), by_task]).await;
    assert_has(&results[0], "`old_string` is not in a");
    let [plain, secret, command] = &asked.lock().unwrap()[..] else {
        panic!("not three questions")
    };
    let preview = plain.preview.as_ref().unwrap();
    assert_eq!((preview.title.as_str(), &preview.paths), ("Edit a", &vec![f.path("a")]));
    assert_eq!(
        (preview.changes[0].before.as_deref(), &*preview.changes[0].after),
        (Some("old"), "new")
    );
    assert_eq!((plain.is_required, plain.rule.as_deref()), (false, Some("Edit(./a)")));
    assert!(secret.is_required && secret.preview.as_ref().unwrap().changes.is_empty());
    assert_eq!(command.unallowed_parts, ["make"]);
}

#[tokio::test]
async fn parallel_tasks_ask_one_question_at_a_time() {
    let (f, terminal) = (Fixture::new(), Arc::new(tokio::sync::Mutex::new(())));
    let session = start(toolbox(&f).on_ask(move |question| {
        let terminal = Arc::clone(&terminal).try_lock_owned();
        async move {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            if terminal.is_ok() { question.approve() } else { Decision::Deny("busy".into()) }
        }
    }))
    .await;
    let task = |path| {
        let write = json!([("Write", json!({"path": path, "content": ""}))]);
        ("Task", json!({"prompt": write.to_string()}))
    };
    run(&session, &[task("a"), task("b")]).await;
    assert!(f.path("a").exists() && f.path("b").exists());
}

#[tokio::test]
async fn each_tool_says_what_it_does_and_patches_go_to_the_models_that_know_them() {
    let (f, provider) = (Fixture::new(), obedient());
    let toolbox = toolbox(&f).allow_unmatched(true).start().await.unwrap();
    let agent = toolbox.equip(|| builder(&provider)).unwrap().build().unwrap();
    run(&agent.default_session(), &[]).await;
    assert!(!offers(&provider)[0].contains(&"apply_patch".into()));

    let session = agent.create_session(QueryOptions::new().model("gpt-6")).await.unwrap();
    let mut events = session.stream(calls(&[
        ("Write", json!({"file_path": "a", "content": "1"})),
        ("ApplyPatch", json!({"input": "*** Begin Patch\n*** Add File: b\n+2\n*** End Patch"})),
        ("Read", json!({"path": "a"})),
        ("Grep", json!({"pattern": "1"})),
        ("Glob", json!({"pattern": "*", "path": "."})),
        ("Bash", json!({"command": "cat a\ncat b"})),
    ]));
    let mut seen = Vec::new();
    while let Some(event) = events.next().await {
        if let Event::ToolStart { preview: Some(preview), .. } = event.unwrap() {
            seen.push((preview.kind, preview.title, preview.paths.len(), preview.changes.len()));
        }
    }
    let expected = [
        (CallKind::Edit, "Write a", 1, 1),
        (CallKind::Edit, "Patch b", 1, 1),
        (CallKind::Read, "Read a", 1, 0),
        (CallKind::Search, "Grep 1", 1, 0),
        (CallKind::Search, "Glob * .", 1, 0),
        (CallKind::Execute, "cat a cat b", 0, 0),
    ];
    assert_eq!(
        seen,
        expected.map(|(kind, title, paths, changes)| (kind, title.into(), paths, changes))
    );
}
