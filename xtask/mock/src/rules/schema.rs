//! The schemas that the vendors take, with strict mode and without.

use std::collections::BTreeSet;
use std::sync::{LazyLock, Mutex, PoisonError};

use boon::{Compiler, SchemaIndex, Schemas};
use serde_json::Value;

use super::{Verdict, among, has};
use crate::request::{list, string};

const FORMATS: &str = "date-time time date duration email hostname ipv4 ipv6 uuid";

/// `schema` and every schema inside it.
fn nodes(schema: &Value) -> Vec<&Value> {
    [schema].into_iter().chain(children(schema).flat_map(nodes)).collect()
}

fn children(schema: &Value) -> impl Iterator<Item = &Value> {
    let named = ["properties", "$defs", "definitions"].map(|key| schema[key].as_object());
    let listed = ["anyOf", "allOf", "oneOf", "prefixItems"].map(|key| list(&schema[key]));
    (named.into_iter().flatten().flat_map(|map| map.values()))
        .chain(listed.into_iter().flatten())
        .chain(schema.get("items"))
}

fn is(node: &Value, kind: &str) -> bool {
    node["type"] == kind || list(&node["type"]).iter().any(|each| each == kind)
}

fn properties(node: &Value) -> impl Iterator<Item = (&String, &Value)> {
    node["properties"].as_object().into_iter().flatten()
}

fn optional(node: &Value) -> impl Iterator<Item = &String> {
    let names = properties(node).map(|(name, _)| name);
    names.filter(|name| !list(&node["required"]).iter().any(|each| each == *name))
}

fn resolve<'a>(root: &'a Value, node: &Value) -> Option<&'a Value> {
    root.pointer(node["$ref"].as_str()?.strip_prefix('#')?)
}

/// OpenAI asks this of any tool.
pub(super) fn has_items(root: &Value) -> Verdict {
    let is_whole = |node: &&Value| !is(node, "array") || has(node, "items");
    require!(31, nodes(root).iter().all(is_whole), "Invalid schema: array schema missing items.");
    Ok(())
}

/// Claude asks this of any tool, whatever draft its schema names.
pub(super) fn is_draft_2020_12(schema: &Value) -> bool {
    static METASCHEMA: LazyLock<(Schemas, Option<SchemaIndex>)> = LazyLock::new(|| {
        let (mut schemas, url) = (Schemas::new(), "https://json-schema.org/draft/2020-12/schema");
        let index = Compiler::new().compile(url, &mut schemas).ok();
        (schemas, index)
    });
    // Each request of a turn has the same tools, and the check is slow in a debug build.
    static VALID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let valid = || VALID.lock().unwrap_or_else(PoisonError::into_inner);
    let ((schemas, index), text) = (&*METASCHEMA, schema.to_string());
    let is_known = valid().contains(&text);
    let is_valid = is_known || index.is_some_and(|index| schemas.validate(schema, index).is_ok());
    valid().extend(is_valid.then_some(text));
    is_valid
}

/// What both vendors ask of each node.
fn common(rule: u8, root: &Value, node: &Value, refused: &str) -> Verdict {
    require!(rule, node.is_object(), "Invalid schema: {node} is not a schema object");
    if let Some(keyword) = refused.split(' ').find(|keyword| node.get(keyword).is_some()) {
        require!(rule, false, "Invalid schema: '{keyword}' is not supported");
    }
    require!(
        rule,
        !is(node, "object") || node["additionalProperties"] == false,
        "Invalid schema: 'additionalProperties' must be false"
    );
    require!(
        rule,
        !has(node, "$ref") || resolve(root, node).is_some(),
        "Invalid schema: {} refers to nothing",
        node["$ref"]
    );
    Ok(())
}

pub(super) fn openai(root: &Value) -> Verdict {
    const REFUSED: &str = "oneOf allOf not default minLength maxLength patternProperties \
        propertyNames minProperties maxProperties uniqueItems contains";
    let object = root["type"] == "object" && !has(root, "anyOf");
    require!(31, object, "Invalid schema: the root must be an object");
    for node in nodes(root) {
        common(31, root, node, REFUSED)?;
        let typed = ["type", "anyOf", "$ref", "enum", "const"].iter().any(|key| has(node, key));
        require!(31, typed, "Invalid schema: {node} must have a 'type' key");
        if let Some(name) = optional(node).next() {
            require!(31, false, "Invalid schema: 'required' lacks '{name}'");
        }
        require!(31, !is(node, "array") || has(node, "items"), "Invalid schema: no 'items'");
        let alone = node.as_object().is_some_and(|fields| fields.len() == 1);
        require!(31, !has(node, "$ref") || alone, "Invalid schema: $ref cannot have keywords");
        let format = string(&node["format"]);
        require!(
            31,
            format.is_empty() || among(format, FORMATS),
            "Invalid schema: format {format}"
        );
        let pattern = string(&node["pattern"]);
        let looks = ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|look| pattern.contains(look));
        require!(31, !looks, "Invalid schema: regex lookaround is not supported");
    }
    openai_size(root)
}

