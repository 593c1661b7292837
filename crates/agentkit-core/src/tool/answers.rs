//! What a resume brings to a suspended turn.

use super::{ToolError, ToolOutput};
use crate::data::approval::Decision;

/// A decision and results, each with the id of the question that it answers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Answers {
    pub(crate) decision: Option<(String, Decision)>,
    pub(crate) results: Vec<(String, Result<ToolOutput, ToolError>)>,
}
