//! Applies the rules to a call.

use std::path::{Path, PathBuf};

use agentkit_core::Value;

use super::{
    command::{Command, Word},
    path_pattern::{comparable, has_dot_name},
    programs,
    rule::{FILE_TOOLS, Rule, Rules, Scope},
    shell::{Redirect, Script},
    wildcard::{Wildcard, single_spaced},
};
use crate::{
    Workspace,
    input::{
        bash::{JobCommand, asks_for_access},
        patch,
    },
    workspace::{names::expand_home, protected},
};

/// The most folders that a script's `cd` commands are followed into.
const MAX_FOLDERS: usize = 64;
/// The most entries of a folder that are compared with a glob in a command.
const MAX_GLOB_ENTRIES: usize = 10_000;

/// What the rules say, from the mildest to the strictest. Of several, the strictest holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ruling {
    Allow,
    Unmatched,
    Ask,
    /// With the rule's text.
    Deny(String),
}

impl Ruling {
    /// The ruling for something that needs no allow rule of its own.
    fn unless_unmatched(self) -> Self {
        if self == Self::Unmatched { Self::Allow } else { self }
    }
}

pub(super) struct Evaluator<'a> {
    pub(super) workspace: &'a Workspace,
    pub(super) rules: &'a Rules,
}

impl Evaluator<'_> {
    pub(super) fn call(&self, tool: &str, input: &Value) -> Ruling {
        let text = |key: &str| input[key].as_str().filter(|text| !text.trim().is_empty());
        let ruling = match (tool, text("command"), text("path")) {
            ("Bash", Some(script), _) => {
                let ruling = self.script(script, text("workdir").unwrap_or(".").as_ref());
                match asks_for_access(input) {
                    true => ruling.max(Ruling::Ask),
                    false if JobCommand::parse(script).is_some() => ruling.unless_unmatched(),
                    false => ruling,
                }
            }
            (patch::TOOL_NAME, ..) => self.patch(text("input").unwrap_or_default()),
            (_, _, Some(path)) if FILE_TOOLS.contains(&tool) => self.file(tool, path.as_ref()),
            ("Grep" | "Glob", ..) => self.file(tool, ".".as_ref()),
            _ => {
                let covers = |scope: &Scope| match (scope, text("name")) {
                    (Scope::Skills(pattern), Some(name)) => pattern.matches(name),
                    _ => matches!(scope, Scope::All),
                };
                let ruling = self.apply(tool, covers, covers);
                // A pattern that cannot be applied to this input might be meant for it.
                let cannot_apply = |scope: &Scope| match scope {
                    Scope::Skills(_) => false,
                    Scope::Parameter(name, _) => input.get(name).is_none(),
                    _ => true,
                };
                ruling
                    .max(self.ask_if(|rule| rule.restricts_tool(tool) && cannot_apply(&rule.scope)))
            }
        };
        let has_parameter = |scope: &Scope| match scope {
            Scope::Parameter(name, pattern) => input.get(name).is_some_and(|value| {
                pattern.matches(&value.as_str().map_or_else(|| value.to_string(), str::to_owned))
            }),
            _ => false,
        };
        ruling.max(self.restriction(tool, has_parameter))
    }

    /// Judges each file as a call of Write or Edit. A rule can also name the tool as a whole.
    fn patch(&self, text: &str) -> Ruling {
        let paths = patch::paths(text).into_iter();
        let on_files = paths.map(|(tool, path)| self.file(tool, path.as_ref())).max();
        // Another tool of this name may have an input that the rules for paths cannot be applied to.
        let on_files = on_files.unwrap_or_else(|| {
            Ruling::Unmatched.max(self.ask_if(|rule| rule.restricts_tool("Edit")))
        });
        let on_tool = self.apply(patch::TOOL_NAME, |_| true, |scope| matches!(scope, Scope::All));
        match on_tool.clone().max(on_files.clone()) {
            Ruling::Unmatched => on_tool.min(on_files),
            strictest => strictest,
        }
    }

    /// `Allow`, unless a deny or ask rule covers the call.
    fn restriction(&self, tool: &str, restricts: impl Fn(&Scope) -> bool) -> Ruling {
        self.apply(tool, restricts, |_| false).unless_unmatched()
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

    /// A path as it is written, and where a tool will find it.
    fn both_forms(&self, given: &Path) -> [PathBuf; 2] {
        let written = self.workspace.root().join(expand_home(given).unwrap_or(given.into()));
        let real = self.workspace.locate(given).unwrap_or_else(|_| written.clone());
        [written, real].map(|form| comparable(&form).into())
    }

    fn file(&self, tool: &str, given: &Path) -> Ruling {
        let forms = self.both_forms(given);
        let is_protected = forms.iter().any(|path| self.is_protected(tool, path));
        let on_each = forms.map(|path| {
            let allows = |scope: &Scope| match scope {
                Scope::Paths(pattern) if is_protected => pattern.names(&path),
                Scope::Paths(pattern) => pattern.allows(&path),
                _ => matches!(scope, Scope::All) && !is_protected,
            };
            match self.apply(tool, |scope| restricts_path(scope, &path), allows) {
                Ruling::Unmatched if is_protected => Ruling::Ask,
                ruling => ruling,
            }
        });
        on_each.into_iter().max().unwrap_or(Ruling::Unmatched)
    }

    /// Whether a change to `path` needs a person, or a rule that names that very file.
    fn is_protected(&self, tool: &str, path: &Path) -> bool {
        // The sandbox asks this of every file, and all protected names begin with a dot.
        if !["Write", "Edit"].contains(&tool) || !has_dot_name(path) {
            return false;
        }
        let path = &comparable(path);
        let inside = path.strip_prefix(comparable(self.workspace.root())).unwrap_or(path);
        (protected::grants_power(inside) || protected::is_dot_env(inside) && path.exists())
            && !self.workspace.is_unprotected(inside)
    }

    /// Whether a search must pass over a file. One that needs a question is shown only to a search
    /// that began under the same rule, and so was asked about. A protected file that the rules judge
    /// is likewise only for a call that names it, which tells the tools that they may use it.
    pub(super) fn hides(&self, tool: &str, start: &Path, file: &Path) -> bool {
        let is_named = |rule: &Rule| {
            rule.allows_tool(tool)
                && matches!(&rule.scope, Scope::Paths(p) if p.names(&comparable(file)))
        };
        let is_opened =
            tool == "Read" && protected::is_dot_env(file) && self.rules.allow.iter().any(is_named);
        if start != file && (is_opened || self.is_protected(tool, file)) {
            return true;
        }
        // A rule for a whole tool says nothing about a file, so it does not close it to commands.
        let is_relevant =
            |rule: &&Rule| rule.restricts_tool(tool) && matches!(rule.scope, Scope::Paths(_));
        if !self.rules.deny.iter().chain(&self.rules.ask).any(|rule| is_relevant(&rule)) {
            return false;
        }
        let file = comparable(file);
        let covers = |rule: &&Rule| is_relevant(rule) && restricts_path(&rule.scope, &file);
        let mut asking = self.rules.ask.iter().filter(covers);
        self.rules.deny.iter().any(|rule| covers(&rule))
            || asking.any(|rule| !restricts_path(&rule.scope, &comparable(start)))
    }

    fn script(&self, text: &str, workdir: &Path) -> Ruling {
        let text = text.trim();
        let script = Script::parse(text);
        let spaced = single_spaced(text);
        let restricts_all = |pattern: &Wildcard| {
            (pattern.has_operators() || script.is_opaque) && pattern.matches(&spaced)
        };
        let is_exactly = |pattern: &Wildcard| pattern.is_exact() && pattern.matches(text);
        let whole = self.bash(restricts_all, is_exactly);

        let folders = folders(&script.commands, workdir);
        let rulings = script.commands.iter().map(|part| self.command(part, folders.as_deref()));
        let mut parts = rulings.max().unwrap_or(Ruling::Allow);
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

    /// The parts of a script that are not allowed, as they are written.
    pub(super) fn unallowed(&self, text: &str) -> Vec<String> {
        let script = Script::parse(text.trim());
        let folders = folders(&script.commands, ".".as_ref());
        let is_open = |part: &&Command| self.command(part, folders.as_deref()) != Ruling::Allow;
        let redirects = script.redirects.iter().filter_map(|redirect| {
            let operator = if redirect.writes { '>' } else { '<' };
            (self.redirect(redirect, folders.as_deref()) != Some(Ruling::Allow))
                .then(|| format!("{operator} {}", redirect.target.as_deref().unwrap_or("...")))
        });
        script.commands.iter().filter(is_open).map(Command::as_written).chain(redirects).collect()
    }

    /// Judges one part of a script, and the files that it names.
    fn command(&self, command: &Command, folders: Option<&[PathBuf]>) -> Ruling {
        let restricted = command.forms_to_restrict();
        let restricted: Vec<_> = restricted.iter().map(|form| single_spaced(form)).collect();
        let allowed = command.forms_to_allow();
        let needs_exact_rule = programs::needs_exact_rule(command.innermost());
        let mut ruling = self.bash(
            |pattern| restricted.iter().any(|form| pattern.matches(form)),
            |pattern| {
                (pattern.is_exact() || !needs_exact_rule)
                    && allowed.iter().any(|form| pattern.matches(form))
            },
        );
        if ruling == Ruling::Unmatched && self.is_harmless(command, folders) {
            ruling = Ruling::Allow;
        }
        let in_root = [PathBuf::from(".")];
        for (files, writes) in programs::possible_commands(command.innermost()).map(programs::files)
        {
            for folder in folders.unwrap_or(&in_root) {
                for path in files.iter().flat_map(|word| self.expand(word, folder)) {
                    let tool = if writes { "Write" } else { "Read" };
                    ruling = ruling.max(self.file(tool, &path).unless_unmatched());
                }
            }
        }
        ruling
    }

    /// Whether a part can do nothing by itself, and so needs no allow rule.
    fn is_harmless(&self, command: &Command, folders: Option<&[PathBuf]>) -> bool {
        let root = comparable(self.workspace.root());
        let is_open = |path: &PathBuf| {
            self.both_forms(path).iter().all(|form| form.starts_with(&root))
                && self.file("Glob", path) <= Ruling::Unmatched
        };
        let is_open_everywhere =
            |path: &&str| in_each(folders, path).is_some_and(|paths| paths.iter().all(is_open));
        command.assignments.is_empty()
            && programs::paths_if_harmless(&command.words)
                .is_some_and(|paths| paths.iter().all(is_open_everywhere))
    }

    /// The files that a word names in `folder`, if it is literal or has a glob in its last part.
    fn expand(&self, word: &Word, folder: &Path) -> Vec<PathBuf> {
        let paths = in_each(Some(&[folder.to_owned()]), word.text()).unwrap_or_default();
        let (None, [pattern]) = (&word.value, paths.as_slice()) else { return paths };
        let name = pattern.file_name().unwrap_or_default().to_string_lossy();
        let parent = pattern.parent().and_then(|parent| self.workspace.locate(parent).ok());
        let (Ok(glob), Some(parent)) = (globset::Glob::new(&name), parent) else { return paths };
        let glob = glob.compile_matcher();
        let entries = parent.read_dir().into_iter().flatten().flatten().take(MAX_GLOB_ENTRIES);
        let fits = |found: &std::ffi::OsString| {
            glob.is_match(found)
                && (name.starts_with('.') || !found.as_encoded_bytes().starts_with(b"."))
        };
        entries.map(|entry| entry.file_name()).filter(fits).map(|name| parent.join(name)).collect()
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
        let paths = in_each(folders, redirect.target.as_deref()?)?;
        let tool = if redirect.writes { "Write" } else { "Read" };
        let ruling = paths.iter().map(|path| self.file(tool, path)).max()?;
        Some(if redirect.writes { ruling } else { ruling.unless_unmatched() })
    }
}

/// What `path` means in each of `folders`. `None` if it is relative and they are not known.
fn in_each(folders: Option<&[PathBuf]>, path: &str) -> Option<Vec<PathBuf>> {
    Some(match path.starts_with(['/', '~']) {
        true => vec![PathBuf::from(path)],
        false => folders?.iter().map(|folder| folder.join(path)).collect(),
    })
}

fn restricts_path(scope: &Scope, path: &Path) -> bool {
    match scope {
        Scope::Paths(pattern) => pattern.restricts(path),
        _ => matches!(scope, Scope::All),
    }
}

/// Each folder that a script may be in, since any `cd` may fail or be undone by a subshell. `None`
/// if they are not known.
fn folders(commands: &[Command], start: &Path) -> Option<Vec<PathBuf>> {
    let mut folders = vec![start.to_owned()];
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
