//! One rule, `Tool` or `Tool(pattern)`, and the tools that it is about.

use agentkit_core::Value;

use super::{
    path_pattern,
    path_pattern::PathPattern,
    wildcard::{Wildcard, single_spaced},
};
use crate::{Workspace, util::mcp_name, workspace::access::Access};

pub(super) const FILE_TOOLS: [&str; 5] = ["Read", "Grep", "Glob", "Write", "Edit"];
/// The parameters of the built-in tools that a rule can name, beside those for a path or command.
const PARAMETERS: [&str; 24] = [
    "after",
    "before",
    "content",
    "context",
    "count",
    "encoding",
    "files_only",
    "glob",
    "head_limit",
    "hosts",
    "ignore_case",
    "limit",
    "multiline",
    "new_string",
    "offset",
    "old_string",
    "pages",
    "pattern",
    "replace_all",
    "run_in_background",
    "timeout_secs",
    "type",
    "unsandboxed",
    "workdir",
];

#[derive(Clone, Default)]
pub(super) struct Rules {
    pub(super) deny: Vec<Rule>,
    pub(super) ask: Vec<Rule>,
    pub(super) allow: Vec<Rule>,
    /// The project's allow rules, until the user trusts it.
    pub(super) untrusted: Vec<Rule>,
    /// What `sandbox` sections close, what they open, and what a project's would open with trust.
    pub(super) sandbox: Access,
    pub(super) grants: Access,
    pub(super) untrusted_grants: Access,
    pub(super) wants_sandbox: bool,
    /// What the settings files have that is not applied.
    pub(super) warnings: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Rule {
    pub(super) text: String,
    tool: String,
    pub(super) scope: Scope,
}

/// Which calls of its tools a rule covers.
#[derive(Clone)]
pub(super) enum Scope {
    All,
    Commands(Wildcard),
    Paths(Box<PathPattern>),
    Skills(Wildcard),
    /// The calls in which this parameter has such a value, as in `Grep(pattern:token*)`.
    Parameter(String, Wildcard),
    /// Another pattern for a tool that is not built in, such as `Task(Explore)`.
    Unknown,
}

impl Rules {
    /// The deny or ask rules of one list in a file. One with `!` is an exception to those before it.
    pub(super) fn restrictions(
        texts: &[String],
        workspace: &Workspace,
    ) -> Result<Vec<Rule>, String> {
        let mut rules = Vec::<Rule>::new();
        for text in texts {
            let negated =
                text.trim().split_once("(!").filter(|(tool, _)| FILE_TOOLS.contains(tool));
            let Some((tool, rest)) = negated else {
                rules.push(Rule::restricting(text, workspace)?);
                continue;
            };
            let exception = Rule::restricting(&format!("{tool}({rest}"), workspace)?.scope;
            for rule in rules.iter_mut().filter(|rule| rule.tool == tool) {
                if let (Scope::Paths(paths), Scope::Paths(exception)) =
                    (&mut rule.scope, &exception)
                {
                    paths.except(exception);
                }
            }
        }
        Ok(rules)
    }

    pub(super) fn append(&mut self, other: Self) {
        self.deny.extend(other.deny);
        self.ask.extend(other.ask);
        self.allow.extend(other.allow);
        self.untrusted.extend(other.untrusted);
        self.sandbox.append(other.sandbox);
        self.grants.append(other.grants);
        self.untrusted_grants.append(other.untrusted_grants);
        self.wants_sandbox |= other.wants_sandbox;
        self.warnings.extend(other.warnings);
    }
}

impl Rule {
    pub(super) fn allowing(text: &str, workspace: &Workspace) -> Result<Self, String> {
        let rule = Self::parse(text, |tool, pattern| Scope::allowed(tool, pattern, workspace))?;
        let server = rule.tool.strip_prefix("mcp__").and_then(|rest| rest.split_once("__"));
        if server.map_or(&*rule.tool, |(server, _)| server).contains('*') {
            let cause = "an allow rule can have a `*` in a tool's name only after `mcp__SERVER__`";
            return Err(format!("the rule {:?} is not valid: {cause}", rule.text));
        }
        Ok(rule)
    }

    /// A deny or ask rule.
    pub(super) fn restricting(text: &str, workspace: &Workspace) -> Result<Self, String> {
        Self::parse(text, |tool, pattern| Scope::restricted(tool, pattern, workspace))
    }

    fn parse(
        text: &str,
        scope: impl Fn(&str, &str) -> Result<Scope, String>,
    ) -> Result<Self, String> {
        let text = text.trim();
        let fault = |cause: &str| format!("the rule {text:?} is not valid: {cause}");
        let (tool, pattern) = match text.split_once('(') {
            Some((tool, rest)) => {
                let pattern = rest.strip_suffix(')').ok_or_else(|| fault("it must end in `)`"))?;
                (tool.trim_end(), Some(pattern.trim()))
            }
            None => (text, None),
        };
        let is_name =
            tool.starts_with("mcp__") || mcp_name::underscored(tool) == tool.replace('*', "_");
        if tool.is_empty() || !is_name {
            return Err(fault("write `Tool` or `Tool(pattern)`, such as `Bash(git diff:*)`"));
        }
        let scope = match pattern {
            None => Scope::All,
            Some("") => return Err(fault("give a pattern, or leave out the brackets")),
            Some(pattern) => scope(tool, pattern).map_err(|cause| fault(&cause))?,
        };
        Ok(Self { text: text.into(), tool: tool.into(), scope })
    }