/// How deeply objects are nested, without following references.
fn levels(node: &Value) -> usize {
    let defined = |child: &Value| {
        let mut definitions = node["$defs"].as_object().into_iter().flat_map(|map| map.values());
        definitions.any(|definition| std::ptr::eq(definition, child))
    };
    let own = usize::from(is(node, "object"));
    let below = children(node).map(|child| levels(child) + if defined(child) { 0 } else { own });
    below.max().unwrap_or(0).max(own)
}

fn openai_size(root: &Value) -> Verdict {
    let length = |value: &Value| string(value).chars().count();
    let (mut fields, mut values, mut characters) = (0, 0, 0);
    for node in nodes(root) {
        let listed = list(&node["enum"]);
        let listed_length: usize = listed.iter().map(length).sum();
        require!(
            31,
            listed.len() <= 250 || listed_length <= 15_000,
            "Invalid schema: an enum of over 250 values has {listed_length} characters"
        );
        let names = properties(node).chain(node["$defs"].as_object().into_iter().flatten());
        characters += names.map(|(name, _)| name.chars().count()).sum::<usize>();
        characters += listed_length + length(&node["const"]);
        fields += properties(node).count();
        values += listed.len();
    }
    require!(31, fields <= 5000, "Invalid schema: {fields} parameters exceeds limit of 5000");
    require!(31, values <= 1000, "Invalid schema: expected at most 1000 enum values");
    require!(31, characters <= 120_000, "Invalid schema: {characters} characters exceeds limit");
    require!(31, levels(root) <= 10, "Invalid schema: levels of nesting exceeds limit of 10");
    Ok(())
}

/// Judges all the strict schemas of one request, since the limits are on their sum.
pub(super) fn claude(roots: &[&Value], limits_sums: bool) -> Verdict {
    const REFUSED: &str = "oneOf not minimum maximum exclusiveMinimum exclusiveMaximum multipleOf \
        minLength maxLength maxItems uniqueItems contains prefixItems";
    let (mut optionals, mut unions) = (0, 0);
    for root in roots {
        for node in nodes(root) {
            common(16, root, node, REFUSED)?;
            let mixed = has(node, "anyOf") && (has(node, "type") || has(node, "properties"));
            require!(16, !mixed, "Invalid schema: 'anyOf' beside 'type' or 'properties'");
            if let Some(value) = list(&node["enum"]).first().filter(|_| node["type"].is_array()) {
                require!(
                    16,
                    false,
                    "Invalid schema: Enum value {value} does not match declared type {}",
                    node["type"]
                );
            }
            require!(
                16,
                node["minItems"].as_u64() <= Some(1),
                "Invalid schema: 'minItems' above 1"
            );
            let format = string(&node["format"]);
            let known = format.is_empty() || format == "uri" || among(format, FORMATS);
            require!(16, known, "Invalid schema: format {format}");
            optionals += optional(node).count();
            let is_union = |field: &Value| field["type"].is_array() || has(field, "anyOf");
            unions += properties(node).filter(|(_, field)| is_union(field)).count();
        }
        require!(
            16,
            !recurs(root, root, &mut vec![]),
            "Invalid schema: Circular reference detected"
        );
    }
    require!(
        16,
        !limits_sums || optionals <= 24,
        "Schemas contains too many optional parameters ({optionals})"
    );
    require!(
        16,
        !limits_sums || unions <= 16,
        "Schemas contains too many parameters with union types ({unions})"
    );
    Ok(())
}

fn recurs<'a>(root: &'a Value, schema: &'a Value, path: &mut Vec<&'a Value>) -> bool {
    if path.iter().any(|earlier| std::ptr::eq(*earlier, schema)) {
        return true;
    }
    path.push(schema);
    let mut targets = nodes(schema).into_iter().filter_map(|node| resolve(root, node));
    let found = targets.any(|target| recurs(root, target, path));
    path.pop();
    found
}
