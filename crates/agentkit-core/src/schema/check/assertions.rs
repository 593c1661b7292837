//! The parts of a schema that boon judges.

use std::collections::HashMap;

use boon::{CompileError, Compiler, Draft, SchemaIndex, Schemas};
use serde_json::{Value, json};

/// The address of the user's schema, which shows in errors and is the base of its references.
pub(super) const SCHEMA_URL: &str = "agentkit:///schema";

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
