//! The ApplyPatch tool.

use std::collections::BTreeSet;

use agentkit_core::{
    Preview, Tool, ToolContext, ToolDefinition, ToolError, ToolOutput, Value, async_trait,
};
use encoding_rs::UTF_8;

use super::{
    plan::{Content, Plan, Target},
    planner::{Open, Planner},
    write::written,
};
use crate::{
    Change, Workspace,
    input::{
        self, Input, correct,
        patch::{self, Action, FilePatch, Hunk, TOOL_NAME},
        required,
    },
    util::{Result, text::head},
};

const PATCH: Planner = Planner {
    verb: "Patch",
    parameters: &[required("input", "The whole patch")],
    paths: |input| patch::paths(input["input"].as_str().unwrap_or_default()),
    plan,
};
const DESCRIPTION: &str = "Add, change, move and delete files with one patch:
*** Begin Patch
*** Add File: new.txt
+line
*** Update File: old.py
*** Move to: optional.py
@@ def a_line_above():
 kept
-removed
+added
*** Delete File: gone.txt
*** End Patch";

/// `apply_patch {input}`: adds, changes, moves and deletes files by a patch in the format that
/// OpenAI's models are trained on.
///
/// The rules, protection and checkpoints of Write and Edit hold for each file. After an error no
/// file has changed, but a crash can fall between two files.
#[derive(Clone, Debug)]
pub struct ApplyPatch(Workspace);

impl ApplyPatch {
    /// Patches files in `workspace`.
    pub fn new(workspace: &Workspace) -> Self {
        Self(workspace.clone())
    }

    /// What a call with `input` would change. A move is a new file and a removed one.
    ///
    /// # Errors
    /// The error that the call would give for this input and the files as they are now.
    pub async fn preview(&self, mut input: Value) -> Result<Vec<Change>, ToolError> {
        self.correct_input(&mut input);
        PATCH.preview(&self.0, input).await
    }
}

#[async_trait]
impl Tool for ApplyPatch {
    fn definition(&self) -> ToolDefinition {
        input::definition(TOOL_NAME, DESCRIPTION, PATCH.parameters)
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, PATCH.parameters);
    }

    async fn describe_call(&self, input: &Value, context: &ToolContext) -> Option<Preview> {
        PATCH.describe(&self.0, input, context).await
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput> {
        let input = correct::if_called_directly(self, input, &context);
        PATCH.apply(&self.0, input, context).await
    }
}

fn plan(workspace: &Workspace, input: &Input, open: Open<'_>) -> Result<Vec<Plan>> {
    let mut plans = Vec::new();
    for FilePatch { path, action } in patch::parse(input.text("input")?)? {
        match action {
            Action::Add(content) => plans.push(written(open("Write", path)?, &content, UTF_8)?),
            Action::Delete => {
                plans.push(Plan { replaces_all: true, ..removed(workspace, open("Edit", path)?)? });
            }
            Action::Update { move_to: None, hunks } => {
                let target = open("Edit", path)?;
                let content = Some(updated(workspace, &target, &hunks)?);
                let report = format!("Updated {}.", target.place);
                plans.push(Plan { target, content, replaces_all: false, report });
            }
            Action::Update { move_to: Some(new_path), hunks } => {
                let (source, target) = (open("Edit", path)?, open("Write", new_path)?);
                let (from, to) = (&source.place, &target.place);
                if target.original.is_some() {
                    return Err(format!("{to} exists, so {from} cannot be moved there.").into());
                }
                let content = Some(updated(workspace, &source, &hunks)?);
                let report = format!("Created {to} from {from}.");
                plans.push(Plan { target, content, replaces_all: false, report });
                plans.push(removed(workspace, source)?);
            }
        }
    }
    let mut named = BTreeSet::new();
    match plans.iter().map(|plan| &plan.target.place).find(|place| !named.insert(&place.0)) {
        Some(place) => Err(format!("The patch names {place} twice. Join its parts.").into()),
        None => Ok(plans),
    }
}

