//! Turns a schema document into a [`Graph`].

use std::{collections::HashMap, sync::Arc};

use serde_json::{Map, Value, json};

use super::{
    graph::{
        Assertions, Contains, Graph, Items, Node, NodeId, Pattern, Properties, Rest, Rule,
        SCHEMA_URL,
    },
    index::{self, Index, ResourceId, Target, child},
    pattern::Backtracking,
};

/// The keywords that judge a value without a subschema. boon skips those that a draft lacks.
const ASSERTIONS: [&str; 20] = [
    "type",
    "const",
    "enum",
    "format",
    "multipleOf",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minLength",
    "maxLength",
    "pattern",
    "minItems",
    "maxItems",
    "uniqueItems",
    "minProperties",
    "maxProperties",
    "required",
    "dependentRequired",
    "dependencies",
];
/// The keywords whose meaning reaches into a document that the schema refers to.
const CROSS_DOCUMENTS: [&str; 4] =
    ["$dynamicAnchor", "$recursiveAnchor", "unevaluatedProperties", "unevaluatedItems"];

type Patterns<'a> = HashMap<&'a str, Arc<Backtracking>>;

/// # Errors
/// What is wrong with a schema that is not valid.
pub(super) fn compile(schema: &Value) -> Result<Graph, String> {
    let index = Index::new(schema, SCHEMA_URL);
    let mut assertions = Assertions::new(index.as_ref().map(|i| i.draft).unwrap_or_default());
    if let Some(index) = &index {
        let (plain, patterns) = take_out_backtracking(schema, index, &mut assertions);
        Assertions::new(index.draft).add_document(plain)?;
        let builder = Builder {
            index,
            patterns,
            assertions: &mut assertions,
            pointers: Vec::new(),
            ids: HashMap::new(),
        };
        if let Some(nodes) = builder.build() {
            return Ok(Graph { nodes, assertions: assertions.schemas });
        }
    }
    // The schema extends one of the metaschemas, which only boon can see into.
    let whole = assertions.add_document(schema.clone())?;
    Ok(Graph::undivided(assertions.schemas, whole))
}

/// Returns a copy of the schema that boon can compile, and the patterns that it lacks.
fn take_out_backtracking<'a>(
    schema: &Value,
    index: &Index<'a>,
    assertions: &mut Assertions,
) -> (Value, Patterns<'a>) {
    let (mut plain, mut patterns) = (schema.clone(), Patterns::new());
    let mut take = |source: &'a str| {
        if !patterns.contains_key(source) && !assertions.can_match(source) {
            patterns.extend(Backtracking::new(source).map(|pattern| (source, Arc::new(pattern))));
        }
        patterns.contains_key(source)
    };
    // Children come before their parents, since a renamed key changes the pointers below it.
    for (pointer, (original, _)) in index.subschemas.iter().rev() {
        let Some(Value::Object(copy)) = plain.pointer_mut(pointer) else { continue };
        if original["pattern"].as_str().is_some_and(&mut take) {
            copy.shift_remove("pattern");
        }
        for source in names(&original["patternProperties"]).filter(|source| take(source)) {
            if let Some(Value::Object(keyed)) = copy.get_mut("patternProperties")
                && let Some(held) = keyed.shift_remove(source)
            {
                keyed.insert(fancy_regex::escape(source).into_owned(), held);
            }
        }
    }
    (plain, patterns)
}

/// Its methods return `None` for a schema that a graph cannot express.
struct Builder<'a> {
    index: &'a Index<'a>,
    patterns: Patterns<'a>,
    assertions: &'a mut Assertions,
    /// The subschema of each node, built or still to be built.
    pointers: Vec<String>,
    ids: HashMap<String, NodeId>,
}

