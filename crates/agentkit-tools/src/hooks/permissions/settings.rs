//! Reads the rules of a Claude Code settings file, and names what in it is not applied.

use std::path::Path;

use agentkit_core::{Result, Value};
use serde_json::Map;

use super::rule::{Rule, Rules};
use crate::{Workspace, workspace::json_file};

const LISTS: [&str; 3] = ["deny", "ask", "allow"];

/// The file's rules. Their warnings name the file.
pub(super) fn read(path: &Path, workspace: &Workspace) -> Result<Rules> {
    let mut rules = rules(&json_file::read_settings(path)?, workspace)
        .map_err(|cause| json_file::fault(path, cause))?;
    for warning in &mut rules.warnings {
        *warning = format!("in `{}`, {warning}", path.display());
        tracing::warn!("{warning}");
    }
    Ok(rules)
}

fn rules(settings: &Map<String, Value>, workspace: &Workspace) -> Result<Rules, String> {
    // A deny list that is ignored for a slip would leave the user unprotected and unaware.
    let is_like = |key: &str, name: &str| key.trim().eq_ignore_ascii_case(name);
    if let Some(key) = settings.keys().find(|key| {
        LISTS.iter().any(|list| is_like(key, list))
            || *key != "permissions" && is_like(key, "permissions")
    }) {
        return Err(format!("it has `{key}` at its top; rules belong inside `permissions`"));
    }
    let lists = match settings.get("permissions") {
        None | Some(Value::Null) => &Map::new(),
        Some(Value::Object(lists)) => lists,
        Some(_) => return Err("`permissions` must be an object".into()),
    };
    let texts = |name: &str| match lists.keys().find(|key| *key != name && is_like(key, name)) {
        Some(key) => Err(format!("`{key}` must be written `{name}`")),
        None => json_file::strings(lists, name),
    };
    let restrictions = |name| Rules::restrictions(&texts(name)?, workspace);
    let (deny, ask) = (restrictions("deny")?, restrictions("ask")?);
    let mut rules = Rules { deny, ask, warnings: unapplied(settings, lists), ..Rules::default() };
    // The section's restrictions hold even without `enabled`, since here the sandbox is on.
    if let Some(section) = settings.get("sandbox") {
        super::sandbox_settings::apply(section, workspace, &mut rules)?;
    }

    // An allow rule that cannot be read allows nothing, so it need not stop the others.
    let allowed = texts("allow").unwrap_or_else(|cause| {
        rules.warnings.push(format!("{cause}, so it allows nothing"));
        Vec::new()
    });
    for text in allowed {
        match Rule::allowing(&text, workspace) {
            Ok(rule) => rules.allow.push(rule),
            Err(cause) => rules.warnings.push(format!("an allow rule is skipped: {cause}")),
        }
    }
    Ok(rules)
}

/// A warning for each other setting with which Claude Code would forbid something.
fn unapplied(settings: &Map<String, Value>, permissions: &Map<String, Value>) -> Vec<String> {
    let mut warnings = Vec::new();
    let hooks = settings.get("hooks").and_then(Value::as_object).into_iter().flatten();
    let events = hooks.filter(|(_, hooks)| hooks.as_array().is_none_or(|hooks| !hooks.is_empty()));
    let events: Vec<_> = events.map(|(event, _)| event.as_str()).collect();
    if !events.is_empty() {
        let events = events.join(", ");
        warnings.push(format!("the hooks ({events}) are not applied, so they block nothing"));
    }
    for (key, restricting) in [
        ("defaultMode", "plan"),
        ("defaultMode", "dontAsk"),
        ("disableBypassPermissionsMode", "disable"),
    ] {
        if permissions.get(key).is_some_and(|value| value == restricting) {
            warnings.push(format!("`{key}: {restricting}` is not applied"));
        }
    }
    for key in ["allowedMcpServers", "deniedMcpServers"] {
        warnings.extend(settings.get(key).map(|_| format!("`{key}` is not applied")));
    }
    warnings
}
