use serde_json::{Value, json};

use agentkit_core::wire::*;

const ALL_REQUIRED: Subset = Subset {
    optional_properties: false,
    recursion: true,
    ref_siblings: false,
    keeps: |keyword, _| keyword == "minimum",
};
const FLAT: Subset =
    Subset { optional_properties: true, recursion: false, ref_siblings: true, ..ALL_REQUIRED };

fn holding(property: Value) -> Value {
    let name = json!({"type": "string"});
    let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}});
    json!({"type": "object", "properties": {"p": property}, "$defs": {"Name": name, "Node": node}})
}

#[test]
fn optional_properties_become_nullable_and_lose_no_constraint() {
    let (or_null, name) = (json!({"type": "null"}), json!({"$ref": "#/$defs/Name"}));
    for (property, adapted) in [
        (
            json!({"type": "integer", "minimum": 0, "format": "uint8", "description": "Age."}),
            json!({"type": ["integer", "null"], "minimum": 0, "description": "Age. (format: \"uint8\")"}),
        ),
        (json!({"type": ["string", "null"]}), json!({"type": ["string", "null"]})),
        (json!({"enum": ["a"]}), json!({"anyOf": [{"type": "string", "enum": ["a"]}, or_null]})),
        (json!({"oneOf": [name]}), json!({"anyOf": [name, or_null]})),
        (name.clone(), json!({"anyOf": [name, or_null]})),
        (
            json!({"allOf": [name], "description": "Who."}),
            json!({"description": "Who.", "anyOf": [name, or_null]}),
        ),
    ] {
        let strict = ALL_REQUIRED.adapt(&holding(property)).unwrap().schema;
        assert_eq!(strict["properties"]["p"], adapted);
        assert_eq!(strict["required"], json!(["p"]));
        assert_eq!(strict["additionalProperties"], false);
        assert_eq!(strict["$defs"].get("Node"), None);
    }
}

#[test]
fn what_strict_mode_would_narrow_has_no_strict_form() {
    for property in [
        json!(true),
        json!({"description": "Anything."}),
        json!({"type": "object"}),
        json!({"type": "object", "additionalProperties": {"type": "string"}}),
        json!({"type": "object", "properties": {}, "additionalProperties": true}),
        json!({"type": "object", "properties": {}, "required": ["undeclared"]}),
        json!({"type": "object", "properties": {}, "oneOf": [{"type": "object"}]}),
        json!({"type": "array"}),
        json!({"type": "array", "prefixItems": [{"type": "string"}], "items": {"type": "null"}}),
        json!({"enum": [{"a": 1}]}),
        json!({"$ref": "https://example.com/schema"}),
        json!({"$ref": "#/$defs/Missing"}),
    ] {
        assert!(ALL_REQUIRED.adapt(&holding(property.clone())).is_none(), "{property}");
    }
}

#[test]
fn recursion_is_kept_only_where_the_subset_has_it() {
    for target in ["#", "#/$defs/Node"] {
        let schema = holding(json!({"$ref": target}));
        assert!(ALL_REQUIRED.adapt(&schema).is_some() && FLAT.adapt(&schema).is_none());
    }
}

#[test]
fn properties_keep_their_order_and_definitions_count_at_each_use() {
    let pair = json!({"type": "object", "properties": {"v": {"type": ["string", "null"]}}});
    let to_pair = json!({"$ref": "#/definitions/Pair"});
    let schema = json!({
        "type": "object", "properties": {"z": to_pair, "a": to_pair}, "required": ["a"],
        "definitions": {"Pair": pair},
    });
    let strict = FLAT.adapt(&schema).unwrap();
    assert_eq!((strict.optional, strict.unions), (3, 2));
    let properties = r##"{"z":{"$ref":"#/$defs/Pair"},"a":{"$ref":"#/$defs/Pair"}}"##;
    assert_eq!(strict.schema["properties"].to_string(), properties);
}

#[test]
fn alternatives_at_a_tools_root_move_into_its_description() {
    let schema = json!({"type": "object", "anyOf": [{"required": ["a"]}]});
    let moved = json!({
        "type": "object", "properties": {}, "description": r#"(anyOf: [{"required":["a"]}])"#,
    });
    assert_eq!(*tool_schema(&schema), moved);
}
