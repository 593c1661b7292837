//! Decides whether a project's own files may run code. A cloned repository must not be able to.

use std::path::Path;

use agentkit::{Environment, Error, ErrorKind, Result, tools::ToolboxBuilder};
use agentkit_examples::DotEnv;

use crate::{
    memory::Memory,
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
    if user_agrees(".".as_ref(), vec![wish]).await? {
        return Ok(file.trusted());
    }
    let ignored = format!("The project's .env sets {name}, so it is ignored.");
    notice(Style::Yellow, &format!("{ignored} --trust-project uses it."));
    Ok(Environment::from_process())
}

/// Gives the project its MCP servers and allow rules if the user trusts it.
pub(crate) async fn settle_trust(
    toolbox: ToolboxBuilder,
    root: &Path,
    options: &Options,
) -> Result<ToolboxBuilder> {
    let wishes = toolbox.untrusted();
    if wishes.is_empty() && !options.trust_project {
        return Ok(toolbox);
    }
    if options.trust_project || user_agrees(root, wishes).await? {
        return Ok(toolbox.trust_project());
    }
    let ignored =
        "The project's MCP servers and allow rules are ignored. --trust-project uses them.";
    notice(Style::Yellow, ignored);
    Ok(toolbox)
}

async fn user_agrees(root: &Path, wishes: Vec<String>) -> Result<bool> {
    let remembered = Memory::of(root).trusted;
    if wishes.iter().all(|wish| remembered.contains(wish)) {
        return Ok(true);
    }
    if !can_ask() {
        return Ok(false);
    }
    notice(Style::Bold, "This project's files ask to:");
    for wish in &wishes {
        notice(Style::Plain, &format!("  {}", wish.replace('\n', "␊")));
    }
    let question = "They can run any code as you. Trust this project? [y]es, [a]lways, [N]o: ";
    let answer = match read_line(question.into(), String::new(), Vec::new()).await? {
        Typed::Line(answer) => answer.trim().to_lowercase(),
        Typed::End => return Ok(false),
        Typed::CtrlC => return Err(stopped_by("Ctrl-C")),
    };
    let is_always = ["a", "always"].contains(&answer.as_str());
    if is_always && let Err(error) = Memory::update(root, |memory| memory.trusted.extend(wishes)) {
        warn(error);
    }
    Ok(is_always || ["y", "yes"].contains(&answer.as_str()))
}
