//! The ApplyPatch tool.

use std::{collections::BTreeSet, fs::Permissions, io};

use agentkit_core::{
    Preview, Tool, ToolContext, ToolDefinition, ToolError, ToolOutput, Value, async_trait, json,
};
use encoding_rs::UTF_8;

use super::{
    change::{self, Original, Plan},
    write::WRITE,
};
use crate::{
    Change, Workspace,
    input::{
        self, Input, Parameter, correct,
        patch::{self, Action, FilePatch, Hunk, TOOL_NAME},
        required,
    },
    util::{Result, text::head},
    workspace::{CancelFlag, RelativePath, lock::FileLock},
};

const PARAMETERS: &[Parameter] = &[required("input", "The whole patch")];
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
        let input = Input::new(input, PARAMETERS)?;
        let work = move |workspace: &Workspace, _: &CancelFlag| {
            let steps = plan(workspace, &patch::parse(input.text("input")?)?)?;
            Ok(steps.into_iter().map(|step| step.plan.into_change()).collect())
        };
        self.0.run(work).await
    }
}

#[async_trait]
impl Tool for ApplyPatch {
    fn definition(&self) -> ToolDefinition {
        input::definition(TOOL_NAME, DESCRIPTION, PARAMETERS)
    }

    fn correct_input(&self, input: &mut Value) {
        correct::parameter_names(input, PARAMETERS);
    }

    async fn describe_call(&self, input: &Value, context: &ToolContext) -> Option<Preview> {
        let text = input["input"].as_str()?.to_owned();
        let files = patch::parse(&text).unwrap_or_default();
        let paths = files.iter().flat_map(FilePatch::paths).map(|(tool, path)| (tool, path.into()));
        super::preview::of_change(&self.0, "Patch", paths.collect(), context, move |workspace| {
            Ok(plan(workspace, &patch::parse(&text)?)?.into_iter().map(|step| step.plan).collect())
        })
        .await
    }

    async fn call(&self, input: Value, context: ToolContext) -> Result<ToolOutput> {
        let input = correct::if_called_directly(self, input, &context);
        let input = Input::new(input, PARAMETERS)?;
        self.0.run(move |workspace, stop| apply(workspace, &input, &context, stop)).await
    }
}

/// The change to one file.
struct Step {
    plan: Plan,
    /// Those of the file that is moved here.
    permissions: Option<Permissions>,
}

fn apply(
    workspace: &Workspace,
    input: &Input,
    call: &ToolContext,
    stop: &CancelFlag,
) -> Result<ToolOutput> {
    let files = patch::parse(input.text("input")?)?;
    let mut places = Vec::new();
    for (tool, path) in files.iter().flat_map(FilePatch::paths) {
        places.push((tool, path, workspace.resolve_for(tool, path, call)?));
    }
    let _locks = FileLock::wait_for_all(places.iter().map(|(.., at)| workspace.root().join(&at.0)));
    // This comes before any hunk is tried, since whether one fits tells of a secret's text.
    for (tool, path, place) in &places {
        let exists = workspace.dir().exists(&place.0);
        let original = exists.then(|| Original::load(workspace, place, UTF_8)).transpose()?;
        change::check_protection(workspace, tool, path, place, original.as_ref(), call)?;
        let is_kept = files
            .iter()
            .any(|file| file.path == *path && matches!(file.action, Action::Update { .. }));
        if !is_kept && workspace.has_unseen_change(place, call) {
            return Err(format!("{place} has changed since you saw it. Read it again.").into());
        }
    }
    let steps = plan(workspace, &files)?;
    let is_current = |step: &&Step| !workspace.has_unseen_change(&step.plan.place, call);
    let seen: Vec<_> = steps.iter().filter(is_current).collect();

    stop.check()?;
    let mut done = Vec::new();
    for step in &steps {
        done.push((step, step.plan.missing_folders(workspace)));
        if let Err(cause) = step.carry_out(workspace) {
            let failed =
                done.iter().rev().filter(|(step, new)| step.revert(workspace, *new).is_err());
            let failed: Vec<_> = failed.map(|(step, _)| step.plan.place.to_string()).collect();
            let outcome = match failed.is_empty() {
                true => "No file has changed.".to_owned(),
                false => format!("These could not be put back: {}", failed.join(", ")),
            };
            return Err(format!("{} was not written: {cause}. {outcome}", step.plan.place).into());
        }
    }
    seen.iter().for_each(|step| workspace.mark_seen(&step.plan.place, call));
    for observer in workspace.observers.current() {
        done.iter().for_each(|(step, new_folders)| observer.saved(&step.plan, *new_folders, call));
    }
    let report: Vec<_> = steps.iter().map(|step| step.plan.report.as_str()).collect();
    Ok(head(&report.join("\n"), workspace.budget()).into())
}

