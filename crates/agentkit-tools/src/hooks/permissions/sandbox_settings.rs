//! Reads the `sandbox` section of a Claude Code settings file.

use std::path::PathBuf;

use agentkit_core::Value;

use super::rule::{Rule, Rules};
use crate::{Workspace, util::host::Host, workspace::json_file};

/// Adds the section's restrictions to `rules`, and what it opens to their `grants`.
pub(super) fn apply(
    section: &Value,
    workspace: &Workspace,
    rules: &mut Rules,
) -> Result<(), String> {
    let list = |group: &str, key: &str| match &section[group] {
        Value::Null => Ok(Vec::new()),
        Value::Object(group) => json_file::strings(group, key),
        _ => Err(format!("`sandbox.{group}` must be an object")),
    };
    let credentials = |key: &str, field: &str| {
        let texts = match &section["credentials"][key] {
            Value::Null => Some(Vec::new()),
            list => list.as_array().and_then(|list| {
                list.iter().map(|entry| entry[field].as_str().map(str::to_owned)).collect()
            }),
        };
        texts.ok_or(format!("`sandbox.credentials.{key}` must be a list of objects with `{field}`"))
    };
    let locate = |path: &str| workspace.locate(path.trim_end_matches("/**")).ok();

    for path in [list("filesystem", "denyRead")?, credentials("files", "path")?].concat() {
        // Denying `~/` closes what is around the root, which this sandbox does by itself.
        if !locate(&path).is_some_and(|denied| workspace.root().starts_with(denied)) {
            rules.deny.push(Rule::restricting(&format!("Read({})", pattern(&path)), workspace)?);
        }
    }
    for path in list("filesystem", "denyWrite")? {
        rules.deny.push(Rule::restricting(&format!("Edit({})", pattern(&path)), workspace)?);
    }
    if section["allowUnsandboxedCommands"] == false {
        rules.deny.push(Rule::restricting("Bash(unsandboxed:true)", workspace)?);
    }
    rules.sandbox.closed_hosts = list("network", "deniedDomains")?;
    rules.sandbox.hidden_variables = credentials("envVars", "name")?;
    rules.wants_sandbox = section["enabled"] == true;

    // What cannot be opened opens nothing, so it need not stop the rest.
    let mut opened = |group: &str, key: &str, is_usable: &dyn Fn(&str) -> bool| {
        let texts = list(group, key).unwrap_or_else(|cause| {
            rules.warnings.push(format!("{cause}, so it opens nothing"));
            Vec::new()
        });
        let (usable, others): (Vec<_>, Vec<_>) = texts.into_iter().partition(|t| is_usable(t));
        let skipped = |text| format!("{text:?} in `{key}` is skipped: there is no such place");
        rules.warnings.extend(others.iter().map(skipped));
        usable
    };
    let exists = |path: &str| locate(path).is_some_and(|path| path.exists());
    let outside = |paths: Vec<String>| -> Vec<PathBuf> {
        let paths = paths.iter().filter_map(|path| locate(path));
        paths.filter(|path| !path.starts_with(workspace.root())).collect()
    };
    let readable = outside(opened("filesystem", "allowRead", &exists));
    let writable = outside(opened("filesystem", "allowWrite", &exists));
    let hosts = opened("network", "allowedDomains", &|text| Host::parse(text).is_some());
    (rules.grants.readable, rules.grants.writable, rules.grants.hosts) =
        (readable, writable, hosts);
    Ok(())
}

/// The section's path as a rule writes it. Here one slash is the file system's root.
fn pattern(path: &str) -> String {
    match path.strip_prefix('/') {
        Some(rest) => format!("//{}", rest.trim_start_matches('/')),
        None if path.starts_with(['~', '.']) && path.contains('/') || path == "~" => path.into(),
        None => format!("./{path}"),
    }
}
