//! The work of `bill-fleet`: short sessions and one-off extractions, which take turns and all have
//! the [instructions](crate::coding::instructions) of the coding session.

use serde_json::{Value, json};

use crate::coding;

/// A session's three requests, for a call and two answers, and then an extraction's one.
pub const REQUESTS_PER_ROUND: usize = 4;
pub const EXTRACTED: &str = r#"{"total":42}"#;

pub fn prompts(round: usize) -> [String; 2] {
    [format!("What does {} do?", path(round)), "Is it tested?".into()]
}

/// The file that the model reads in this round's session.
pub fn path(round: usize) -> String {
    format!("src/ticket{round}.rs")
}

/// Between 1 and 5 KB.
pub fn document(round: usize) -> String {
    coding::file_text(&format!("invoice{round}"))
}

pub fn schema() -> Value {
    json!({
        "title": "Invoice", "type": "object", "properties": {"total": {"type": "integer"}},
        "required": ["total"], "additionalProperties": false,
    })
}