impl Step {
    fn carry_out(&self, workspace: &Workspace) -> io::Result<()> {
        if self.plan.removes {
            return workspace.dir().remove_file(&self.plan.place.0);
        }
        change::save(workspace, &self.plan, &CancelFlag::default())?;
        let Some(permissions) = self.permissions.clone() else { return Ok(()) };
        workspace.open_unchecked(&self.plan.place.0)?.set_permissions(permissions)
    }

    /// Puts the file back as it was, whether or not this step got as far as changing it.
    fn revert(&self, workspace: &Workspace, new_folders: usize) -> io::Result<()> {
        let (dir, place) = (workspace.dir(), &self.plan.place);
        match &self.plan.original {
            Some(old) if dir.read(&place.0).is_ok_and(|now| now == old.bytes) => {}
            Some(old) => {
                change::put_back(workspace, place, old.bytes.clone(), Some(old.permissions()))?
            }
            None if dir.is_file(&place.0) => dir.remove_file(&place.0)?,
            None => {}
        }
        // This fails for a folder that was never made, or that someone else has filled.
        place.0.ancestors().skip(1).take(new_folders).for_each(|new| drop(dir.remove_dir(new)));
        Ok(())
    }
}

fn plan(workspace: &Workspace, files: &[FilePatch<'_>]) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for FilePatch { path, action } in files {
        let place = workspace.resolve(path)?;
        let mut add = |plan, permissions| steps.push(Step { plan, permissions });
        match action {
            Action::Add(content) => add(written(workspace, place, path, content)?, None),
            Action::Delete => add(removed(workspace, place, path)?, None),
            Action::Update { move_to: None, hunks } => add(updated(workspace, place, hunks)?, None),
            Action::Update { move_to: Some(target), hunks } => {
                let target = workspace.resolve(target)?;
                if workspace.dir().exists(&target.0) {
                    return Err(
                        format!("{target} exists, so {place} cannot be moved there.").into()
                    );
                }
                let Plan { original, text, bytes, .. } = updated(workspace, place.clone(), hunks)?;
                let report = format!("Created {target} from {place}.");
                let moved =
                    Plan { place: target, original: None, text, bytes, removes: false, report };
                add(moved, original.map(|old| old.permissions()));
                add(removed(workspace, place, path)?, None);
            }
        }
    }
    let mut named = BTreeSet::new();
    match steps.iter().map(|step| &step.plan.place).find(|place| !named.insert(&place.0)) {
        Some(place) => Err(format!("The patch names {place} twice. Join its parts.").into()),
        None => Ok(steps),
    }
}

fn written(workspace: &Workspace, place: RelativePath, path: &str, content: &str) -> Result<Plan> {
    let input = Input::new(json!({"path": path, "content": content}), WRITE.parameters)?;
    (WRITE.plan)(workspace, place, &input)
}

fn removed(workspace: &Workspace, place: RelativePath, path: &str) -> Result<Plan> {
    if workspace.root().join(path).is_symlink() {
        return Err(format!("{path} is a link to {place}. Use a shell command for a link.").into());
    }
    let (original, report) =
        (Original::load(workspace, &place, UTF_8)?, format!("Removed {place}."));
    let (text, bytes) = Default::default();
    Ok(Plan { place, original: Some(original), text, bytes, removes: true, report })
}

fn updated(workspace: &Workspace, place: RelativePath, hunks: &[Hunk<'_>]) -> Result<Plan> {
    let original = Original::load(workspace, &place, UTF_8)?;
    let (mut text, mut bytes) = (original.text.clone(), original.bytes.clone());
    if !hunks.is_empty() {
        let format = original.format.filter(|format| format.encode(&text).as_ref() == Ok(&bytes));
        let (Some(format), Ok(old)) = (format, str::from_utf8(&original.text)) else {
            return Err(format!("{place} is not UTF-8 text. Use Edit, with its `encoding`.").into());
        };
        text = with_hunks(old, hunks).map_err(|missing| {
            format!(
                "No file has changed. These lines are not in {place}, after the hunks before them. \
                 Read it again.\n{}",
                head(&missing, 1000)
            )
        })?.into_bytes();
        bytes =
            format.encode(&text).map_err(|lacking| format!("{place} cannot hold {lacking:?}."))?;
    }
    let report = format!("Updated {place}.");
    Ok(Plan { place, original: Some(original), text, bytes, removes: false, report })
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
