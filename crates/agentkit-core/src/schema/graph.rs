//! A compiled schema: a graph of subschemas, each a list of rules, and the parts that boon judges.

use std::{collections::HashMap, sync::Arc};

use boon::{CompileError, Compiler, Draft, SchemaIndex, Schemas};
use serde_json::{Value, json};

use super::{index::ResourceId, pattern::Backtracking};

/// A position in [`Graph::nodes`].
pub(super) type NodeId = usize;

pub(super) const ROOT: NodeId = 0;

pub(super) struct Graph {
    pub(super) nodes: Vec<Node>,
    /// What [`Rule::Assert`] and [`Pattern::Linear`] refer to.
    pub(super) assertions: Schemas,
}

/// One subschema.
#[derive(Default)]
pub(super) struct Node {
    pub(super) resource: ResourceId,
    pub(super) rules: Vec<Rule>,
    /// The properties that allow only one value, as those that tell a union's branches apart do.
    pub(super) tags: Vec<(String, NodeId)>,
}

pub(super) enum Rule {
    /// All keywords that hold no subschema, such as `type`, `required` and `format`.
    Assert(SchemaIndex),
    Pattern(Arc<Backtracking>),
    Ref(NodeId),
    /// `$dynamicRef` or `$recursiveRef`. The outermost subschema on the way here whose resource is
    /// in `targets` decides where it leads; `None` means to that subschema itself.
    DynamicRef {
        fallback: NodeId,
        targets: HashMap<ResourceId, Option<NodeId>>,
    },
    Properties(Properties),
    PropertyNames(NodeId),
    /// A schema for the whole object, which applies if the object has this property.
    IfPresent(String, NodeId),
    Items(Items),
    Contains(Contains),
    Not(NodeId),
    AllOf(Vec<NodeId>),
    AnyOf(Vec<NodeId>),
    OneOf(Vec<NodeId>),
    If {
        condition: NodeId,
        then: Option<NodeId>,
        otherwise: Option<NodeId>,
    },
    UnevaluatedProperties(NodeId),
    UnevaluatedItems(NodeId),
}

pub(super) struct Properties {
    pub(super) named: HashMap<String, NodeId>,
    pub(super) patterns: Vec<(Pattern, NodeId)>,
    pub(super) rest: Rest,
}

pub(super) struct Items {
    pub(super) first: Vec<NodeId>,
    pub(super) rest: Rest,
}

/// The rule for the members of an object or array that have no schema of their own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rest {
    Unchecked,
    Forbidden,
    Schema(NodeId),
}

pub(super) struct Contains {
    pub(super) schema: NodeId,
    pub(super) min: Option<usize>,
    pub(super) max: Option<usize>,
    /// Whether a matching item counts as evaluated, which it does from draft 2020-12.
    pub(super) evaluates: bool,
}

pub(super) enum Pattern {
    Linear(SchemaIndex),
    Backtracking(Arc<Backtracking>),
}

impl Graph {
    /// A graph that leaves the whole schema to boon.
    pub(super) fn undivided(assertions: Schemas, schema: SchemaIndex) -> Self {
        Self {
            nodes: vec![Node { rules: vec![Rule::Assert(schema)], ..Node::default() }],
            assertions,
        }
    }
}

impl Node {
    /// Whether a check must record which members of the value were evaluated.
    pub(super) fn has_unevaluated(&self) -> bool {
        matches!(
            self.rules.last(),
            Some(Rule::UnevaluatedProperties(_) | Rule::UnevaluatedItems(_))
        )
    }
}

/// The address of the user's schema, which shows in errors and is the base of its references.
pub(super) const SCHEMA_URL: &str = "agentkit:///schema";

/// Compiles the keywords that boon judges.
pub(super) struct Assertions {
    compiler: Compiler,
    pub(super) schemas: Schemas,
    /// What has been compiled, by its JSON text, since most subschemas assert the same few things.
    known: HashMap<String, SchemaIndex>,
    documents: usize,
}

impl Assertions {
    pub(super) fn new(draft: Draft) -> Self {
        let mut compiler = Compiler::new();
        // With no loader, a `$ref` can read neither a file nor the network.
        compiler.use_loader(Box::new(boon::SchemeUrlLoader::new()));
        compiler.enable_format_assertions();
        compiler.set_default_draft(draft);
        Self { compiler, schemas: Schemas::new(), known: HashMap::new(), documents: 0 }
    }

    /// Compiles the user's whole schema, and so tells whether it is valid.
    pub(super) fn add_document(&mut self, schema: Value) -> Result<SchemaIndex, String> {
        self.compile(SCHEMA_URL, schema)
    }

    pub(super) fn add(&mut self, keywords: Value) -> Option<SchemaIndex> {
        let text = keywords.to_string();
        if let Some(known) = self.known.get(&text) {
            return Some(*known);
        }
        self.documents += 1;
        let url = format!("agentkit:///assertions/{}", self.documents);
        let index = self.compile(&url, keywords).ok()?;
        self.known.insert(text, index);
        Some(index)
    }

    /// Whether boon's own engine can run `pattern`.
    pub(super) fn can_match(&mut self, pattern: &str) -> bool {
        self.add(json!({"format": "regex"}))
            .is_some_and(|is_regex| self.schemas.validate(&pattern.into(), is_regex).is_ok())
    }

    fn compile(&mut self, url: &str, schema: Value) -> Result<SchemaIndex, String> {
        let describe = |fault: CompileError| format!("{fault:#}");
        self.compiler.add_resource(url, schema).map_err(describe)?;
        self.compiler.compile(url, &mut self.schemas).map_err(describe)
    }
}
