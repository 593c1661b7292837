use std::time::Duration;

use agentkit_core::{ErrorKind, Tool, json};
use agentkit_tools::{Bash, Edit, Workspace};

use crate::fixture::{Fixture, assert_has};

#[test]
fn a_missing_root_names_the_cause_and_the_cure() {
    let f = Fixture::new();
    f.put("file", "");
    for root in ["nowhere", "file"] {
        let error = Workspace::open(f.path(root)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_has(error.message(), root);
        assert_has(error.message(), "name an existing directory");
    }
}

#[test]
fn the_tools_have_their_fixed_names_and_inputs() {
    let describe = |tool: &std::sync::Arc<dyn Tool>| {
        let d = tool.definition();
        let required = d.input_schema["required"].as_array().unwrap();
        let names = d.input_schema["properties"].as_object().unwrap().keys();
        let names: Vec<_> = names
            .map(|n| if required.contains(&json!(n)) { n.clone() } else { format!("{n}?") })
            .collect();
        format!("{} {} {}", d.name, d.read_only, names.join(" "))
    };
    assert_eq!(
        Fixture::new().workspace.tools().iter().map(describe).collect::<Vec<_>>(),
        [
            "Read true path offset? limit? encoding?",
            "Grep true pattern path? glob? ignore_case? context? files_only? encoding? multiline?",
            "Glob true pattern path?",
            "Write false path content encoding?",
            "Edit false path old_string new_string replace_all? encoding?",
            "Bash false command timeout_secs? workdir? run_in_background? hosts? unsandboxed?",
        ]
    );
}

#[test]
fn the_agent_never_cuts_a_call_that_bash_allows() {
    let day = Duration::from_secs(86_400);
    let bash = Bash::new(&Fixture::new().workspace);
    assert!(bash.definition().timeout > Some(Duration::from_secs(3600)));
    assert!(bash.clone().max_timeout(day).definition().timeout > Some(day));
    assert!(bash.default_timeout(day).definition().timeout > Some(day));
}

#[tokio::test]
async fn filled_in_optional_parameters_mean_their_defaults() {
    let f = Fixture::new();
    f.put("a.txt", "one\ntwo\n");
    for blank in [json!(0), json!(null), json!(""), json!("0"), json!(0.0)] {
        let read = json!({"path": "a.txt", "offset": blank, "limit": blank});
        assert_eq!(f.ok("Read", read).await, "1\tone\n2\ttwo");
        let bash = json!({"command": "true", "timeout_secs": blank});
        assert_eq!(f.ok("Bash", bash).await, "[exit code 0]");
    }
    assert_eq!(f.ok("Read", json!({"path": "a.txt", "offset": "2"})).await, "2\ttwo");
    let grep = json!({"pattern": "TWO", "path": "", "glob": null, "ignore_case": "True", "context": "", "files_only": "false"});
    assert_eq!(f.ok("Grep", grep).await, "a.txt:2:two");
}

#[tokio::test]
async fn a_wrong_call_is_told_how_to_correct_itself() {
    let f = Fixture::new();
    for (tool, input, expected) in [
        ("Read", json!({}), "`path` is missing. Call again with `path`: File path relative"),
        ("Read", json!({"file": "a"}), "no parameter `file`. The parameters are: path,"),
        ("Read", json!({"path": "a", "file_path": "b"}), "no parameter `file_path`"),
        ("Read", json!({"filePath": "a", "file_path": "b"}), "no parameter `file_path`"),
        ("Write", json!({"path": "a", "content": "", "append": true}), "no parameter `append`"),
        ("Write", json!({"path": "a.txt", "content": ["a", "b"]}), "`content` must be a string"),
        ("Write", json!(["a.json"]), "must be a JSON object"),
        ("Read", json!({"path": "a", "offset": 1.5}), "`offset` must be a whole number"),
        ("Read", json!({"path": "a", "limit": "all"}), "`limit` must be a whole number"),
        ("Read", json!({"path": ["a"]}), "`path` must be a string"),
        ("Read", json!({"path": "a\0b"}), "is not a path"),
        ("Read", json!("a"), "must be a JSON object"),
        ("Grep", json!({"pattern": "a", "files_only": "maybe"}), "must be true or false"),
        ("Grep", json!({"pattern": "main("}), "put \\ before it"),
        ("Glob", json!({"pattern": "{a"}), "Give one such as *.rs"),
        ("Write", json!({"path": "a"}), "`content` is missing"),
        ("Write", json!({"path": "a/", "content": ""}), "Add the file's name"),
        ("Bash", json!({"command": ""}), "`command` is empty"),
    ] {
        assert_has(&f.err(tool, input).await, expected);
    }
    assert_eq!(f.names("."), [""; 0]);
}

#[tokio::test]
async fn a_call_with_one_meaning_runs() {
    let f = Fixture::new();
    f.ok("Write", json!({"filePath": "p.json", "content": {"name": "demo", "a": []}})).await;
    assert_eq!(f.text("p.json"), "{\n  \"name\": \"demo\",\n  \"a\": []\n}\n");
    let edit =
        json!({"file_path": "p.json", "oldString": "demo", "newString": "x", "replaceAll": true});
    let change = Edit::new(&f.workspace).preview(edit.clone()).await.unwrap();
    f.ok("Edit", edit).await;
    assert_eq!(f.text("p.json"), change.after);
    assert_has(&change.after, r#""name": "x""#);

    for (tool, input, expected) in [
        ("Read", json!({"file_path": "p.json", "path": null, "offset": 4}), "4\t}"),
        ("Read", json!({"file_path": "p.json", "path": "p.json", "offset": 4}), "4\t}"),
        ("Grep", json!({"pattern": "NAME", "ignoreCase": true, "filesOnly": true}), "p.json"),
        ("Glob", json!({"Pattern": "*.json"}), "p.json"),
        (
            "Bash",
            json!({"command": "true", "timeoutSecs": 60, "description": "Check"}),
            "[exit code 0]",
        ),
    ] {
        assert_eq!(f.ok(tool, input).await, expected);
    }
}
