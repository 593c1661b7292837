//! The instructions of folders below the root.

use agentkit_core::{
    Compaction, MemoryStore, QueryOptions, SessionManager, Value, json, provider::Request,
};
use agentkit_tools::NestedInstructions;

use crate::{
    fixture::{Fixture, assert_has},
    turns::{builder, obedient, run, session},
};

fn read(path: &str) -> (&'static str, Value) {
    ("Read", json!({"path": path}))
}

fn text(request: &Request) -> String {
    request.messages.iter().map(|message| message.text() + "\n").collect()
}

#[tokio::test]
async fn a_folders_text_comes_once_after_the_first_touch_and_the_prefix_stays() {
    let f = Fixture::new();
    f.put("AGENTS.md", "ROOT").put("a/AGENTS.md", "OUTER").link("a/CLAUDE.md", "AGENTS.md");
    f.put("a/b/claude.md", b"\xFF\xFEI\0N\0N\0E\0R\0").put("a/b/x", "x").link("alias", "a/b");
    f.put("untouched/AGENTS.md", "NEVER").put("w/AGENTS.md", "WRITTEN");
    let (provider, sessions) = (obedient(), SessionManager::new(MemoryStore::new()));
    let agent = || {
        let hook = NestedInstructions::new(&f.workspace);
        let agent = builder(&provider).id("a").session_manager(sessions.clone());
        agent.tools(f.workspace.tools()).hook(hook).build().unwrap()
    };
    let first = agent().create_session(QueryOptions::new()).await.unwrap();
    let aliased = ("functions.read", json!({"file_path": "alias/x"}));
    run(&first, &[read("untouched/missing"), aliased, read("a/b/x")]).await;
    let resumed = agent().resume_session(first.id()).await.unwrap();
    run(&resumed, &[read("a/b/x"), ("Write", json!({"path": "w/new", "content": ""}))]).await;

    let requests = provider.requests();
    let counts = |request| {
        ["ROOT", "OUTER", "INNER", "NEVER", "WRITTEN"].map(|w| text(request).matches(w).count())
    };
    assert_eq!(counts(&requests[1]), [0; 5]);
    assert_eq!(counts(&requests[2]), [0, 1, 1, 0, 0]);
    assert_eq!(counts(requests.last().unwrap()), [0, 1, 1, 0, 1]);
    assert!(text(&requests[2]).find("OUTER") < text(&requests[2]).find("INNER"));
    for pair in requests.windows(2) {
        assert_eq!(pair[0].instructions, pair[1].instructions);
        assert!(pair[0].messages.iter().zip(pair[1].messages.iter()).all(|(a, b)| a == b));
    }
}

#[tokio::test]
async fn it_comes_again_after_compaction_dropped_it() {
    let f = Fixture::new();
    f.put("a/AGENTS.md", "USE TABS").put("a/x", "x").put("long", "many words ".repeat(400));
    let provider = obedient();
    let agent = builder(&provider).compaction(Compaction::new().max_message_tokens(4000));
    let hook = NestedInstructions::new(&f.workspace);
    let session = session(agent.tools(f.workspace.tools()).hook(hook)).await;
    let seen = || text(provider.requests().last().unwrap()).matches("USE TABS").count();
    run(&session, &[read("a/x")]).await;
    assert_eq!(seen(), 1);
    for _ in 0..8 {
        run(&session, &[read("long")]).await;
    }
    assert_eq!(seen(), 0);
    run(&session, &[read("a/x"), read("a/x")]).await;
    assert_eq!(seen(), 1);
}

#[tokio::test]
async fn a_file_that_cannot_be_used_is_named_and_its_text_stays_out() {
    let f = Fixture::new();
    f.put("../secret", "SECRET").put("a/x", "x").link("a/AGENTS.md", "../../secret");
    f.pipe("a/CLAUDE.md").put("b/AGENTS.md", "SECRET".repeat(30_000));
    let provider = obedient();
    let hook = NestedInstructions::new(&f.workspace);
    let session = session(builder(&provider).tools(f.workspace.tools()).hook(hook)).await;
    run(&session, &[read("a/x"), ("Glob", json!({"pattern": "*", "path": "b"}))]).await;
    let sent = text(provider.requests().last().unwrap());
    for part in ["a/AGENTS.md cannot be read", "not a regular file", "larger than 128 KiB"] {
        assert_has(&sent, part);
    }
    assert!(!sent.contains("SECRET"));
}

#[tokio::test]
async fn a_file_gives_the_same_result_in_the_root_and_below_it() {
    let f = Fixture::new();
    f.put("a/x", "x").put("style", "STYLE").put("a/style", "STYLE");
    let cases: [(&[u8], _); 4] = [
        (b"\xFF\xFER\0\xE8\0g\0", "Règ"),
        (b"R\xE8gles", "it is not valid UTF-8; save it as UTF-8"),
        (b"R\0g\0", "line 1 holds a NUL"),
        (b"@style", "style:\n\nSTYLE"),
    ];
    for (bytes, expected) in cases {
        f.put("CLAUDE.md", bytes).put("a/CLAUDE.md", bytes);
        let provider = obedient();
        let agent = builder(&provider).workspace(f.workspace.root()).build().unwrap();
        match agent.stream("Hi").finish().await {
            Ok(_) => assert_has(provider.requests()[0].instructions.as_ref().unwrap(), expected),
            Err(error) => assert_has(error.message(), expected),
        }
        let hook = NestedInstructions::new(&f.workspace);
        let session = session(builder(&provider).tools(f.workspace.tools()).hook(hook)).await;
        run(&session, &[read("a/x")]).await;
        assert_has(&text(provider.requests().last().unwrap()), expected);
    }
}

#[cfg(feature = "permissions")]
#[tokio::test]
async fn an_import_or_a_link_obeys_the_deny_rules() {
    let f = Fixture::new();
    f.put("payroll", "SECRET").put("open", "ROOT").put("a/open", "NESTED").link("alias", "payroll");
    f.put("CLAUDE.md", "@payroll @alias @open").put("a/CLAUDE.md", "@../payroll @open");
    f.link("AGENTS.md", "payroll");
    let (provider, rules) = (obedient(), crate::permissions::rules(&f, &["-Read(payroll)"]));
    let agent = builder(&provider).workspace(f.workspace.root()).tools(f.workspace.tools());
    let session = session(agent.hook(NestedInstructions::new(&f.workspace)).hook(rules)).await;
    run(&session, &[("Glob", json!({"pattern": "*", "path": "a"}))]).await;
    let sent = format!("{:?}", provider.requests().last().unwrap());
    assert_eq!(["ROOT", "NESTED", "SECRET"].map(|word| sent.contains(word)), [true, true, false]);
}
