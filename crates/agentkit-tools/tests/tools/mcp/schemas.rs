//! Schemas that a vendor would refuse, and arguments that the server would.

use agentkit_core::{Decision, OutputSchema, Value, json};
use agentkit_tools::Mcp;

use super::{call, started, tool, web_server::*};
use crate::turns::{builder, obedient, run, session};

/// A server whose tool `t` has these properties, and answers with its arguments.
async fn serving(properties: Value) -> (WebServer, Mcp) {
    let server = WebServer::start(Era::Modern).await;
    let definitions = json!({
        "page": {"type": "object", "properties": {"size": {"type": "integer"}}},
        "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"$ref": "#/$defs/loop"}]},
    });
    let mut schema = json!({"type": "object", "properties": properties});
    if schema.to_string().contains("$defs") {
        schema["$defs"] = definitions;
    }
    server.data().tools = vec![json!({"name": "t", "inputSchema": schema})];
    let mcp = started(Mcp::new([server.config()])).await;
    (server, mcp)
}

#[tokio::test]
async fn a_schema_becomes_valid_and_a_valid_one_stays() {
    let valid = json!({
        "type": ["object", "null"], "default": {"type": "array"}, "x-note": null, "required": [],
        "properties": {"required": {"enum": [{"required": true}]}, "$top": true, "type": {}},
    });
    let cases = [
        (valid.clone(), valid),
        (
            json!({"type": "integer", "minimum": 0, "exclusiveMinimum": true, "exclusiveMaximum": false}),
            json!({"type": "integer", "exclusiveMinimum": 0}),
        ),
        (json!({"anyOf": [{"type": "array"}]}), json!({"anyOf": [{"type": "array", "items": {}}]})),
        (
            json!({"type": "array", "items": [{"type": "String"}], "additionalItems": false}),
            json!({"type": "array", "prefixItems": [{"type": "string"}], "items": false}),
        ),
        (
            json!({"properties": {"a": {"required": true}, "b": "string"}, "required": ["a", "b"]}),
            json!({"properties": {"a": {}, "b": {"type": "string"}}, "required": ["a", "b"]}),
        ),
        (
            json!({"type": "file", "description": null, "maxLength": "9", "oneOf": [], "examples": "x"}),
            json!({}),
        ),
    ];
    for (given, expected) in cases {
        let (_server, mcp) = serving(json!({"p": given})).await;
        let schema = tool(&mcp, "mcp__s__t").definition().input_schema;
        assert_eq!(schema, json!({"type": "object", "properties": {"p": expected}}));
        OutputSchema::new(schema).unwrap();
    }
}

#[tokio::test]
async fn names_that_claude_refuses_at_the_root_are_nested_and_reach_the_server() {
    for name in ["filter[name]", "$top", "größe", &"n".repeat(65)] {
        let (_server, mcp) = serving(json!({name: {"type": "integer", "required": true}})).await;
        let properties = &tool(&mcp, "mcp__s__t").definition().input_schema["properties"];
        let nested = json!({"type": "object", "properties": {name: {"type": "integer"}}, "required": [name]});
        assert_eq!(*properties, json!({"input": nested}));
        let sent = call(&mcp, "t", json!({"input": {name: "5"}})).await.unwrap();
        assert_eq!(sent, format!("t {}", json!({name: 5})));
    }
}

#[tokio::test]
async fn arguments_are_corrected_by_the_schema_before_the_approver_sees_them() {
    let of = |kind: &str| json!({"type": kind});
    let optional_page = json!({"anyOf": [{"$ref": "#/$defs/page"}, of("null")]});
    let cases = [
        (of("object"), json!(r#"{"a": 1}"#), Some(json!({"a": 1}))),
        (of("integer"), json!("5"), Some(json!(5))),
        (of("boolean"), json!("true"), Some(json!(true))),
        (of("string"), json!(7), Some(json!("7"))),
        (json!({"enum": [1, 2]}), json!("2"), Some(json!(2))),
        (
            json!({"type": "array", "items": optional_page}),
            json!(r#"[{"size": "5"}, {"size": null}, null]"#),
            Some(json!([{"size": 5}, {}, null])),
        ),
        (of("string"), json!("5"), None),
        (json!({"type": ["integer", "string"]}), json!("5"), None),
        (json!({"anyOf": [of("object"), {}]}), json!("{}"), None),
        (json!({"type": "string", "nullable": true}), Value::Null, None),
        (of("integer"), json!("5.5"), None),
        (of("integer"), json!("89490200001234567891"), None),
        (json!({"$ref": "#/$defs/loop"}), json!("5"), None),
    ];
    for (schema, given, corrected) in cases {
        let expected = json!({"p": corrected.as_ref().unwrap_or(&given)});
        let (_server, mcp) = serving(json!({"p": schema})).await;
        let approved = expected.clone();
        let agent = builder(&obedient()).hook(mcp).approver(move |call| {
            let decision = Decision::Deny(call.input.to_string());
            std::future::ready(if call.input == approved { Decision::Allow } else { decision })
        });
        let sent = run(&session(agent).await, &[("mcp__s__t", json!({"p": given}))]).await;
        assert_eq!(sent, [format!("t {expected}")]);
    }
}
