//! Paths, globs and text that a model cannot write exactly.

use std::process::Command;

use agentkit_core::json;
use agentkit_tools::{Edit, Workspace};

use crate::fixture::{Fixture, assert_has, call};

/// Runs itself again with a temporary home, since a test must not set its own variables.
#[tokio::test]
async fn a_leading_tilde_means_the_home_directory() {
    let Some(home) = std::env::var_os("TEMPORARY_HOME") else {
        let home = tempfile::tempdir().unwrap();
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "names::a_leading_tilde_means_the_home_directory"])
            .envs(["HOME", "TEMPORARY_HOME"].map(|name| (name, home.path())))
            .output()
            .unwrap();
        return assert_has(&String::from_utf8_lossy(&child.stdout), "ok. 1 passed");
    };
    let f = Fixture::inside(home);
    let folder = f.workspace.root().parent().unwrap().file_name().unwrap().to_str().unwrap();
    for home in ["~", "$HOME", "${HOME}"] {
        let outside = json!({"path": format!("{home}/notes/todo.txt"), "content": "x"});
        assert_has(&f.err("Write", outside).await, "outside the workspace");
        let outside = json!({"pattern": format!("{home}/*.txt")});
        assert_has(&f.err("Glob", outside).await, "outside the workspace");

        let root = format!("{home}/{folder}/ws");
        f.ok("Write", json!({"path": format!("{root}/a.txt"), "content": home})).await;
        assert_eq!(f.text("a.txt"), home);
        for pattern in [
            format!("{root}/*.txt"),
            format!("{root}/"),
            format!("{}/", f.workspace.root().display()),
        ] {
            assert_eq!(f.ok("Glob", json!({"pattern": pattern})).await, "a.txt");
        }
    }
    assert_eq!(f.names("."), ["a.txt"]);
    for name in ["~$report.txt", "~draft/a", "$HOMEWORK", "./~/a"] {
        f.ok("Write", json!({"path": name, "content": "kept"})).await;
        assert_eq!(f.text(name), "kept");
    }
}

#[tokio::test]
async fn brackets_in_a_glob_match_themselves_and_are_still_a_class() {
    let f = Fixture::new();
    let pages = ["[id]", "[user-id]", "[...slug]", "[[...all]]"].map(|d| format!("app/{d}/a.tsx"));
    for name in pages.iter().map(String::as_str).chain(["v1.txt", "v3.txt", "app/[id]/v2.md"]) {
        f.put(name, "hit");
    }
    for page in &pages {
        let glob = page.replace("a.tsx", "*.tsx");
        assert_eq!(&f.ok("Glob", json!({"pattern": glob})).await, page);
        let grep = json!({"pattern": "hit", "glob": glob, "files_only": true});
        assert_eq!(&f.ok("Grep", grep).await, page);
    }
    for (pattern, found) in [
        ("v[12].txt", "v1.txt"),
        ("v[!12].txt", "v3.txt"),
        ("v[a[1].txt", "v1.txt"),
        ("{v[0-2].txt,none}", "v1.txt"),
        ("**/[id]/v[12].md", "app/[id]/v2.md"),
        (r"app/\[id\]/*.md", "app/[id]/v2.md"),
        ("app/[[]id[]]/*.md", "app/[id]/v2.md"),
    ] {
        assert_eq!(f.ok("Glob", json!({"pattern": pattern})).await, found, "{pattern}");
    }
}

#[tokio::test]
async fn the_one_name_that_differs_only_in_spaces_or_quotes_is_used() {
    let f = Fixture::new();
    let (real, typed) = ("Bob\u{2019}s/Shot 9.41\u{202F}AM.txt", "Bob's/Shot 9.41 AM.txt");
    f.put(real, "one");
    assert_eq!(f.ok("Read", json!({"path": typed})).await, "1\tone");
    assert_eq!(f.ok("Glob", json!({"pattern": "Bob's/* AM.txt"})).await, real);
    assert_has(&f.ok("Write", json!({"path": typed, "content": "two"})).await, real);
    assert_eq!(f.text(real), "two");

    f.put("Bob\u{2019}s/Shot 9.41\u{A0}AM.txt", "other");
    let error = f.err("Write", json!({"path": typed, "content": "three"})).await;
    assert_has(&error, r"Shot 9.41\u202FAM.txt");
    assert_has(&error, r"Shot 9.41\u00A0AM.txt");
    assert_eq!(f.ok("Read", json!({"path": real})).await, "1\ttwo");
    f.put("Bob\u{2019}s/Shot 9.41 AM.txt", "exact");
    assert_eq!(f.ok("Read", json!({"path": typed})).await, "1\texact");

    f.put("../secret", "hidden").link("a\u{A0}link", "../secret");
    assert_has(&f.err("Read", json!({"path": "a link"})).await, "outside the workspace");
}

#[tokio::test]
async fn an_edit_that_misses_by_a_quote_is_told_the_code_point() {
    let f = Fixture::new();
    f.put("a", "We don\u{2019}t ship \u{201C}today\u{201D}.\nIt's plain.\n");
    let edit = |old| json!({"path": "a", "old_string": old, "new_string": "x"});
    let error = f.err("Edit", edit("We don't ship \"today\".")).await;
    for code_point in ["U+2019", "U+201C", "U+201D"] {
        assert_has(&error, &format!("the curly quote {code_point}"));
    }
    let error = f.err("Edit", edit("It\u{2019}s plain.")).await;
    assert_has(&error, "`old_string` has the curly quote U+2019");
}

#[tokio::test]
async fn edits_through_different_names_of_one_file_all_land() {
    let f = Fixture::new();
    f.put("sub/a", (0..60).map(|n| format!("<{n}>")).collect::<String>()).link("link", "sub/a");
    let inner = Workspace::open(f.path("sub")).unwrap();
    let routes = [(&f.workspace, "sub/a"), (&f.workspace, "link"), (&inner, "a")];
    let mut edits = tokio::task::JoinSet::new();
    for (n, (workspace, path)) in (0..60).zip(routes.into_iter().cycle()) {
        let input = json!({"path": path, "old_string": format!("<{n}>"), "new_string": "."});
        let edit = Edit::new(workspace);
        edits.spawn(async move { call(&edit, input).await.unwrap() });
    }
    edits.join_all().await;
    assert_eq!(f.text("sub/a"), ".".repeat(60));
}
