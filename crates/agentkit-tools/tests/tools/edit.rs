use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use agentkit_core::{Value, json};
use agentkit_tools::{Edit, Write};

use crate::fixture::{Fixture, assert_has};

fn edit(old: &str, new: &str) -> Value {
    json!({"path": "a", "old_string": old, "new_string": new})
}

#[tokio::test]
async fn an_edit_changes_only_what_it_names() {
    let f = Fixture::new();
    for (before, old, new, after) in [
        ("a\nb\nc", "b", "x\ny", "a\nx\ny\nc"),
        ("a\nb\nc\n", "b\n", "", "a\nc\n"),
        ("a\r\nb\r\nc", "c", "c\nd", "a\r\nb\r\nc\r\nd"),
        ("a\r\nb\r\nc\r\n", "\nb", "", "a\r\nc\r\n"),
        ("a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "a\nB\nc\nd", "a\r\nB\nc\r\nd\n"),
        ("a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "A\nb\nc\nD", "A\r\nb\nc\r\nD\n"),
        ("a\r\nb\r\n", "a\r\nb", "a\nb", "a\nb\r\n"),
        ("a\r\nb\r\n", "a", "a\r\nx", "a\r\nx\r\nb\r\n"),
        ("a\rb\r", "a\nb", "a\nx\nb", "a\rx\rb\r"),
        ("price: $1", "$1", "$0 \\1", "price: $0 \\1"),
        ("cafe\u{301} noir", "café noir", "café crème", "cafe\u{301} cre\u{300}me"),
    ] {
        f.put("a", before).ok("Edit", edit(old, new)).await;
        assert_eq!(f.text("a"), after, "{before:?}");
    }
}

#[tokio::test]
async fn random_edits_agree_with_plain_replacement() {
    let f = Fixture::new();
    let mut random = fastrand::Rng::with_seed(2);
    let mut word = |most| -> String {
        (0..random.usize(1..most)).map(|_| ['a', 'é', 'è', '\n'][random.usize(..4)]).collect()
    };
    for round in 0..200 {
        let ending = ["\n", "\r\n"][round % 2];
        let (text, old, new) = (word(30) + "\n", word(4), word(5));
        f.put("a", text.replace('\n', ending));
        let input = json!({"path": "a", "old_string": old, "new_string": new, "replace_all": true});
        assert_eq!(f.call("Edit", input).await.is_ok(), old != new && text.contains(&old));
        assert_eq!(f.text("a"), text.replace(&old, &new).replace('\n', ending));
    }
}

#[tokio::test]
async fn a_failed_edit_says_why_and_changes_nothing() {
    let f = Fixture::new();
    let text = "fn main() {\n\tlet x = 1;\n\tlet y = 1;\n}\n// aaa\n";
    f.put("a", text);
    for (old, expected) in [
        ("= 1;", "occurs 2 times in a (line 2, 3)"),
        ("aa", "occurs 2 times in a (line 5)"),
        ("    let x = 1;\n    let y = 1;", "at line 2, is:\n\tlet x = 1;\n\tlet y = 1;"),
        ("1\tfn main() {", "Leave out the line numbers"),
        ("nothing like it", "Read the file"),
        ("", "use Write"),
        ("new", "are the same"),
    ] {
        assert_has(&f.err("Edit", edit(old, "new")).await, expected);
    }
    assert_eq!((f.text("a").as_str(), f.names(".")), (text, vec!["a".to_owned()]));
}

#[tokio::test]
async fn permissions_stay_and_a_read_only_file_is_refused() {
    let f = Fixture::new();
    f.put("a", "one");
    let write = json!({"path": "a", "content": "three"});
    fs::set_permissions(f.path("a"), Permissions::from_mode(0o751)).unwrap();
    f.ok("Edit", edit("one", "two")).await;
    f.ok("Write", write.clone()).await;
    assert_eq!(fs::metadata(f.path("a")).unwrap().permissions().mode() & 0o7777, 0o751);

    fs::set_permissions(f.path("a"), Permissions::from_mode(0o444)).unwrap();
    assert_has(&f.err("Write", write).await, "read-only");
    assert_has(&f.err("Edit", edit("three", "four")).await, "read-only");
}

#[tokio::test]
async fn write_makes_directories_and_leaves_other_things_alone() {
    let f = Fixture::new();
    let write = |path| json!({"path": path, "content": "a\r\nb"});
    assert_eq!(f.ok("Write", write("x/y z/é.txt")).await, "Created x/y z/é.txt (2 lines).");
    assert_eq!(f.text("x/y z/é.txt"), "a\r\nb");
    f.pipe("pipe");
    assert_has(&f.err("Write", write("pipe")).await, "not a file");
    assert_has(&f.err("Write", write("x")).await, "is a directory");
    assert_has(&f.err("Write", write("x/y z/é.txt/more")).await, "Not a directory");
}

#[tokio::test]
async fn a_preview_is_what_the_call_then_does() {
    let f = Fixture::new();
    f.put("real", "one\r\n").link("a", "real");
    let change = Edit::new(&f.workspace).preview(edit("one", "one\ntwo")).await.unwrap();
    assert_eq!((change.path.to_str(), change.before), (Some("real"), Some(f.text("a"))));
    f.ok("Edit", edit("one", "one\ntwo")).await;
    assert_eq!(change.after, f.text("real"));

    let input = json!({"path": "new/b", "content": "text"});
    let change = Write::new(&f.workspace).preview(input).await.unwrap();
    assert_eq!((change.before, change.after.as_str()), (None, "text"));
    assert_eq!(f.names("."), ["a", "real"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_edits_are_all_kept_and_no_reader_sees_half_a_file() {
    let f = std::sync::Arc::new(Fixture::new());
    let file = |word: &str| {
        (0..20).map(|n| format!("{word}{n};{}\n", "x".repeat(5000))).collect::<String>()
    };
    f.put("a", file("old"));
    let mut edits = tokio::task::JoinSet::new();
    for n in 0..20 {
        let f = f.clone();
        edits.spawn(
            async move { f.ok("Edit", edit(&format!("old{n};"), &format!("new{n};"))).await },
        );
    }
    let size = file("old").len();
    while !edits.is_empty() {
        assert_eq!(f.bytes("a").len(), size);
        edits.try_join_next().transpose().unwrap();
    }
    assert!(f.text("a") == file("new"));
}