fn removed(workspace: &Workspace, target: Target) -> Result<Plan> {
    let Target { given, place, .. } = &target;
    if workspace.root().join(given).is_symlink() {
        return Err(format!("{given} is a link to {place}. Use a shell command for a link.").into());
    }
    target.existing(workspace)?;
    let report = format!("Removed {place}.");
    Ok(Plan { target, content: None, replaces_all: false, report })
}

fn updated(workspace: &Workspace, target: &Target, hunks: &[Hunk<'_>]) -> Result<Content> {
    let (place, original) = (&target.place, target.existing(workspace)?);
    let (mut text, mut bytes) = (original.text.clone(), original.bytes.clone());
    if !hunks.is_empty() {
        let format = original.format.filter(|format| format.encode(&text).as_ref() == Ok(&bytes));
        let (Some(format), Ok(old)) = (format, str::from_utf8(&original.text)) else {
            return Err(format!("{place} is not UTF-8 text. Use Edit, with its `encoding`.").into());
        };
        let not_found = |missing: String| {
            format!(
                "No file has changed. These lines are not in {place}, after the hunks before them. \
                 Read it again.\n{}",
                head(&missing, 1000)
            )
        };
        text = with_hunks(old, hunks).map_err(not_found)?.into_bytes();
        bytes =
            format.encode(&text).map_err(|lacking| format!("{place} cannot hold {lacking:?}."))?;
    }
    Ok(Content { text, bytes, permissions: Some(original.permissions.clone()) })
}

/// The changed text, or the lines that were not found. Lines that stay keep their bytes.
fn with_hunks(old: &str, hunks: &[Hunk<'_>]) -> Result<String, String> {
    let ending =
        if old.matches("\r\n").count() * 2 > old.matches('\n').count() { "\r\n" } else { "\n" };
    let lacks_last_ending = !old.is_empty() && !old.ends_with('\n');
    let ended = [old, if lacks_last_ending { ending } else { "" }].concat();
    let lines: Vec<_> = ended.split_inclusive('\n').collect();
    let (mut new, mut rest) = (String::new(), &lines[..]);
    for hunk in hunks {
        let (passed, from_hunk) = rest.split_at(position(rest, hunk)?);
        new.extend(passed.iter().copied());
        let mut following = from_hunk.iter();
        for (mark, line) in &hunk.lines {
            match mark {
                '+' => new.extend([line, ending]),
                '-' => _ = following.next(),
                _ => new.extend(following.next().copied()),
            }
        }
        rest = following.as_slice();
    }
    new.extend(rest.iter().copied());
    Ok(new.strip_suffix(ending).filter(|_| lacks_last_ending).unwrap_or(&new).to_owned())
}

/// Where the hunk starts in `lines`. One with only new lines goes after its anchor, or at the end.
fn position(lines: &[&str], hunk: &Hunk<'_>) -> Result<usize, String> {
    let wanted: Vec<_> =
        hunk.lines.iter().filter(|(mark, _)| *mark != '+').map(|(_, l)| *l).collect();
    let mut start = 0;
    for anchor in &hunk.anchors {
        start = 1 + find(lines, start, &[anchor]).ok_or(*anchor)?;
    }
    if wanted.is_empty() {
        return Ok(if hunk.anchors.is_empty() || hunk.ends_file { lines.len() } else { start });
    }
    // A hunk may repeat its anchor as its first line.
    let repeats = hunk.anchors.last().zip(wanted.first()).is_some_and(|(a, b)| *a == b.trim());
    start -= usize::from(repeats);
    if hunk.ends_file {
        start = start.max(lines.len().saturating_sub(wanted.len()));
    }
    find(lines, start, &wanted).ok_or_else(|| wanted.join("\n"))
}

/// The first place from `start` that has `wanted`: exactly, or else but for the spaces around lines.
fn find(lines: &[&str], start: usize, wanted: &[&str]) -> Option<usize> {
    let forms: [fn(&str) -> &str; 3] =
        [|line| line.trim_end_matches(['\r', '\n']), str::trim_end, str::trim];
    let found = forms.iter().find_map(|form| {
        let fits = |part: &[&str]| part.iter().zip(wanted).all(|(a, b)| form(a) == form(b));
        lines.get(start..)?.windows(wanted.len()).position(fits)
    });
    Some(start + found?)
}
