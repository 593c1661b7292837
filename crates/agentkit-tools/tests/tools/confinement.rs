use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use agentkit_core::{Value, json};
use agentkit_tools::{Read, Workspace};

use crate::fixture::{Fixture, assert_has, call};

fn calls(path: &str) -> [(&'static str, Value); 5] {
    [
        ("Read", json!({"path": path})),
        ("Grep", json!({"pattern": ".", "path": path})),
        ("Glob", json!({"pattern": "*", "path": path})),
        ("Edit", json!({"path": path, "old_string": "text", "new_string": "new text"})),
        ("Write", json!({"path": path, "content": "text"})),
    ]
}

#[tokio::test]
async fn nothing_outside_is_read_changed_or_made() {
    let f = Fixture::new();
    f.put("../outside/x.txt", "secret text").put("../ws-old/x.txt", "secret text");
    f.link("notes.md", "../outside/x.txt").link("dangling.md", "../outside/new.txt");
    f.link("dir", "../outside")
        .link("absolute", f.path("../outside/x.txt"))
        .link("hop", "notes.md");
    let sibling = format!("{}-old/x.txt", f.workspace.root().display());
    for path in [
        "notes.md",
        "dangling.md",
        "absolute",
        "hop",
        "dir/x.txt",
        "dir/new/y.txt",
        "dir/../z.txt",
        "../outside/x.txt",
        "../ws-old/x.txt",
        "missing/../../outside/x.txt",
        &sibling,
    ] {
        for (tool, input) in calls(path) {
            assert_has(&f.err(tool, input).await, "is outside the workspace");
        }
    }
    assert_eq!(f.ok("Grep", json!({"pattern": "secret"})).await, "No matches.");
    assert_has(&f.ok("Glob", json!({"pattern": "*"})).await, "No files match.");
    assert_eq!(f.names(".."), ["outside", "ws", "ws-old"]);
    assert_eq!(f.names("../outside"), ["x.txt"]);
    assert_eq!([f.text("../outside/x.txt"), f.text("../ws-old/x.txt")], ["secret text"; 2]);
}

#[tokio::test]
async fn links_and_absolute_paths_that_stay_inside_work() {
    let f = Fixture::new();
    f.put("real/a", "text").link("relative", "real/a").link("absolute", f.path("real/a"));
    f.link("dir", f.path("real")).link("../door", "ws");
    let (absolute, by_door) = (f.path("real/a"), f.path("../door/real/a"));
    for path in [
        "relative",
        "absolute",
        "dir/a",
        "../ws/real/a",
        absolute.to_str().unwrap(),
        by_door.to_str().unwrap(),
    ] {
        let mut results = Vec::new();
        for (tool, input) in calls(path) {
            results.push(f.ok(tool, input).await);
        }
        assert_eq!(
            results,
            [
                "1\ttext",
                "real/a:1:text",
                "real/a",
                "Edited real/a at line 1.",
                "Replaced real/a (1 line)."
            ]
        );
    }
    assert!(f.path("relative").is_symlink());
    assert_eq!(f.ok("Glob", json!({"pattern": "*"})).await, "absolute\nreal/a\nrelative");

    f.link("later", "real/b").ok("Write", json!({"path": "later", "content": "made"})).await;
    let through_link = Read::new(&Workspace::open(f.path("../door")).unwrap());
    assert_eq!(call(&through_link, json!({"path": "real/b"})).await.unwrap(), "1\tmade");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_link_swapped_in_during_the_call_leads_nowhere() {
    use rustix::fs::{CWD, RenameFlags, renameat_with};

    let f = Fixture::new();
    f.put("../outside/a", "secret text").put("../outside/secret-name", "").put("dir/a", "text");
    f.link("spare", "../outside");
    let done = Arc::new(AtomicBool::new(false));
    let (dir, spare, stop) = (f.path("dir"), f.path("spare"), Arc::clone(&done));
    let swapper = std::thread::spawn(move || {
        while !stop.load(Ordering::Relaxed)
            && renameat_with(CWD, &dir, CWD, &spare, RenameFlags::EXCHANGE).is_ok()
        {}
    });
    let (mut allowed, mut refused) = (0, 0);
    while allowed < 300 || refused < 300 {
        assert!(!swapper.is_finished());
        for (tool, input) in calls("dir/a").into_iter().chain(calls(".").into_iter().take(3)) {
            let result = f.call(tool, input).await;
            *(if result.is_ok() { &mut allowed } else { &mut refused }) += 1;
            assert!(!format!("{result:?}").contains("secret"), "{tool}: {result:?}");
        }
    }
    done.store(true, Ordering::Relaxed);
    swapper.join().unwrap();
    assert_eq!(fs::read_to_string(f.path("../outside/a")).unwrap(), "secret text");
    assert_eq!(f.names("../outside"), ["a", "secret-name"]);
}
