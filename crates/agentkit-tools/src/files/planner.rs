//! What Write, Edit and ApplyPatch share: the way from a call to its preview, or to changed files.

use agentkit_core::{CallKind, Change, Preview, ToolContext, ToolError, ToolOutput, Value};

use super::plan::{Plan, Target};
use crate::{
    Workspace,
    input::{Input, Parameter},
    util::{
        Result,
        text::{head, title},
    },
    workspace::{cancel::CancelFlag, encoding, lock::FileLock},
};

/// Gives the file at a path, which is judged as if the tool named beside it were called.
pub(super) type Open<'a> = &'a dyn Fn(&str, &str) -> Result<Target>;

/// A tool that changes files.
pub(super) struct Planner {
    /// The first word of a call's title.
    pub(super) verb: &'static str,
    pub(super) parameters: &'static [Parameter],
    /// The paths that a call names, each with the tool whose rules hold for it.
    pub(super) paths: fn(&Value) -> Vec<(&'static str, &str)>,
    pub(super) plan: fn(&Workspace, &Input, Open<'_>) -> Result<Vec<Plan>>,
}

impl Planner {
    pub(super) async fn preview(self, workspace: &Workspace, input: Value) -> Result<Vec<Change>> {
        let work = move |workspace: &Workspace, _: &_| {
            // A caller may show this error to the model, and no approval opens a key by itself.
            let admit = |_: &str, target: &Target| {
                !target.is_private_key() || workspace.is_unprotected(&target.place.0)
            };
            let plans = self.plans(workspace, input, &ToolContext::default(), admit)?;
            Ok(plans.into_iter().map(Plan::into_change).collect())
        };
        workspace.run(work).await
    }

    /// It has no changes if the call would fail, or if they would quote a secret or a file that a
    /// rule hides.
    pub(super) async fn describe(
        self,
        workspace: &Workspace,
        input: &Value,
        call: &ToolContext,
    ) -> Option<Preview> {
        let (input, call) = (input.clone(), call.clone());
        let work = move |workspace: &Workspace, _: &_| {
            let paths = (self.paths)(&input);
            let names: Vec<_> = paths.iter().map(|(_, path)| *path).collect();
            let title = title(&format!("{} {}", self.verb, names.join(", ")));
            let mut preview = Preview::new(CallKind::Edit, title);
            let places =
                paths.iter().flat_map(|(tool, path)| workspace.resolve_for(tool, path, &call));
            preview.paths = places.map(|place| workspace.root().join(place.0)).collect();
            let plans = self.plans(workspace, input, &call, |_, target| !target.is_secret());
            preview.changes = plans.into_iter().flatten().map(Plan::into_change).collect();
            Ok(preview)
        };
        workspace.run(work).await.ok()
    }

    pub(super) async fn apply(
        self,
        workspace: &Workspace,
        input: Value,
        call: ToolContext,
    ) -> Result<ToolOutput> {
        let work = move |workspace: &Workspace, stop: &CancelFlag| {
            let paths = (self.paths)(&input).into_iter();
            let _locks = FileLock::wait_for(paths.flat_map(|(_, path)| workspace.locate(path)));
            let plans = self.plans(workspace, input, &call, |tool, target| {
                !target.is_protected(workspace) || workspace.unlocks(tool, &target.place.0, &call)
            })?;
            commit(workspace, &plans, &call, stop)?;
            let report: Vec<_> = plans.iter().map(|plan| plan.report.as_str()).collect();
            Ok(head(&report.join("\n"), workspace.budget()).into())
        };
        workspace.run(work).await
    }

    /// A file that `admit` refuses is refused before its text is searched, since whether a guess
    /// is found there would tell of a secret.
    fn plans(
        &self,
        workspace: &Workspace,
        input: Value,
        call: &ToolContext,
        admit: impl Fn(&str, &Target) -> bool,
    ) -> Result<Vec<Plan>> {
        let input = Input::new(input, self.parameters)?;
        let named = encoding::named_in(&input)?;
        (self.plan)(workspace, &input, &|tool, path| {
            let place = workspace.resolve_for(tool, path, call)?;
            let target = Target::load(workspace, path, place, named)?;
            if admit(tool, &target) { Ok(target) } else { Err(protected(&target)) }
        })
    }
}

fn protected(Target { place, .. }: &Target) -> ToolError {
    format!(
        "{place} is protected, since it holds secrets or can run code. Ask the user to change it."
    )
    .into()
}

/// Carries out all of the plans, or none.
fn commit(
    workspace: &Workspace,
    plans: &[Plan],
    call: &ToolContext,
    stop: &CancelFlag,
) -> Result<()> {
    let (unseen, seen): (Vec<_>, Vec<_>) =
        plans.iter().partition(|plan| workspace.has_unseen_change(&plan.target.place, call));
    if let Some(Plan { target, .. }) = unseen.iter().find(|plan| plan.replaces_all) {
        return Err(format!("{} has changed since you saw it. Read it again.", target.place).into());
    }
    let mut done = Vec::new();
    for plan in plans {
        let new_folders = plan.carry_out(workspace, stop).map_err(|cause| {
            format!("{} was not written: {cause}. {}", plan.target.place, revert(workspace, &done))
        })?;
        done.push((plan, new_folders));
    }
    seen.iter().for_each(|plan| workspace.mark_seen(&plan.target.place, call));
    for observer in workspace.observers.current().iter() {
        done.iter().for_each(|(plan, new_folders)| observer.saved(plan, *new_folders, call));
    }
    Ok(())
}

/// Takes back what was done, and says how that went.
fn revert(workspace: &Workspace, done: &[(&Plan, usize)]) -> String {
    let failed = done.iter().rev().filter(|(plan, new)| plan.revert(workspace, *new).is_err());
    let failed: Vec<_> = failed.map(|(plan, _)| plan.target.place.to_string()).collect();
    match failed.is_empty() {
        true => "No file has changed.".into(),
        false => format!("These could not be put back: {}", failed.join(", ")),
    }
}
