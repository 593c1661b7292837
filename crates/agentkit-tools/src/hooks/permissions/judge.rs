//! Applies the rules to a call.

use std::path::{Path, PathBuf};

use agentkit_core::Value;

use super::{
    command::Command,
    path_pattern::comparable,
    rule::{FILE_TOOLS, Rule, Rules, Scope},
    shell::{Redirect, Script},
    wildcard::Wildcard,
};
use crate::{Workspace, workspace::names::expand_home};

/// The most folders that a script's `cd` commands are followed into.
const MAX_FOLDERS: usize = 64;

/// What the rules say, from the mildest to the strictest. Of several, the strictest holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ruling {
    Allow,
    Unmatched,
    Ask,
    /// With the rule's text.
    Deny(String),
}

pub(super) struct Judge<'a> {
    pub(super) workspace: &'a Workspace,
    pub(super) rules: &'a Rules,
}

impl Judge<'_> {
    pub(super) fn call(&self, tool: &str, input: &Value) -> Ruling {
        let text = |key: &str| input[key].as_str().filter(|text| !text.trim().is_empty());
        match (tool, text("command"), text("path")) {
            ("Bash", Some(script), _) => self.script(script),
            (_, _, Some(path)) if FILE_TOOLS.contains(&tool) => self.file(tool, path.as_ref()),
            ("Grep" | "Glob", ..) => self.file(tool, ".".as_ref()),
            _ => {
                let covers = |scope: &Scope| match (scope, text("name")) {
                    (Scope::Skills(pattern), Some(name)) => pattern.matches(name),
                    _ => matches!(scope, Scope::All),
                };
                let ruling = self.apply(tool, covers, covers);
                // A pattern that cannot be applied to this input might be meant for it.
                let cannot_apply = |scope: &Scope| !matches!(scope, Scope::Skills(_));
                ruling
                    .max(self.ask_if(|rule| rule.restricts_tool(tool) && cannot_apply(&rule.scope)))
            }
        }
    }

    /// Tries the three lists in their order. The closures say which scopes cover the call.
    fn apply(
        &self,
        tool: &str,
        restricts: impl Fn(&Scope) -> bool,
        allows: impl Fn(&Scope) -> bool,
    ) -> Ruling {
        let applies = |rule: &&Rule| rule.restricts_tool(tool) && restricts(&rule.scope);
        if let Some(rule) = self.rules.deny.iter().find(applies) {
            Ruling::Deny(rule.text.clone())
        } else if self.rules.ask.iter().any(|rule| applies(&rule)) {
            Ruling::Ask
        } else if self.rules.allow.iter().any(|rule| rule.allows_tool(tool) && allows(&rule.scope))
        {
            Ruling::Allow
        } else {
            Ruling::Unmatched
        }
    }

    /// `Ask` if there is a deny or ask rule of this kind, which a call could not be checked against.
    fn ask_if(&self, is_concerned: impl Fn(&Rule) -> bool) -> Ruling {
        let mut restrictions = self.rules.deny.iter().chain(&self.rules.ask);
        if restrictions.any(is_concerned) { Ruling::Ask } else { Ruling::Allow }
    }

    /// Judges a path both as it is written and where the tool will find it.
    fn file(&self, tool: &str, given: &Path) -> Ruling {
        let written = self.workspace.root().join(expand_home(given).unwrap_or(given.into()));
        let real = self.workspace.locate(given).unwrap_or_else(|_| written.clone());
        let paths = [comparable(&written), comparable(&real)];
        let on_each = paths.iter().map(|path| {
            let allows = |scope: &Scope| match scope {
                Scope::Paths(pattern) => pattern.allows(path),
                _ => matches!(scope, Scope::All),
            };
            self.apply(tool, |scope| restricts_path(scope, path), allows)
        });
        on_each.max().unwrap_or(Ruling::Unmatched)
    }

    /// Whether a search must pass over a file. One that needs a question is shown only to a search
    /// that began under the same rule, and so was asked about.
    pub(super) fn hides(&self, tool: &str, start: &Path, file: &Path) -> bool {
        let is_relevant = |rule: &&Rule| rule.restricts_tool(tool);
        if !self.rules.deny.iter().chain(&self.rules.ask).any(|rule| is_relevant(&rule)) {
            return false;
        }
        let file = comparable(file);
        let covers = |rule: &&Rule| is_relevant(rule) && restricts_path(&rule.scope, &file);
        let mut asking = self.rules.ask.iter().filter(covers);
        self.rules.deny.iter().any(|rule| covers(&rule))
            || asking.any(|rule| !restricts_path(&rule.scope, &comparable(start)))
    }

    fn script(&self, text: &str) -> Ruling {
        let text = text.trim();
        let script = Script::parse(text);
        let restricts_all = |pattern: &Wildcard| {
            (pattern.has_operators() || script.is_opaque) && pattern.matches(text)
        };
        let is_exactly = |pattern: &Wildcard| pattern.is_exact() && pattern.matches(text);
        let whole = self.bash(restricts_all, is_exactly);

        let mut parts = Ruling::Allow;
        for command in &script.commands {
            let (restricted, allowed) = (command.forms_to_restrict(), command.forms_to_allow());
            let needs_exact_rule = command.needs_exact_rule();
            parts = parts.max(self.bash(
                |pattern| restricted.iter().any(|form| pattern.matches(form)),
                |pattern| {
                    (pattern.is_exact() || !needs_exact_rule)
                        && allowed.iter().any(|form| pattern.matches(form))
                },
            ));
        }
        let folders = folders(&script.commands);
        let mut hides_a_path = false;
        for redirect in &script.redirects {
            let ruling = self.redirect(redirect, folders.as_deref());
            hides_a_path |= ruling.is_none();
            parts = parts.max(ruling.unwrap_or(Ruling::Unmatched));
        }
        if script.is_opaque || script.is_unusual || script.commands.is_empty() {
            parts = parts.max(Ruling::Unmatched);
        }
        if whole > Ruling::Unmatched || parts > Ruling::Unmatched {
            return whole.max(parts);
        }

        let is_named = |rule: &Rule| matches!(&rule.scope, Scope::Commands(p) if is_exactly(p));
        if self.rules.allow.iter().any(is_named) {
            return Ruling::Allow;
        }
        whole.min(parts).max(self.ask_if(|rule| match rule.scope {
            Scope::Commands(_) => script.is_opaque,
            Scope::Paths(_) => script.is_opaque || hides_a_path,
            _ => false,
        }))
    }

    fn bash(
        &self,
        restricts: impl Fn(&Wildcard) -> bool,
        allows: impl Fn(&Wildcard) -> bool,
    ) -> Ruling {
        let covers = |scope: &Scope, matches: &dyn Fn(&Wildcard) -> bool| match scope {
            Scope::Commands(pattern) => matches(pattern),
            _ => matches!(scope, Scope::All),
        };
        self.apply("Bash", |scope| covers(scope, &restricts), |scope| covers(scope, &allows))
    }

    /// Judges the file of a redirection in each folder that the script may be in. `None` if the
    /// file is not known until the script runs.
    fn redirect(&self, redirect: &Redirect, folders: Option<&[PathBuf]>) -> Option<Ruling> {
        let target = redirect.target.as_deref()?;
        let paths = match target.starts_with(['/', '~']) {
            true => vec![PathBuf::from(target)],
            false => folders?.iter().map(|folder| folder.join(target)).collect(),
        };
        let tool = if redirect.writes { "Write" } else { "Read" };
        match paths.iter().map(|path| self.file(tool, path)).max()? {
            Ruling::Unmatched if !redirect.writes => Some(Ruling::Allow),
            ruling => Some(ruling),
        }
    }
}

fn restricts_path(scope: &Scope, path: &Path) -> bool {
    match scope {
        Scope::Paths(pattern) => pattern.restricts(path),
        _ => matches!(scope, Scope::All),
    }
}

/// Each folder that a script may be in, since any `cd` may fail or be undone by a subshell. `None`
/// if they are not known.
fn folders(commands: &[Command]) -> Option<Vec<PathBuf>> {
    let mut folders = vec![PathBuf::from(".")];
    for target in commands.iter().filter_map(Command::new_folder) {
        let target = expand_home(target?.as_ref()).ok()?;
        let reached: Vec<_> = folders.iter().map(|folder| folder.join(&target)).collect();
        folders.extend(reached);
        folders.sort();
        folders.dedup();
        (folders.len() <= MAX_FOLDERS).then_some(())?;
    }
    Some(folders)
}
