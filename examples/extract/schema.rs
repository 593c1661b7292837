//! The job's schema, and the hash by which a later run knows what a line was made from.

use std::{fmt, fs::File, path::Path};

use agentkit::{OutputSchema, Value};
use agentkit_examples::read_text;
use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

pub(crate) struct Schema {
    pub(crate) output: OutputSchema,
    pub(crate) hash: u64,
}

impl Schema {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = read_text(File::open(path)?)?;
        let schema: Value = serde_json::from_str(&text).context("it is not JSON")?;
        // A sample value, given by mistake, is a valid schema too: one that accepts anything.
        let shapes = ["type", "properties", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"];
        ensure!(
            shapes.iter().any(|word| schema.get(word).is_some()),
            r#"it describes no value; write it like {{"type": "object", "properties": {{...}}}}"#
        );
        let mut sorted = schema.clone();
        sorted.sort_all_objects();
        Ok(Self { output: OutputSchema::new(schema)?, hash: hash(&sorted.to_string()) })
    }
}

/// The first 56 bits of the text's SHA-256. Output files hold these, so it must never change.
pub(crate) fn hash(text: &str) -> u64 {
    Sha256::digest(text).iter().take(7).fold(0, |bits, byte| bits << 8 | u64::from(*byte))
}

/// The hashes of the schema and the text that a line is about. It is written as `SCHEMA-TEXT`.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub(crate) schema: u64,
    pub(crate) text: u64,
}

impl Source {
    pub(crate) fn parse(written: &str) -> Option<Self> {
        let (schema, text) = written.split_once('-').filter(|(_, text)| text.len() == 14)?;
        let number = |digits| u64::from_str_radix(digits, 16).ok();
        Some(Self { schema: number(schema)?, text: number(text)? })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:014x}-{:014x}", self.schema, self.text)
    }
}
