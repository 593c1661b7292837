//! Compares the checker with boon on random schemas, and counts its steps.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::{Checker, graph::Assertions, graph::Rule, run::Run};

const NAMES: [&str; 3] = ["a", "b", "c/d"];
const DRAFTS: [&str; 5] = [
    "http://json-schema.org/draft-04/schema#",
    "http://json-schema.org/draft-06/schema#",
    "http://json-schema.org/draft-07/schema#",
    "https://json-schema.org/draft/2019-09/schema",
    "https://json-schema.org/draft/2020-12/schema",
];

fn pick<T: Clone>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())].clone()
}

fn random_value(rng: &mut Rng, depth: u32) -> Value {
    match rng.u8(..if depth == 0 { 1 } else { 4 }) {
        0 => pick(rng, &[json!(null), json!(true), json!(1), json!(2.5), json!("a"), json!("12")]),
        1 => (0..rng.u8(..4)).map(|_| random_value(rng, depth - 1)).collect(),
        _ => (0..rng.u8(..4)).map(|_| (pick(rng, &NAMES), random_value(rng, depth - 1))).collect(),
    }
}

fn random_schema(rng: &mut Rng, depth: u32) -> Value {
    if rng.u8(..16) == 0 {
        return rng.bool().into();
    }
    let mut schema = Map::new();
    for _ in 0..rng.u8(1..4) {
        let mut inner = || random_schema(&mut rng.fork(), depth.saturating_sub(1));
        let (first, second) = if depth == 0 { (json!({}), json!({})) } else { (inner(), inner()) };
        let name = pick(rng, &NAMES);
        let references =
            ["#", "#/definitions/x", "#/elsewhere/y~1%20", "#mark", "other", "other#mark"];
        let (words, value): (&[&str], _) = match rng.u8(..if depth == 0 { 9 } else { 18 }) {
            0 => (&["type"], pick(rng, &["object", "array", "string", "integer"]).into()),
            1 => (&["const"], random_value(rng, 0)),
            2 => (&["enum"], json!([random_value(rng, 1)])),
            3 => (&["minimum", "minLength", "maxItems", "minProperties"], 2.into()),
            4 => (&["required"], json!([name])),
            5 => (&["dependencies", "dependentRequired"], json!({name: ["b"]})),
            6 => (&["pattern", "format"], pick(rng, &[r"^\d", "date"]).into()),
            7 => (&["$ref", "$ref", "$dynamicRef"], pick(rng, &references).into()),
            8 => (&["$recursiveRef"], "#".into()),
            9 | 10 => (&["properties"], json!({name: first, "b": second})),
            11 => (&["patternProperties", "dependencies", "dependentSchemas"], json!({"a": first})),
            12 | 13 => (&["allOf", "anyOf", "oneOf", "prefixItems"], json!([first, second])),
            14 => (&["unevaluatedProperties", "unevaluatedItems", "additionalProperties"], first),
            15 => (&["not", "items", "propertyNames"], first),
            16 => {
                schema.insert(pick(rng, &["then", "else"]).into(), second);
                (&["if"], first)
            }
            _ if rng.bool() => {
                schema
                    .insert(pick(rng, &["minContains", "maxContains"]).into(), rng.u8(..3).into());
                (&["contains"], first)
            }
            _ => {
                schema.insert("additionalItems".into(), second);
                (&["items"], json!([first]))
            }
        };
        schema.insert(pick(rng, words).into(), value);
    }
    schema.into()
}

/// A document with a second resource, anchors, and a subschema under an unknown keyword.
fn random_document(rng: &mut Rng) -> Value {
    let draft = pick(rng, &[0, 1, 2, 3, 3, 4, 4, 4]);
    let id = if draft == 0 { "id" } else { "$id" };
    let mut resource = |depth, name: &str| {
        let mut marked = json!({"allOf": [random_schema(rng, 1)]});
        match draft {
            0..=2 => marked[id] = "#mark".into(),
            3 => marked["$anchor"] = "mark".into(),
            _ => marked[pick(rng, &["$anchor", "$dynamicAnchor"])] = "mark".into(),
        }
        let mut schema =
            Some(random_schema(rng, depth)).filter(Value::is_object).unwrap_or(json!({}));
        schema[id] = name.into();
        schema["definitions"] = json!({"x": random_schema(rng, 1), "marked": marked});
        schema["elsewhere"] = json!({"y/ ": random_schema(rng, 1)});
        if draft == 3 {
            schema["$recursiveAnchor"] = rng.bool().into();
        }
        schema
    };
    let mut root = resource(2, "https://example.com/root");
    root["definitions"]["other"] = resource(1, "other");
    root["$schema"] = DRAFTS[draft].into();
    root
}

