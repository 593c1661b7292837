//! One rule, `Tool` or `Tool(pattern)`, and the tools that it is about.

use agentkit_core::Value;

use super::{path_pattern, path_pattern::PathPattern, wildcard::Wildcard};
use crate::{Workspace, util::mcp_name};

pub(super) const FILE_TOOLS: [&str; 5] = ["Read", "Grep", "Glob", "Write", "Edit"];

#[derive(Clone, Default)]
pub(super) struct Rules {
    pub(super) deny: Vec<Rule>,
    pub(super) ask: Vec<Rule>,
    pub(super) allow: Vec<Rule>,
    /// The project's allow rules, until the user trusts it.
    pub(super) untrusted: Vec<Rule>,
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
    /// A pattern for another agent's tool, such as `WebFetch(domain:example.com)`.
    Unknown,
}

impl Rules {
    pub(super) fn append(&mut self, other: Self) {
        self.deny.extend(other.deny);
        self.ask.extend(other.ask);
        self.allow.extend(other.allow);
        self.untrusted.extend(other.untrusted);
        self.warnings.extend(other.warnings);
    }
}

impl Rule {
    pub(super) fn parse(text: &str, workspace: &Workspace) -> Result<Self, String> {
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
        let scope = match (tool, pattern) {
            (_, Some("")) => return Err(fault("give a pattern, or leave out the brackets")),
            (_, None) => Scope::All,
            (_, Some(pattern)) if FILE_TOOLS.contains(&tool) => Scope::Paths(Box::new(
                PathPattern::new(pattern, workspace).map_err(|cause| fault(&cause))?,
            )),
            (_, Some("*" | ":*")) => Scope::All,
            ("Bash", Some(pattern)) => Scope::Commands(Wildcard::new(pattern)),
            ("Skill", Some(pattern)) => Scope::Skills(Wildcard::new(pattern)),
            _ => match FILE_TOOLS.iter().chain(&["Bash"]).find(|t| t.eq_ignore_ascii_case(tool)) {
                Some(meant) => return Err(fault(&format!("the tool's name is `{meant}`"))),
                None => Scope::Unknown,
            },
        };
        Ok(Self { text: text.into(), tool: tool.into(), scope })
    }

    /// Whether, as an allow rule, it is about `tool`.
    pub(super) fn allows_tool(&self, tool: &str) -> bool {
        match (self.tool.as_str(), tool) {
            ("Read", "Grep" | "Glob") | ("Edit", "Write") => true,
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
            let parts: Vec<_> = pattern.split('*').map(mcp_name::underscored).collect();
            pattern.contains('*') && Wildcard::new(&parts.join("*")).matches(name)
        };
        let Some(rest) = self.tool.strip_prefix("mcp__") else { return fits(&self.tool, tool) };
        let (server, name) = rest.split_once("__").unwrap_or((rest, "*"));
        fits(&format!("mcp__{server}__{name}"), tool) && server.is_ascii()
            || mcp_name::strip_server(tool, server).is_some_and(|own_name| fits(name, own_name))
            || mcp_name::is_tool(tool, server, name)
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
