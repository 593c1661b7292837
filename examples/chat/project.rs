//! Decides whether a project's own files may run code. A cloned repository must not be able to.

use std::path::Path;

use agentkit::{
    Result,
    tools::{McpServer, Permissions},
};

use crate::{
    options::Options,
    stopped_by,
    terminal::{Style, Typed, can_ask, notice, read_line},
};

/// If the user trusts the project, applies its allow rules and returns its MCP servers. Those with
/// the name of one in `chosen`, the servers of `--mcp-config`, are left out.
pub(crate) async fn trust(
    root: &Path,
    chosen: &[McpServer],
    permissions: &Permissions,
    options: &Options,
) -> Result<Vec<McpServer>> {
    let file = root.join(".mcp.json");
    let mut servers = match file.symlink_metadata().map(|_| McpServer::load(&file)) {
        Ok(Ok(servers)) => servers,
        Ok(Err(error)) if options.trust_project => return Err(error),
        // The user has not asked for this file, so its fault must not keep them from working.
        Ok(Err(error)) => {
            notice(Style::Yellow, &format!("warning: {error}"));
            Vec::new()
        }
        Err(_) => Vec::new(),
    };
    servers.retain(|server| chosen.iter().all(|chosen| chosen.name() != server.name()));
    let rules = permissions.untrusted_rules();
    let wants_nothing = servers.is_empty() && rules.is_empty();
    if wants_nothing || options.trust_project || user_agrees(&servers, &rules).await? {
        permissions.trust_project();
        return Ok(servers);
    }
    let ignored =
        "The project's MCP servers and allow rules are ignored. --trust-project uses them.";
    notice(Style::Yellow, ignored);
    Ok(Vec::new())
}

async fn user_agrees(servers: &[McpServer], rules: &[String]) -> Result<bool> {
    if !can_ask() {
        return Ok(false);
    }
    notice(Style::Bold, "This project's files ask to:");
    for server in servers {
        notice(Style::Plain, &format!("  start the MCP server {server}"));
    }
    for rule in rules {
        notice(Style::Plain, &format!("  allow {}", rule.replace('\n', "␊")));
    }
    let question = "They can run any code as you. Trust this project? [y]es, [N]o: ";
    match read_line(question.into(), String::new(), Vec::new()).await? {
        Typed::Line(answer) => Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str())),
        Typed::End => Ok(false),
        Typed::CtrlC => Err(stopped_by("Ctrl-C")),
    }
}