    /// Whether, as an allow rule, it is about `tool`.
    pub(super) fn allows_tool(&self, tool: &str) -> bool {
        match (self.tool.as_str(), tool) {
            ("Read", "Grep" | "Glob") | ("Edit", "Write") | ("ApplyPatch", "apply_patch") => true,
            (name, _) => name == tool || self.names_by_pattern(tool),
        }
    }

    /// Whether, as a deny or ask rule, it is about `tool`. A change shows some of a file's text, so
    /// what may not be read may not be changed.
    pub(super) fn restricts_tool(&self, tool: &str) -> bool {
        match (self.tool.as_str(), tool, &self.scope) {
            ("Read", "Write" | "Edit", _) | ("Write", "Edit", Scope::Paths(_)) => true,
            // Claude Code has had both names for its sub-agent tool.
            ("Agent", "Task", _) => true,
            (name, ..) => {
                // A server's own name may hold `__`.
                let server = name.strip_prefix("mcp__");
                self.allows_tool(tool)
                    || name.eq_ignore_ascii_case(tool)
                    || server.is_some_and(|server| mcp_name::strip_server(tool, server).is_some())
            }
        }
    }

    pub(super) fn restricts_whole(&self, tool: &str) -> bool {
        matches!(self.scope, Scope::All) && self.restricts_tool(tool)
    }

    /// Whether it names `tool` by its MCP server, by another spelling or with a `*`.
    fn names_by_pattern(&self, tool: &str) -> bool {
        let fits = |pattern: &str, name: &str| {
            let parts = || pattern.split('*').map(mcp_name::underscored).collect::<Vec<_>>();
            pattern.contains('*') && Wildcard::new(&parts().join("*")).matches(name)
        };
        let Some(rest) = self.tool.strip_prefix("mcp__") else { return fits(&self.tool, tool) };
        let (server, name) = rest.split_once("__").unwrap_or((rest, "*"));
        // A rule for a whole server is matched by `strip_server`, unless the server has a `*`.
        rest.contains('*') && server.is_ascii() && fits(&format!("mcp__{server}__{name}"), tool)
            || mcp_name::strip_server(tool, server).is_some_and(|own_name| fits(name, own_name))
            || mcp_name::is_tool(tool, server, name)
    }
}

impl Scope {
    fn allowed(tool: &str, pattern: &str, workspace: &Workspace) -> Result<Self, String> {
        Ok(match (tool, pattern) {
            _ if FILE_TOOLS.contains(&tool) => {
                Self::Paths(PathPattern::new(pattern, workspace)?.into())
            }
            (_, "*" | ":*") => Self::All,
            ("Bash", _) => Self::Commands(Wildcard::new(pattern)),
            ("Skill", _) => Self::Skills(Wildcard::new(pattern)),
            _ => match FILE_TOOLS.iter().chain(&["Bash"]).find(|t| t.eq_ignore_ascii_case(tool)) {
                Some(meant) => return Err(format!("the tool's name is `{meant}`")),
                None => Self::Unknown,
            },
        })
    }

    /// Also takes the forms that would otherwise match nothing, and so protect nothing.
    fn restricted(tool: &str, pattern: &str, workspace: &Workspace) -> Result<Self, String> {
        let unquoted = |quote| {
            pattern.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote))
        };
        let pattern = unquoted('"').or(unquoted('\'')).unwrap_or(pattern);
        let is_for_files = FILE_TOOLS.contains(&tool);
        let parameter =
            |name: &str, value| Self::Parameter(name.trim().into(), Wildcard::new(value));
        let pattern = match (tool, pattern.split_once(':')) {
            (_, Some(("path" | "file_path", path))) if is_for_files => path.trim(),
            ("Bash", Some(("command", command))) if command != "*" => command,
            ("Skill", Some(("name" | "skill", name))) if name != "*" => name,
            (_, Some((name, value))) if PARAMETERS.contains(&name) && tool != "Skill" => {
                return Ok(parameter(name, value));
            }
            _ => pattern,
        };
        if is_for_files {
            return Ok(Self::Paths(PathPattern::restricting(pattern, workspace)?.into()));
        }
        Ok(
            match (
                Self::allowed(tool, &single_spaced(pattern), workspace)?,
                pattern.split_once(':'),
            ) {
                (Self::Unknown, Some((name, value))) => parameter(name, value),
                (scope, _) => scope,
            },
        )
    }
}

/// The rule that allows this call and as few others as a rule can.
pub(super) fn narrowest(workspace: &Workspace, tool: &str, input: &Value) -> Option<String> {
    Some(match tool {
        "Bash" => format!("Bash({})", Wildcard::escape(input["command"].as_str()?.trim())),
        "Write" | "Edit" => {
            let place = workspace.resolve(input["path"].as_str()?).ok()?;
            format!("Edit({})", path_pattern::escape(&place.0))
        }
        _ => tool.to_owned(),
    })
}
