//! The one tool that every client offers, and the one that agentkit adds.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde::Deserialize;
use serde_json::{Value, json};

pub const NAME: &str = "read";
pub const DESCRIPTION: &str = "Read a file";
/// The path that the server asks for.
pub const PATH: &str = "/data/report.txt";

/// Source-like text of 64 bytes, with a newline and two quotes to escape.
const LINE: &str = "    let value = lookup(\"some key\").unwrap_or_default(); // note\n";
pub const LINES_PER_RESULT: usize = 64;
/// Occurs once a line, also in JSON. The server counts the whole results in a request by it.
pub const LINE_MARK: &str = "unwrap_or_default";

/// agentkit's note for a cleared result has this before the id that [`RECALL`] takes.
pub const CLEARED_MARK: &str = "[cleared: recall id ";
pub const RECALL: &str = "recall_cleared";

pub(crate) static CALLS: AtomicUsize = AtomicUsize::new(0);

#[derive(Deserialize)]
pub struct Input {
    pub path: String,
}

pub fn schema() -> Value {
    json!({"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]})
}

/// Returns 4,096 bytes.
pub fn call(path: &str) -> String {
    if path == PATH {
        CALLS.fetch_add(1, Relaxed);
    }
    LINE.repeat(LINES_PER_RESULT)
}

/// The calls so far whose argument arrived intact.
pub fn calls() -> usize {
    CALLS.load(Relaxed)
}
