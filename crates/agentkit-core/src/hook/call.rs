//! A tool call, as hooks see it.

use serde_json::Value;

use crate::data::message::ToolUse;
use crate::tool::context::ToolContext;

/// A call as approvers and hooks see it. The calls before it that have side effects have finished.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ApprovalRequest {
    /// The call. If its name or input was nearly right, this is the corrected one.
    pub tool_use: ToolUse,
    /// Its input, exactly as the tool gets it. It is `null` for a call whose arguments are not JSON.
    pub input: Value,
    /// Whether the tool is free of side effects.
    pub read_only: bool,
    /// The turn's ids, tags and context values.
    pub context: ToolContext,
}
