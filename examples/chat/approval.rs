//! Asks the user before a tool changes anything.

use std::{
    collections::HashSet,
    io::{self, IsTerminal},
    sync::Arc,
    time::Duration,
};

use agentkit::{
    ApprovalRequest, Decision, ToolError,
    tools::{Change, Edit, Workspace, Write},
};
use similar::{ChangeTag, TextDiff};
use tokio::sync::Mutex;

use crate::{
    keyboard::Keyboard,
    setup::TASK,
    terminal::{Style, notice},
};

pub(crate) struct Approver {
    workspace: Workspace,
    /// The tools for which the user has said "always".
    trusted: Mutex<HashSet<String>>,
    keyboard: Arc<Keyboard>,
}

impl Approver {
    pub(crate) fn new(workspace: Workspace, keyboard: Arc<Keyboard>) -> Self {
        Self { workspace, trusted: Mutex::default(), keyboard }
    }

    pub(crate) async fn decide(self: Arc<Self>, request: ApprovalRequest) -> Decision {
        let name = &request.tool_use.name;
        // A task changes nothing by itself, and each of its own calls comes here.
        if request.read_only || name == TASK {
            return Decision::Allow;
        }
        if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
            return Decision::Deny(format!(
                "{name} needs approval, and there is no terminal to ask in. The user can run chat \
                 with --yes to allow it."
            ));
        }
        // A sub-agent runs ahead of its events, which must be shown before the question.
        tokio::task::yield_now().await;
        if let Err(fault) = self.preview(&request).await {
            return Decision::Deny(fault.to_string());
        }
        let mut trusted = self.trusted.lock().await;
        while !trusted.contains(name) {
            let answer = self.keyboard.ask(&format!("Allow {name}? [y]es, [n]o, [a]lways: ")).await;
            let (word, reason) =
                answer.trim().split_once([' ', ',']).unwrap_or((answer.trim(), ""));
            match (word.to_lowercase().as_str(), reason.trim()) {
                ("y" | "yes", "") => break,
                ("a" | "always", "") => drop(trusted.insert(name.clone())),
                ("n" | "no", "") => return Decision::Deny("the user said no.".into()),
                ("n" | "no", reason) => return Decision::Deny(format!("the user said: {reason}")),
                _ => notice(
                    Style::Dim,
                    "Type y, n or a. Words after n go to the model. Ctrl-C stops the turn.",
                ),
            }
        }
        Decision::Allow
    }

    /// Shows all that the call would do, or says why it would fail.
    async fn preview(&self, request: &ApprovalRequest) -> Result<(), ToolError> {
        let input = request.input.clone();
        match (request.tool_use.name.as_str(), input["command"].as_str()) {
            ("Write", _) => show_diff(&Write::new(&self.workspace).preview(input).await?),
            ("Edit", _) => show_diff(&Edit::new(&self.workspace).preview(input).await?),
            ("Bash", Some(command)) => {
                notice(Style::Bold, &format!("  $ {}", command.replace('\n', "\n    ")))
            }
            _ => notice(Style::Bold, &format!("  {input}")),
        }
        Ok(())
    }
}

fn show_diff(change: &Change) {
    let new = if change.before.is_none() { " (new file)" } else { "" };
    notice(Style::Bold, &format!("  {}{new}", change.path.display()));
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
