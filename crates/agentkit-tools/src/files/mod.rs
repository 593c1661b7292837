//! The file tools. Those that write share `planner` and `plan`; Grep and Glob share `walk`, `filter`
//! and `results`.

pub(crate) mod apply_patch;
pub(crate) mod edit;
pub(crate) mod filter;
pub(crate) mod glob;
pub(crate) mod grep;
mod notebook;
mod pdf;
pub(crate) mod plan;
mod planner;
pub(crate) mod read;
mod results;
mod walk;
pub(crate) mod write;

use agentkit_core::{CallKind, Preview, Value};

use crate::{
    Workspace,
    input::{Parameter, optional},
    util::text::title,
};

const DIRECTORY: Parameter =
    optional("path", "string", "Where to look, relative to the workspace. Default: all of it");

/// For a call that only looks at its `path`, which is the root if it has none.
fn describe_lookup(workspace: &Workspace, kind: CallKind, tool: &str, input: &Value) -> Preview {
    let [pattern, path] = ["pattern", "path"].map(|name| input[name].as_str().unwrap_or_default());
    let mut preview = Preview::new(kind, title(&format!("{tool} {pattern} {path}")));
    preview.paths.extend(workspace.locate(path).ok());
    preview
}
