//! The points at which user code takes part in a turn.

use serde_json::Value;

use crate::data::message::ToolUse;
use crate::tool::scope::ToolContext;

/// A call that is about to run, as [`AgentBuilder::approver`](crate::AgentBuilder::approver)
/// sees it. The calls before it that have side effects have finished.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ApprovalRequest {
    /// The call.
    pub tool_use: ToolUse,
    /// Its input, exactly as the tool would get it.
    pub input: Value,
    /// Whether the tool is free of side effects.
    pub read_only: bool,
    /// The turn's ids, tags and context values.
    pub context: ToolContext,
}
