//! Asks the user about each call that the permission rules leave open.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use agentkit::{
    Change, Decision, Hook,
    tools::{Permissions, Question},
};
use similar::{ChangeTag, TextDiff};
use tokio::sync::Mutex;

use crate::{
    keyboard::Keyboard,
    terminal::{Style, can_ask, notice},
};

#[derive(Default)]
pub(crate) struct Approver {
    pub(crate) keyboard: Keyboard,
    /// The rules that "always" has added. A question holds the lock, so that those of tasks that run
    /// side by side come one at a time.
    always: Mutex<BTreeSet<String>>,
}

impl Approver {
    pub(crate) async fn decide(
        self: Arc<Self>,
        question: Question,
        rules: Permissions,
    ) -> Decision {
        if !can_ask() {
            return refusal_without_terminal(&question);
        }
        let mut always = self.always.lock().await;
        // An answer to an earlier question may cover this one.
        if matches!(rules.before_tool(&question.call).await, Ok(Decision::Allow)) {
            return Decision::Allow;
        }
        show(&question);
        let rule = match self.ask(&question).await {
            Ok(rule) => rule,
            Err(reason) => return Decision::Deny(reason),
        };
        match rule.map(|rule| rules.allow(rule).map(|()| rule)) {
            Some(Ok(rule)) => {
                always.insert(rule.into());
                notice(
                    Style::Dim,
                    &format!("Allowed until chat exits: {rule}. /remember keeps it."),
                );
            }
            Some(Err(error)) => notice(Style::Red, &format!("Allowed only this once: {error}")),
            None => {}
        }
        question.approve()
    }

    pub(crate) fn is_asking(&self) -> bool {
        self.always.try_lock().is_err()
    }

    pub(crate) async fn rules_for_always(&self) -> BTreeSet<String> {
        self.always.lock().await.clone()
    }

    /// The rule that the user wants to add with their yes, or what the model is told of their no.
    async fn ask<'a>(&self, question: &'a Question) -> Result<Option<&'a str>, String> {
        let (name, offers_always) = (question.call.tool_use.name.as_str(), !question.is_required);
        let rule = question.rule.as_deref().filter(|_| name == "Bash");
        let always = if offers_always { ", [a]lways" } else { "" };
        let for_command = if rule.is_some() { ", always for this [c]ommand" } else { "" };
        let question = format!("Allow {name}? [y]es, [n]o{always}{for_command}: ");
        loop {
            let answer = self.keyboard.ask(&question).await;
            let (word, reason) =
                answer.trim().split_once([' ', ',']).unwrap_or((answer.trim(), ""));
            match (word.to_lowercase().as_str(), reason.trim()) {
                ("y" | "yes", "") => return Ok(None),
                ("a" | "always", "") if offers_always => return Ok(Some(name)),
                ("c" | "command", "") if rule.is_some() => return Ok(rule),
                ("n" | "no", "") => return Err("the user said no.".into()),
                ("n" | "no", reason) => return Err(format!("the user said: {reason}")),
                _ => {
                    let keys = match (offers_always, &rule) {
                        (true, Some(_)) => "y, n, a or c",
                        (true, None) => "y, n or a",
                        (false, Some(_)) => "y, n or c",
                        (false, None) => "y or n",
                    };
                    let rest = "Words after n go to the model. Ctrl-C stops the turn.";
                    notice(Style::Dim, &format!("Type {keys}. {rest}"));
                }
            }
        }
    }
}

fn refusal_without_terminal(question: &Question) -> Decision {
    let cure = match question.is_required {
        true if question.access.is_some() => {
            "The user can run chat with --allow-host, --add-dir or --no-sandbox."
        }
        true => "A permission rule asks about it, or it cannot be checked against the rules.",
        false => "The user can run chat with --yes or --allow to allow it.",
    };
    let subject = match question.unallowed_parts.as_slice() {
        [] => question.call.tool_use.name.clone(),
        parts => format!("`{}`", parts.join("`, `")),
    };
    Decision::Deny(format!("{subject} needs approval, and there is no terminal to ask in. {cure}"))
}

/// Shows all that the call would do.
fn show(Question { call, preview, access, .. }: &Question) {
    let changes = preview.as_ref().map_or(&[][..], |preview| &preview.changes);
    if let Some(command) = call.input["command"].as_str().filter(|_| call.tool_use.name == "Bash") {
        notice(Style::Bold, &format!("  $ {}", command.replace('\n', "\n    ")));
        if let Some(folder) = call.input["workdir"].as_str().filter(|name| !name.is_empty()) {
            notice(Style::Bold, &format!("  in {folder}"));
        }
    } else if changes.is_empty() {
        notice(Style::Bold, &format!("  {}", call.input));
    }
    changes.iter().for_each(show_diff);
    if let Some(access) = access {
        notice(Style::Red, &format!("  {access}"));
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
