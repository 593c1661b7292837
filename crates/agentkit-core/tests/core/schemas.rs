//! The check of a model's JSON: its cost, its bounds, and patterns that need backtracking.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::support::*;

/// The answer as it was read, or the fault that ended the turn.
async fn judge(schema: Value, answer: &Value) -> Result<Value, String> {
    let schema = json!({"type": "object", "properties": {"it": {"$ref": "#/$defs/it"}}, "$defs": {"it": schema}});
    let provider = script([Say::text(json!({"it": answer}).to_string())]);
    let agent = builder(&provider).options(QueryOptions::new().output_retries(0)).build().unwrap();
    match agent.stream("go").output_json(&OutputSchema::new(schema).unwrap()).await {
        Ok(mut output) => Ok(output.value["it"].take()),
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidOutput);
            Err(error.to_string().split_once("is not valid: ").unwrap().1.to_owned())
        }
    }
}

fn expression(union: &str) -> Value {
    let branch = |op| json!({"type": "object", "required": ["op", "of"], "properties": {"op": {"const": op}, "of": {"$ref": "#/$defs/it"}}});
    json!({union: [{"type": "integer"}, branch("not"), branch("abs"), branch("neg")]})
}

fn nested(leaf: Value, levels: usize) -> Value {
    (0..levels).fold(leaf, |of, _| json!({"of": of, "op": "neg"}))
}

#[tokio::test]
async fn a_recursive_union_is_checked_as_deep_as_json_can_nest() {
    for union in ["anyOf", "oneOf"] {
        let deep = nested(json!(1), 125);
        assert_eq!(judge(expression(union), &deep).await, Ok(deep));

        let fault = judge(expression(union), &nested(json!("x"), 60)).await.unwrap_err();
        let place = format!("at '/it{}'", "/of".repeat(60));
        let expected = format!("{place}: want integer, but got string");
        assert!(fault.starts_with(&place) && fault.contains(&expected), "{fault}");

        let unknown = nested(json!({"op": "sum", "of": 1}), 2);
        let fault = judge(expression(union), &unknown).await.unwrap_err();
        assert!(fault.contains("at '/it/of/of/op': value must be 'abs'"), "{fault}");
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Filter {
    Not {
        of: Box<Filter>,
    },
    Abs {
        of: Box<Filter>,
    },
    Neg {
        of: Box<Filter>,
    },
    Leaf {
        #[serde(default)]
        words: Vec<String>,
    },
    /// It has the same fields as `Leaf`, and takes the `null` that `Leaf` does not.
    Maybe {
        words: Option<Vec<String>>,
    },
}

impl Filter {
    fn size(&self) -> usize {
        match self {
            Self::Not { of } | Self::Abs { of } | Self::Neg { of } => of.size() + 1,
            Self::Leaf { words } => words.len(),
            Self::Maybe { words } => words.iter().flatten().count(),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct Search {
    filter: Filter,
}

#[tokio::test]
async fn a_strict_tool_loses_its_added_null_at_any_depth() {
    for (op, levels) in [("leaf", 0), ("maybe", 0), ("leaf", 10), ("leaf", 60)] {
        let input = json!({"filter": nested(json!({"op": op, "words": null}), levels)});
        let provider = script([Say::tool_call("search", input), Say::text("done")]);
        let search = FunctionTool::typed("search", "", |search: Search, _| async move {
            Ok(search.filter.size().to_string())
        });
        let agent = builder(&provider).tool(search.strict()).build().unwrap();
        let turn = agent.stream("go").finish().await.unwrap();
        assert_eq!(results(&turn.messages)[0].0, levels.to_string());
    }
}

/// A chain of definitions that each lead to the next by `link`, and from the last to the first.
fn ring(length: usize, link: fn(Value) -> Value) -> Value {
    let to = |next: usize| json!({"$ref": format!("#/$defs/it/$defs/{}", next % length)});
    let links: Value = (0..length).map(|n| (n.to_string(), link(to(n + 1)))).collect();
    json!({"$ref": "#/$defs/it/$defs/0", "$defs": links})
}

#[tokio::test]
async fn a_check_beyond_its_bounds_fails_only_its_own_answer() {
    let explosive = json!({"pattern": r"^(a|aa)+\1(?!a)b$"});
    let text = json!("a".repeat(80) + "cb");
    let endless = [
        (ring(40, |next| json!({"anyOf": [next, next]})), json!(1)),
        (ring(2000, |next| json!({"anyOf": [next]})), json!(1)),
        // A match that was given up is no proof that the text does not match.
        (json!({"not": explosive}), text.clone()),
        (explosive, text),
    ];
    for (schema, answer) in endless {
        let fault = judge(schema, &answer).await.unwrap_err();
        assert!(fault.contains("too much work"), "{fault}");
    }
}

#[tokio::test]
async fn the_faults_keep_their_places_and_are_cut_to_size() {
    let schema = json!({"required": ["id"], "additionalProperties": false, "properties": {"a/b": {"items": {"format": "date", "maxLength": 1}}}});
    let fault = judge(schema, &json!({"a/b": [1, "xy"], "c": 1})).await.unwrap_err();
    let expected = [
        "at '/it': validation failed",
        "  - at '/it': missing properties 'id'",
        "  - at '/it/a~1b/1': validation failed",
        "    - at '/it/a~1b/1': 'xy' is not valid date: must be 10 characters long",
        "    - at '/it/a~1b/1': length must be <=1, but got 2",
        "  - at '/it': additionalProperties 'c' not allowed",
    ];
    assert_eq!(fault.lines().collect::<Vec<_>>(), expected);

    let numbers = (0..100_000).collect();
    let fault = judge(json!({"items": {"type": "string"}}), &numbers).await.unwrap_err();
    assert!(fault.contains("'/it/0': want string") && fault.len() < 2100, "{fault}");
}

#[tokio::test]
async fn a_pattern_may_look_around_and_refer_back() {
    for (pattern, good, bad) in [
        ("^(?!tmp)", "src", "tmp/a"),
        (r"(?<!\.exe)$", "a.txt", "a.exe"),
        (r"^(\w)\1$", "aa", "éé"),
        (r"^(?=.*\d)(?=.*[[\]&&~])\S{3,}$", "a1[", "a١["),
        (r"^(?!.*\bno\b)", "note", "éno"),
        ("^((?!end).)*$", &"x".repeat(20_000), "the end"),
    ] {
        let schema = json!({"pattern": pattern});
        assert_eq!(judge(schema.clone(), &json!(good)).await, Ok(json!(good)), "{pattern}");
        assert_eq!(judge(schema.clone(), &json!(5)).await, Ok(json!(5)));
        let fault = judge(schema, &json!(bad)).await.unwrap_err();
        assert!(fault.contains("does not match pattern"), "{pattern}: {fault}");
    }
    let keyed = json!({"patternProperties": {"^(?!x-)": {"pattern": "^(?!tmp)"}}});
    assert!(judge(keyed.clone(), &json!({"x-dir": "tmp", "dir": "src"})).await.is_ok());
    assert!(judge(keyed, &json!({"dir": "tmp"})).await.unwrap_err().starts_with("at '/it/dir'"));
    for schema in [json!({"pattern": "(?!a"}), json!({"pattern": "(?!a)", "type": "thing"})] {
        fails(OutputSchema::new(schema), ErrorKind::Config, "schema is not valid");
    }
}