#[test]
fn random_schemas_compile_and_judge_as_in_boon() {
    let seeds = std::env::var("AGENTKIT_SCHEMA_SEEDS").map_or(600, |count| count.parse().unwrap());
    let (mut valid, mut invalid) = (0, 0);
    for seed in 0..seeds {
        let rng = &mut Rng::with_seed(seed);
        let schema = random_document(rng);
        let mut boon = Assertions::new(boon::Draft::default());
        let (checker, whole) = match (Checker::new(&schema), boon.add_document(schema.clone())) {
            (Ok(checker), Ok(whole)) => (checker, whole),
            (Err(_), Err(_)) => continue,
            (ours, theirs) => panic!("seed {seed}: {:?} against {theirs:?}", ours.err()),
        };
        let is_whole = |rule: &Rule| matches!(rule, Rule::Assert(_));
        let is_divided = !checker.0.nodes[0].rules.iter().all(is_whole);
        for _ in 0..30 {
            let value = random_value(rng, 3);
            let (ours, expected) = (checker.check(&value), boon.schemas.validate(&value, whole));
            assert_eq!(ours.is_ok(), expected.is_ok(), "seed {seed}: {schema}\n{value}\n{ours:?}");
            assert!(ours.as_ref().err().is_none_or(|f| f.starts_with("at '")), "{seed}: {ours:?}");
            *(if ours.is_ok() { &mut valid } else { &mut invalid }) += u64::from(is_divided);
        }
    }
    assert!(valid > seeds * 2 && invalid > seeds * 2, "{valid} valid and {invalid} invalid");
}

#[test]
fn a_schema_may_refer_to_a_metaschema_or_extend_one() {
    let refers = json!({"properties": {"schema": {"$ref": DRAFTS[4]}}});
    let refers = Checker::new(&refers).unwrap();
    assert_eq!(refers.check(&json!({"schema": {"type": "string"}})), Ok(()));
    let fault = refers.check(&json!({"schema": {"minimum": "1"}})).unwrap_err();
    assert_eq!(fault, "at '/schema/minimum': want number, but got string");

    let extends = json!({"$dynamicAnchor": "meta", "$ref": DRAFTS[4], "required": ["title"]});
    let extends = Checker::new(&extends).unwrap();
    assert_eq!(extends.check(&json!({"title": "", "not": {"title": ""}})), Ok(()));
    assert!(extends.check(&json!({"title": "", "not": {}})).is_err());
}

#[test]
fn ten_times_the_levels_of_a_union_take_about_ten_times_the_steps() {
    let steps = |tag: fn(&str) -> Value, union: &str, leaf: &Value, levels| {
        let branch =
            |op| json!({"type": "object", "properties": {"of": {"$ref": "#"}, "op": tag(op)}});
        let schema = json!({union: [{"type": "integer"}, branch("a"), branch("b"), branch("c")]});
        let checker = Checker::new(&schema).unwrap();
        let value = (0..levels).fold(leaf.clone(), |of, _| json!({"of": of, "op": "c"}));
        let mut run = Run::new(&checker.0, &value);
        assert_eq!(run.check(&value).unwrap(), leaf.is_number());
        run.work.done
    };
    // A pattern is no tag, so there only the kept verdicts help.
    for tag in [|op: &str| json!({"const": op}), |op: &str| json!({"pattern": op})] {
        for (union, leaf) in [("anyOf", json!(1)), ("oneOf", json!(1)), ("anyOf", json!("x"))] {
            let (few, many) = (steps(tag, union, &leaf, 12), steps(tag, union, &leaf, 120));
            assert!(many < few * 12, "{union} with {leaf}: {few} and {many} steps");
        }
    }
}
