//! A coding agent for the current folder. Type a task, and type on while it works to steer it.
//! Its argument is an MCP config file that you trust, since that runs the programs it names.
//!
//! Needs the features `mcp` and `permissions`, `anyhow`, and Tokio with `io-std` and `io-util`.

use std::io::Write;

use agentkit::tools::{Mcp, Permissions, Workspace};
use agentkit::{Agent, Decision, Event, Resume, Session, SubAgent};
use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin, stdin};

#[tokio::main]
async fn main() -> Result<()> {
    let mcp = Mcp::load(std::env::args().nth(1).context("usage: coding MCP_CONFIG")?)?;
    for server in mcp.start().await {
        println!("[{}: {}]", server.name, server.state);
    }
    let workspace = Workspace::open(".")?;
    let permissions = Permissions::load(&workspace)?;
    permissions.deny("Read(.env)")?;
    permissions.allow("Bash(cargo test:*)")?;

    let explorer = Agent::builder()
        .name("explorer")
        .instructions("Search the code, and answer briefly with paths and lines.")
        .tools(workspace.read_only_tools())
        .build()?;
    let agent = Agent::builder()
        .instructions("You are a careful programmer. Leave wide searches to the explorer.")
        .workspace(workspace.root())
        .tools(workspace.tools())
        .tool(SubAgent::new(explorer, "Answers one question about the code."))
        .hook(mcp.clone())
        .hook(permissions)
        .build()?;

    let session = agent.default_session();
    let mut typed = BufReader::new(stdin()).lines();
    while let Some(task) = typed.next_line().await? {
        match work(&session, task, &mut typed).await {
            Ok(()) => println!("\n[done]"),
            Err(error) => println!("\n[failed: {error:#}]"),
        }
    }
    mcp.close().await;
    Ok(())
}

/// Runs one turn. A line that is typed meanwhile steers it, or answers its question.
async fn work(session: &Session, task: String, typed: &mut Lines<BufReader<Stdin>>) -> Result<()> {
    let mut events = session.stream(task);
    loop {
        let turn = events.handle();
        let event = tokio::select! {
            event = events.next() => event.transpose()?,
            Ok(Some(line)) = typed.next_line() => {
                match turn.steer(line) {
                    Ok(()) => println!("\n[noted]"),
                    Err(error) => println!("\n[not sent: {error}]"),
                }
                continue;
            }
        };
        match event {
            Some(Event::TextDelta { text, .. }) => print!("{text}"),
            Some(Event::ToolUse { tool_use, .. }) => println!("\n[{}]", tool_use.name),
            Some(Event::ApprovalRequest { approval_id, tool_use, .. }) => {
                events.finish().await?;
                println!("Allow {} {}? [y/N]", tool_use.name, tool_use.arguments);
                let decision = match typed.next_line().await?.as_deref() {
                    Some("y") => Decision::Allow,
                    _ => Decision::Deny("The user said no.".into()),
                };
                events = session.resume_turn(Resume::new().decide(approval_id, decision));
                // A suspended turn gives back the lines that it has not yet sent.
                for message in turn.unsent() {
                    events.handle().steer(message)?;
                }
            }
            Some(_) => {}
            None => return Ok(()),
        }
        std::io::stdout().flush()?;
    }
}
