use agentkit_core::json;

use crate::fixture::{Fixture, assert_has};

fn project() -> Fixture {
    let f = Fixture::new();
    f.put(".gitignore", "target/\n*.log\n").put("src/.ignore", "generated.rs\n");
    for name in [
        ".git/config",
        ".github/ci.yml",
        "a.log",
        "main.rs",
        "src/generated.rs",
        "src/lib.rs",
        "src/x/deep.rs",
        "target/out.rs",
    ] {
        f.put(name, "needle\n");
    }
    f.put("blob", b"needle\0\0\x01").pipe("pipe");
    f
}

#[tokio::test]
async fn grep_honours_ignore_files_globs_and_paths() {
    let f = project();
    for (path, glob, expected) in [
        ("", "", ".github/ci.yml main.rs src/lib.rs src/x/deep.rs"),
        (".", "*.rs", "main.rs src/lib.rs src/x/deep.rs"),
        ("", "!*.rs", ".github/ci.yml"),
        ("", "*.{yml,log}", ".github/ci.yml"),
        ("src", "", "src/lib.rs src/x/deep.rs"),
        ("src", "src/*.rs", "src/lib.rs"),
        ("src/", "x/*.rs", "src/x/deep.rs"),
        ("target", "", "target/out.rs"),
        ("a.log", "", "a.log"),
    ] {
        let input = json!({"pattern": "needle", "path": path, "glob": glob, "files_only": true});
        assert_eq!(f.ok("Grep", input).await.replace('\n', " "), expected, "{path} {glob}");
    }
    assert_eq!(f.ok("Grep", json!({"pattern": "NEEDLE"})).await, "No matches.");
    for (path, expected) in [("blob", "binary"), ("pipe", "not a file"), ("lib", "does not exist")]
    {
        assert_has(&f.err("Grep", json!({"pattern": "needle", "path": path})).await, expected);
    }
}

#[tokio::test]
async fn ignore_files_above_the_repository_do_not_count() {
    let f = project();
    f.put("../.gitignore", "*\n");
    assert_eq!(f.ok("Glob", json!({"pattern": "main.rs"})).await, "main.rs");
}

#[tokio::test]
async fn an_ignore_file_that_is_a_pipe_does_not_hang_the_search() {
    let f = Fixture::new();
    f.put("a", "needle").put("sub/b", "needle").pipe("sub/.gitignore");
    let expected = "sub: its .gitignore is a pipe or device";
    let found = f.ok("Grep", json!({"pattern": "needle"})).await;
    assert_eq!(found, format!("a:1:needle\n[1 path could not be searched: {expected}]"));
    assert_has(&f.err("Glob", json!({"pattern": "*", "path": "sub"})).await, "pipe or device");
}

#[tokio::test]
async fn glob_finds_names_at_any_depth_and_paths_from_the_top() {
    let f = project();
    let absolute = f.path("src/*.rs");
    for (pattern, expected) in [
        ("*.rs", "main.rs src/lib.rs src/x/deep.rs"),
        ("**/*.rs", "main.rs src/lib.rs src/x/deep.rs"),
        ("./*.rs", "main.rs"),
        ("src/x/", "src/x/deep.rs"),
        (absolute.to_str().unwrap(), "src/lib.rs"),
    ] {
        assert_eq!(f.ok("Glob", json!({"pattern": pattern})).await.replace('\n', " "), expected);
    }
    assert_has(&f.ok("Glob", json!({"pattern": "target/*"})).await, "named in `path`");
    assert_has(&f.err("Glob", json!({"pattern": "../*"})).await, "outside the workspace");
}

#[tokio::test]
async fn context_lines_are_marked_apart_from_matches() {
    let f = Fixture::new();
    f.put("a", "1\nhit\n3\n4\n5\nHIT");
    assert_eq!(
        f.ok("Grep", json!({"pattern": "^hit$", "ignore_case": true, "context": 1})).await,
        "a-1-1\na:2:hit\na-3-3\n--\na-5-5\na:6:HIT"
    );
}

