//! Decides whether a project's own files may run code. A cloned repository must not be able to.

use std::path::Path;

use agentkit::{
    Environment, Error, ErrorKind, Result,
    tools::{McpServer, Permissions},
};
use agentkit_examples::DotEnv;

use crate::{
    options::Options,
    stopped_by,
    terminal::{Style, Typed, can_ask, notice, read_line, warn},
};

/// The variables that choose the model. The server reads the conversation and calls the tools, so
/// `.env` takes the place of the user's own only if they trust the project.
pub(crate) async fn environment(options: &Options) -> Result<Environment> {
    let as_config = |error| Error::new(ErrorKind::Config, format!("{error:#}"));
    let file = DotEnv::read().map_err(as_config)?;
    if options.trust_project {
        return Ok(file.trusted());
    }
    let Some((name, value)) = file.redirect() else { return file.untrusted().map_err(as_config) };
    let wish = format!("send your key and the conversation to the server of .env, {name}={value}");
    if user_agrees(&[wish]).await? {
        return Ok(file.trusted());
    }
    let ignored = format!("The project's .env sets {name}, so it is ignored.");
    notice(Style::Yellow, &format!("{ignored} --trust-project uses it."));
    Ok(Environment::from_process())
}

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
            warn(error);
            Vec::new()
        }
        Err(_) => Vec::new(),
    };
    servers.retain(|server| chosen.iter().all(|chosen| chosen.name() != server.name()));
    let starts = servers.iter().map(|server| format!("start the MCP server {server}"));
    let rules = permissions.untrusted_rules().into_iter().map(|rule| format!("allow {rule}"));
    let wishes: Vec<_> = starts.chain(rules).collect();
    if wishes.is_empty() || options.trust_project || user_agrees(&wishes).await? {
        permissions.trust_project();
        return Ok(servers);
    }
    let ignored =
        "The project's MCP servers and allow rules are ignored. --trust-project uses them.";
    notice(Style::Yellow, ignored);
    Ok(Vec::new())
}

async fn user_agrees(wishes: &[String]) -> Result<bool> {
    if !can_ask() {
        return Ok(false);
    }
    notice(Style::Bold, "This project's files ask to:");
    for wish in wishes {
        notice(Style::Plain, &format!("  {}", wish.replace('\n', "␊")));
    }
    let question = "They can run any code as you. Trust this project? [y]es, [N]o: ";
    match read_line(question.into(), String::new(), Vec::new()).await? {
        Typed::Line(answer) => Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str())),
        Typed::End => Ok(false),
        Typed::CtrlC => Err(stopped_by("Ctrl-C")),
    }
}
