//! What the file tools say that a call will do.

use agentkit_core::{CallKind, Preview, ToolContext, Value};

use super::change::Plan;
use crate::{
    Workspace,
    util::{Result, text::title},
};

/// For a call that only looks at its `path`, which is the root if it has none.
pub(super) fn of_lookup(
    workspace: &Workspace,
    kind: CallKind,
    tool: &str,
    input: &Value,
) -> Preview {
    let [pattern, path] = ["pattern", "path"].map(|name| input[name].as_str().unwrap_or_default());
    let mut preview = Preview::new(kind, title(&format!("{tool} {pattern} {path}")));
    preview.paths.extend(workspace.locate(path.as_ref()).ok());
    preview
}

/// For a call that changes `paths`, each as the tool named beside it. It has no changes if the
/// call would fail, or if they would quote a secret or a file that a rule hides.
pub(super) async fn of_change(
    workspace: &Workspace,
    tool: &'static str,
    paths: Vec<(&'static str, String)>,
    call: &ToolContext,
    plan: impl FnOnce(&Workspace) -> Result<Vec<Plan>> + Send + 'static,
) -> Option<Preview> {
    let call = call.clone();
    let describe = move |workspace: &Workspace, _: &_| {
        let names: Vec<_> = paths.iter().map(|(_, path)| path.as_str()).collect();
        let mut preview =
            Preview::new(CallKind::Edit, title(&format!("{tool} {}", names.join(", "))));
        let places = paths.iter().flat_map(|(tool, path)| workspace.resolve_for(tool, path, &call));
        preview.paths = places.map(|place| workspace.root().join(place.0)).collect();
        let is_secret = |plan: &Plan| plan.original.iter().any(|old| old.is_secret(&plan.place));
        if preview.paths.len() == paths.len()
            && let Ok(plans) = plan(workspace)
            && !plans.iter().any(is_secret)
        {
            preview.changes = plans.into_iter().map(Plan::into_change).collect();
        }
        Ok(preview)
    };
    workspace.run(describe).await.ok()
}
