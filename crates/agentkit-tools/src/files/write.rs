//! The Write tool.

use agentkit_core::{
    Preview, Tool, ToolContext, ToolDefinition, ToolError, ToolOutput, Value, async_trait,
};
use encoding_rs::Encoding;
use memchr::{memchr_iter, memmem};

use super::{
    plan::{Original, Plan, Target},
    planner::{Open, Planner},
};
use crate::{
    Change, Workspace,
    input::{self, FILE_PATH, Input, correct, required},
    util::{Result, text::count},
    workspace::encoding::{self, ENCODING, Format, has_cr_endings},
};

const NAME: &str = "Write";
const WRITE: Planner = Planner {
    verb: NAME,
    parameters: &[FILE_PATH, required("content", "The whole text of the file"), ENCODING],
    paths: |input| input["path"].as_str().map(|path| (NAME, path)).into_iter().collect(),
    plan,
};

/// `Write {path, content, encoding?}`: creates a file and its directories, or replaces a file.
///
/// A replaced file keeps its permissions, its line endings and an encoding that a byte-order mark
/// names. Any other is saved in `encoding`, or as UTF-8. The change is atomic: after an error, a
/// crash or a dropped call, the file is wholly old or wholly new.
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
        WRITE.preview(&self.0, input).await?.pop().ok_or_else(|| "Nothing would change.".into())
    }
}

#[async_trait]
impl Tool for Write {
    fn definition(&self) -> ToolDefinition {
        input::definition(NAME, "Create a file, or replace all of its text.", WRITE.parameters)
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, WRITE.parameters);
        correct::json_content(input);
    }

    async fn describe_call(&self, input: &Value, context: &ToolContext) -> Option<Preview> {
        WRITE.describe(&self.0, input, context).await
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput> {
        let input = correct::if_called_directly(self, input, &context);
        WRITE.apply(&self.0, input, context).await
    }
}

fn plan(_: &Workspace, input: &Input, open: Open<'_>) -> Result<Vec<Plan>> {
    let (path, content) = (input.non_empty_text("path")?, input.text("content")?);
    Ok(vec![written(open(NAME, path)?, content, encoding::named_in(input)?)?])
}

/// The plan that makes `content` all of a file's text.
pub(super) fn written(target: Target, content: &str, named: &'static Encoding) -> Result<Plan> {
    let Target { given, place, original } = &target;
    if given.ends_with('/') {
        return Err(format!("{place}/ names a directory. Add the file's name.").into());
    }
    let verb = if original.is_some() { "Replaced" } else { "Created" };
    let mut report = format!("{verb} {place} ({}).", count(content.lines().count(), "line"));

    // Read shows neither a mark nor line endings, so the model has not asked to change them.
    let format = original.as_ref().and_then(|old| old.format).unwrap_or(Format::new(named));
    let mut text = content.to_owned();
    let ending = original.as_ref().and_then(usual_ending).filter(|_| !content.contains('\r'));
    if let Some((ending, name)) = ending {
        text = content.replace('\n', ending);
        report += &format!(" Its lines still end in {name}.");
    }
    let unmarked = if format.is_default() { &text } else { text.trim_start_matches('\u{FEFF}') };
    let bytes = format.encode(unmarked.as_bytes()).map_err(|lacking| {
        format!("{} has no {lacking:?}. Leave `encoding` out to save UTF-8.", format.name())
    })?;
    let was_unknown = original.as_ref().is_some_and(Original::has_unknown_encoding);
    if was_unknown && content.contains('\u{FFFD}') {
        return Err(format!(
            "{place} is not UTF-8, and the \u{FFFD} in `content` would replace its real \
             characters. Read it with its `encoding` first, or use Edit."
        )
        .into());
    }
    if !format.is_default() {
        report += &format!(" It is saved as {}.", format.name());
    } else if was_unknown || original.as_ref().is_some_and(|old| old.format.is_none()) {
        report += " It was not UTF-8 text, and now is.";
    }
    Ok(Plan { replaces_all: true, ..Plan::saving(target, text.into_bytes(), bytes, report) })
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
