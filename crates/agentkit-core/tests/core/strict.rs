use serde_json::{Value, json};

use agentkit_core::kit::*;

const ALL_REQUIRED: Subset = Subset {
    optional_properties: false,
    recursion: true,
    ref_siblings: false,
    enum_with_type_list: true,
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
        assert!(ALL_REQUIRED.adapt(&holding(property.clone())).is_err(), "{property}");
    }
}

#[test]
fn recursion_is_kept_only_where_the_subset_has_it() {
    for target in ["#", "#/$defs/Node"] {
        let schema = holding(json!({"$ref": target}));
        assert!(ALL_REQUIRED.adapt(&schema).is_ok() && FLAT.adapt(&schema).is_err());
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

#[test]
fn listed_values_get_a_branch_for_each_type_where_the_subset_needs_that() {
    let subset = Subset { enum_with_type_list: false, ..FLAT };
    let (or_null, a) = (json!({"type": "null"}), json!({"type": "string", "enum": ["a"]}));
    for (property, adapted) in [
        (
            json!({"type": ["string", "null"], "enum": ["a", null], "description": "State."}),
            json!({"description": "State.", "anyOf": [a, or_null]}),
        ),
        (
            json!({"enum": ["a", 1.5, null]}),
            json!({"anyOf": [a, {"type": "number", "enum": [1.5]}, or_null]}),
        ),
        (
            json!({"type": ["integer", "null"], "enum": [1, 2, "a"], "minimum": 0}),
            json!({"anyOf": [{"type": "integer", "enum": [1, 2]}]}),
        ),
        (json!({"type": ["string", "null"], "const": "a"}), json!({"anyOf": [a]})),
        (json!({"type": ["string", "null"]}), json!({"type": ["string", "null"]})),
        (a.clone(), a.clone()),
    ] {
        assert_eq!(subset.adapt(&holding(property)).unwrap().schema["properties"]["p"], adapted);
    }
}

#[test]
fn a_reference_is_merged_with_the_properties_beside_it_unless_they_clash() {
    let tagged = |tag: &str, target: &str| {
        let variant =
            json!({"$ref": target, "properties": {tag: {"const": "a"}}, "required": [tag]});
        ALL_REQUIRED.adapt(&holding(variant)).map(|strict| strict.schema["properties"]["p"].clone())
    };
    let merged = tagged("kind", "#/$defs/Node").unwrap();
    assert_eq!(merged["required"], json!(["kind", "next"]));
    assert_eq!((merged.get("$ref"), &merged["additionalProperties"]), (None, &json!(false)));
    assert_eq!(
        tagged("next", "#/$defs/Node"),
        Err("a property is declared twice, in different ways")
    );
    assert_eq!(
        tagged("kind", "#/$defs/Missing"),
        Err("a `$ref` does not name one of the schema's own definitions")
    );
    assert!(tagged("kind", "#").unwrap_err().contains("extends itself"));
}

#[test]
fn references_are_written_in_place_and_end_where_they_recur() {
    let (name, node) = (json!({"$ref": "#/$defs/Name"}), json!({"$ref": "#/$defs/Node"}));
    let inlined = inline_references(&holding(json!({"oneOf": [name, node, {"const": 1}]})));
    let node = json!({"type": "object", "properties": {"next": {"type": "object"}}});
    let choice = json!({"anyOf": [{"type": "string"}, node, {"enum": [1]}]});
    assert_eq!(inlined, json!({"type": "object", "properties": {"p": choice}}));
}

#[test]
fn definitions_that_double_at_each_level_do_not_exhaust_memory() {
    let level = |n: usize| {
        let next = json!({"$ref": format!("#/$defs/{}", n + 1), "properties": {}});
        let fields = if n < 25 { json!({"a": next, "b": next}) } else { json!({}) };
        (n.to_string(), json!({"type": "object", "properties": fields}))
    };
    let schema = json!({"$ref": "#/$defs/0", "properties": {}, "$defs": Value::from_iter((0..=25).map(level))});
    assert!(FLAT.adapt(&schema).is_err());
    assert!(inline_references(&schema).to_string().len() < 1 << 20);
}
