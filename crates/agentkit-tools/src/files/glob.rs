//! The Glob tool.

use std::path::Path;

use agentkit_core::{
    CallKind, Preview, Tool, ToolContext, ToolDefinition, ToolOutput, Value, async_trait,
};

use super::{DIRECTORY, describe_lookup, results::Found, walk::Walk};
use crate::{
    Workspace,
    input::{self, Input, Parameter, correct, required},
    util::Result,
    workspace::cancel::CancelFlag,
};

const PARAMETERS: &[Parameter] =
    &[required("pattern", "A glob, such as *.md or src/**/*.rs"), DIRECTORY];

/// `Glob {pattern, path?}`: the files whose names fit a pattern, sorted by path.
///
/// It skips what `.gitignore` and `.ignore` name. Dropping a call stops the search.
#[derive(Clone, Debug)]
pub struct Glob(Workspace);

impl Glob {
    /// Finds files in `workspace`.
    pub fn new(workspace: &Workspace) -> Self {
        Self(workspace.clone())
    }
}

#[async_trait]
impl Tool for Glob {
    fn definition(&self) -> ToolDefinition {
        input::definition("Glob", "Find files by name, in all subdirectories.", PARAMETERS)
            .read_only()
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, PARAMETERS);
    }

    async fn describe_call(&self, input: &Value, _: &ToolContext) -> Option<Preview> {
        Some(describe_lookup(&self.0, CallKind::Search, "Glob", input))
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput> {
        let input = correct::if_called_directly(self, input, &context);
        let input = Input::new(input, PARAMETERS)?;
        self.0.run(move |workspace, stop| find(workspace, &input, &context, stop)).await
    }
}

fn find(
    workspace: &Workspace,
    input: &Input,
    call: &ToolContext,
    stop: &CancelFlag,
) -> Result<ToolOutput> {
    let pattern = input.non_empty_text("pattern")?;
    let (workspace, path) = workspace.holding(input.optional_text("path")?.unwrap_or("."));
    let walk = Walk::new("Glob", &workspace, call, &path, Some(pattern))?;
    walk.run(stop, || {
        |shown: &Path, real: &Path| {
            if workspace.dir().is_file(real) {
                let found = Found { text: format!("{}\n", shown.display()), ..Found::default() };
                walk.results().add(shown, found);
            }
        }
    });
    let results = walk.results();
    let mut when_empty =
        "No files match. Ignored directories are searched only when named in `path`.".to_owned();
    if pattern.contains("/*") && !pattern.contains("**") {
        when_empty += " Directories are not listed, and `*` does not enter them: use `**`.";
    }
    let when_cut = format!("[Cut: {} files match. Narrow `pattern` or `path`.]", results.files);
    Ok(results.render(&when_empty, &when_cut).into())
}