#[tokio::test]
async fn a_cut_result_is_always_the_start_of_the_sorted_whole() {
    let f = Fixture::limited(2000);
    let mut whole = String::new();
    for n in 0..300 {
        let name = format!("d{}/f{n:03}", n / 30);
        f.put(&name, "hit\nmiss\nhit\n");
        whole += &format!("{name}:1:hit\n{name}:3:hit\n");
    }
    let first = f.ok("Grep", json!({"pattern": "hit"})).await;
    let (lines, note) = first.rsplit_once('\n').unwrap();
    assert!(whole.starts_with(lines) && (1300..=2000).contains(&first.len()));
    assert_eq!(note, "[Cut: 600 lines in 300 files match. Narrow `pattern`, `path` or `glob`.]");
    for _ in 0..20 {
        assert_eq!(f.ok("Grep", json!({"pattern": "hit"})).await, first);
    }
    assert_has(&f.ok("Glob", json!({"pattern": "*"})).await, "[Cut: 300 files match.");
}

#[tokio::test]
async fn a_huge_line_is_shortened_and_other_files_are_still_listed() {
    let f = Fixture::new();
    let half = "中".repeat(350_000);
    f.put("a", "needle").put("b", format!("{half}needle{half}")).put("c", "needle");
    let found = f.ok("Grep", json!({"pattern": "needle"})).await;
    let [a, b, c] = found.lines().collect::<Vec<_>>()[..] else { panic!("{found}") };
    assert_eq!((a, c), ("a:1:needle", "c:1:needle"));
    assert!(b.starts_with("b:1:...中") && b.contains("中needle中") && b.len() < 600);
    assert!(b.ends_with("中... [line of 2100006 bytes shortened]"));
}

#[tokio::test]
async fn grep_takes_claude_codes_options() {
    let f = Fixture::new();
    f.put("a.py", "1\nhit\r\n3\nHIT\n").put("b.md", "hit\n").put("c, d.rs", "hit\n");
    let cut = "[Cut: 3 lines in 3 files match. Narrow `pattern`, `path` or `glob`.]";
    for (mut input, expected) in [
        (json!({"output_mode": "files_with_matches", "type": "py"}), "a.py"),
        (json!({"output_mode": "count", "-i": true, "glob": "*.md,*.py"}), "a.py:2\nb.md:1"),
        (
            json!({"output_mode": "content", "-n": true, "-A": 1, "type": "py"}),
            "a.py:2:hit\na.py-3-3",
        ),
        (json!({"-B": 1, "include": "*.{py,txt} *.c"}), "a.py-1-1\na.py:2:hit"),
        (json!({"glob": "!*.py, !*.md"}), "c, d.rs:1:hit"),
        (json!({"glob": "c, d.*"}), "c, d.rs:1:hit"),
        (json!({"offset": 1, "head_limit": 1}), &format!("b.md:1:hit\n{cut}")),
        (json!({"offset": 3}), "[`offset` is past the end of the result.]"),
        (json!({"pattern": "hit.*3$", "multiline": true}), "a.py:2:hit\na.py:3:3"),
    ] {
        input.as_object_mut().unwrap().entry("pattern").or_insert("hit".into());
        assert_eq!(f.ok("Grep", input.clone()).await, expected, "{input}");
    }
    for (input, fault) in [
        (json!({"pattern": "a", "type": "pyy"}), "no file type `pyy`"),
        (json!({"pattern": "a", "output_mode": "all"}), "no parameter `output_mode`"),
        (json!({"pattern": "a\\nb"}), "set `multiline`"),
    ] {
        assert_has(&f.err("Grep", input).await, fault);
    }
}

#[tokio::test]
async fn an_offset_reaches_matches_beyond_the_first_result() {
    let f = Fixture::limited(2000);
    f.put("a", "hit\n".repeat(5000));
    assert_eq!(f.ok("Grep", json!({"pattern": "hit", "offset": 4999})).await, "a:5000:hit");
}

#[tokio::test]
async fn a_glob_that_stops_at_a_folder_gets_a_hint() {
    let f = Fixture::new();
    f.put("src/app/a.py", "");
    assert_has(&f.ok("Glob", json!({"pattern": "src/*"})).await, "use `**`");
}
