//! The Write tool.

use agentkit_core::{Tool, ToolContext, ToolDefinition, ToolError, ToolOutput, Value, async_trait};
use memchr::{memchr_iter, memmem};

use crate::{
    Change, Workspace,
    files::change::{Original, Plan, Planner},
    input::{self, FILE_PATH, Input, correct, required},
    util::{Result, text::count},
    workspace::{
        Place,
        encoding::{Format, has_cr_endings},
    },
};

const WRITE: Planner =
    Planner { parameters: &[FILE_PATH, required("content", "The whole text of the file")], plan };

/// `Write {path, content}`: creates a file and its directories, or replaces a file.
///
/// A replaced file keeps its permissions, encoding and line endings. The change is atomic: after
/// an error, a crash or a dropped call, the file is wholly old or wholly new.
#[derive(Clone, Debug)]
pub struct Write(Workspace);

impl Write {
    /// Writes files in `workspace`.
    pub fn new(workspace: &Workspace) -> Self {
        Self(workspace.clone())
    }

    /// What a call with `input` would change. Nothing is written.
    ///
    /// # Errors
    /// The error that the call would give for this input and the file as it is now.
    pub async fn preview(&self, mut input: Value) -> Result<Change, ToolError> {
        self.correct_input(&mut input);
        WRITE.preview(&self.0, input).await
    }
}

#[async_trait]
impl Tool for Write {
    fn definition(&self) -> ToolDefinition {
        input::definition("Write", "Create a file, or replace all of its text.", WRITE.parameters)
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, WRITE.parameters);
        correct::json_content(input);
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput> {
        let input = correct::if_called_directly(self, input, &context);
        WRITE.apply(&self.0, input, context).await
    }
}

fn plan(workspace: &Workspace, place: Place, input: &Input) -> Result<Plan> {
    let path = input.filled_text("path")?;
    let content = input.text("content")?;
    if path.ends_with('/') {
        return Err(format!("{place}/ names a directory. Add the file's name.").into());
    }
    let lines = count(content.lines().count(), "line");
    if !workspace.dir().try_exists(&place.0).map_err(|cause| workspace.explain(&place, &cause))? {
        let report = format!("Created {place} ({lines}).");
        return Ok(Plan {
            place,
            original: None,
            text: content.into(),
            bytes: content.into(),
            report,
        });
    }

    // Read shows neither encoding nor line endings, so the model has not asked to change them.
    let original = Original::load(workspace, &place)?;
    let mut report = format!("Replaced {place} ({lines}).");
    let format = original.format.unwrap_or(Format::PLAIN);
    let mut text = content.to_owned();
    if let Some((ending, name)) = usual_ending(&original).filter(|_| !content.contains('\r')) {
        text = content.replace('\n', ending);
        report += &format!(" Its lines still end in {name}.");
    }
    let unmarked =
        if format == Format::PLAIN { &text } else { text.trim_start_matches('\u{FEFF}') };
    let bytes = match format.encode(unmarked.as_bytes()) {
        Ok(bytes) if format == Format::PLAIN => bytes,
        Ok(bytes) => {
            report += &format!(" It is still {}.", format.name());
            bytes
        }
        Err(lacking) => {
            report += &format!(" It is now UTF-8, since {} has no {lacking:?}.", format.name());
            text.clone().into_bytes()
        }
    };
    Ok(Plan { place, original: Some(original), text: text.into_bytes(), bytes, report })
}

/// The ending that most lines have and its name, unless that is LF.
fn usual_ending(original: &Original) -> Option<(&'static str, &'static str)> {
    original.format?;
    let text = &original.text;
    if has_cr_endings(text) {
        return Some(("\r", "CR"));
    }
    let crlf = memmem::find_iter(text, b"\r\n").count();
    (crlf * 2 > memchr_iter(b'\n', text).count()).then_some(("\r\n", "CRLF"))
}