impl Builder<'_> {
    fn build(mut self) -> Option<Vec<Node>> {
        let mut nodes = Vec::new();
        self.id(String::new());
        while let Some(pointer) = self.pointers.get(nodes.len()).cloned() {
            nodes.push(self.node(&pointer)?);
        }
        Some(nodes)
    }

    fn id(&mut self, pointer: String) -> NodeId {
        *self.ids.entry(pointer).or_insert_with_key(|pointer| {
            self.pointers.push(pointer.clone());
            self.pointers.len() - 1
        })
    }

    /// The subschema under `keyword`, which the drafts have from version `since`.
    fn one(&mut self, at: &str, keyword: &str, since: u16) -> Option<NodeId> {
        self.index.keyword(at, keyword).filter(|_| self.index.version >= since)?;
        Some(self.id(child(at, keyword)))
    }

    fn list(&mut self, at: &str, keyword: &str) -> Option<Vec<NodeId>> {
        let count = self.index.keyword(at, keyword)?.as_array()?.len();
        Some((0..count).map(|position| self.id(format!("{at}/{keyword}/{position}"))).collect())
    }

    fn named(&mut self, at: &str, keyword: &str) -> Vec<(String, NodeId)> {
        let held = self.index.keyword(at, keyword).and_then(Value::as_object);
        // `dependencies` also holds lists of names, which are assertions.
        let schemas = held.into_iter().flatten().filter(|(_, held)| !held.is_array());
        schemas.map(|(name, _)| (name.clone(), self.id(child(&child(at, keyword), name)))).collect()
    }

    fn rest(&mut self, at: &str, keyword: &str) -> Rest {
        match self.index.keyword(at, keyword) {
            None => Rest::Unchecked,
            Some(Value::Bool(false)) => Rest::Forbidden,
            Some(_) => Rest::Schema(self.id(child(at, keyword))),
        }
    }

    fn node(&mut self, at: &str) -> Option<Node> {
        let &(schema, resource) = self.index.subschemas.get(at)?;
        let mut node = Node { resource, ..Node::default() };
        let Value::Object(keywords) = schema else {
            if *schema == false {
                node.rules.push(Rule::Assert(self.assertions.add(schema.clone())?));
            }
            return Some(node);
        };
        let reference = schema["$ref"].as_str();
        // The older drafts ignore everything beside a `$ref`. boon makes an exception for `const`.
        let only_ref = reference.is_some() && self.index.version < 2019;
        self.add_assertions(keywords, only_ref, &mut node.rules)?;
        if let Some(reference) = reference {
            node.rules.push(self.reference(reference, resource)?);
        }
        if !only_ref {
            self.add_object_rules(at, schema, &mut node)?;
            self.add_array_rules(at, schema, &mut node.rules);
            self.add_dynamic_references(schema, resource, &mut node.rules)?;
            self.add_combinations(at, &mut node.rules);
        }
        Some(node)
    }

    fn add_assertions(
        &mut self,
        keywords: &Map<String, Value>,
        only_ref: bool,
        rules: &mut Vec<Rule>,
    ) -> Option<()> {
        let wanted = if only_ref { &["const"][..] } else { &ASSERTIONS };
        let found = wanted.iter().filter_map(|word| keywords.get_key_value(*word));
        let mut own: Map<_, _> = found.map(|(word, value)| (word.clone(), value.clone())).collect();
        if let Some(Value::Object(dependencies)) = own.get_mut("dependencies") {
            dependencies.retain(|_, dependency| dependency.is_array());
        }
        let source = own.get("pattern").and_then(Value::as_str);
        let pattern = source.and_then(|source| self.patterns.get(source)).cloned();
        if pattern.is_some() {
            own.shift_remove("pattern");
        }
        if !own.is_empty() {
            rules.push(Rule::Assert(self.assertions.add(own.into())?));
        }
        rules.extend(pattern.map(Rule::Pattern));
        Some(())
    }

    fn reference(&mut self, reference: &str, from: ResourceId) -> Option<Rule> {
        match self.index.resolve(reference, from)? {
            Target::Inside(pointer) => Some(Rule::Ref(self.id(pointer))),
            Target::Outside(url) => {
                let crosses =
                    |schema: &Value| CROSS_DOCUMENTS.iter().any(|w| schema.get(w).is_some());
                if self.index.subschemas.values().any(|(schema, _)| crosses(schema)) {
                    return None;
                }
                self.assertions.add(json!({"$ref": url.as_str()})).map(Rule::Assert)
            }
        }
    }

    fn add_dynamic_references(
        &mut self,
        schema: &Value,
        from: ResourceId,
        rules: &mut Vec<Rule>,
    ) -> Option<()> {
        let index = self.index;
        let has =
            |pointer: &str, keyword, value: &Value| index.keyword(pointer, keyword) == Some(value);
        for (keyword, since) in [("$recursiveRef", 2019), ("$dynamicRef", 2020)] {
            let Some(reference) = schema[keyword].as_str().filter(|_| index.version >= since)
            else {
                continue;
            };
            let Target::Inside(target) = index.resolve(reference, from)? else { return None };
            let (_, anchor) = index::split(reference)?;
            let is_recursive =
                |at: &str| since == 2019 && has(at, "$recursiveAnchor", &true.into());
            let is_dynamic = |at: &str| since == 2020 && has(at, "$dynamicAnchor", &json!(anchor));
            let mut targets = HashMap::new();
            for (id, resource) in index.resources.iter().enumerate() {
                if is_recursive(&target) && is_recursive(&resource.pointer) {
                    targets.insert(id, None);
                } else if is_dynamic(&target)
                    && let Some(at) = resource.anchors.get(anchor.as_str())
                    && is_dynamic(at)
                {
                    targets.insert(id, Some(self.id(at.clone())));
                }
            }
            rules.push(Rule::DynamicRef { fallback: self.id(target), targets });
        }
        Some(())
    }

    fn add_object_rules(&mut self, at: &str, schema: &Value, node: &mut Node) -> Option<()> {
        let named = self.named(at, "properties");
        let is_tag = |held: &Value| {
            held.get("const").is_some() || held["enum"].as_array().is_some_and(|v| v.len() == 1)
        };
        node.tags =
            named.iter().filter(|(name, _)| is_tag(&schema["properties"][name])).cloned().collect();
        let mut patterns = Vec::new();
        for (source, id) in self.named(at, "patternProperties") {
            let pattern = match self.patterns.get(source.as_str()) {
                Some(pattern) => Pattern::Backtracking(pattern.clone()),
                None => Pattern::Linear(self.assertions.add(json!({"pattern": source}))?),
            };
            patterns.push((pattern, id));
        }
        let rest = self.rest(at, "additionalProperties");
        if !named.is_empty() || !patterns.is_empty() || rest != Rest::Unchecked {
            let named = named.into_iter().collect();
            node.rules.push(Rule::Properties(Properties { named, patterns, rest }));
        }
        node.rules.extend(self.one(at, "propertyNames", 6).map(Rule::PropertyNames));
        let mut dependent = self.named(at, "dependencies");
        if self.index.version >= 2019 {
            dependent.extend(self.named(at, "dependentSchemas"));
        }
        node.rules.extend(dependent.into_iter().map(|(name, id)| Rule::IfPresent(name, id)));
        Some(())
    }

    fn add_array_rules(&mut self, at: &str, schema: &Value, rules: &mut Vec<Rule>) {
        let version = self.index.version;
        let first = self.list(at, if version >= 2020 { "prefixItems" } else { "items" });
        let rest = match first {
            Some(_) if version < 2020 => self.rest(at, "additionalItems"),
            _ => self.one(at, "items", 4).map_or(Rest::Unchecked, Rest::Schema),
        };
        if first.is_some() || rest != Rest::Unchecked {
            rules.push(Rule::Items(Items { first: first.unwrap_or_default(), rest }));
        }
        let count =
            |word: &str| schema[word].as_f64().filter(|_| version >= 2019).map(|n| n as usize);
        let (min, max, evaluates) = (count("minContains"), count("maxContains"), version >= 2020);
        let contains = self.one(at, "contains", 6);
        rules.extend(
            contains.map(|schema| Rule::Contains(Contains { schema, min, max, evaluates })),
        );
    }

    fn add_combinations(&mut self, at: &str, rules: &mut Vec<Rule>) {
        rules.extend(self.one(at, "not", 4).map(Rule::Not));
        rules.extend(self.list(at, "allOf").map(Rule::AllOf));
        rules.extend(self.list(at, "anyOf").map(Rule::AnyOf));
        rules.extend(self.list(at, "oneOf").map(Rule::OneOf));
        if let Some(condition) = self.one(at, "if", 7) {
            let (then, otherwise) = (self.one(at, "then", 7), self.one(at, "else", 7));
            rules.push(Rule::If { condition, then, otherwise });
        }
        // These come last, since they depend on what all the other rules evaluated.
        rules.extend(self.one(at, "unevaluatedProperties", 2019).map(Rule::UnevaluatedProperties));
        rules.extend(self.one(at, "unevaluatedItems", 2019).map(Rule::UnevaluatedItems));
    }
}

fn names(object: &Value) -> impl Iterator<Item = &str> {
    object.as_object().into_iter().flat_map(Map::keys).map(String::as_str)
}
