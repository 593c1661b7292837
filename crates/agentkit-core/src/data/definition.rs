//! What a model is told about a tool.

use std::time::Duration;

use serde_json::Value;

/// The longest name that all three protocols take.
pub(crate) const MAX_NAME_LEN: usize = 64;

/// A tool's name, purpose and input.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolDefinition {
    /// From 1 to 64 ASCII letters, digits, `_` and `-`.
    pub name: String,
    /// Tells the model what the tool does and when to use it.
    pub description: String,
    /// A JSON Schema of `"type": "object"`. Properties are sent in their declared order.
    pub input_schema: Value,
    /// Whether calls have no side effects. Such calls run beside each other, and run again
    /// after a crash.
    pub read_only: bool,
    /// Whether a call may be made again after a crash, since the tool has no second effect for the same
    /// [key](crate::ToolContext::idempotency_key). Unlike `read_only`, it passes no approver.
    pub idempotent: bool,
    /// Whether calls run beside their neighbours, although they have side effects.
    pub parallel: bool,
    /// Whether the tool's author wants a person to approve each call, whatever a rule allows. It is
    /// for approvers to honour, and is not sent to the model.
    pub needs_approval: bool,
    /// Whether its results stay in the model's view when old ones are [cleared](crate::Compaction), as
    /// instructions must.
    pub keep_results: bool,
    /// Whether the provider is asked to hold the model to the schema.
    pub strict: bool,
    /// The longest that a call may take, in place of the agent's `tool_timeout`.
    pub timeout: Option<Duration>,
}

impl ToolDefinition {
    /// A tool that may have side effects.
    pub fn new(
        name: impl Into<String>,
        description: impl Into<String>,
        input_schema: Value,
    ) -> Self {
        Self {
            name: name.into(),
            description: description.into(),
            input_schema,
            read_only: false,
            idempotent: false,
            parallel: false,
            needs_approval: false,
            keep_results: false,
            strict: false,
            timeout: None,
        }
    }

    /// Marks the tool as free of side effects.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { read_only: true, ..self }
    }

    /// Keeps the tool's results in the model's view when old ones are cleared.
    #[must_use]
    pub fn keep_results(self) -> Self {
        Self { keep_results: true, ..self }
    }
}

pub(crate) fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

pub(crate) fn is_valid_name(name: &str) -> bool {
    (1..=MAX_NAME_LEN).contains(&name.len()) && name.chars().all(is_name_char)
}

/// A name as a model has written it, without surrounding spaces and the prefix `functions.`.
pub(crate) fn bare_name(written: &str) -> &str {
    written.trim().strip_prefix("functions.").unwrap_or(written.trim())
}

/// Whether the bare form of `written` differs from `name` at most in letter case and underscores.
pub(crate) fn is_spelling_of(written: &str, name: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| *byte != b'_').map(|byte| byte.to_ascii_lowercase())
    }
    letters(bare_name(written)).eq(letters(name))
}
