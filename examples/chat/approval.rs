//! Asks the user about each call that the permission rules leave open.

use std::{collections::HashSet, sync::Arc, time::Duration};

use agentkit::{
    ApprovalRequest, Decision, Hook, ToolError,
    tools::{ApplyPatch, Bash, Change, Edit, Permissions, Workspace, Write},
};
use similar::{ChangeTag, TextDiff};
use tokio::sync::Mutex;

use crate::{
    keyboard::Keyboard,
    terminal::{Style, can_ask, notice},
};

pub(crate) struct Approver {
    workspace: Workspace,
    permissions: Permissions,
    /// The tools for which the user has said "always".
    trusted: Mutex<HashSet<String>>,
    keyboard: Arc<Keyboard>,
}

impl Approver {
    pub(crate) fn new(
        workspace: Workspace,
        permissions: Permissions,
        keyboard: Arc<Keyboard>,
    ) -> Self {
        Self { workspace, permissions, trusted: Mutex::default(), keyboard }
    }

    pub(crate) async fn decide(self: Arc<Self>, request: ApprovalRequest) -> Decision {
        let name = &request.tool_use.name;
        let is_required = self.rules_require_question(&request).await;
        if !can_ask() {
            let cure = match is_required {
                true if Bash::requested_access(&request.tool_use).is_some() => {
                    "The user can run chat with --allow-host, --add-dir or --no-sandbox."
                }
                true => {
                    "A permission rule asks about it, or it cannot be checked against the rules."
                }
                false => "The user can run chat with --yes or --allow to allow it.",
            };
            let command = request.input["command"].as_str().filter(|_| name == "Bash");
            let parts = command.map(|command| self.permissions.unallowed_parts(command));
            let subject = match parts.as_deref() {
                None | Some([]) => name.clone(),
                Some(parts) => format!("`{}`", parts.join("`, `")),
            };
            return Decision::Deny(format!(
                "{subject} needs approval, and there is no terminal to ask in. {cure}"
            ));
        }
        if let Err(fault) = self.preview(&request).await {
            return Decision::Deny(fault.to_string());
        }
        if !is_required && self.trusted.lock().await.contains(name) {
            return Decision::Allow;
        }
        self.ask(&request, !is_required).await
    }

    /// Whether the call would be asked about even with `--yes`. "Always" cannot answer for it.
    async fn rules_require_question(&self, request: &ApprovalRequest) -> bool {
        let with_yes = self.permissions.clone().allow_unmatched(true);
        !matches!(with_yes.before_tool(request).await, Ok(Decision::Allow))
    }

    async fn ask(&self, request: &ApprovalRequest, offers_always: bool) -> Decision {
        let name = &request.tool_use.name;
        let rule = self.permissions.rule_for(name, &request.input).filter(|_| name == "Bash");
        let always = if offers_always { ", [a]lways" } else { "" };
        let for_command = if rule.is_some() { ", always for this [c]ommand" } else { "" };
        let question = format!("Allow {name}? [y]es, [n]o{always}{for_command}: ");
        loop {
            let answer = self.keyboard.ask(&question).await;
            let (word, reason) =
                answer.trim().split_once([' ', ',']).unwrap_or((answer.trim(), ""));
            match (word.to_lowercase().as_str(), reason.trim(), &rule) {
                ("y" | "yes", "", _) => {}
                ("a" | "always", "", _) if offers_always => {
                    self.trusted.lock().await.insert(name.clone());
                }
                ("c" | "command", "", Some(rule)) => match self.permissions.allow(rule) {
                    Ok(()) => notice(Style::Dim, &format!("Allowed until chat exits: {rule}")),
                    Err(error) => notice(Style::Red, &format!("Allowed only this once: {error}")),
                },
                ("n" | "no", "", _) => return Decision::Deny("the user said no.".into()),
                ("n" | "no", reason, _) => {
                    return Decision::Deny(format!("the user said: {reason}"));
                }
                _ => {
                    let keys = match (offers_always, &rule) {
                        (true, Some(_)) => "y, n, a or c",
                        (true, None) => "y, n or a",
                        (false, Some(_)) => "y, n or c",
                        (false, None) => "y or n",
                    };
                    let rest = "Words after n go to the model. Ctrl-C stops the turn.";
                    notice(Style::Dim, &format!("Type {keys}. {rest}"));
                    continue;
                }
            }
            return Bash::grant(&request.tool_use);
        }
    }

    /// Shows all that the call would do, or says why it would fail.
    async fn preview(&self, request: &ApprovalRequest) -> Result<(), ToolError> {
        let input = request.input.clone();
        match (request.tool_use.name.as_str(), input["command"].as_str()) {
            ("Write", _) => show_diff(&Write::new(&self.workspace).preview(input).await?),
            ("Edit", _) => show_diff(&Edit::new(&self.workspace).preview(input).await?),
            ("apply_patch", _) => {
                ApplyPatch::new(&self.workspace).preview(input).await?.iter().for_each(show_diff);
            }
            ("Bash", Some(command)) => {
                notice(Style::Bold, &format!("  $ {}", command.replace('\n', "\n    ")));
                if let Some(folder) = input["workdir"].as_str().filter(|name| !name.is_empty()) {
                    notice(Style::Bold, &format!("  in {folder}"));
                }
                if let Some(access) = Bash::requested_access(&request.tool_use) {
                    notice(Style::Red, &format!("  {access}"));
                }
            }
            _ => notice(Style::Bold, &format!("  {input}")),
        }
        Ok(())
    }
}

fn show_diff(change: &Change) {
    let note = match change.before {
        None => " (new file)",
        Some(_) if change.removes => " (removed)",
        Some(_) => "",
    };
    notice(Style::Bold, &format!("  {}{note}", change.path.display()));
    let before = change.before.as_deref().unwrap_or_default();
    let diff =
        TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(before, &change.after);
    for hunk in diff.unified_diff().context_radius(2).iter_hunks() {
        notice(Style::Dim, &format!("  {}", hunk.header()));
        for line in hunk.iter_changes() {
            let style = match line.tag() {
                ChangeTag::Delete => Style::Red,
                ChangeTag::Insert => Style::Green,
                ChangeTag::Equal => Style::Dim,
            };
            notice(
                style,
                &format!("  {} {}", line.tag(), line.value().trim_end_matches(['\r', '\n'])),
            );
        }
    }
}
